//! How a port fits its bridge, and leaves the bridge's MTU and MAC as they are.

use anyhow::{Result, bail, ensure};

use crate::model::{Mac, Plug};
use crate::net::layout::{DEFAULT_MTU, Device, LEAST_MTU_FOR_IPV6};
use crate::net::observed::{Bridge, Link, Observed};
use crate::net::step::KernelStep;

pub fn linux_bridge<'a>(device: &Device, observed: &'a Observed) -> Result<Option<&'a Link>> {
    let Plug::LinuxBridge { bridge: Some(name) } = &device.plug else { return Ok(None) };
    match observed.outer(name) {
        Some(link) if link.kind == "bridge" => Ok(Some(link)),
        Some(_) => bail!("{name} is not a Linux bridge"),
        None => bail!("there is no bridge {name}; create it with `ip link add {name} up type bridge`"),
    }
}

pub fn require_up(Link { name, is_up, .. }: &Link) -> Result<()> {
    ensure!(*is_up, "the bridge {name} is down; bring it up with `ip link set {name} up`");
    Ok(())
}

/// Whether the bridge can give the port what its model asks for.
pub fn check_fit(device: &Device, Link { name, mtu, mac, .. }: &Link) -> Result<()> {
    if let Some(wanted) = device.mtu.filter(|wanted| wanted > mtu) {
        bail!("mtu {wanted} is more than {name} carries, which is {mtu}; leave mtu out, or raise the bridge's");
    }
    let has_room = *mtu >= LEAST_MTU_FOR_IPV6 || !device.has_ipv6();
    ensure!(has_room, "IPv6 needs an MTU of {LEAST_MTU_FOR_IPV6}, and {name} has {mtu}; raise the bridge's");
    ensure!(*mac != Some(device.mac), "{} is the host's own MAC on {name}; change mac_address", device.mac);
    Ok(())
}

/// A port that is already served follows its bridge down even from an MTU of its own, or large packets would be lost.
pub fn inner_mtu(device: &Device, observed: &Observed) -> u32 {
    let Some(bridge) = bridge_of(device, observed) else { return device.mtu.unwrap_or(DEFAULT_MTU) };
    let mtu = device.mtu.map_or(bridge.mtu, |mtu| mtu.min(bridge.mtu));
    // With less, the kernel would take the addresses away.
    if device.has_ipv6() { mtu.max(LEAST_MTU_FOR_IPV6) } else { mtu }
}

/// The end on the bridge is never its smallest port, so the bridge has the MTU that it would have without us.
pub fn outer_mtu(device: &Device, observed: &Observed) -> u32 {
    let Some(bridge) = bridge_of(device, observed) else { return inner_mtu(device, observed) };
    // It is never lowered either, since the bridge may have grown since it was looked at.
    let present = observed.outer(&device.outer).map(|outer| outer.mtu);
    [bridge.least_mtu_of_others, present].into_iter().flatten().fold(bridge.mtu, u32::max)
}

fn bridge_of<'a>(device: &Device, observed: &'a Observed) -> Option<&'a Bridge> {
    observed.bridges.get(device.bridge()?)
}

/// What a Linux bridge needs before a port with this MAC joins it.
pub fn before_joining(bridge: &Link, mac: Mac, observed: &Observed) -> impl Iterator<Item = KernelStep> + use<> {
    let survey = observed.bridges.get(&bridge.name).copied().unwrap_or_default();
    // A bridge that has lost all its ports has no MAC.
    let own = bridge.mac.filter(|own| own.0 != [0; 6]).unwrap_or(mac);
    let would_change = !bridge.has_own_mac && (survey.least_mtu_of_others.is_none() || mac < own);
    // The kernel forgets an MTU that a bridge was created with when its last port leaves.
    let would_forget = survey.is_empty && survey.mtu != DEFAULT_MTU && survey.mtu < u16::MAX.into();
    let keep_mac = would_change.then(|| KernelStep::KeepBridgeMac { name: bridge.name.clone(), mac: own });
    let keep_mtu = would_forget.then(|| KernelStep::KeepBridgeMtu { name: bridge.name.clone(), mtu: survey.mtu });
    keep_mac.into_iter().chain(keep_mtu)
}

/// What a Linux bridge needs before this port leaves it.
pub fn before_leaving(port: &Link, observed: &Observed) -> Option<KernelStep> {
    let bridge = observed.outside.iter().find(|link| Some(link.index) == port.bridge)?;
    let mac = bridge.mac.filter(|_| bridge.mac == port.mac && !bridge.has_own_mac)?;
    Some(KernelStep::KeepBridgeMac { name: bridge.name.clone(), mac })
}
