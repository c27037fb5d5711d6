//! The kernel's side of an instance with peers: where its VIPs are, and the device that lets it have them.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use nix::errno::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep_until};

use super::{Host, blocking};
use crate::model::Model;
use crate::net::announce::send_round;
use crate::net::kernel::{Kernel, interface_request};
use crate::net::layout::{Layout, inner_name};
use crate::net::probe::{Holder, Probe};
use crate::net::step::KernelStep;
use crate::net::watch::NamespaceWatch;
use crate::net::{Identity, Namespace};
use crate::task::{Task, Wake, spawn_owned};

/// A tun device that carries nothing, and that keepalived tracks. It has a carrier while haproxy or the agent holds it
/// open, so a haproxy that dies with no agent to replace it costs the instance its VIPs.
pub const LIFELINE: &str = "lifeline";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sight {
    /// The name and index of the VIPs' port, if it is there.
    pub port: Option<(String, u32)>,
    pub has_link: bool,
    /// Those that keepalived has put on it.
    pub vips: BTreeSet<IpAddr>,
    /// Its index, if it is there.
    pub lifeline: Option<u32>,
    /// With a carrier.
    pub is_lifeline_up: bool,
}

/// An instance's namespace, watched for VIPs that come and go.
pub struct Mooring {
    namespace: Namespace,
    watch: Arc<AsyncFd<NamespaceWatch>>,
    is_outdated: bool,
    sight: Sight,
    /// The agent's own hold on the lifeline with this index.
    hold: Option<(u32, Arc<OwnedFd>)>,
    _watcher: Task,
}

impl Mooring {
    /// After a change it waits for its `turn` to `wake` the keeper.
    pub async fn open(namespace: &Namespace, turn: impl Fn() -> Instant + Send + 'static, wake: Wake) -> Result<Self> {
        let watch = namespace.run(|| Ok(NamespaceWatch::of_devices_and_addresses()?)).await?;
        // SAFETY: the watch owns its socket, which stays open under one number for as long as it lives.
        let watch =
            unsafe { AsyncFd::register_with_interest(watch, Interest::READABLE) }.map_err(std::io::Error::from)?;
        let watch = Arc::new(watch);
        let heard = watch.clone();
        let watcher = spawn_owned(async move {
            while let Ok(mut ready) = heard.readable().await {
                // The next look empties the socket.
                ready.clear_ready();
                sleep_until(turn()).await;
                wake();
            }
        });
        let (namespace, sight) = (namespace.clone(), Sight::default());
        Ok(Self { namespace, watch, is_outdated: true, sight, hold: None, _watcher: watcher })
    }

    pub fn identity(&self) -> Identity {
        self.namespace.identity()
    }

    /// As of the last `look`.
    pub fn sight(&self) -> &Sight {
        &self.sight
    }

    /// It asks the kernel nothing unless something has happened.
    pub async fn look(&mut self, model: &Model) -> Result<&Sight> {
        let name = inner_name(&model.instance.vip_port);
        let is_other_port = self.sight.port.as_ref().is_none_or(|(seen, _)| *seen != name);
        self.is_outdated |= self.watch.get_ref().heard_something() || is_other_port;
        if self.is_outdated {
            let observed = Box::pin(inside(&self.namespace, Kernel::observe_namespace)).await?;
            let (port, lifeline) = (observed.inner(&name), observed.inner(LIFELINE));
            self.sight = Sight {
                port: port.map(|link| (name.clone(), link.index)),
                has_link: port.is_some_and(|link| link.is_up && link.has_carrier),
                vips: observed.addresses.iter().filter(|held| held.is_floating).map(|held| held.cidr.ip()).collect(),
                lifeline: lifeline.map(|link| link.index),
                is_lifeline_up: lifeline.is_some_and(|link| link.is_up && link.has_carrier),
            };
            self.is_outdated = false;
        }
        Ok(&self.sight)
    }

