//! What every load balancer's haproxy shares: the program, the templates, the users and systemd.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::files::CONFIG;
use super::users::Users;
use crate::haproxy::capabilities::Capabilities;
use crate::haproxy::config::{self, RenderOptions, Rendered, Renderer, Site};
use crate::model::{Fault, LoadBalancer};
use crate::settings;
use crate::supervise::{self, Limits, Sighting, Systemd};

/// Linux's default ceiling for a process whose limit is "unlimited".
const MOST_DESCRIPTORS: u64 = 1 << 20;

pub struct ProxyHost {
    pub(super) settings: settings::Haproxy,
    pub(super) binary: PathBuf,
    pub(super) capabilities: Capabilities,
    pub(super) users: Users,
    pub(super) systemd: Option<Systemd>,
    renderer: Renderer,
    /// What ran when the agent started, by directory, until it is adopted.
    found: Mutex<BTreeMap<PathBuf, Vec<Sighting>>>,
}

impl ProxyHost {
    pub fn new(settings: &settings::Haproxy) -> Result<Arc<Self>> {
        supervise::close_inherited_descriptors_on_exec().context("cannot list the agent's descriptors")?;
        let binary = supervise::find_program(&settings.binary).with_context(|| {
            format!("cannot find {}: install haproxy, or set `binary` in [haproxy]", settings.binary.display())
        })?;
        let capabilities = Capabilities::detect(&binary)?;
        let renderer = Renderer::new(RenderOptions::from_settings(settings, capabilities))?;
        renderer.check_overrides(&binary)?;
        Ok(Arc::new(Self {
            settings: settings.clone(),
            binary,
            capabilities,
            users: Users::new(settings)?,
            systemd: Systemd::detect(),
            renderer,
            found: Mutex::new(find_haproxies()?),
        }))
    }

    pub fn unsupported(&self, lb: &LoadBalancer) -> Vec<Fault> {
        config::unsupported(lb, &self.capabilities)
    }

    pub(super) fn render(&self, lb: &LoadBalancer, directory: &Path) -> Result<Rendered> {
        let user = self.users.of(&lb.id)?;
        let max_descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(MOST_DESCRIPTORS);
        let site = Site {
            directory: directory.to_owned(),
            uid: user.uid,
            gid: user.gid,
            max_descriptors,
            carries_clients: true,
        };
        self.renderer.render(lb, &site)
    }

    pub(super) fn limits(&self, lb: &LoadBalancer) -> Limits {
        Limits {
            memory_bytes: lb.tuning.memory_mib.map(|mib| u64::from(mib) << 20).or(self.settings.memory_limit),
            cpu_percent: self.settings.cpu_limit,
            tasks: self.settings.task_limit,
        }
    }

    /// The processes that ran from this directory when the agent started, oldest first.
    pub(super) fn take_found(&self, directory: &Path) -> Vec<Sighting> {
        self.found.lock().remove(&canonical(directory)).unwrap_or_default()
    }
}

/// The processes that run from this directory now, oldest first. It looks at every process on the host.
pub(super) fn find_again(directory: &Path) -> Result<Vec<Sighting>> {
    Ok(find_haproxies()?.remove(&canonical(directory)).unwrap_or_default())
}

/// Both this agent and the Python one run `haproxy -f DIRECTORY/haproxy.conf -p ...`. Going by that rather than by
/// pid files finds draining processes too, and one whose agent was killed before it learnt the pid.
fn find_haproxies() -> Result<BTreeMap<PathBuf, Vec<Sighting>>> {
    let directory_of = |arguments: &[&OsStr]| {
        let words = arguments.windows(3).find(|words| words[0] == "-f" && words[2] == "-p")?;
        let config = Path::new(words[1]);
        (config.is_absolute() && config.ends_with(CONFIG)).then(|| config.parent().map(canonical))?
    };
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for (directory, sighting) in supervise::census(directory_of).context("cannot list processes")? {
        found.entry(directory).or_default().push(sighting);
    }
    Ok(found)
}

fn canonical(directory: &Path) -> PathBuf {
    directory.canonicalize().unwrap_or_else(|_| directory.to_owned())
}
