//! `resync`

use anyhow::Result;

use super::{AgentArgs, print, status};

#[derive(clap::Args)]
pub struct Args {
    /// Only this load balancer: its id, its name, or the start of its id
    id: Option<String>,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: &Args) -> Result<()> {
    print(status::summary(&args.agent.find()?.resync(args.id.as_deref())?))
}
