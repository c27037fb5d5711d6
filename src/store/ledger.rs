//! Traffic totals that never fall, made from counters that start over with each process.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Durability, Versioned};
use crate::model::{Counters, Id};
use crate::small_map::SmallMap;

/// What one meter has counted for one listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    /// Names one run of a counter, such as a haproxy process by its pid and start time.
    pub meter: String,
    pub listener: Id,
    pub counters: Counters,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    listeners: SmallMap<Id, Account>,
    /// What deleted listeners had counted.
    deleted: Counters,
    /// The last reading of the one meter that listeners share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shared_errors: Option<(String, u64)>,
}

impl Versioned for Ledger {
    // It is written on every poll that saw traffic.
    const DURABILITY: Durability = Durability::Crash;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Account {
    total: Counters,
    /// The last reading of each meter, the most recently read last.
    meters: Vec<(String, Counters)>,
}

/// A meter that misses a reading may only be slow, and would be counted twice if it were forgotten at once.
const SILENT_METERS_KEPT: usize = 8;

impl Ledger {
    /// Adds what each meter has counted since its last reading. Active connections are those of these readings.
    /// Says whether a total grew.
    pub fn record(&mut self, readings: Vec<Reading>) -> bool {
        let mut has_grown = false;
        let mut read = BTreeMap::<Id, usize>::new();
        self.listeners.values_mut().for_each(|account| account.total.active_connections = 0);
        for Reading { meter, listener, counters } in readings {
            *read.entry(listener.clone()).or_default() += 1;
            let account = self.listeners.get_or_default(listener);
            let place = account.meters.iter().position(|(name, _)| *name == meter);
            let last = place.map(|place| account.meters.remove(place).1).unwrap_or_default();
            // A counter that fell was cleared, and all that it shows is new.
            let growth = counters.zip_totals(last, |now, last| now.checked_sub(last).unwrap_or(now));
            has_grown |= Counters { active_connections: 0, ..growth } != Counters::default();
            account.total += growth;
            account.meters.reserve_exact(1);
            account.meters.push((meter, counters));
        }
        for (listener, count) in read {
            let meters = &mut self.listeners.get_or_default(listener).meters;
            meters.drain(..meters.len().saturating_sub(count + SILENT_METERS_KEPT));
        }
        has_grown
    }

    /// Gives a listener the errors that a meter of all listeners has counted since its last reading, and says
    /// whether there were any.
    pub fn record_shared(&mut self, Reading { meter, listener, counters }: Reading) -> bool {
        let now = counters.request_errors;
        let last = self.shared_errors.take().filter(|(name, _)| *name == meter).map_or(0, |(_, errors)| errors);
        let request_errors = now.checked_sub(last).unwrap_or(now);
        self.shared_errors = Some((meter, now));
        self.listeners.get_or_default(listener).total += Counters { request_errors, ..Counters::default() };
        request_errors > 0
    }

    /// Closes the accounts of all other listeners.
    pub fn retain(&mut self, listeners: &BTreeSet<&Id>) {
        for account in self.listeners.take_if(|id| !listeners.contains(id)) {
            self.deleted += Counters { active_connections: 0, ..account.total };
        }
    }

    pub fn grand_total(&self) -> Counters {
        let mut total = self.deleted;
        self.listeners.values().for_each(|account| total += account.total);
        total
    }

    pub fn total(&self, listener: &Id) -> Counters {
        self.listeners.get(listener).map(|account| account.total).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example::id;

    #[test]
    fn totals_sum_meters_and_outlast_exits_silences_and_resets() {
        let mut ledger = Ledger::default();
        let polls: &[(&[(&str, u64)], u64)] = &[
            (&[("old", 10)], 10),
            (&[("old", 12), ("new", 3)], 15),
            (&[("new", 4)], 16),
            (&[], 16),
            (&[("old", 13), ("new", 4)], 17),
            (&[("new", 1)], 18),
        ];
        for (meters, total) in polls {
            let reading = |&(meter, total_connections): &(&str, u64)| Reading {
                meter: meter.to_owned(),
                listener: id("http"),
                counters: Counters { total_connections, active_connections: 1, ..Default::default() },
            };
            ledger.record(meters.iter().map(reading).collect());
            let counters = ledger.total(&id("http"));
            assert_eq!((counters.total_connections, counters.active_connections), (*total, meters.len() as u64));
        }
        ledger.retain(&BTreeSet::new());
        assert_eq!(ledger.grand_total(), Counters { total_connections: 18, ..Default::default() });
    }
}
