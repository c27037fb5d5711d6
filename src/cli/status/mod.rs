//! `status`

mod check;
mod style;
mod table;
mod traffic;
mod tree;

use std::io::{self, IsTerminal};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;

pub use self::check::Verdict;
use self::traffic::Meter;
use super::{AgentArgs, ExitWith, print};
use crate::admin::status::LoadBalancerStatus;
use crate::model::{Printable, steers};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// Nagios gives a plugin ten seconds by default.
const CHECK_PATIENCE: Duration = Duration::from_secs(9);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// Show this load balancer in full: its id, its name, a VIP, or the start of its id
    id: Option<String>,
    /// Print JSON: a list, or one object if ID is given
    #[arg(long)]
    json: bool,
    /// Show it again every second, with rates. With --json, print one line each time
    #[arg(long)]
    watch: bool,
    /// For monitoring: exit with 0 if all is well, 1 if something is amiss but it serves, 2 if it does not serve, and
    /// 3 if that is unknown
    #[arg(long, conflicts_with = "watch")]
    check: bool,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: &Args) -> Result<()> {
    if args.check {
        return check(args);
    }
    let agent = args.agent.find()?;
    let mut meter = Meter::default();
    let mut output = render(args, &agent.status(args.id.as_deref())?, &mut meter)?;
    if !args.watch {
        return print(output);
    }
    loop {
        let (before, after) = match (args.json, io::stdout().is_terminal()) {
            (true, _) => ("", ""),
            (false, true) => (CLEAR_SCREEN, ""),
            (false, false) => ("", "\n"),
        };
        print(format!("{before}{output}{after}"))?;
        thread::sleep(WATCH_INTERVAL);
        meter.next_frame(Instant::now());
        output = match agent.status(args.id.as_deref()) {
            Ok(statuses) => render(args, &statuses, &mut meter)?,
            Err(cause) if args.json => return Err(cause),
            // Watching a restart is a good use of it.
            Err(cause) => format!("{}\n", Printable(&format!("{cause:#}"))),
        };
    }
}

fn check(args: &Args) -> Result<()> {
    let look = || {
        let (agent, id, (sender, answer)) = (args.agent.clone(), args.id.clone(), mpsc::channel());
        // Even connecting can block, to an agent that has stopped accepting.
        thread::spawn(move || sender.send(agent.find().and_then(|agent| agent.status(id.as_deref()))));
        let statuses = answer.recv_timeout(CHECK_PATIENCE).context("the agent does not answer")??;
        anyhow::Ok((check::judge(&statuses), render(args, &statuses, &mut Meter::default())?))
    };
    let (verdict, output, cause) = match look() {
        Ok(((verdict, _), json)) if args.json => (verdict, json, None),
        Ok(((verdict, line), details)) => (verdict, line + &details, None),
        Err(cause) if args.json => (Verdict::Unknown, String::new(), Some(cause)),
        Err(cause) => (Verdict::Unknown, format!("{}: {}\n", Verdict::Unknown, Printable(&format!("{cause:#}"))), None),
    };
    // The verdict stands whether or not anyone reads on.
    let printed = print(output);
    if verdict == Verdict::Ok { printed } else { Err(ExitWith { code: verdict as u8, cause }.into()) }
}

/// The table, for other commands to show.
pub fn summary(statuses: &[LoadBalancerStatus]) -> String {
    table::render(statuses, &mut Meter::default())
}

fn render(args: &Args, statuses: &[LoadBalancerStatus], meter: &mut Meter) -> Result<String> {
    let one = statuses.first().filter(|_| args.id.is_some());
    Ok(match (one, args.json) {
        (Some(one), true) => json(one, args.watch)?,
        (None, true) => json(&statuses, args.watch)?,
        (Some(one), false) => tree::render(one, meter, Timestamp::now()),
        (None, false) => table::render(statuses, meter),
    })
}

fn json(value: &impl serde::Serialize, on_one_line: bool) -> Result<String> {
    let text = if on_one_line { serde_json::to_string(value)? } else { serde_json::to_string_pretty(value)? };
    // JSON escapes only ASCII controls. Others occur only inside strings, where an escape means the same.
    let mut safe = String::with_capacity(text.len() + 1);
    for c in text.chars() {
        match c != '\n' && steers(c) {
            true => safe += &format!("\\u{:04x}", u32::from(c)),
            false => safe.push(c),
        }
    }
    Ok(safe + "\n")
}
