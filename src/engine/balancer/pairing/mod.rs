//! An instance among its peers: its role, what it knows of theirs, and when it gives the VIPs up.

mod rank;
mod reach;
mod roster;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use self::rank::Tenure;
use self::reach::Reach;
use self::roster::{Report, Roster};
use super::Balancer;
use crate::engine::Shared;
use crate::engine::view::PairView;
use crate::haproxy::config::{PEERS_PORT, Peering};
use crate::model::{ListenerProtocol, Model, Role};
use crate::net::Namespace;
use crate::vrrp::Stance;

/// For how long after a change of role the peers' answers are looked for more often.
const AFTERMATH: Duration = Duration::from_secs(3);
/// Between handovers that did not last.
const BETWEEN_HANDOVERS: Duration = Duration::from_secs(5);
/// For an election, beyond the advertisements that it waits for.
const LONGEST_ELECTION: Duration = Duration::from_secs(5);
/// For a peer to take over and hear this instance's last word.
const FAREWELL: Duration = Duration::from_millis(100);

pub struct Pair {
    role: Role,
    since: Instant,
    tenure: Tenure,
    /// `None` until the neighbours have been asked in this tenure.
    is_isolated: Option<bool>,
    is_reluctant: bool,
    reach: Reach,
    roster: Roster,
    /// Of this model.
    version: (Weak<Model>, u32),
    last_report: Option<Report>,
    /// Since when a standby has reached more than this instance does.
    outdone_since: Option<Instant>,
    handed_over_at: Option<Instant>,
    has_clients: bool,
    /// Segments may still be copied to the peer that had the VIPs.
    is_passing_on: bool,
    /// Clients that keep their connections open have yet to be sent to the peer.
    has_clients_to_shed: bool,
    /// As the network's sentry knows it.
    is_guarding_vips: bool,
}

impl Pair {
    pub fn new(role: Role, priority: Option<u8>) -> Box<Self> {
        Box::new(Self {
            role,
            since: Instant::now(),
            tenure: Tenure::of(priority),
            is_isolated: None,
            is_reluctant: false,
            reach: Reach::default(),
            roster: Roster::default(),
            version: (Weak::new(), 0),
            last_report: None,
            outdone_since: None,
            handed_over_at: None,
            has_clients: false,
            is_passing_on: true,
            has_clients_to_shed: false,
            is_guarding_vips: false,
        })
    }

    pub fn is_active(&self) -> bool {
        self.role == Role::Active
    }

    /// Whether it is waiting for a peer's word, or a peer for its own.
    pub fn is_hurried(&self) -> bool {
        let is_outdone =
            |(peer, _): (Report, _)| peer.role == Some(Role::Active) && self.outdoes(self.reach, peer.reach, peer);
        self.since.elapsed() < AFTERMATH
            || self.outdone_since.is_some()
            || self.roster.is_in_doubt()
            || (self.role == Role::Standby && self.roster.reports().any(is_outdone))
    }

    pub fn take_clients_to_shed(&mut self) -> bool {
        self.role == Role::Standby && std::mem::take(&mut self.has_clients_to_shed) && self.has_clients
    }

    pub fn view(&self, model: &Model) -> PairView {
        PairView {
            role: self.role,
            peers: self.roster.views(model, self.version.1, self.is_active().then_some(self.since)),
            is_isolated: self.is_active() && self.is_isolated == Some(true),
            is_blind: self.reach.is_blind,
        }
    }

    fn report(&self) -> Report {
        Report {
            version: self.version.1,
            role: Some(self.role),
            is_reluctant: self.is_reluctant,
            has_clients: self.has_clients && !self.is_active(),
            reach: self.reach,
        }
    }

    fn outdoes(&self, one: Reach, other: Reach, peer: Report) -> bool {
        one.exceeds(other, peer.version == self.version.1)
    }

    fn standbys(&self) -> impl Iterator<Item = (Report, Instant)> {
        self.roster.reports().filter(|(report, _)| report.role == Some(Role::Standby))
    }

