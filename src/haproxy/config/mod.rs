//! A load balancer as haproxy's configuration.
//!
//! Each section has a view, built here, and a template in `templates/` that lays it out. A view holds only finished
//! words: tenant text has been through `quote` before a template, ours or an operator's, can see it.

mod attachments;
mod backend;
mod barring;
mod batches;
mod capacity;
mod cidrs;
mod ciphers;
mod frontend;
mod global;
mod hello;
mod layer7;
pub mod names;
mod peers;
mod quote;
mod readings;
mod regex;
mod rules;
mod servers;
mod spelling;
pub mod table;
mod templates;
#[cfg(test)]
mod tests;
mod threads;
mod tls;
mod trial;
mod unsupported;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use minijinja::value::{Serde, Value};
use minijinja::{Environment, context};

use self::attachments::Attachments;
use self::backend::BackendView;
use self::capacity::Capacity;
use self::frontend::FrontendView;
use self::global::GlobalView;
use self::templates::Leeway;
use super::capabilities::Capabilities;
use crate::model::{Limit, LoadBalancer, excesses};
use crate::settings;

pub use self::attachments::fingerprint;
pub use self::capacity::growth;
pub use self::peers::{NOTE_LIFE, PEERS_PORT, Peering, peer_name};
pub use self::threads::{grown_threads, most_threads, sets_threads};
pub use self::trial::alerts;
pub use self::unsupported::unsupported;

/// A new process or server begins its first check within this time. It is also how long the agent has to switch on the
/// check of a server that it has added.
pub const CHECK_SPREAD: Duration = Duration::from_millis(20);

/// Where and as whom one load balancer's haproxy runs.
#[derive(Clone, Debug)]
pub struct Site {
    pub directory: PathBuf,
    pub uid: u32,
    pub gid: u32,
    /// The hard limit on open files that haproxy inherits.
    pub max_descriptors: u64,
    /// Whether each pool with a stick table has a map in `names::STICKY_DIR`, for haproxy to load.
    pub carries_clients: bool,
    /// Whether `allowed_cidrs` and plain policies go into files. Otherwise the configuration spells them out.
    pub has_lists: bool,
    /// The listeners with no limit that have their full size.
    pub busy_listeners: BTreeSet<String>,
    /// The threads that its load has called for, and the cores that they may run on.
    pub busy_threads: u16,
    pub cores: u16,
    pub peering: Option<Peering>,
}

impl Site {
    /// For a configuration that is only checked or shown.
    pub fn imaginary(directory: PathBuf) -> Site {
        let (uid, gid, max_descriptors) = (65534, 65534, 1 << 20);
        Site {
            directory,
            uid,
            gid,
            max_descriptors,
            carries_clients: true,
            has_lists: true,
            busy_listeners: BTreeSet::new(),
            busy_threads: 1,
            cores: 1,
            peering: None,
        }
    }
}

pub struct Rendered {
    pub config: String,
    /// The files that it names, by their paths, private keys included. A name changes whenever the content does.
    pub files: BTreeMap<String, Vec<u8>>,
    /// Where the result falls short of the model.
    pub warnings: Vec<String>,
}

pub struct Renderer {
    settings: settings::Haproxy,
    capabilities: Capabilities,
    templates: Environment<'static>,
    leeway: Leeway,
}

impl Renderer {
    pub fn new(settings: &settings::Haproxy, capabilities: Capabilities) -> Result<Renderer> {
        let templates = templates::load(settings.template_dir.as_deref())?;
        let leeway = Leeway::of(&templates);
        Ok(Renderer { settings: settings.clone(), capabilities, templates, leeway })
    }

    /// The model must be free of `model::faults` and of what `unsupported` finds.
    pub fn render(&self, lb: &LoadBalancer, site: &Site) -> Result<Rendered> {
        // A model that a release with no limits recorded comes here unchecked, whenever haproxy needs a repair.
        let is_haproxys = |limit: &Limit| matches!(limit, Limit::Servers | Limit::Sockets);
        if let Some(limit) = excesses(lb, self.capabilities.timeouts_per_request()).find(is_haproxys) {
            bail!(limit);
        }
        let directory = site.directory.to_str().context("the state directory's name is not UTF-8")?;
        let mut files = Attachments::default();
        let mut warnings = Vec::new();

        let backends = names::backends(lb, &self.capabilities);
        let routes = names::routes(&backends);
        let capacity = Capacity::new(lb, &backends, site, self.settings.max_connections.into(), &mut warnings);
        let frontend = |listener| FrontendView::new(lb, listener, &routes, &capacity, site, self.leeway, &mut files);
        let listeners: Vec<_> = names::frontends(lb).map(frontend).collect();
        let shares_cookies = names::shares_cookies(&backends);
        let backend = |backend| {
            BackendView::new(lb, backend, shares_cookies, site, &self.capabilities, &mut files, &mut warnings)
        };
        let pools: Vec<_> = backends.iter().map(backend).collect();
        let global = GlobalView::new(lb, &backends, self, site, directory, &capacity);

        let global = Value::from(Serde(global));
        let load_balancer = context! { id => &*lb.id };
        let section = |template, listener: Value, pool: Value| {
            let (global, load_balancer) = (global.clone(), load_balancer.clone());
            self.templates.get_template(template)?.render(context! { global, load_balancer, listener, pool })
        };
        let mut config = section("global.j2", Value::UNDEFINED, Value::UNDEFINED)?;
        config += &section("defaults.j2", Value::UNDEFINED, Value::UNDEFINED)?;
        if site.peering.is_some() {
            config += &section("peers.j2", Value::UNDEFINED, Value::UNDEFINED)?;
        }
        for listener in listeners {
            config += &section("frontend.j2", Serde(listener).into(), Value::UNDEFINED)?;
        }
        for pool in pools {
            config += &section("backend.j2", Value::UNDEFINED, Serde(pool).into())?;
        }
        Ok(Rendered { config, files: files.contents, warnings })
    }
}
