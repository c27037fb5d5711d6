//! `drain`

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{AgentArgs, counted, print};
use crate::source::octavia::drain_marker;
use crate::store::{self, Durability};

const POLL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Take new load balancers again; those that have moved stay where they are
    #[arg(long)]
    cancel: bool,
    /// Give up waiting when none has left for this long; the host goes on draining
    #[arg(long, value_name = "SECONDS", default_value_t = 120, conflicts_with = "cancel")]
    timeout: u64,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let agent = args.agent.find()?;
    let marker = drain_marker(&agent.state_directory);
    if args.cancel {
        store::remove_if_present(&marker)?;
        return print("This host takes load balancers again.\n");
    }
    store::write_atomically(&marker, b"", 0o644, Durability::PowerLoss)?;
    let (mut fewest, mut since) = (usize::MAX, Instant::now());
    loop {
        let count = agent.status(None)?.len();
        let left = counted(count, "load balancer");
        if count == 0 {
            return print("This host is empty. It takes no load balancer until `lbaas-agent drain --cancel`.\n");
        } else if count < fewest {
            print(format!("{left} to move\n"))?;
            (fewest, since) = (count, Instant::now());
        }
        ensure!(
            since.elapsed().as_secs() < args.timeout,
            "{left} did not move: draining needs the Octavia provider, and another live host in the same zone"
        );
        std::thread::sleep(POLL);
    }
}
