//! `render`

use std::path::PathBuf;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::Group;

use super::offline::{HostArgs, OfflineHost};
use super::print;
use crate::haproxy::config::{Renderer, Site};

const NOBODY: u32 = 65534;

#[derive(clap::Args)]
pub struct Args {
    /// A standalone file
    file: PathBuf,
    #[command(flatten)]
    host: HostArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let host = OfflineHost::new(&args.host)?;
    let lb = host.with_loader(|loader| loader.load(&args.file))?.load_balancer;
    let haproxy = &host.settings.haproxy;
    let renderer = Renderer::new(haproxy, host.capabilities)?;
    let site = Site {
        // Which uid of a range it gets depends on what else the host serves.
        uid: haproxy.uid_range.as_ref().map_or(NOBODY, |range| *range.start()),
        gid: Group::from_name(&haproxy.user_group).ok().flatten().map_or(NOBODY, |group| group.gid.as_raw()),
        max_descriptors: getrlimit(Resource::RLIMIT_NOFILE)?.1,
        carries_clients: false,
        ..Site::imaginary(haproxy.loadbalancer_state_path.join("v2").join(&*lb.id))
    };
    let rendered = renderer.render(&lb, &site)?;
    rendered.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    print(rendered.config)
}
