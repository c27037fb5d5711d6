//! Ports on Open vSwitch, through its database.

mod client;
mod framing;
mod uplinks;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use self::client::Client;
use super::observed::SwitchPort;
use super::step::SwitchStep;
use super::watch::Quiet;
use crate::settings::OvsdbAddress;

/// The external id that names the namespace of an interface that we made.
pub const OWNER_KEY: &str = "lbaas-namespace";

/// Neutron's VLAN for ports that must carry nothing. Untagged, a new port would hear every tenant.
pub const DEAD_VLAN: u16 = 4095;

pub struct Switch {
    client: Client,
    seals_dead_ports: AtomicBool,
}

impl Switch {
    pub fn new(address: OvsdbAddress, patience: Duration) -> Self {
        Self { client: Client::new(address, patience), seals_dead_ports: AtomicBool::new(false) }
    }

    /// Makes each new port on the dead VLAN a trunk of that VLAN alone, so that its untagged frames are dropped. With
    /// only the tag, such ports hear each other. The L2 agent must be one that undoes this as it wires the port.
    pub fn seal_dead_ports(&self) {
        self.seals_dead_ports.store(true, Relaxed);
    }

    pub fn quiet(&self) -> &Quiet {
        self.client.quiet()
    }

    /// The ports with these names, and any others that were made for the namespace.
    pub async fn ports(&self, namespace: &str, mut names: BTreeSet<String>) -> Result<Vec<SwitchPort>> {
        let owned = json!(["external_ids", "includes", ["map", [[OWNER_KEY, namespace]]]]);
        let [owned] = self.transact([select("Interface", owned, &["name"])]).await?;
        names.extend(rows(&owned).iter().map(|row| string(&row["name"])));
        let mut ports = Vec::new();
        for name in names {
            ports.extend(self.port(name).await?);
        }
        Ok(ports)
    }

    async fn port(&self, name: String) -> Result<Option<SwitchPort>> {
        let port = select("Port", named(&name), &["_uuid", "tag"]);
        let interface = select("Interface", named(&name), &["type", "external_ids", "ofport"]);
        let [port, interface] = self.transact([port, interface]).await?;
        let (Some(port), interface) = (rows(&port).first(), &interface["rows"][0]) else { return Ok(None) };
        let [bridge] =
            self.transact([select("Bridge", json!(["ports", "includes", port["_uuid"]]), &["name"])]).await?;
        let pairs = interface["external_ids"][1].as_array().into_iter().flatten();
        Ok(Some(SwitchPort {
            uuid: string(&port["_uuid"][1]),
            name,
            bridge: string(&bridge["rows"][0]["name"]),
            is_internal: interface["type"] == "internal",
            tag: port["tag"].as_u64().and_then(|tag| tag.try_into().ok()),
            external_ids: pairs.map(|pair| (string(&pair[0]), string(&pair[1]))).collect(),
            number: interface["ofport"].as_i64(),
        }))
    }

    /// The names of the host's devices that are on a bridge, which are those that decide its MTU.
    pub async fn devices_on(&self, bridge: &str) -> Result<Vec<String>> {
        let [bridge, ports, interfaces] = self
            .transact([
                select("Bridge", named(bridge), &["ports"]),
                select("Port", json!(["name", "!=", ""]), &["_uuid", "interfaces"]),
                select("Interface", json!(["type", "!=", "internal"]), &["_uuid", "name"]),
            ])
            .await?;
        let is_in = |set: &BTreeSet<String>, row: &Value| set.contains(&string(&row["_uuid"][1]));
        let on_bridge = uuids(&bridge["rows"][0]["ports"]).collect();
        let ports = rows(&ports).iter().filter(|port| is_in(&on_bridge, port));
        let on_bridge = ports.flat_map(|port| uuids(&port["interfaces"])).collect();
        let names = rows(&interfaces).iter().filter(|row| is_in(&on_bridge, row)).map(|row| string(&row["name"]));
        // A longer name is that of a patch or a tunnel.
        Ok(names.filter(|name| name.len() < libc::IFNAMSIZ).collect())
    }

    pub async fn has_bridge(&self, bridge: &str) -> Result<bool> {
        let [found] = self.transact([select("Bridge", named(bridge), &["name"])]).await?;
        Ok(found["rows"][0].is_object())
    }

    pub async fn is_userspace(&self, bridge: &str) -> Result<bool> {
        let [found] = self.transact([select("Bridge", named(bridge), &["datapath_type"])]).await?;
        Ok(found["rows"][0]["datapath_type"] == "netdev")
    }

