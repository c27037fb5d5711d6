//! What the engine shows of a load balancer.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{
    self, Carriers, Counters, Id, LoadBalancer, MemberHealth, Method, Model, OperatingStatus, Port, Refusal, Statuses,
};
use crate::store::{Change, HealthChange};

#[derive(Clone, Debug)]
pub struct View {
    pub id: Id,
    /// The last good model. `None` before the first, and for what the Python agent left.
    pub model: Option<Arc<Model>>,
    /// The objects of the source's last draft that are not served as written.
    pub refusals: Vec<Refusal>,
    pub carriers: Carriers,
    /// Why the last change failed, why haproxy does not run, or what is wrong with the network.
    pub host_error: Option<String>,
    /// Where this host falls short of the model, although it serves.
    pub host_warnings: Vec<String>,
    pub remarks: Remarks,
    /// Ports as earlier models had them, which stay until the connections that may use them have ended.
    pub leftover_ports: Vec<Port>,
    pub members: BTreeMap<Id, MemberHealth>,
    pub health_changes: BTreeMap<Id, HealthChange>,
    /// Totals by listener. They never fall.
    pub listeners: BTreeMap<Id, Counters>,
    /// The sum of all listeners, deleted ones included.
    pub total: Counters,
    pub last_change: Option<Change>,
}

/// What the source has to say about a load balancer.
#[derive(Clone, Debug, Default)]
pub struct Remarks {
    /// Why it is not as it should be, such as a broken file. This lists the id even if nothing was ever built.
    pub error: Option<String>,
    /// Something that an operator should know although it serves.
    pub warning: Option<String>,
    /// Which version of its input the source worked from.
    pub revision: Option<String>,
}

impl View {
    /// Whether its namespace exists. After a reboot it does not, until the source applies a model.
    pub fn is_built(&self) -> bool {
        self.carriers.is_built
    }

    pub fn load_balancer(&self) -> Option<&LoadBalancer> {
        self.model.as_deref().map(|model| &model.load_balancer)
    }

    pub fn error(&self) -> Option<&str> {
        self.remarks.error.as_deref().or(self.host_error.as_deref())
    }

    /// The operating status of each object of the model.
    pub fn statuses(&self) -> Statuses {
        self.statuses_with(OperatingStatus::Error)
    }

    /// The same, with another status for a listener with no pool and a pool with no member.
    pub fn statuses_with(&self, if_empty: OperatingStatus) -> Statuses {
        self.load_balancer().map(|lb| model::roll_up(lb, &self.members, &self.carriers, if_empty)).unwrap_or_default()
    }
}

/// What a change would do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The differences between the models, then the steps on the network.
    pub steps: Vec<String>,
    pub method: Method,
    /// Why it needs a reload.
    pub reason: Option<String>,
}
