//! `plan`

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;

use super::{AgentArgs, print};
use crate::admin::{About, Request};
use crate::engine::Plan;
use crate::model::{Method, Printable};
use crate::source::files::Loader;

#[derive(clap::Args)]
pub struct Args {
    /// A standalone file, named like the one that it would replace. Its certificates are read from the agent's directory
    file: PathBuf,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let agent = args.agent.find()?;
    let About { host, directory, .. } = agent.ask(&Request::About)?;
    // The agent applies its own settings and knows what its haproxy can do.
    let loader = Loader { ovs_use_veth: false, host: &host, unsupported: &|_| Vec::new() };
    let (model, warnings) = match directory {
        Some(directory) => loader.load_draft(&args.file, directory.as_ref())?,
        None => (loader.load(&args.file)?, BTreeSet::new()),
    };
    warnings.iter().for_each(|warning| eprintln!("warning: {}", Printable(warning)));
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
