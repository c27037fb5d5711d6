//! A load balancer as haproxy's configuration.
//!
//! Each section has a view, built here, and a template in `templates/` that lays it out. A view holds only finished
//! words: tenant text has been through `quote` before a template, ours or an operator's, can see it.

mod backend;
mod ciphers;
mod frontend;
mod global;
mod layer7;
pub mod names;
mod quote;
mod regex;
mod servers;
mod templates;
#[cfg(test)]
mod tests;
mod tls;
mod trial;
mod unsupported;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use minijinja::value::{Serde, Value};
use minijinja::{Environment, context};

use self::backend::BackendView;
use self::frontend::FrontendView;
use self::global::GlobalView;
use self::tls::TlsFiles;
use super::capabilities::Capabilities;
use crate::model::LoadBalancer;
use crate::settings;

pub use self::trial::alerts;
pub use self::unsupported::unsupported;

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
}

pub struct Rendered {
    pub config: String,
    /// What belongs in `names::TLS_DIRECTORY`, private keys included. A name changes whenever the content does.
    pub files: BTreeMap<String, Vec<u8>>,
    /// Where the result falls short of the model.
    pub warnings: Vec<String>,
}

pub struct Renderer {
    settings: settings::Haproxy,
    capabilities: Capabilities,
    templates: Environment<'static>,
}

impl Renderer {
    pub fn new(settings: &settings::Haproxy, capabilities: Capabilities) -> Result<Renderer> {
        let templates = templates::load(settings.template_dir.as_deref())?;
        Ok(Renderer { settings: settings.clone(), capabilities, templates })
    }

    /// The model must be free of `model::faults` and of what `unsupported` finds.
    pub fn render(&self, lb: &LoadBalancer, site: &Site) -> Result<Rendered> {
        let directory = site.directory.to_str().context("the state directory's name is not UTF-8")?;
        let mut files = TlsFiles { directory, contents: BTreeMap::new() };
        let mut warnings = Vec::new();

        let backends = names::backends(lb);
        let routes = names::routes(&backends);
        let listeners: Vec<_> =
            names::frontends(lb).map(|listener| FrontendView::new(lb, listener, &routes, &mut files)).collect();
        let pools: Vec<_> =
            backends.iter().map(|backend| BackendView::new(lb, backend, site, &mut files, &mut warnings)).collect();
        let global = GlobalView::new(lb, &backends, self, site, directory, &mut warnings);

        let global = Value::from(Serde(global));
        let load_balancer = context! { id => &*lb.id };
        let section = |template, listener: Value, pool: Value| {
            let (global, load_balancer) = (global.clone(), load_balancer.clone());
            self.templates.get_template(template)?.render(context! { global, load_balancer, listener, pool })
        };
        let mut config = section("global.j2", Value::UNDEFINED, Value::UNDEFINED)?;
        config += &section("defaults.j2", Value::UNDEFINED, Value::UNDEFINED)?;
        for listener in listeners {
            config += &section("frontend.j2", Serde(listener).into(), Value::UNDEFINED)?;
        }
        for pool in pools {
            config += &section("backend.j2", Value::UNDEFINED, Serde(pool).into())?;
        }
        Ok(Rendered { config, files: files.contents, warnings })
    }
}