    pub async fn apply(&self, step: &SwitchStep) -> Result<()> {
        match step {
            SwitchStep::Add { name, bridge, veth, tag, ids } => {
                let kind = if veth.is_some() { "" } else { "internal" };
                let interface = json!({ "name": name, "type": kind, "external_ids": map(ids) });
                let port = self.new_port(name, *tag);
                let [_, _, bridges] = self
                    .transact([
                        json!({ "op": "insert", "table": "Interface", "row": interface, "uuid-name": "interface" }),
                        json!({ "op": "insert", "table": "Port", "row": port, "uuid-name": "port" }),
                        mutate("Bridge", named(bridge), json!([["ports", "insert", ["named-uuid", "port"]]])),
                    ])
                    .await?;
                // The server discards rows that no bridge refers to.
                ensure!(bridges["count"] == 1, "there is no such bridge; create it with `ovs-vsctl add-br {bridge}`");
            }
            SwitchStep::AwaitAttached { name } => self.await_attached(name).await?,
            SwitchStep::Tag { name, tag } => {
                let row = json!({ "tag": optional(*tag) });
                self.reconfigure(json!({ "op": "update", "table": "Port", "where": [named(name)], "row": row }))
                    .await?;
            }
            SwitchStep::Label { name, ids } => {
                let keys = json!(["set", ids.keys().collect::<Vec<_>>()]);
                let mutations = json!([["external_ids", "delete", keys], ["external_ids", "insert", map(ids)]]);
                self.transact([mutate("Interface", named(name), mutations)]).await?;
            }
            SwitchStep::Remove { uuid, .. } => {
                let port = json!(["uuid", uuid]);
                let holder = json!(["ports", "includes", port]);
                self.reconfigure(mutate("Bridge", holder, json!([["ports", "delete", port]]))).await?;
            }
        }
        Ok(())
    }

    fn new_port(&self, name: &str, tag: Option<u16>) -> Value {
        let mut port = json!({ "name": name, "interfaces": ["named-uuid", "interface"], "tag": optional(tag) });
        if tag == Some(DEAD_VLAN) && self.seals_dead_ports.load(Relaxed) {
            (port["vlan_mode"], port["trunks"]) = (json!("trunk"), json!(DEAD_VLAN));
        }
        port
    }

    async fn await_attached(&self, name: &str) -> Result<()> {
        let has_number = self.wait("Interface", json!([named(name), ["ofport", "!=", ["set", []]]])).await?;
        ensure!(has_number, "ovs-vswitchd has not taken it up; check that it runs");
        let [found] = self.transact([select("Interface", named(name), &["ofport", "error"])]).await?;
        let interface = &found["rows"][0];
        let is_attached = interface["ofport"].as_i64().is_some_and(|number| number >= 0);
        ensure!(is_attached, "ovs-vswitchd failed: {}", interface["error"].as_str().unwrap_or("see its log"));
        Ok(())
    }

    /// Makes a change and gives ovs-vswitchd time to act on it: were a port removed and added before it looked, it
    /// would see no change. If it does not run, it will act when it starts.
    async fn reconfigure(&self, operation: Value) -> Result<()> {
        let any = || json!(["next_cfg", ">=", 0]);
        let count = mutate("Open_vSwitch", any(), json!([["next_cfg", "+=", 1]]));
        let [_, _, counted] = self.transact([operation, count, select("Open_vSwitch", any(), &["next_cfg"])]).await?;
        self.wait("Open_vSwitch", json!([["cur_cfg", ">=", counted["rows"][0]["next_cfg"]]])).await.map(drop)
    }

    /// Whether a row came to meet the conditions in time.
    async fn wait(&self, table: &str, conditions: Value) -> Result<bool> {
        let operation = json!({
            "op": "wait", "table": table, "where": conditions, "columns": ["_uuid"], "until": "!=", "rows": [],
            "timeout": self.client.patience().as_millis() / 2,
        });
        let results = self.client.transact(vec![operation]).await?;
        if results.first().is_some_and(|result| result["error"] == "timed out") {
            return Ok(false);
        }
        check(&results).map(|()| true)
    }

    async fn transact<const N: usize>(&self, operations: [Value; N]) -> Result<[Value; N]> {
        let results = self.client.transact(operations.into()).await?;
        check(&results)?;
        results.try_into().ok().context("Open vSwitch's database gave the wrong number of results")
    }
}

fn check(results: &[Value]) -> Result<()> {
    match results.iter().find(|result| !result["error"].is_null()) {
        Some(failed) => bail!("Open vSwitch's database reports {}: {}", failed["error"], failed["details"]),
        None => Ok(()),
    }
}

fn named(name: &str) -> Value {
    json!(["name", "==", name])
}

fn select(table: &str, condition: Value, columns: &[&str]) -> Value {
    json!({ "op": "select", "table": table, "where": [condition], "columns": columns })
}

fn mutate(table: &str, condition: Value, mutations: Value) -> Value {
    json!({ "op": "mutate", "table": table, "where": [condition], "mutations": mutations })
}

fn map(pairs: &BTreeMap<String, String>) -> Value {
    json!(["map", pairs.iter().collect::<Vec<_>>()])
}

fn optional(number: Option<u16>) -> Value {
    json!(["set", number.as_slice()])
}

/// A set of one is written as its member.
fn uuids(set: &Value) -> impl Iterator<Item = String> {
    set[1].as_array().map_or(std::slice::from_ref(set), Vec::as_slice).iter().map(|uuid| string(&uuid[1]))
}

fn rows(result: &Value) -> &[Value] {
    result["rows"].as_array().map_or(&[], Vec::as_slice)
}

fn string(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dead_port_is_sealed_and_only_where_the_l2_agent_can_undo_it() {
        let switch = Switch::new(OvsdbAddress::Unix("unused".into()), Duration::ZERO);
        let is_sealed = |tag| ["vlan_mode", "trunks"].map(|column| switch.new_port("tap0", tag).get(column).is_some());
        assert_eq!(is_sealed(Some(DEAD_VLAN)), [false; 2]);
        switch.seal_dead_ports();
        assert_eq!([Some(DEAD_VLAN), Some(7), None].map(is_sealed), [[true; 2], [false; 2], [false; 2]]);
    }
}