    /// Makes the lifeline if there is none. A new one is down.
    pub async fn hold_lifeline(&mut self, model: &Model) -> Result<()> {
        if self.look(model).await?.lifeline.is_none_or(|index| self.hold.as_ref().is_none_or(|it| it.0 != index)) {
            // The hold would give the carrier back, with nobody having asked who has the VIPs by now.
            if self.sight.lifeline.is_some() && !self.sight.is_lifeline_up {
                self.set_lifeline(false).await?;
            }
            let queue = self.namespace.run(open_lifeline).await.context("cannot open /dev/net/tun for keepalived")?;
            self.hold = self.look(model).await?.lifeline.map(|index| (index, Arc::new(queue)));
        }
        Ok(())
    }

    /// For haproxy to inherit.
    pub fn lifeline(&self) -> Option<&Arc<OwnedFd>> {
        self.hold.as_ref().map(|(_, queue)| queue)
    }

    /// While it is down, keepalived lets a peer have the VIPs.
    pub fn set_lifeline(&self, is_up: bool) -> impl Future<Output = Result<()>> + use<> {
        let namespace = self.namespace.clone();
        async move { inside(&namespace, move |kernel| kernel.set_up(LIFELINE, is_up)).await }
    }

    /// Removes what a keepalived that was killed has left, and with `for_good` the lifeline too.
    pub async fn clear(namespace: &Namespace, for_good: bool) -> Result<()> {
        inside(namespace, move |kernel| {
            let floating = kernel.observe_namespace()?.addresses.into_iter().filter(|held| held.is_floating);
            let removals = floating.map(|held| KernelStep::RemoveAddress { device: held.device, cidr: held.cidr });
            let deletion = for_good.then(|| KernelStep::DeleteInner { name: LIFELINE.into() });
            removals.chain(deletion).try_for_each(|step| kernel.apply(&step).with_context(|| format!("cannot {step}")))
        })
        .await
    }

    /// Finds who else answers for the VIPs. With OpenStack nobody is asked.
    pub fn holders(&self, model: &Model) -> impl Fn() -> BoxFuture<'static, Result<Vec<Holder>>> + use<> {
        let (port, vips) = (&model.instance.vip_port, &model.load_balancer.vips);
        let probe = port.plug.segment().zip(self.sight.port.as_ref()).map(|((bridge, _), (_, index))| Probe {
            namespace: Some(self.namespace.clone()),
            device: *index,
            mac: port.mac,
            bridge: bridge.to_string(),
            addresses: vips.iter().map(|vip| vip.cidr).collect(),
        });
        move || match probe.clone() {
            Some(probe) => Box::pin(async move { probe.holders().await }),
            None => Box::pin(async { Ok(Vec::new()) }),
        }
    }
}

impl Host {
    /// Another machine with a VIP is a rival only while this instance has it too.
    pub fn note_role(&self, namespace: &Namespace, model: &Model, is_active: bool) {
        self.sentries.note_role(namespace.name(), is_active);
        let watched = self.namespaces.lock().get(&model.load_balancer.id).cloned();
        if let Some(layout) = watched.and_then(|watched| watched.settled.lock().clone()) {
            self.sentries.guard(namespace, &layout);
        }
    }

    /// Draws the VIPs' traffic to this instance, whether or not keepalived has claimed them.
    pub async fn announce_vips_once(&self, model: &Model) -> Result<()> {
        send_round(Arc::new(Layout::of_ports(&model.load_balancer.id, &model.ports_with_vips()[..1]))).await.map(drop)
    }
}

async fn inside<T: Send + 'static>(
    namespace: &Namespace,
    work: impl FnOnce(&Kernel) -> Result<T> + Send + 'static,
) -> Result<T> {
    blocking(&Arc::new(Kernel::open(Some(namespace)).await?), work).await
}

/// It has several queues, so that an agent can add its own to the one that a running haproxy has.
fn open_lifeline() -> Result<OwnedFd> {
    let queue = OwnedFd::from(File::options().read(true).write(true).open("/dev/net/tun")?);
    let mut request = interface_request(LIFELINE);
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_MULTI_QUEUE) as libc::c_short;
    // SAFETY: the first command reads and writes one `ifreq`, which outlives the call. The second takes a plain number.
    unsafe {
        Errno::result(libc::ioctl(queue.as_raw_fd(), libc::TUNSETIFF, &raw mut request))?;
        Errno::result(libc::ioctl(queue.as_raw_fd(), libc::TUNSETPERSIST, 1 as libc::c_ulong))?;
    }
    Ok(queue)
}
