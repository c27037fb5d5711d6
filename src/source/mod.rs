//! Where load balancers come from.

pub mod files;
pub mod neutron;
pub mod octavia;
pub mod spec;

use anyhow::{Context, Result};

use crate::model::{Plug, Vlan};
use crate::settings::{InterfaceDriver, Network};

/// How this host plugs a Neutron port for its L2 agent to wire.
fn neutron_plug(network: &Network) -> Result<Plug> {
    match network.interface_driver.context("interface_driver is not set: use linuxbridge or openvswitch")? {
        InterfaceDriver::LinuxBridge => Ok(Plug::LinuxBridge { bridge: None }),
        InterfaceDriver::OpenVswitch => Ok(Plug::OpenVswitch {
            bridge: network.ovs_integration_bridge.parse().context("ovs_integration_bridge")?,
            vlan: Vlan::ByL2Agent,
            veth: network.ovs_use_veth,
        }),
    }
}
