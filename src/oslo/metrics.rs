//! Figures about the broker and the calls through it. A process has one transport, so they are global.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::State;

type Method = [(&'static str, &'static str); 1];

static CONNECTED: LazyLock<Gauge> = LazyLock::new(Gauge::default);
static BLOCKED: LazyLock<Gauge> = LazyLock::new(Gauge::default);
static CONNECTIONS: LazyLock<Counter> = LazyLock::new(Counter::default);
static FAILURES: LazyLock<Family<Method, Counter>> = LazyLock::new(Family::default);
static DURATIONS: LazyLock<Family<Method, Histogram>> =
    LazyLock::new(|| Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.005, 2.0, 15))));

pub fn register(registry: &mut Registry) {
    registry.register("broker_connected", "Whether the agent is connected to a broker", CONNECTED.clone());
    registry.register("broker_blocked", "Whether the broker has stopped accepting messages", BLOCKED.clone());
    registry.register("broker_connections", "Connections made to a broker", CONNECTIONS.clone());
    registry.register("rpc_duration_seconds", "Time from a call to its answer or failure", DURATIONS.clone());
    registry.register("rpc_failures", "Calls that failed or timed out", FAILURES.clone());
}

/// Whether messages can be sent.
pub fn is_connected() -> bool {
    CONNECTED.get() == 1 && BLOCKED.get() == 0
}

pub(super) fn record_state(state: &State) {
    CONNECTED.set(matches!(state, State::Up(_) | State::Blocked(_)).into());
    BLOCKED.set(matches!(state, State::Blocked(_)).into());
}

pub(super) fn record_connection() {
    CONNECTIONS.inc();
}

pub(super) fn record_call(method: &'static str, took: Duration, succeeded: bool) {
    DURATIONS.get_or_create(&[("method", method)]).observe(took.as_secs_f64());
    FAILURES.get_or_create(&[("method", method)]).inc_by((!succeeded).into());
}