    /// Why a standby should have the VIPs, if one should. A peer's verdict on members may be `lag` behind.
    fn reason_to_hand_over(
        &mut self,
        is_draining: bool,
        has_rival: bool,
        lag: impl Fn() -> Duration,
    ) -> Option<&'static str> {
        let better = self.standbys().filter(|(peer, _)| self.outdoes(peer.reach, self.reach, *peer));
        let newest = better.map(|(_, at)| at).max().filter(|_| self.is_active());
        self.outdone_since = newest.and(self.outdone_since.or(Some(Instant::now())));
        let is_fit = |(peer, _): (Report, _)| !peer.is_reluctant && !self.outdoes(self.reach, peer.reach, peer);
        if !self.is_active() || self.handed_over_at.is_some_and(|at| at.elapsed() < BETWEEN_HANDOVERS) {
            None
        } else if self.outdone_since.is_some_and(|since| newest > Some(since + lag())) {
            Some("a peer reaches members that this instance does not")
        } else if has_rival && self.tenure == Tenure::Isolated {
            // If that is no longer a peer, no election would settle it.
            Some("another machine has taken them while this one was cut off")
        } else {
            (is_draining && self.standbys().any(is_fit)).then_some("this host is draining")
        }
    }

    async fn review_tenure(&mut self, namespace: &Namespace, model: &Model) {
        if !self.is_active() {
            return;
        }
        let accepts = |(report, at): &(Report, Instant)| report.role != Some(Role::Active) && *at > self.since;
        let is_accepted = self.roster.reports().filter(accepts).count() == model.instance.peers.len();
        if is_accepted && self.roster.is_any_linked() {
            (self.tenure, self.is_isolated) = (Tenure::Settled, Some(false));
        } else if self.is_isolated != Some(false) || !self.roster.is_any_linked() {
            let is_isolated = *self.is_isolated.insert(Box::pin(reach::is_isolated(namespace, model)).await);
            self.tenure = if is_isolated { Tenure::Isolated } else { self.tenure };
        }
    }
}

impl Balancer {
    /// The recorded model and its namespace, if it has peers.
    fn paired(&self) -> Option<(Arc<Model>, Namespace)> {
        Some((self.record.model.clone().filter(|model| model.has_peers())?, self.namespace.clone()?))
    }

    /// Whether it is lone, or the active one.
    pub(super) fn has_vips(&self) -> bool {
        self.pair.as_ref().is_none_or(|pair| pair.is_active())
    }

    /// Comes before haproxy is brought in line with `model`.
    pub(super) async fn prepare_for_peers(&mut self, namespace: &Namespace, model: &Model) -> Result<()> {
        if model.has_peers() { Box::pin(self.candidate.prepare(namespace, model, PEERS_PORT)).await } else { Ok(()) }
    }

    /// Comes before the network takes from `old` what keepalived runs on: its address and MAC, or all its peers.
    pub(super) async fn leave_seat(&mut self, old: &Model, new: &Model) -> Result<()> {
        let seat = |Model { instance, .. }: &Model| {
            (instance.address_among_peers(), instance.vip_port.mac, instance.vip_port.id.clone())
        };
        let Some(namespace) = self.namespace.clone().filter(|_| seat(old) != seat(new)) else { return Ok(()) };
        if self.pair.as_ref().is_none_or(|pair| pair.is_active() && pair.standbys().next().is_none()) {
            // The VIPs of `old` are this instance's alone, and any others were found to be free.
            self.candidate.keep_vips();
        }
        if old.has_peers() { self.candidate.stand_down(&namespace, old).await } else { Ok(()) }
    }

    /// Reads the role, tells the peers, and hears from them.
    pub(super) async fn observe_peers(&mut self) {
        self.look_at_role().await;
        self.exchange_reports(|report| report).await;
    }

    async fn look_at_role(&mut self) {
        let Some((model, namespace)) = self.paired() else { return self.pair = None };
        let looked = self.candidate.look(&namespace, &model).await;
        let Ok(role) = looked.inspect_err(|cause| debug!("{cause:#}")) else { return };
        let pair = self.pair.get_or_insert_with(|| Pair::new(Role::Fault, None));
        if pair.role != role {
            (pair.role, pair.since, pair.tenure, pair.is_isolated) = (role, Instant::now(), Tenure::Fresh, None);
            pair.is_passing_on = true;
            match role {
                Role::Active if self.record.has_stood_by => warn!("took the VIPs over"),
                Role::Active => info!("has the VIPs"),
                Role::Standby => info!("stands by"),
                Role::Fault => info!("cannot have the VIPs"),
            }
        }
        if role == Role::Active && self.record.has_stood_by {
            let record = self.edit_record();
            (record.has_stood_by, record.takeovers) = (false, record.takeovers + 1);
        } else if role == Role::Standby && !self.record.has_stood_by && !self.candidate.is_unsettled(&model) {
            self.edit_record().has_stood_by = true;
        }
    }

    async fn exchange_reports(&mut self, amend: fn(Report) -> Report) {
        let (Some(pair), Some(model)) = (&mut self.pair, &self.record.model) else { return };
        let Some(peering) = Peering::of(&model.instance) else { return };
        if pair.version.0.as_ptr() != Arc::as_ptr(model) {
            pair.version = (Arc::downgrade(model), roster::version(model));
        }
        let mut listeners = model.load_balancer.listeners.iter().filter(|it| it.protocol != ListenerProtocol::Udp);
        pair.has_clients = listeners.any(|it| self.ledger.total(&it.id).active_connections > 0);
        let report = amend(pair.report());
        let contacts = self.proxy.exchange_notes(&peering, report.note()).await;
        pair.last_report = Some(report);
        pair.roster.update(model, &contacts.unwrap_or_default());
    }

