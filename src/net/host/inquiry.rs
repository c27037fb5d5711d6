//! Finds out who has the addresses that a load balancer is about to claim.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use ipnetwork::IpNetwork;
use tokio::time::sleep;

use super::{Host, blocking};
use crate::model::{Id, Mac, Port};
use crate::net::kernel::Kernel;
use crate::net::layout::{Layout, hashed_mac, namespace_name};
use crate::net::observed::{HeldAddress, Link, Observed};
use crate::net::plan::{Question, Vantage, plug_only, questions};
use crate::net::probe::{Holder, Probe, Verdict};
use crate::net::{Namespace, sysctl};
use crate::task::Task;

/// Of a cold start's. They run far ahead of the builds, because a probe is copied to every port that the bridge has.
pub const MOST_AT_ONCE: usize = 64;
const CARRIER_CHECK: Duration = Duration::from_millis(10);
const MOST_CARRIER_CHECKS: usize = 200;

const BETWEEN_TRIES: Duration = Duration::from_millis(400);
const MOST_CONTESTS: u32 = 5;
/// About four seconds, which outlasts a link that blinks.
const SILENCES_AFTER_HOLDER: u32 = 8;

/// Turns away others who probe for the addresses. Keep it until the ports have them.
#[derive(Default)]
pub struct Reservation {
    _tasks: Vec<Task>,
}

/// Ready to be sent.
pub struct Inquiry {
    id: Id,
    probes: Vec<Probe>,
    /// What the load balancer already has, and would itself answer for where two bridges are joined.
    own: Vec<(IpAddr, Mac)>,
}

impl Host {
    /// All the work that comes before asking about those addresses of `ports` that they do not have yet. It may plug
    /// switch ports with no address, which the next `converge` uses or removes. Fails if the host has an address.
    pub async fn prepare_inquiry(&self, id: &Id, ports: &[Port]) -> Result<Inquiry> {
        let layout = Arc::new(Layout::of_ports(id, ports));
        if layout.devices.iter().any(|device| device.is_on_switch()) {
            self.watch(id, &mut Vec::new()).await?;
        }
        let namespace = self.open(id)?;
        let kernel = Arc::new(Kernel::open(namespace.as_ref()).await?);
        let mut observed = self.observe(&kernel, &layout).await?;
        let questions = questions(&layout, &observed)?;
        if questions.is_empty() {
            return Ok(Inquiry { id: id.clone(), probes: Vec::new(), own: Vec::new() });
        }
        let wanted: Vec<_> = questions.iter().flat_map(|it| &it.addresses).map(|cidr| cidr.ip()).collect();
        if let Some((ip, Link { name, mac, .. })) = blocking(&kernel, move |it| it.held_by_host(&wanted)).await? {
            let mac = mac.filter(|mac| mac.0 != [0; 6]).map(|mac| format!(" with MAC {mac}")).unwrap_or_default();
            bail!("{ip} is in use by this host, on {name}{mac}; choose another address, or free that one");
        }
        if let Some(namespace) = &namespace {
            self.plug_vantages(namespace, &kernel, &questions).await?;
        }
        for _ in 0..MOST_CARRIER_CHECKS {
            if questions.iter().all(|question| is_ready(question, &observed)) {
                let probes = questions.into_iter().filter_map(|it| probe(it, namespace.as_ref(), &observed)).collect();
                return Ok(Inquiry { id: id.clone(), probes, own: held_on_other_ports(&layout, &observed) });
            }
            let look = Arc::clone(&layout);
            observed = blocking(&kernel, move |kernel| kernel.observe(&look)).await?;
            if !questions.iter().all(|question| is_ready(question, &observed)) {
                sleep(CARRIER_CHECK).await;
            }
        }
        bail!("cannot ask whether the addresses are free, because a port has no carrier")
    }

