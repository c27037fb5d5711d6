//! An instance among its peers: its role, what it knows of theirs, and when it gives the VIPs up.

mod pair;
mod rank;
mod reach;
mod roster;
mod term;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

pub use self::pair::Pair;
use self::reach::Reach;
use self::roster::Report;
use super::Balancer;
use crate::engine::Shared;
use crate::haproxy::Duty;
use crate::haproxy::config::{PEERS_PORT, Peering};
use crate::model::{ListenerProtocol, Model, Role, Standing};
use crate::net::Namespace;
use crate::vrrp::Stance;

/// For an election, beyond the advertisements that it waits for.
const LONGEST_ELECTION: Duration = Duration::from_secs(5);
/// For a peer to take over and hear this instance's last word.
const FAREWELL: Duration = Duration::from_millis(100);

impl Balancer {
    /// The recorded model and its namespace, if it has peers.
    fn paired(&self) -> Option<(Arc<Model>, Namespace)> {
        Some((self.record.model.clone().filter(|model| model.has_peers())?, self.namespace.clone()?))
    }

    /// Whether it is lone, or the active one.
    pub(super) fn has_vips(&self) -> bool {
        self.pair.as_ref().is_none_or(|pair| pair.is_active())
    }

    pub(super) fn duty_to_peers(&self, model: &Model) -> Option<Duty> {
        let peering = Peering::of(&model.instance)?;
        Some(Duty { peering, has_vips: self.has_vips(), lifeline: self.candidate.lifeline() })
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
        // A takeover since the last poll would otherwise go uncounted.
        self.look_at_role().await;
        match (old.has_peers(), new.has_peers()) {
            (true, true) => self.candidate.vacate(&namespace, old).await?,
            (true, false) => _ = self.candidate.stand_down(&namespace, old).await?,
            // The VIPs of `old` are this instance's alone, and any others were found to be free.
            (false, _) => self.candidate.keep_vips(),
        }
        Ok(())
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
            pair.enter(role);
            match role {
                Role::Active if self.record.has_stood_by => warn!("took the VIPs over"),
                Role::Active => info!("has the VIPs"),
                Role::Standby => info!("stands by"),
                Role::Fault => info!("cannot have the VIPs"),
            }
        }
        let stands_by = role == Role::Standby && !self.candidate.is_unsettled(&model);
        // Advertisements alone may be old ones, which a host that is no longer a peer had queued during the cut.
        if stands_by && pair.roster.is_any_linked() {
            pair.term.rejoin();
        }
        if role == Role::Active && self.record.has_stood_by {
            let record = self.edit_record();
            (record.has_stood_by, record.takeovers) = (false, record.takeovers + 1);
        } else if stands_by && !self.record.has_stood_by {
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
            return self.candidate.dismiss(self.namespace.as_ref(), self.record.model.as_deref()).await;
        };
        let Some(pair) = &mut self.pair else { return Ok(()) };
        let lb = &model.load_balancer;
        // Whatever is slow comes second, since a keepalived that has died leaves the VIPs behind.
        if pair.role == Role::Fault {
            Box::pin(self.take_stance(shared, &namespace, &model)).await?;
        }
        let Some(pair) = &mut self.pair else { return Ok(()) };

        pair.review_tenure(&namespace, &model, self.ledger.grand_total().total_connections).await;
        if pair.may_stop_passing_on() {
            Box::pin(self.candidate.forget_former_holder(&namespace)).await.unwrap_or_else(|cause| debug!("{cause:#}"));
        }
        let reach =
            Reach::find(&namespace, lb, &self.members, (&self.proxy.failing_pools(), pair.suspect_pools())).await;
        pair.note_fitness(reach, &model.instance, shared.is_draining.load(Relaxed), self.proxy.trouble().is_some());
        let lag = || reach.lag(lb, shared.pair_polls.interval());
        if let Some(reason) = pair.reason_to_hand_over(self.faults.has_rival, lag) {
            warn!("handing the VIPs over, because {reason}");
            pair.note_handover();
            Box::pin(self.candidate.resign(&namespace, &model)).await?;
            self.look_at_role().await;
        }
        self.take_stance(shared, &namespace, &model).await?;
        if self.pair.as_ref().is_some_and(|pair| pair.last_report != Some(pair.report())) {
            self.exchange_reports(|report| report).await;
        }
        self.candidate.enclose(&model, || self.proxy.limits(lb)).await
    }

    async fn take_stance(&mut self, shared: &Shared, namespace: &Namespace, model: &Model) -> Result<()> {
        let Some(pair) = &self.pair else { return Ok(()) };
        // keepalived sees a link that is down by itself, but would come back without asking who has the VIPs by then.
        let is_blocked = self.faults.is_cut_off || !self.candidate.has_link();
        let priority = pair.priority(model, self.candidate.is_unopposed());
        // One that is deaf would draw clients away from the peer that serves them.
        let keeps_announcing = priority != rank::ISOLATED;
        // A haproxy that died during this pass gets its chance to be replaced.
        let can_serve = (self.proxy.is_serving() || self.proxy.has_just_died()) && !is_blocked;
        let stance = Stance { can_serve, priority, keeps_announcing };
        let converged = self.candidate.converge(&shared.net, namespace, model, stance).await;
        self.look_at_role().await;
        if let Some(pair) = self.pair.as_mut().filter(|pair| pair.is_guarding_vips != pair.should_guard_vips()) {
            pair.is_guarding_vips ^= true;
            shared.net.note_role(namespace, model, pair.is_guarding_vips);
        }
        converged
    }

    /// The last part of a change, which has taken effect only once some instance has the VIPs.
    pub(super) async fn await_election(&mut self, shared: &Shared) -> Result<()> {
        let Some((model, namespace)) = self.paired() else { return Ok(()) };
        if model.instance.standing == Standing::Joining {
            return Ok(());
        }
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
            if let Err(cause) = self.candidate.stand_down(&namespace, &model).await {
                warn!("{cause:#}");
            }
            self.exchange_reports(|report| Report { role: None, ..report }).await;
            sleep(FAREWELL).await;
        }
        self.pair = None;
        if self.record.has_stood_by {
            self.edit_record().has_stood_by = false;
        }
        self.candidate.dismiss(self.namespace.as_ref(), None).await
    }
}
