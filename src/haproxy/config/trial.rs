//! Has haproxy check a configuration without running it.

use std::fs::{self, DirBuilder};
use std::num::NonZeroU16;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, anyhow, bail};
use uuid::Uuid;

use super::{Rendered, Renderer, Site, names};
use crate::model::{Address, Algorithm, Listener, ListenerProtocol, LoadBalancer, Member, Pool, PoolProtocol};
use crate::store::remove_tree;

impl Renderer {
    /// Tries an operator's templates, if there are any, before a tenant's change can fail on them.
    pub fn check_overrides(&self, haproxy: &Path) -> Result<()> {
        let Some(directory) = &self.settings.template_dir else { return Ok(()) };
        self.try_on(haproxy, &sample()?)
            .map(drop)
            .with_context(|| format!("cannot use the templates in {}", directory.display()))
    }

    pub(super) fn try_on(&self, haproxy: &Path, lb: &LoadBalancer) -> Result<String> {
        let directory = std::env::temp_dir().join(format!("lbaas-{}", Uuid::new_v4().simple()));
        self.check(haproxy, lb, directory)?.map_err(|alerts| anyhow!("haproxy refuses the result: {alerts}"))
    }

    /// Gives haproxy's warnings about a configuration that it accepts, or its alerts about one that it rejects. The
    /// files are made in `directory`, which is removed before and after.
    pub fn check(&self, haproxy: &Path, lb: &LoadBalancer, directory: PathBuf) -> Result<Result<String, String>> {
        remove_tree(&directory)?;
        let site = Site::imaginary(directory);
        let rendered = self.render(lb, &site)?;
        let created = DirBuilder::new().mode(0o700).create(&site.directory);
        created.with_context(|| format!("cannot create {}", site.directory.display()))?;
        let output = run_check(haproxy, &site.directory, lb, &rendered);
        remove_tree(&site.directory)?;
        let Output { status, stderr, .. } = output?;
        // The same fault must give the same words each time.
        let printed = String::from_utf8_lossy(&stderr).replace(&format!("{}/", site.directory.display()), "");
        match status.code() {
            // 2: it is valid, but has no listener.
            Some(0 | 2) => {
                Ok(Ok(printed.lines().filter(|line| !line.starts_with("[NOTICE]")).collect::<Vec<_>>().join("\n")))
            }
            Some(1) => Ok(Err(alerts(&printed).unwrap_or(printed))),
            _ => bail!("haproxy did not finish checking a configuration: {status}"),
        }
    }
}

fn run_check(haproxy: &Path, directory: &Path, lb: &LoadBalancer, rendered: &Rendered) -> Result<Output> {
    fs::write(directory.join("haproxy.conf"), &rendered.config)?;
    fs::write(directory.join(names::STATE_FILE), "1\n")?;
    for name in [names::TLS_DIRECTORY, names::LIST_DIRECTORY, names::STICKY_DIR] {
        fs::create_dir(directory.join(name))?;
    }
    rendered.files.iter().try_for_each(|(path, content)| fs::write(directory.join(path), content))?;
    lb.pools.iter().try_for_each(|pool| fs::write(directory.join(names::sticky_map(&pool.id)), ""))?;

    let output =
        Command::new(haproxy).args(["-c", "-f", "haproxy.conf"]).current_dir(directory).stdin(Stdio::null()).output();
    output.with_context(|| format!("cannot run {}", haproxy.display()))
}

/// haproxy's alerts on one line, without their prefixes.
pub fn alerts(output: &str) -> Option<String> {
    let alerts = output.lines().filter(|line| line.starts_with("[ALERT]"));
    let alerts =
        alerts.map(|line| line.split_once(") : ").map_or(line, |(_, text)| text).trim_start_matches("config : "));
    let summaries = ["Error(s) found in", "Fatal errors found"];
    let causes: Vec<_> =
        alerts.filter(|text| !summaries.iter().any(|summary| text.starts_with(summary))).take(3).collect();
    (!causes.is_empty()).then(|| causes.join(" "))
}

/// A frontend and a backend in each mode.
fn sample() -> Result<LoadBalancer> {
    let vip = Address { cidr: "192.0.2.10/24".parse()?, gateway: None, host_routes: Vec::new() };
    let mut lb = LoadBalancer::new("sample".parse()?, vec![vip]);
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
