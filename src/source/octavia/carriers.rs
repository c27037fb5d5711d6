//! Notices that this host has lost a link that carries tenants' traffic, while it still reaches the broker.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io::ErrorKind;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::{debug, error, info};

use crate::engine::Engine;
use crate::model::Plug;

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
/// Asking the switch costs more with every port.
const LOOKS_PER_SURVEY: usize = 30;

/// Keeps `fault` up to date.
pub async fn watch(engine: &Engine, plug: &Plug, fault: &Mutex<Option<String>>) -> Infallible {
    let Plug::OpenVswitch { bridge, .. } = plug else { return std::future::pending().await };
    let (mut groups, mut history) = (Vec::new(), History::default());
    loop {
        match engine.uplinks(bridge).await {
            Ok(found) => groups = found,
            Err(cause) => debug!("cannot find the uplinks: {cause:#}"),
        }
        for _ in 0..LOOKS_PER_SURVEY {
            let now = history.fault(&groups, has_carrier);
            match (std::mem::replace(&mut *fault.lock(), now.clone()), now) {
                (None, Some(cause)) => error!("{cause}; the provider will move this host's load balancers"),
                (Some(_), None) => info!("the uplinks have their carriers again"),
                _ => {}
            }
            sleep(BETWEEN_LOOKS).await;
        }
    }
}

/// `None` for a port of the switch that is no device of the kernel's.
fn has_carrier(device: &str) -> Option<bool> {
    match std::fs::read(format!("/sys/class/net/{device}/carrier")) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => None,
        // A device that is down cannot be read.
        read => Some(read.is_ok_and(|text| text.starts_with(b"1"))),
    }
}

/// The devices that have had a carrier. One that never has may be a spare with no cable.
#[derive(Default)]
struct History(BTreeSet<String>);

impl History {
    fn fault(&mut self, groups: &[Vec<String>], has_carrier: impl Fn(&str) -> Option<bool>) -> Option<String> {
        let (mut lost, mut is_any_up) = (Vec::new(), false);
        for group in groups {
            let known = group.iter().filter_map(|device| Some((device.clone(), has_carrier(device)?)));
            let (up, down): (Vec<_>, Vec<_>) = known.partition(|(_, is_up)| *is_up);
            lost.extend(down.into_iter().map(|(device, _)| device).filter(|_| up.is_empty()));
            is_any_up |= !up.is_empty();
            self.0.extend(up.into_iter().map(|(device, _)| device));
        }
        lost.retain(|device| !is_any_up || self.0.contains(device));
        (!lost.is_empty()).then(|| format!("the uplink {} has no carrier", lost.join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spare_uplink_or_half_a_bond_is_no_fault_unless_nothing_else_is_up() {
        let groups = [vec!["bond0", "bond1", "patch"], vec!["spare"], vec!["tunnels"]];
        let groups = groups.map(|group| group.into_iter().map(str::to_owned).collect());
        let fault = |history: &mut History, up: &[&str]| {
            history.fault(&groups, |device| (device != "patch").then(|| up.contains(&device))).unwrap_or_default()
        };
        let history = &mut History::default();
        assert_eq!(fault(history, &["bond0", "bond1", "tunnels"]), "");
        assert_eq!(fault(history, &["bond1", "tunnels"]), "");
        assert_eq!(fault(history, &["bond1"]), "the uplink tunnels has no carrier");
        assert_eq!(fault(&mut History::default(), &[]), "the uplink bond0, bond1, spare, tunnels has no carrier");
    }
}