    /// Nearly all of this is waiting. An address that has one of the `former` holders must be free for a while.
    /// `is_settled` names holders that do not count.
    pub async fn reserve(
        &self,
        Inquiry { id, probes, own }: Inquiry,
        is_built: bool,
        former: &[Holder],
        is_settled: impl Fn(&Holder) -> bool,
    ) -> Result<Result<Reservation, Vec<Holder>>> {
        let is_settled = |holder: &Holder| own.contains(&(holder.address, holder.mac)) || is_settled(holder);
        let was_held = |cidr: &IpNetwork| former.iter().any(|holder| holder.address == cidr.ip());
        let is_wary = probes.iter().flat_map(|probe| &probe.addresses).any(was_held);
        let (mut silences, mut contests) = (0, 0);
        loop {
            // The inquiries of builds take turns, but many at a time.
            let is_urgent = is_built || probes.is_empty();
            let turn = if is_urgent { None } else { Some(self.inquiries.acquire().await?) };
            let bids = try_join_all(probes.iter().map(|probe| probe.bid(is_settled)));
            let (mut tasks, mut probers) = (Vec::new(), Vec::new());
            for verdict in bids.await.context("cannot probe for an address")? {
                match verdict {
                    Verdict::Free(defender) => tasks.push(defender),
                    Verdict::Contested(others) => probers.extend(others),
                    Verdict::Held(holders) => return Ok(Err(holders)),
                }
            }
            if probers.is_empty() {
                silences += 1
            } else {
                contests += 1
            }
            if contests == MOST_CONTESTS {
                return Ok(Err(probers));
            }
            if probers.is_empty() && (!is_wary || silences == SILENCES_AFTER_HOLDER) {
                if is_wary {
                    self.sentries.warn(namespace_name(&id));
                }
                return Ok(Ok(Reservation { _tasks: tasks }));
            }
            drop((tasks, turn));
            // The random part keeps two that have met from meeting again.
            sleep(BETWEEN_TRIES.mul_f32(0.75 + fastrand::f32() / 2.0)).await;
        }
    }

    /// Removes a namespace that was made only for an inquiry, so that the next agent does not take it for a built one.
    pub async fn discard_if_bare(&self, id: &Id, ports: &[Port]) -> Result<()> {
        let Some(namespace) = self.open(id)? else { return Ok(()) };
        let kernel = Arc::new(Kernel::open(Some(&namespace)).await?);
        if blocking(&kernel, Kernel::observe_namespace).await?.addresses.is_empty() {
            self.destroy(id, ports).await?;
        }
        Ok(())
    }

    async fn plug_vantages(&self, namespace: &Namespace, kernel: &Arc<Kernel>, questions: &[Question]) -> Result<()> {
        let new = questions.iter().filter_map(|question| match &question.vantage {
            Vantage::NewPort(device) => Some(device.clone()),
            Vantage::Bridge | Vantage::Port(_) => None,
        });
        let layout =
            Arc::new(Layout { namespace: namespace.name().into(), devices: new.collect(), ..Layout::default() });
        if !layout.devices.is_empty() {
            namespace.run(sysctl::prepare_namespace).await?;
            self.apply(kernel, &plug_only(&layout, &self.observe(kernel, &layout).await?)?).await?;
        }
        Ok(())
    }
}

/// A port that is asking for an address which it has is on its way to another VLAN, where it cannot be the one to answer.
fn held_on_other_ports(layout: &Layout, observed: &Observed) -> Vec<(IpAddr, Mac)> {
    let is_asking = |held: &HeldAddress| {
        layout.device(&held.device).is_some_and(|device| device.addresses.iter().any(|it| it.ip() == held.cidr.ip()))
    };
    let others = observed.addresses.iter().filter(|held| !is_asking(held));
    others.filter_map(|held| Some((held.cidr.ip(), observed.inner(&held.device)?.mac?))).collect()
}

fn link<'a>(question: &Question, observed: &'a Observed) -> Option<&'a Link> {
    match &question.vantage {
        Vantage::Bridge => observed.outer(&question.bridge),
        Vantage::Port(name) => observed.inner(name),
        Vantage::NewPort(device) => observed.inner(&device.inner),
    }
}

fn is_ready(question: &Question, observed: &Observed) -> bool {
    let is_bridge = matches!(question.vantage, Vantage::Bridge);
    link(question, observed).is_some_and(|link| link.is_running || (is_bridge && !link.has_carrier))
}

/// `None` for a bridge that leads nowhere.
fn probe(question: Question, namespace: Option<&Namespace>, observed: &Observed) -> Option<Probe> {
    let link = link(&question, observed).filter(|link| link.has_carrier)?;
    let of_host = observed.outer(&question.bridge).and_then(|bridge| bridge.mac);
    let (namespace, mac) = match question.vantage {
        Vantage::Bridge => (None, of_host?),
        // Not the port's own MAC. A copy of the file on another host has that too, and would lose its traffic.
        Vantage::Port(_) | Vantage::NewPort(_) => {
            (namespace.cloned(), hashed_mac(0xfa, &format!("{of_host:?} {}", link.name)))
        }
    };
    Some(Probe { namespace, device: link.index, mac, bridge: question.bridge, addresses: question.addresses })
}
