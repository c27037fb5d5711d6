//! What this host last served for one load balancer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Versioned;
use crate::model::{Id, Label, Method, Model, Port, Refusal};

pub const RECORD: &str = "record.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The last good model. `None` until the first build has finished.
    pub model: Option<Arc<Model>>,
    pub refusals: Vec<Refusal>,
    /// A change to the network has begun, and has been neither finished nor rolled back.
    pub is_changing: bool,
    /// Ports that an unfinished change may have plugged, so that a delete finds them.
    pub tentative_ports: Vec<Port>,
    /// Newest first.
    pub leftovers: Vec<Leftover>,
    /// Members that the agent's own probes found dead.
    pub probed_down: Vec<Id>,
    /// Members that have passed none of those probes since they joined. One pass lets them in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub never_passed: Vec<Id>,
    pub last_change: Option<Change>,
    /// When a certificate that is served or was refused becomes valid or expires, in seconds since the epoch.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub turning_points: BTreeSet<i64>,
    /// The last of each checked member that has ever been down.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub health_changes: BTreeMap<Id, HealthChange>,
    /// How often this instance has taken the VIPs from a peer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub takeovers: u64,
    /// A peer has had the VIPs since this instance last did.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_stood_by: bool,
    /// Those that were removed last, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_members: Vec<KnownMember>,
}

/// What an operator may call a member by.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownMember {
    pub id: Id,
    pub name: Label,
    pub endpoint: SocketAddr,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A member went down, or came back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HealthChange {
    pub down: bool,
    /// Seconds since the epoch.
    pub at: i64,
}

/// A port of an earlier model or a failed change. It stays until the connections that may use it have ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leftover {
    pub port: Port,
    /// The names of the processes that may use it. None while the serving one may: then sockets show its use.
    pub users: Vec<String>,
}

impl Versioned for Record {
    const FORMAT: u32 = 2;

    /// Format 1 had the ports in the load balancer, and the VIPs as the addresses of the first.
    fn migrate(_format: u32, state: &mut Value) -> Option<()> {
        let record = state.as_object_mut()?;
        record.extend([("is_changing".to_owned(), json!(false)), ("leftovers".to_owned(), json!([]))]);
        record.get_mut("tentative_ports")?.as_array_mut()?.iter_mut().for_each(migrate_vlan);
        let model = record.get_mut("model")?;
        let Some(lb) = model.as_object_mut() else { return Some(()) };
        let (mut vip_port, mut member_ports) = (lb.remove("vip_port")?, lb.remove("member_ports")?);
        lb.insert("vips".to_owned(), std::mem::replace(vip_port.get_mut("addresses")?, json!([])));
        member_ports.as_array_mut()?.iter_mut().chain([&mut vip_port]).for_each(migrate_vlan);
        let instance = json!({"vip_port": vip_port, "member_ports": member_ports, "peers": []});
        *model = json!({"load_balancer": model.take(), "instance": instance});
        Some(())
    }
}

/// Format 1 did not say who tags a switch port. Neutron's ports have UUIDs for ids, and those of files never do.
fn migrate_vlan(port: &mut Value) {
    let is_neutrons = port["id"].as_str().is_some_and(|id| uuid::Uuid::try_parse(id).is_ok());
    if let Some(vlan) = port.pointer_mut("/plug/open_vswitch/vlan") {
        *vlan = match vlan.take() {
            Value::Null if is_neutrons => json!("by_l2_agent"),
            Value::Null => json!("untagged"),
            tag => json!({"tag": tag}),
        };
    }
}

/// A change that took effect.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Plug, Vlan};

    #[test]
    fn a_switch_port_of_format_1_keeps_whoever_tagged_it() {
        for (id, old, expected) in [
            ("1abad4fb3e6a4de5", Value::Null, Vlan::Untagged),
            ("1abad4fb3e6a4de5", json!(7), Vlan::Tag(7)),
            ("2e34698c-5f0b-4c5e-9d0a-0123456789ab", Value::Null, Vlan::ByL2Agent),
        ] {
            let mut state: Value =
                serde_json::from_str(include_str!("../../tests/fixtures/state/format-1/record.json")).unwrap();
            let port = &mut state["model"]["vip_port"];
            port["id"] = json!(id);
            port["plug"] = json!({"open_vswitch": {"bridge": "br-int", "vlan": old, "veth": false}});
            state["tentative_ports"] = json!([port]);
            Record::migrate(1, &mut state).unwrap();
            let record: Record = serde_json::from_value(state).unwrap();
            let plug = Plug::OpenVswitch { bridge: "br-int".parse().unwrap(), vlan: expected, veth: false };
            assert_eq!([&record.model.unwrap().instance.vip_port.plug, &record.tentative_ports[0].plug], [&plug; 2]);
        }
    }
}
