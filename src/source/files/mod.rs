//! The standalone source: one load balancer for each file in a directory.
//!
//! `load` reads a file into the types of `format` and the spec, and `convert` makes the model of them.
//! `directory` decides when to read, from what `watch` sees, and `reach` keeps its waits from the runtime.

mod claims;
mod clashes;
mod convert;
mod cut;
mod directory;
mod follower;
mod format;
mod homes;
mod instances;
mod load;
mod membership;
mod missing;
mod ports;
mod reach;
mod redirect;
mod refused;
mod subnet;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use self::claims::Claims;
pub use self::convert::Loader;
pub use self::follower::run;
pub use self::format::SCHEMA;
pub use self::membership::is_for;
pub use self::refused::Refused;
use super::spec::Problem;
use crate::engine::{Engine, Plan};
use crate::model::{Model, Plug, setbacks, x509};

/// Checks a file, or the files of a directory each by itself and against each other.
pub fn check(loader: &Loader, path: &Path) -> Vec<Result<Model, Refused>> {
    if !path.is_dir() {
        return vec![loader.load(path)];
    }
    let names = match load::list(path) {
        Ok(names) => names,
        Err(error) => {
            let problem = Problem::new(format!("cannot read the directory: {error}"), "check its permissions");
            return vec![Err(Refused::new(path, [problem]))];
        }
    };
    let mut by_stem: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for file in names.iter().map(|name| path.join(name)) {
        by_stem.entry(file.file_stem().map(ToOwned::to_owned)).or_default().push(file);
    }
    let mut claims = Claims::default();
    let check_one = |files: &Vec<PathBuf>| {
        let file = load::only_file(files)?;
        let model = loader.load(file)?;
        claims.claim(&model).map(|()| model).map_err(|problem| Refused::new(file, [problem]))
    };
    by_stem.values().map(check_one).collect()
}

/// What saving the file that gave `model` would do. Whoever read the file may not have known the agent's settings.
pub async fn plan(engine: &Engine, mut model: Model, host: &str, ovs_use_veth: bool) -> Result<Plan> {
    if !membership::is_for(&model, host) {
        let Problem { cause, remedy, .. } = membership::parting(&model, host).problem;
        bail!("{cause}; {remedy}");
    }
    for port in model.instance.ports_mut() {
        if let Plug::OpenVswitch { veth, .. } = &mut port.plug {
            *veth = ovs_use_veth;
        }
    }
    if let Err(Problem { cause, remedy, .. }) = Claims::of(engine).claim(&model) {
        bail!("{cause}; {remedy}");
    }
    let (view, now) = (engine.view(&model.load_balancer.id), x509::now());
    let served = view.as_ref().and_then(|view| view.load_balancer());
    if let Some(fault) = setbacks(&model.load_balancer, served, now).first() {
        bail!("{}: {fault}", fault.object);
    }
    engine.plan(&ports::with_served_ids(membership::with_former_peers(model, view.as_deref()), engine)).await
}
