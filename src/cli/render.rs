//! `render`

use std::path::PathBuf;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::Group;

use super::offline::{HostArgs, OfflineHost};
use super::print;
use crate::haproxy::config::{Peering, Renderer, Site};
use crate::model::{Model, Printable};
use crate::source::files;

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
    let model = host.with_loader(|loader| loader.load(&args.file))?;
    if let Some(first) = model.instance.host.as_ref().filter(|_| !files::is_for(&model, &host.settings.agent.host)) {
        eprintln!("warning: the file has no instance on this host, so this is {first}'s configuration");
    }
    let Model { load_balancer: lb, instance } = model;
    let haproxy = &host.settings.haproxy;
    let renderer = Renderer::new(haproxy, host.capabilities)?;
    // Which uid of a range it gets depends on what else the host serves.
    let uid = haproxy.uid_range.as_ref().map_or(NOBODY, |range| *range.start());
    let group = haproxy.user_group.as_deref().and_then(|name| Group::from_name(name).ok()?);
    if let (Some(name), None) = (&haproxy.user_group, &group) {
        eprintln!("warning: there is no group {} here, and an agent would refuse to start", Printable(name));
    }
    let site = Site {
        uid,
        gid: group.map_or(uid, |group| group.gid.as_raw()),
        max_descriptors: getrlimit(Resource::RLIMIT_NOFILE)?.1,
        carries_clients: false,
        has_lists: false,
        peering: Peering::of(&instance),
        ..Site::imaginary(haproxy.loadbalancer_state_path.join("v2").join(&*lb.id))
    };
    let rendered = renderer.render(&lb, &site)?;
    rendered.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    print(rendered.config)
}
