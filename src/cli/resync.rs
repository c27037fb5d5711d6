//! `resync`

use anyhow::Result;

use super::{AgentArgs, print, status};
use crate::admin::Request;

#[derive(clap::Args)]
pub struct Args {
    /// Only this load balancer: its id, its name, or the start of its id
    id: Option<String>,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: Args) -> Result<()> {
    let statuses: Vec<_> = args.agent.find()?.ask(&Request::Resync { target: args.id })?;
    print(status::summary(&statuses))
}
