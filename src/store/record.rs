//! What this host last served for one load balancer.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Versioned;
use crate::model::{Id, LoadBalancer, Method, Port, Refusal};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The last good model. `None` until the first build has finished.
    pub model: Option<Arc<LoadBalancer>>,
    pub refusals: Vec<Refusal>,
    /// Ports that an unfinished change may have plugged, so that a delete finds them.
    pub tentative_ports: Vec<Port>,
    /// Members that the agent's own probes found dead.
    pub probed_down: Vec<Id>,
    pub last_change: Option<Change>,
}

impl Versioned for Record {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// Seconds since the epoch.
    pub at: i64,
    pub summary: String,
    pub method: Method,
    /// Why it needed a reload.
    pub reason: Option<String>,
    pub milliseconds: f64,
}
