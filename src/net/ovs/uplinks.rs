//! The devices by which a switch reaches other hosts.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use serde_json::{Value, json};

use super::{Switch, rows, select, string};

impl Switch {
    /// The devices on each bridge but that of the tenants' ports, and each device from which tunnels start.
    pub async fn uplinks(&self, integration_bridge: &str) -> Result<Vec<Vec<String>>> {
        let [bridges, tunnels, switch] = self
            .transact([
                select("Bridge", json!(["name", "!=", integration_bridge]), &["name"]),
                select("Interface", json!(["options", "!=", ["map", []]]), &["options"]),
                select("Open_vSwitch", json!(["next_cfg", ">=", 0]), &["external_ids"]),
            ])
            .await?;
        let bridges: Vec<String> = rows(&bridges).iter().map(|row| string(&row["name"])).collect();
        let mut groups = Vec::new();
        for bridge in &bridges {
            groups.push(self.devices_on(bridge).await?);
        }
        let of_neutron = rows(&tunnels).iter().flat_map(|row| addresses(&row["options"], "local_ip"));
        let of_ovn = rows(&switch).iter().flat_map(|row| addresses(&row["external_ids"], "ovn-encap-ip"));
        let ends: BTreeSet<IpAddr> = of_neutron.chain(of_ovn).collect();
        let holders = tokio::task::spawn_blocking(move || {
            let is_end = |held: &InterfaceAddress| ip_of(held).is_some_and(|ip| ends.contains(&ip));
            getifaddrs().map(|all| all.filter(is_end).map(|held| held.interface_name).collect::<Vec<_>>())
        });
        // A bridge's own device has a carrier whatever its uplinks do.
        groups.extend(holders.await??.into_iter().filter(|name| !bridges.contains(name)).map(|name| vec![name]));
        Ok(groups)
    }
}

fn addresses(map: &Value, key: &str) -> Vec<IpAddr> {
    let values = map[1].as_array().into_iter().flatten().filter(|pair| pair[0] == key);
    values.filter_map(|pair| pair[1].as_str()).flat_map(|list| list.split(',')).flat_map(str::parse).collect()
}

fn ip_of(held: &InterfaceAddress) -> Option<IpAddr> {
    let address = held.address.as_ref()?;
    address.as_sockaddr_in().map(|it| it.ip().into()).or(address.as_sockaddr_in6().map(|it| it.ip().into()))
}
