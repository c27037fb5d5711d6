//! `resync`

use anyhow::{Result, ensure};

use super::{AgentArgs, counted, print, status};
use crate::admin::Request;
use crate::admin::status::{LoadBalancerStatus, ProvisioningStatus};

#[derive(clap::Args)]
pub struct Args {
    /// Only this load balancer: its id, its name, a VIP, or the start of its id
    id: Option<String>,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: Args) -> Result<()> {
    let is_of_one = args.id.is_some();
    let statuses: Vec<LoadBalancerStatus> = args.agent.find()?.ask(&Request::Resync { target: args.id })?;
    let printed = print(if is_of_one && statuses.is_empty() {
        "It has been removed.\n".into()
    } else {
        status::summary(&statuses)
    });
    let falls_short = |it: &&LoadBalancerStatus| {
        it.provisioning_status != ProvisioningStatus::Active || it.error.is_some() || !it.refusals.is_empty()
    };
    let count = statuses.iter().filter(falls_short).count();
    ensure!(count == 0, "{} not served as asked", counted(count, "load balancer"));
    printed
}
