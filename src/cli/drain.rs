//! `drain`

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::{AgentArgs, MOST_NAMED, counted, named, print};
use crate::admin::status::LoadBalancerStatus;
use crate::admin::{About, Client, Request};
use crate::model::{ListenerProtocol, Role};
use crate::{settings, store};

const POLL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Take load balancers again; those that have moved stay where they are
    #[arg(long)]
    cancel: bool,
    /// Give up waiting when nothing has moved or ended for this long; the host goes on draining
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = settings::duration, conflicts_with = "cancel")]
    timeout: Duration,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let agent = args.agent.find()?;
    store::mark_draining(&agent.state_directory, !args.cancel)?;
    let About { is_standalone, .. } = agent.ask(&Request::Drain { is_on: !args.cancel })?;
    let countdown = Countdown { agent: &agent, patience: args.timeout };
    if args.cancel {
        print("This host takes load balancers again.\n")
    } else if is_standalone {
        hand_over(&countdown)
    } else {
        let left = countdown.wait("load balancer", "to move", <[_]>::len)?;
        for status in left.iter().take(MOST_NAMED) {
            let reason = status.warning.as_deref().unwrap_or("the Octavia provider has given no reason");
            print(format!("{}: {reason}\n", status.id))?;
        }
        ensure!(left.is_empty(), "{} did not move", counted(left.len(), "load balancer"));
        print("This host is empty. It takes no load balancer until `lbaas-agent drain --cancel`.\n")
    }
}

fn hand_over(countdown: &Countdown) -> Result<()> {
    let is_due = |it: &&LoadBalancerStatus| {
        let is_elsewhere = it.role != Role::Active && it.peers.iter().any(|peer| peer.role == Some(Role::Active));
        !it.peers.is_empty() && !is_elsewhere
    };
    let statuses = countdown.wait("load balancer", "to hand over", |all| all.iter().filter(is_due).count())?;
    if let Some(names) = named(statuses.iter().filter(is_due)) {
        bail!("no peer is known to serve {names}; `lbaas-agent status` says why");
    }
    let open = |all: &[LoadBalancerStatus]| {
        let listeners = all.iter().filter(|it| !it.peers.is_empty()).flat_map(|it| &it.listeners);
        // A UDP flow begins anew at the peer.
        listeners.filter(|it| it.protocol != ListenerProtocol::Udp).map(|it| it.stats.active_connections as usize).sum()
    };
    let statuses = countdown.wait("connection", "to finish", open)?;
    if let left @ 1.. = open(&statuses) {
        print(format!("{} will go on through this host for as long as it is up.\n", counted(left, "open connection")))?;
    }
    if let Some(names) = named(statuses.iter().filter(is_due)) {
        bail!("the VIPs of {names} have come back; `lbaas-agent status` says why");
    }
    if let Some(names) = named(statuses.iter().filter(|it| it.peers.is_empty() && it.role == Role::Active)) {
        bail!("this host still serves {names}, with no peer to hand over to; add `instances` to move them");
    }
    print("Peers have every VIP. Until `lbaas-agent drain --cancel`, this host takes one only if no peer can.\n")
}

struct Countdown<'a> {
    agent: &'a Client,
    patience: Duration,
}

impl Countdown<'_> {
    /// Returns the last statuses once `count` is 0, or has stopped falling.
    fn wait(
        &self,
        noun: &str,
        aim: &str,
        count: impl Fn(&[LoadBalancerStatus]) -> usize,
    ) -> Result<Vec<LoadBalancerStatus>> {
        let (mut fewest, mut since) = (usize::MAX, Instant::now());
        loop {
            let statuses = self.agent.status(None)?;
            let left = count(&statuses);
            if (1..fewest).contains(&left) {
                print(format!("{} {aim}\n", counted(left, noun)))?;
                (fewest, since) = (left, Instant::now());
            }
            if left == 0 || since.elapsed() >= self.patience {
                return Ok(statuses);
            }
            std::thread::sleep(POLL);
        }
    }
}
