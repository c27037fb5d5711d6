//! Counts of the engine's own work.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::model::Method;

pub struct Metrics {
    pub pass_duration: Histogram,
    changes: Family<[(&'static str, &'static str); 1], Counter>,
    pub failures: Counter,
    pub respawns: Counter,
    pub repairs: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self {
            pass_duration: Histogram::new(exponential_buckets(0.001, 3.0, 11)),
            changes: Family::default(),
            failures: Counter::default(),
            respawns: Counter::default(),
            repairs: Counter::default(),
        };
        // A series that appears only with its first event has no rate at that event.
        for method in Method::ALL.iter().filter(|method| **method != Method::Unchanged) {
            metrics.changes(*method);
        }
        metrics
    }
}

impl Metrics {
    pub fn changes(&self, method: Method) -> Counter {
        self.changes.get_or_create(&[("method", method.as_str())]).clone()
    }

    pub fn register(&self, registry: &mut Registry) {
        let help = "Time for one pass over a load balancer, calls to the server included";
        registry.register("pass_duration_seconds", help, self.pass_duration.clone());
        registry.register("changes", "Changes applied, by how they took effect", self.changes.clone());
        registry.register("change_failures", "Changes that failed or were refused whole", self.failures.clone());
        registry.register("respawns", "Times that a dead or hung haproxy was started again", self.respawns.clone());
        registry.register("repairs", "Times that drift in a network was put right", self.repairs.clone());
    }
}
