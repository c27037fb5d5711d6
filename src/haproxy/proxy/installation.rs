//! What every load balancer's haproxy shares: the program, the templates, the users and systemd.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit};
use rustix::thread::sched_getaffinity;
use tokio::task::spawn_blocking;

use super::Rejected;
use super::files::CONFIG;
use crate::haproxy::capabilities::Capabilities;
use crate::haproxy::config::{self, Peering, Rendered, Renderer, Site};
use crate::haproxy::users::Users;
use crate::model::{self, Fault, LoadBalancer, Refusal};
use crate::settings::{self, ChildAction};
use crate::supervise::{self, Limits, OnDeath, Program};

/// Linux's default ceiling for a process whose limit is "unlimited".
const MOST_DESCRIPTORS: u64 = 1 << 20;

pub struct Installation {
    pub(super) settings: settings::Haproxy,
    pub(super) binary: PathBuf,
    pub(super) capabilities: Capabilities,
    pub(super) users: Users,
    pub(super) program: Arc<Program>,
    renderer: Renderer,
    /// Those that the agent may run on, and so haproxy too.
    cores: u16,
}

impl Installation {
    pub fn new(settings: &settings::Haproxy) -> Result<Arc<Self>> {
        let on_death = match settings.check_child_processes_action {
            _ if settings.check_child_processes_interval.is_zero() => OnDeath::OnlyReport,
            ChildAction::Exit => OnDeath::EndAgent,
            ChildAction::Respawn => OnDeath::Respawn,
        };
        let program = Arc::new(Program::new("haproxy", directory_of, on_death)?);
        let binary = supervise::find_program(&settings.binary).with_context(|| {
            format!("cannot find {}: install haproxy, or set `binary` in [haproxy]", settings.binary.display())
        })?;
        let capabilities = Capabilities::detect(&binary)?;
        let renderer = Renderer::new(settings, capabilities)?;
        renderer.check_overrides(&binary)?;
        let users = Users::new(settings)?;
        users.check_range()?;
        // It fails on a host with more cores than the set has room for.
        let cores = sched_getaffinity(None).ok().and_then(|set| set.count().try_into().ok()).unwrap_or(u16::MAX);
        Ok(Arc::new(Self { settings: settings.clone(), binary, capabilities, users, program, renderer, cores }))
    }

    pub fn unsupported(&self, lb: &LoadBalancer) -> Vec<Fault> {
        config::unsupported(lb, &self.capabilities)
    }

    pub(super) fn render(
        &self,
        lb: &LoadBalancer,
        peering: Option<&Peering>,
        directory: &Path,
        busy_listeners: BTreeSet<String>,
        busy_threads: u16,
    ) -> Result<Rendered> {
        let user = self.users.of(&lb.id)?;
        let max_descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(MOST_DESCRIPTORS);
        let site = Site {
            directory: directory.to_owned(),
            uid: user.uid,
            gid: user.gid,
            max_descriptors,
            carries_clients: true,
            has_lists: true,
            busy_listeners,
            busy_threads,
            cores: self.cores,
            peering: peering.cloned(),
        };
        self.renderer.render(lb, &site)
    }

    pub(super) fn most_threads(&self, lb: &LoadBalancer) -> Option<u16> {
        config::most_threads(lb, &self.settings, self.cores)
    }

    /// Those that were asked for.
    pub(super) fn limits(&self, lb: &LoadBalancer) -> Limits {
        Limits {
            memory_bytes: lb.tuning.memory_mib.map(|mib| u64::from(mib) << 20).or(self.settings.memory_limit),
            cpu_percent: self.settings.cpu_limit,
            tasks: self.settings.task_limit,
        }
    }

    pub(super) fn unenforced(&self, lb: &LoadBalancer) -> Option<String> {
        let is_asked = self.limits(lb) != Limits { memory_bytes: None, cpu_percent: None, tasks: None };
        (is_asked && !self.program.has_scopes()).then(|| "its limits on memory, CPU and tasks need systemd".to_owned())
    }

    /// The objects for which haproxy rejects this load balancer, each with haproxy's words. It works in `scratch`.
    pub async fn culprits(self: &Arc<Self>, lb: LoadBalancer, scratch: PathBuf) -> Result<Vec<Refusal>> {
        let this = self.clone();
        spawn_blocking(move || model::culprits(&lb, |part| this.complaint(part, &scratch))).await?
    }

    /// Why haproxy rejects this load balancer, if it does.
    pub async fn try_out(self: &Arc<Self>, lb: LoadBalancer, scratch: PathBuf) -> Result<Option<String>> {
        let this = self.clone();
        spawn_blocking(move || this.complaint(&lb, &scratch)).await?
    }

    fn complaint(&self, lb: &LoadBalancer, scratch: &Path) -> Result<Option<String>> {
        let checked = self.renderer.check(&self.binary, lb, scratch.join(config::names::TRIAL_DIRECTORY))?;
        Ok(checked.err().map(|alerts| Rejected(alerts).to_string()))
    }
}

/// Both this agent and the Python one run `haproxy -f DIRECTORY/haproxy.conf -p ...`.
fn directory_of(arguments: &[&OsStr]) -> Option<PathBuf> {
    let words = arguments.windows(3).find(|words| words[0] == "-f" && words[2] == "-p")?;
    let config = Path::new(words[1]);
    config.parent().filter(|_| config.is_absolute() && config.ends_with(CONFIG)).map(Path::to_owned)
}
