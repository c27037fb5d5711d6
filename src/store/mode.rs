//! Which mode a state directory belongs to. Another mode's source would list none of its load balancers.

use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::directory::claimed_in;
use super::{RECORD, Record, StateDirectory, Versioned, load_or_default, save};
use crate::model::Id;

const FILE: &str = "agent.json";

#[derive(Default, Serialize, Deserialize)]
struct Marker {
    mode: Option<String>,
}

impl Versioned for Marker {}

/// Fails if the directory is another mode's.
pub fn check_mode(root: &Path, mode: &str) -> Result<()> {
    match recorded(root).or_else(|| apparent(root).map(str::to_owned)) {
        Some(other) if other != mode => bail!(
            "{} holds the state of the {other} mode, which the {mode} mode must not touch: \
             give each mode a directory of its own, with --state-dir or [haproxy] loadbalancer_state_path",
            root.display()
        ),
        _ => Ok(()),
    }
}

impl StateDirectory {
    /// Locks it again if it has gone. Fails if it is another mode's. A full disk does not keep the agent from serving.
    pub fn occupy(&self, mode: &str) -> Result<()> {
        self.lock_again()?;
        check_mode(self.root(), mode)?;
        if recorded(self.root()).is_none() {
            let marker = Marker { mode: Some(mode.to_owned()) };
            save(&self.root().join(FILE), &marker).unwrap_or_else(|cause| tracing::warn!("{cause:#}"));
        }
        Ok(())
    }
}

fn recorded(root: &Path) -> Option<String> {
    load_or_default::<Marker>(&root.join(FILE)).mode
}

/// What the load balancers of a directory without a marker show, such as the Python agent's.
fn apparent(root: &Path) -> Option<&'static str> {
    let ids = claimed_in(root).ok()?;
    let file = |id: &Id, name| root.join("v2").join(&**id).join(name);
    // OpenStack's objects have UUIDs for ids, and the ports of files never do.
    let is_uuid = |id: &Id| uuid::Uuid::try_parse(id).is_ok();
    let is_from_a_file = |id: &Id| {
        let model = load_or_default::<Record>(&file(id, RECORD)).model;
        model.is_some_and(|model| !is_uuid(&model.instance.vip_port.id))
    };
    let is_pythons = |id: &Id| is_uuid(id) && file(id, "haproxy.conf").exists() && !file(id, RECORD).exists();
    if ids.iter().any(|id| file(id, "octavia.json").exists()) {
        Some("octavia")
    } else if ids.iter().any(is_from_a_file) {
        Some("standalone")
    } else {
        ids.iter().any(|id| root.join("neutron.json").exists() || is_pythons(id)).then_some("neutron")
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const LB: &str = "v2/2e34698c-5f0b-4c5e-9d0a-0123456789ab";

    /// The modes that may use a directory with these files of format 1, each given with its place there.
    fn admitted(files: &[(&str, &str)]) -> Vec<&'static str> {
        let root = tempfile::tempdir().unwrap();
        for (fixture, place) in files {
            let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/state/format-1").join(fixture);
            let directory = root.path().join(place);
            fs::create_dir_all(&directory).unwrap();
            fs::copy(&fixture, directory.join(fixture.file_name().unwrap())).unwrap();
        }
        ["neutron", "octavia", "standalone"].into_iter().filter(|mode| check_mode(root.path(), mode).is_ok()).collect()
    }

    #[test]
    fn a_directory_is_known_by_its_marker_or_else_by_its_load_balancers() {
        assert_eq!(admitted(&[("agent.json", "")]), ["octavia"]);
        assert_eq!(admitted(&[("running/web/record.json", "v2/web")]), ["standalone"]);
        assert_eq!(admitted(&[("running/web/haproxy.conf", LB)]), ["neutron"]);
        assert_eq!(admitted(&[("neutron.json", ""), ("ledger.json", LB)]), ["neutron"]);
        assert_eq!(admitted(&[("neutron.json", ""), ("octavia.json", LB)]), ["octavia"]);
        assert_eq!(admitted(&[("neutron.json", "")]).len(), 3);
    }
}
