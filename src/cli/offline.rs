//! What `validate` and `render` assume about the host, with no agent to ask.

use std::path::PathBuf;

use anyhow::Result;

use crate::haproxy::capabilities::Capabilities;
use crate::haproxy::config;
use crate::settings::{Flags, Mode, Settings};
use crate::source::files::Loader;
use crate::supervise::find_program;

/// Where no haproxy is installed, as on a laptop or in a pipeline, files are held to this version.
const ASSUMED_HAPROXY: Capabilities = Capabilities::for_version(3, 0);

#[derive(clap::Args)]
pub struct HostArgs {
    /// The agent's configuration files, for its haproxy, templates and limits
    #[arg(long = "config-file", visible_alias = "config-dir", value_name = "PATH")]
    config: Vec<PathBuf>,
}

pub struct OfflineHost {
    pub settings: Settings,
    pub capabilities: Capabilities,
}

impl OfflineHost {
    pub fn new(args: &HostArgs) -> Result<Self> {
        let settings = Settings::load(&Flags { config: args.config.clone(), ..Flags::default() }, Mode::Standalone)?;
        Ok(Self::with_settings(settings))
    }

    pub fn with_settings(settings: Settings) -> Self {
        let installed = find_program(&settings.haproxy.binary).and_then(|binary| Capabilities::detect(&binary).ok());
        let capabilities = installed.unwrap_or(ASSUMED_HAPROXY);
        Self { settings, capabilities }
    }

    pub fn with_loader<T>(&self, act: impl FnOnce(&Loader) -> T) -> T {
        let unsupported = |model: &_| config::unsupported(model, &self.capabilities);
        act(&Loader {
            ovs_use_veth: self.settings.network.ovs_use_veth,
            host: &self.settings.agent.host,
            unsupported: &unsupported,
        })
    }
}
