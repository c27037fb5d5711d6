//! `release`

use anyhow::Result;

use super::{AgentArgs, print};
use crate::admin::Request;

#[derive(clap::Args)]
pub struct Args {
    /// The load balancer: its id or its name. Under OpenStack, the start of its id will do
    id: String,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: Args) -> Result<()> {
    let id: String = args.agent.find()?.ask(&Request::Release { target: args.id })?;
    print(format!("Removed {id} from this host.\n"))
}
