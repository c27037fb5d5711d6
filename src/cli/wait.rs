//! `wait`

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::{AgentArgs, ExitWith, counted, print};
use crate::admin::Request;
use crate::engine::Usage;
use crate::settings;

const POLL: Duration = Duration::from_millis(250);
/// 1 is any other failure, and 2 a mistake on the command line.
const STILL_OPEN: u8 = 3;

#[derive(clap::Args)]
#[command(after_help = "Exits with 0 once there are none, with 3 if some are open at the timeout, and with 1 if it \
                        cannot tell.")]
pub struct Args {
    /// The load balancer: its id, its name, a VIP, or the start of its id
    id: String,
    /// A member's name, id, ADDRESS:PORT or ADDRESS, also if it has lately been removed
    #[arg(required = true, value_name = "MEMBER")]
    members: Vec<String>,
    /// Give up after this long, such as 30s or 1h; 0 looks once
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = settings::duration)]
    timeout: Duration,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let (agent, began) = (args.agent.find()?, Instant::now());
    let mut fewest = None;
    loop {
        let request =
            Request::Usage { target: args.id.clone(), members: args.members.clone(), resyncs: fewest.is_none() };
        let answer: Result<Usage, String> = agent.ask(&request)?;
        if let Ok(Usage { members, open, in_service }) = &answer {
            if fewest.is_none() && !in_service.is_empty() {
                eprintln!("warning: {} can still get new connections", listed(in_service));
            }
            if *open == 0 {
                let verb = if members.len() == 1 { "has" } else { "have" };
                return print(format!("{} {verb} no connections.\n", listed(members)));
            }
            if fewest.is_none_or(|fewest| *open < fewest) {
                // A reader that has gone must not end the wait as if it had succeeded.
                drop(print(format!("{} to finish\n", counted(*open as usize, "connection"))));
                fewest = Some(*open);
            }
        }
        match (args.timeout.checked_sub(began.elapsed()), answer) {
            (Some(left), _) => std::thread::sleep(POLL.min(left)),
            (None, Err(reason)) => bail!("cannot count the connections: {reason}"),
            (None, Ok(Usage { members, open, .. })) => {
                let cause =
                    anyhow!("{} to {} did not end in time", counted(open as usize, "connection"), listed(&members));
                bail!(ExitWith { code: STILL_OPEN, cause: Some(cause) })
            }
        }
    }
}

fn listed(members: &BTreeSet<SocketAddr>) -> String {
    members.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