    /// Holds keepalived to the recorded model and to what the last observation showed.
    pub(super) async fn tend_peers(&mut self, shared: &Shared) -> Result<()> {
        let Some((model, namespace)) = self.paired() else {
            return self.candidate.dismiss(self.namespace.as_ref()).await;
        };
        let Some(pair) = &mut self.pair else { return Ok(()) };
        let (lb, is_draining) = (&model.load_balancer, shared.is_draining.load(Relaxed));
        // Whatever is slow comes second, since a keepalived that has died leaves the VIPs behind.
        let result = if pair.role == Role::Fault {
            Box::pin(self.take_stance(shared, &namespace, &model)).await
        } else {
            Ok(())
        };
        let Some(pair) = &mut self.pair else { return Ok(()) };

        pair.review_tenure(&namespace, &model).await;
        // A handshake that began before the handover is no connection yet.
        let is_done = |(report, at): &(Report, Instant)| !report.has_clients && *at > pair.since + AFTERMATH / 2;
        if pair.is_passing_on
            && pair.is_active()
            && pair.roster.reports().filter(is_done).count() == model.instance.peers.len()
        {
            pair.is_passing_on = Box::pin(self.candidate.forget_former_holder(&namespace)).await.is_err();
        }
        let lost_by_peers = pair.roster.reports().fold(0, |all, (report, _)| all | report.reach.lost_pools);
        pair.reach = Reach::find(&namespace, lb, &self.members, (&self.proxy.failing_pools(), lost_by_peers)).await;
        pair.is_reluctant = is_draining || self.proxy.trouble().is_some();
        let reach = pair.reach;
        if let Some(reason) =
            pair.reason_to_hand_over(is_draining, self.faults.has_rival, || reach.lag(lb, shared.pair_polls.interval()))
        {
            warn!("handing the VIPs over, because {reason}");
            (pair.handed_over_at, pair.has_clients_to_shed) = (Some(Instant::now()), true);
            Box::pin(self.candidate.resign(&namespace, &model)).await?;
            self.look_at_role().await;
        }
        result?;
        self.take_stance(shared, &namespace, &model).await?;
        if self.pair.as_ref().is_some_and(|pair| pair.last_report != Some(pair.report())) {
            self.exchange_reports(|report| report).await;
        }
        self.candidate.enclose(&model, || self.proxy.limits(lb)).await
    }

    async fn take_stance(&mut self, shared: &Shared, namespace: &Namespace, model: &Model) -> Result<()> {
        let Some(pair) = &self.pair else { return Ok(()) };
        // keepalived sees a link that is down by itself, and so needs no agent to come back from that.
        let is_blocked = self.faults.is_cut_off && self.candidate.has_link();
        let stance = Stance {
            can_serve: self.proxy.is_serving() && !is_blocked,
            priority: rank::priority(&model.instance, pair.role, pair.tenure, pair.is_reluctant || pair.reach.is_blind),
        };
        let converged = self.candidate.converge(&shared.net, namespace, model, stance).await;
        self.look_at_role().await;
        if let Some(pair) = self.pair.as_mut().filter(|pair| pair.is_guarding_vips != pair.is_active()) {
            pair.is_guarding_vips = pair.is_active();
            shared.net.note_role(namespace, model, pair.is_guarding_vips);
        }
        converged
    }

    /// The last part of a change, which has taken effect only once some instance has the VIPs.
    pub(super) async fn await_election(&mut self, shared: &Shared) -> Result<()> {
        let Some((model, namespace)) = self.paired() else { return Ok(()) };
        let deadline = Instant::now() + LONGEST_ELECTION + shared.vrrp.advert_interval() * 6;
        while self.candidate.is_unsettled(&model) && Instant::now() < deadline {
            sleep(Duration::from_millis(25)).await;
            self.take_stance(shared, &namespace, &model).await?;
        }
        self.exchange_reports(|report| report).await;
        Ok(())
    }

    /// Hands the VIPs to any peer, and says that this instance will not be back.
    pub(super) async fn take_leave(&mut self) -> Result<()> {
        if let Some((model, namespace)) = self.paired() {
            self.candidate.stand_down(&namespace, &model).await.unwrap_or_else(|cause| warn!("{cause:#}"));
            self.exchange_reports(|report| Report { role: None, ..report }).await;
            sleep(FAREWELL).await;
        }
        self.pair = None;
        if self.record.has_stood_by {
            self.edit_record().has_stood_by = false;
        }
        self.candidate.dismiss(self.namespace.as_ref()).await
    }
}
