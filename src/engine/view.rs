//! What the engine shows of a load balancer.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::{self, Counters, Id, LoadBalancer, MemberHealth, Method, Refusal, Statuses};
use crate::store::Change;

#[derive(Clone, Debug)]
pub struct View {
    pub id: Id,
    /// The last good model. `None` before the first, and for what the Python agent left.
    pub model: Option<Arc<LoadBalancer>>,
    /// The objects of the source's last draft that are not served as written.
    pub refusals: Vec<Refusal>,
    /// Whether its namespace exists. After a reboot it does not, until the source applies a model.
    pub is_built: bool,
    pub haproxy_serves: bool,
    /// Why the last change failed, or why haproxy does not run.
    pub host_error: Option<String>,
    /// What the source gave to `Engine::set_error`.
    pub source_error: Option<String>,
    /// What the source gave to `Engine::set_revision`.
    pub revision: Option<String>,
    /// What the source gave to `Engine::set_warning`.
    pub warning: Option<String>,
    pub members: BTreeMap<Id, MemberHealth>,
    /// Totals by listener. They never fall.
    pub listeners: BTreeMap<Id, Counters>,
    /// The sum of all listeners, deleted ones included.
    pub total: Counters,
    pub last_change: Option<Change>,
}

impl View {
    pub fn error(&self) -> Option<&str> {
        self.source_error.as_deref().or(self.host_error.as_deref())
    }

    /// The operating status of each object of the model.
    pub fn statuses(&self) -> Statuses {
        self.model.as_ref().map(|lb| model::roll_up(lb, &self.members, self.haproxy_serves)).unwrap_or_default()
    }
}

/// What a change would do.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The differences between the models, then the steps on the network.
    pub steps: Vec<String>,
    pub method: Method,
    /// Why it needs a reload.
    pub reason: Option<String>,
}
