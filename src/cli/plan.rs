//! `plan`

use std::path::PathBuf;

use anyhow::Result;

use super::{AgentArgs, print};
use crate::admin::{About, Request};
use crate::engine::Plan;
use crate::model::{Method, Printable};
use crate::source::files::Loader;

#[derive(clap::Args)]
pub struct Args {
    /// A standalone file, named like the one that it would replace
    file: PathBuf,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: &Args) -> Result<()> {
    // The agent applies its own settings and knows what its haproxy can do.
    let load = |host: &str| Loader { ovs_use_veth: false, host, unsupported: &|_| Vec::new() }.load(&args.file);
    let mut model = load("")?;
    let agent = args.agent.find()?;
    if model.instance.host.is_some() {
        model = load(&agent.ask::<About>(&Request::About)?.host)?;
    }
    super::validate::warn_about(&model);
    let id = model.load_balancer.id.clone();
    let Plan { steps, method, reason } = agent.ask(&Request::Plan { model: Box::new(model) })?;
    let effect = match method {
        Method::Unchanged => "no change",
        Method::Live => "a live change, with no reload",
        Method::Reload => "a reload",
        Method::Start => "haproxy starts",
        Method::Stop => "haproxy stops",
    };
    let reason = reason.map(|reason| format!(" ({})", Printable(&reason))).unwrap_or_default();
    let steps: String = steps.iter().map(|step| format!("  {}\n", Printable(step))).collect();
    print(format!("{id}: {effect}{reason}\n{steps}"))
}
