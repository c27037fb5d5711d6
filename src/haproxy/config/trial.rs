//! Tries an operator's templates on haproxy at start, before a tenant's change can fail on them.

use std::fs::{self, DirBuilder};
use std::num::NonZeroU16;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use uuid::Uuid;

use super::{Rendered, Renderer, Site, names};
use crate::model::{
    Address, Algorithm, Listener, ListenerProtocol, LoadBalancer, Mac, Member, Plug, Pool, PoolProtocol, Port,
};

impl Renderer {
    /// Does nothing when there is no override directory.
    pub fn check_overrides(&self, haproxy: &Path) -> Result<()> {
        let Some(directory) = &self.options.override_dir else { return Ok(()) };
        self.try_on(haproxy, &sample()?)
            .map(drop)
            .with_context(|| format!("cannot use the templates in {}", directory.display()))
    }

    /// Gives what haproxy printed about a configuration that it accepts.
    pub(super) fn try_on(&self, haproxy: &Path, lb: &LoadBalancer) -> Result<String> {
        let directory = std::env::temp_dir().join(format!("lbaas-{}", Uuid::new_v4().simple()));
        let site = Site { directory, uid: 65534, gid: 65534, max_descriptors: 1 << 20, carries_clients: true };
        let rendered = self.render(lb, &site)?;
        let created = DirBuilder::new().mode(0o700).create(&site.directory);
        created.with_context(|| format!("cannot create {}", site.directory.display()))?;
        let verdict = check(haproxy, &site.directory, lb, &rendered);
        fs::remove_dir_all(&site.directory)?;
        verdict
    }
}

fn check(haproxy: &Path, directory: &Path, lb: &LoadBalancer, rendered: &Rendered) -> Result<String> {
    let (tls, sticky) = (directory.join(names::TLS_DIRECTORY), directory.join(names::STICKY_DIR));
    fs::write(directory.join("haproxy.conf"), &rendered.config)?;
    fs::write(directory.join(names::STATE_FILE), "1\n")?;
    fs::create_dir(&tls)?;
    rendered.files.iter().try_for_each(|(name, content)| fs::write(tls.join(name), content))?;
    fs::create_dir(&sticky)?;
    lb.pools.iter().try_for_each(|pool| fs::write(sticky.join(format!("{}.map", pool.id)), ""))?;

    let output =
        Command::new(haproxy).args(["-c", "-f", "haproxy.conf"]).current_dir(directory).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {}", haproxy.display()))?;
    let printed = String::from_utf8_lossy(&output.stderr);
    let complaints: Vec<_> = printed.lines().filter(|line| !line.starts_with("[NOTICE]")).collect();
    ensure!(output.status.success(), "haproxy refuses the result: {}", complaints.join(" "));
    Ok(complaints.join("\n"))
}

/// A frontend and a backend in each mode.
fn sample() -> Result<LoadBalancer> {
    let port = Port {
        id: "sample".parse()?,
        plug: Plug::LinuxBridge { bridge: None },
        mac: Mac([2, 0, 0, 0, 0, 1]),
        mtu: None,
        addresses: vec![Address { cidr: "192.0.2.10/24".parse()?, gateway: None, host_routes: Vec::new() }],
    };
    let mut lb = LoadBalancer::new("sample".parse()?, port);
    for (name, number, front, back) in [
        ("http", 80, ListenerProtocol::Http, PoolProtocol::Http),
        ("tcp", 81, ListenerProtocol::Tcp, PoolProtocol::Tcp),
    ] {
        let number = NonZeroU16::try_from(number)?;
        let mut pool = Pool::new(format!("{name}-pool").parse()?, back, Algorithm::RoundRobin);
        pool.members.push(Member::new(format!("{name}-member").parse()?, "192.0.2.21".parse()?, number));
        lb.listeners
            .push(Listener { default_pool: Some(pool.id.clone()), ..Listener::new(name.parse()?, front, number) });
        lb.pools.push(pool);
    }
    Ok(lb)
}
