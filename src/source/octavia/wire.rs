//! The messages between a host and the provider, which are all casts. `tests/fixtures/octavia` has examples.

use std::collections::BTreeMap;

use anyhow::ensure;
use serde::{Deserialize, Serialize};

use super::sealing::Sealed;
use crate::model::{Address, Counters, Id, Label, Mac, OperatingStatus, Peer, Role, Standing, Tuning};
use crate::oslo::Target;

pub const CONTROLLERS: Target = Target { topic: "haproxy_ns_controllers", version: "1.0" };
pub const HOSTS: &str = "haproxy_ns_hosts";
/// The snapshot format that this release reads.
pub const FORMAT: u32 = 3;

/// Traffic by listener.
pub type Totals = BTreeMap<Id, Counters>;

#[derive(Serialize)]
pub struct Heartbeat<'a> {
    pub host: &'a str,
    pub clock: u64,
    pub key: &'a str,
    /// [`FORMAT`], so that the provider moves nothing here that this host could not read.
    pub format: u32,
    pub version: &'a str,
    pub zone: &'a str,
    pub capacity: Option<u32>,
    pub is_draining: bool,
    pub is_stopping: bool,
    /// The highest that it has seen, which a new leader must pass.
    pub term: u64,
    /// Why traffic may not reach this host.
    pub fault: Option<&'a str>,
}

#[derive(Serialize)]
pub struct Report {
    pub host: String,
    pub id: String,
    pub version: u64,
    pub digest: String,
    /// A hash of the other fields, which stands for them in the inventory.
    pub mark: String,
    pub is_removed: bool,
    pub failure: Option<String>,
    pub role: Role,
    pub standing: Standing,
    /// What is wrong with this instance or its peers, for the provider's log.
    pub trouble: Option<String>,
    /// It has the VIPs, but no neighbour answers it.
    pub is_isolated: bool,
    pub operating: BTreeMap<Id, OperatingStatus>,
    pub refusals: BTreeMap<Id, String>,
    /// The fields, as JSON, with which refused objects are served.
    pub stand_ins: BTreeMap<Id, String>,
    /// Ports of earlier snapshots that old connections still use. The provider deletes them once they are not listed.
    pub leftover_ports: Vec<Id>,
}

#[derive(Serialize)]
pub struct Inventory<'a> {
    pub host: &'a str,
    pub marks: BTreeMap<Id, String>,
}

#[derive(Serialize)]
pub struct Statistics<'a> {
    pub host: &'a str,
    pub shares: BTreeMap<&'a Id, &'a Share>,
}

/// A load balancer's totals are what each of its instances has counted, and once what is inherited.
#[derive(Clone, PartialEq, Serialize)]
pub struct Share {
    pub own: Totals,
    pub inherited: Totals,
}

/// From the provider, by its method's name. `clock` is that of the last heartbeat that it heard from this host.
/// Each also has the `term` of the leader that sent it.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// The leading controller's list of the hosts that it hears, each with its clock.
    RollCall {
        clocks: BTreeMap<String, u64>,
    },
    Apply {
        clock: u64,
        snapshot: Box<Snapshot>,
    },
    Remove {
        id: Id,
        version: u64,
    },
    /// The answer to an inventory: those of its load balancers that are still bound to this host.
    Keep {
        clock: u64,
        ids: Vec<Id>,
    },
    Announce {
        id: Id,
    },
    /// As `lbaas-agent drain` does on this host.
    Drain {
        clock: u64,
        is_on: bool,
    },
    /// For a report.
    Ask {
        id: Id,
    },
}

#[derive(Deserialize)]
pub struct Snapshot {
    pub format: u32,
    pub id: Id,
    pub version: u64,
    pub digest: String,
    /// A [`LoadBalancer`] and an [`Instance`]. They are read later, so that a fault in them can be reported.
    pub load_balancer: serde_json::Value,
    #[serde(default)]
    pub instance: serde_json::Value,
    pub sealed: Option<Sealed>,
    /// What instances that have gone counted.
    #[serde(default)]
    pub inherited: Totals,
    /// Why the instance stays although it should move.
    pub remark: Option<String>,
}

impl Snapshot {
    /// Fails if the provider is of a release that this one cannot follow.
    pub fn check_format(&self) -> anyhow::Result<()> {
        let (format, older) = (self.format, if self.format > FORMAT { "host" } else { "provider" });
        ensure!(format == FORMAT, "it has format {format}, and this release reads {FORMAT}: upgrade the {older}");
        Ok(())
    }
}

#[derive(Deserialize)]
pub struct LoadBalancer {
    pub name: Option<Label>,
    pub admin_state_up: bool,
    pub flavor: Flavor,
    pub vips: Vec<Address>,
    pub listeners: Vec<Object>,
    pub pools: Vec<Object>,
}

#[derive(Deserialize)]
pub struct Flavor {
    #[serde(default)]
    pub access_log: bool,
    #[serde(flatten)]
    pub tuning: Tuning,
}

#[derive(Deserialize)]
pub struct Instance {
    pub vip_port: Port,
    pub member_ports: Vec<Port>,
    pub peers: Vec<Peer>,
    pub standing: Standing,
}

#[derive(Deserialize)]
pub struct Port {
    pub id: Id,
    pub mac: Mac,
    pub mtu: Option<u32>,
    pub addresses: Vec<Address>,
}

/// A listener, a pool, or one of their children. Its own fields are read later, so that a fault spoils only itself.
#[derive(Deserialize)]
pub struct Object {
    pub id: Id,
    #[serde(default)]
    pub l7policies: Vec<Self>,
    #[serde(default)]
    pub rules: Vec<Self>,
    #[serde(default)]
    pub members: Vec<Self>,
    pub healthmonitor: Option<Box<Self>>,
    /// Why the provider has no port on a member's subnet.
    pub unreachable: Option<String>,
    #[serde(flatten)]
    pub fields: serde_json::Map<String, serde_json::Value>,
}

impl Object {
    pub fn is_enabled(&self) -> bool {
        self.fields.get("admin_state_up").is_none_or(|is_up| is_up != false)
    }
}
