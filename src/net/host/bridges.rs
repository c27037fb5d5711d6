//! What is known of the bridges that the agent attaches ports to. All the ports of a bridge share one look at it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Result, bail};
use parking_lot::Mutex;

use super::{Host, blocking};
use crate::model::{Id, Model};
use crate::net::kernel::Kernel;
use crate::net::layout::{Device, Layout, derived_mac, instance_mac};
use crate::net::observed::{Bridge, Link};
use crate::net::plan::check_fit;
use crate::small_map::SmallMap;

/// By name, each with the epoch of the host's devices that it holds for.
#[derive(Default)]
pub struct Surveys(Mutex<HashMap<String, (u64, Bridge)>>);

impl Surveys {
    fn get(&self, name: &str, epoch: u64) -> Option<Bridge> {
        self.0.lock().get(name).filter(|(made, _)| *made == epoch).map(|(_, bridge)| *bridge)
    }
}

impl Host {
    /// Fails if a bridge cannot give a port what the model asks for. A missing bridge is for `converge` to report.
    /// `served` is the model that is in place.
    pub async fn check_fit(&self, id: &Id, model: &Model, served: Option<&Model>) -> Result<()> {
        let layout = Layout::of_ports(id, &model.ports_with_vips());
        if bridges(&layout).next().is_none() {
            return Ok(());
        }
        let held: Vec<_> = served.iter().flat_map(|model| model.instance.ports()).map(|port| port.mac).collect();
        let (id, sentries) = (id.clone(), self.sentries.clone());
        blocking(&Arc::new(Kernel::open(None).await?), move |kernel| {
            for device @ Device { mac, .. } in &layout.devices {
                let Some(bridge) = device.bridge().map_or(Ok(None), |name| kernel.host_link(name))? else { continue };
                check_fit(device, &bridge)?;
                // A derived MAC is known elsewhere only from a copy of the file, which the probe finds if it still runs.
                let is_derived = device
                    .addresses
                    .iter()
                    .any(|own| [derived_mac(&id, own.ip()), instance_mac(own.ip())].contains(mac));
                if bridge.kind == "bridge"
                    && !(is_derived || held.contains(mac))
                    && let Some(Link { name: port, .. }) = kernel.port_with(&bridge, *mac)?
                    && !(port == device.outer || sentries.guards(&port))
                {
                    bail!(
                        "the MAC {mac} is in use on {}, behind its port {port}; change mac_address, or if that machine \
                         has gone, run `bridge fdb del {mac} dev {port} master`",
                        bridge.name
                    );
                }
            }
            Ok(())
        })
        .await
    }

    pub(super) async fn survey_bridges(
        &self,
        kernel: &Arc<Kernel>,
        layout: &Layout,
        switch_answers: bool,
    ) -> Result<BTreeMap<String, Bridge>> {
        let mut found = BTreeMap::new();
        for (name, is_switch) in bridges(layout).collect::<BTreeMap<_, _>>() {
            let epoch = self.links.epoch();
            let mut bridge = self.surveys.get(name, epoch);
            if bridge.is_none() {
                let ports = match (is_switch, switch_answers) {
                    (false, _) => Some(Vec::new()),
                    (true, true) => self.switch.devices_on(name).await.ok(),
                    (true, false) => None,
                };
                let (is_complete, owned) = (ports.is_some(), name.to_owned());
                bridge = blocking(kernel, move |kernel| kernel.bridge(&owned, &ports.unwrap_or_default())).await?;
                self.surveys.0.lock().extend(bridge.filter(|_| is_complete).map(|it| (name.to_owned(), (epoch, it))));
            }
            found.extend(bridge.map(|bridge| (name.to_owned(), bridge)));
        }
        Ok(found)
    }

    /// Whether the layout's bridges are known to be as they were. It asks nobody.
    pub(super) fn bridges_are(&self, layout: &Layout, before: &SmallMap<String, Bridge>) -> bool {
        bridges(layout).all(|(name, _)| {
            self.surveys.get(name, self.links.epoch()).is_some_and(|now| before.get(name) == Some(&now))
        })
    }
}

/// The name of each port's bridge, and whether it is Open vSwitch's.
fn bridges(layout: &Layout) -> impl Iterator<Item = (&str, bool)> {
    let plugged = layout.devices.iter().filter(|device| !device.is_leftover);
    plugged.filter_map(|device| Some((device.bridge()?, device.is_on_switch())))
}
