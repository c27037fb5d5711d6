//! VRRP priorities. Pure.
//!
//! Nobody takes the VIPs from an instance that it can hear. But when a split heals, both sides have them, and the higher
//! priority wins. That should be the side that clients could reach: the one that took over, unless it was itself cut
//! off.

use crate::model::{Instance, MOST_INSTANCES, Role};

const HIGHEST: u8 = 254;
/// Gives each standby 8 ms ahead of the next at the default interval, so that only one takes over.
const STEP: u8 = 20;
const SETTLED: u8 = HIGHEST - STEP * MOST_INSTANCES as u8;
const UNOPPOSED: u8 = SETTLED - 5;
pub const ISOLATED: u8 = SETTLED - 10;
const RELUCTANT: u8 = SETTLED - 20;

/// Of an instance that has the VIPs, or is about to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenure {
    /// A peer may still think that it has them. The instance keeps a standby's priority, which needs no agent.
    Fresh,
    /// It heard no peer when it stood for election, perhaps because its host's uplink came late.
    Unopposed,
    /// It found itself alone on its network. It stays so until it has settled.
    Isolated,
    /// Every peer has accepted it.
    Settled,
}

impl Tenure {
    /// What an earlier agent knew.
    pub fn of(priority: Option<u8>) -> Self {
        match priority {
            Some(SETTLED) => Self::Settled,
            Some(UNOPPOSED) => Self::Unopposed,
            Some(ISOLATED) => Self::Isolated,
            _ => Self::Fresh,
        }
    }
}

pub fn priority(instance: &Instance, role: Role, tenure: Tenure, is_reluctant: bool) -> u8 {
    let own = instance.address_among_peers();
    let ahead = instance.peers.iter().filter(|peer| Some(peer.address) < own).count().min(MOST_INSTANCES - 1);
    match (role, tenure) {
        (Role::Active, Tenure::Settled) => SETTLED,
        (Role::Standby | Role::Fault, _) if is_reluctant => RELUCTANT,
        (_, Tenure::Isolated) => ISOLATED,
        (_, Tenure::Unopposed) => UNOPPOSED,
        _ => HIGHEST - STEP * ahead as u8,
    }
}
