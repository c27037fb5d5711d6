//! What only a whole process can show.

use std::process::Command;

use futures_util::future::BoxFuture;

use super::*;
use crate::settings::{Flags, Mode};

const STATE: &str = "LBAAS_TEST_STATE";

/// Panics when a keeper shows it a view.
struct Faulty;

impl Source for Faulty {
    fn pass(self: Arc<Self>, _: Pass) -> BoxFuture<'static, Result<()>> {
        Box::pin(async { panic!("in a pass") })
    }

    fn release(self: Arc<Self>, pass: Pass) -> BoxFuture<'static, Result<()>> {
        self.pass(pass)
    }

    fn resync(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    fn observed(&self, _: &Arc<View>) {
        panic!("in a keeper");
    }
}

/// Runs an engine with one claimed load balancer, of which nothing is built.
async fn run_faulty_engine(state: PathBuf) {
    let mut settings = Settings::load(&Flags::default(), Mode::Standalone).unwrap();
    std::fs::create_dir_all(state.join("v2/lb")).unwrap();
    settings.haproxy.loadbalancer_state_path = state;
    settings.agent.periodic_interval = std::time::Duration::from_secs(1 << 30);
    let (engine, id) = (Engine::open(&settings, "standalone").await.unwrap(), "lb".parse().unwrap());
    engine.start(Arc::new(Faulty));
    engine.request(&id, None);
    engine.settled(None).await;
    eprintln!("the agent outlived the pass");
    engine.held(&id).unwrap().wake.notify_one();
    // Only a failing test waits this long.
    tokio::time::sleep(std::time::Duration::from_secs(60)).await;
}

#[test]
fn a_panic_in_a_keeper_ends_the_process_and_one_in_a_pass_does_not() {
    if let Some(state) = std::env::var_os(STATE) {
        return tokio::runtime::Runtime::new().unwrap().block_on(run_faulty_engine(state.into()));
    }
    let state = tempfile::tempdir().unwrap();
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env(STATE, state.path());
    let output = child.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stderr);
    let order = ["in a pass", "the agent outlived the pass", "in a keeper"].map(|text| printed.find(text));
    assert!(order[0].is_some() && order.is_sorted(), "{printed}");
    assert_eq!(output.status.code(), Some(1), "{printed}");
}
