//! What is kept of the last snapshot that was acted on, and the report that follows from it. No I/O.

use serde::{Deserialize, Serialize};

use super::translate::Fields;
use super::wire::{Report, Share, Totals};
use crate::digest::sha256;
use crate::engine::View;
use crate::model::{Id, OperatingStatus, Refusal, Role};
use crate::store::{Durability, Versioned};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub version: u64,
    pub digest: String,
    /// Why it was refused as a whole.
    pub failure: Option<String>,
    /// Traffic that instances which have gone counted.
    pub inherited: Totals,
    /// Each object as it was last served. A new instance needs that of one which is now refused.
    #[serde(default)]
    pub accepted: Fields,
}

impl Versioned for Applied {
    // Without it the inventory differs, and the provider sends the snapshot again.
    const DURABILITY: Durability = Durability::Crash;
}

impl Applied {
    /// A new leader knows less than this host does, so nothing falls.
    pub fn inherit(&mut self, offered: &Totals) {
        let before = std::mem::replace(&mut self.inherited, offered.clone());
        for (listener, counters) in &mut self.inherited {
            *counters = counters.zip_totals(before.get(listener).copied().unwrap_or_default(), u64::max);
        }
    }

    pub fn accept(&mut self, offered: Fields, refusals: &[Refusal]) {
        let mut before = std::mem::replace(&mut self.accepted, offered);
        for Refusal { object, .. } in refusals {
            if self.accepted.remove(&object.id).is_some() {
                self.accepted.extend(before.remove_entry(&object.id));
            }
        }
    }

    pub fn share(&self, view: &View) -> Share {
        Share {
            own: view.listeners.iter().map(|(id, totals)| (id.clone(), *totals)).collect(),
            inherited: self.inherited.clone(),
        }
    }

    /// Without a view, the report of a removal.
    pub fn report(&self, host: &str, id: &Id, view: Option<&View>) -> Report {
        let refusals = || view.iter().flat_map(|view| &view.refusals);
        let stand_in =
            |Refusal { object, .. }: &Refusal| Some((object.id.clone(), self.accepted.get(&object.id)?.clone()));
        // Octavia's clients build a load balancer object by object, and wait for each to be ONLINE.
        let statuses = view.iter().flat_map(|view| view.statuses_with(OperatingStatus::Online));
        let of_peers = || view?.pair.as_ref()?.warnings().into_iter().reduce(|all, one| all + "; " + &one);
        let model = view.and_then(|view| view.model.as_ref());
        let mut report = Report {
            host: host.to_owned(),
            id: id.to_string(),
            version: self.version,
            digest: self.digest.clone(),
            mark: String::new(),
            is_removed: view.is_none() && self.failure.is_none(),
            failure: self.failure.clone(),
            role: view.map_or(Role::Fault, View::role),
            standing: model.map(|model| model.instance.standing).unwrap_or_default(),
            trouble: view.and_then(View::error).map(str::to_owned).or_else(of_peers),
            is_isolated: view.and_then(|view| view.pair.as_ref()).is_some_and(|pair| pair.is_isolated),
            operating: statuses.map(|(object, status)| (object.id, status)).collect(),
            refusals: refusals().map(|refusal| (refusal.object.id.clone(), refusal.reason.clone())).collect(),
            stand_ins: refusals().filter_map(stand_in).collect(),
            leftover_ports: view.iter().flat_map(|view| &view.leftover_ports).map(|port| port.id.clone()).collect(),
        };
        report.mark = hex::encode(&sha256(&serde_json::to_vec(&report).unwrap_or_default())[..8]);
        report
    }
}
