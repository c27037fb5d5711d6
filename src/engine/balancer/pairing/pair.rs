//! What an instance knows of itself and its peers, and what follows from that.

use std::sync::Weak;
use std::time::Duration;

use tokio::time::Instant;

use super::rank::{self, Tenure};
use super::reach::{self, Reach};
use super::roster::{Report, Roster};
use crate::engine::view::PairView;
use crate::model::{Mac, Model, Role};
use crate::net::{Namespace, instance_mac};

/// For how long after a change of role the peers' answers are looked for more often.
const AFTERMATH: Duration = Duration::from_secs(3);
/// For two active sides to hear each other once they can, and then some.
const HEALING: Duration = Duration::from_secs(10);
/// For a standby to report again.
const NEXT_REPORT: Duration = Duration::from_secs(10);
/// Between handovers that did not last.
const BETWEEN_HANDOVERS: Duration = Duration::from_secs(5);

pub struct Pair {
    pub(super) role: Role,
    since: Instant,
    tenure: Tenure,
    /// `None` until the neighbours have been asked in this tenure.
    is_isolated: Option<bool>,
    /// The tenure that it had before it was isolated, and when that was last confirmed.
    isolation: Option<(Tenure, Instant)>,
    /// In a row.
    silent_roll_calls: u8,
    /// It has let the VIPs go once in this isolation. An instance that is only deaf is still heard, so no standby would
    /// take them otherwise.
    pub(super) has_offered_vips: bool,
    draining_since: Option<Instant>,
    /// The total at the last review.
    connections: u64,
    pub(super) is_reluctant: bool,
    pub(super) reach: Reach,
    pub(super) roster: Roster,
    /// Of this model.
    pub(super) version: (Weak<Model>, u32),
    pub(super) last_report: Option<Report>,
    /// Since when a standby has reached more than this instance does.
    outdone_since: Option<Instant>,
    pub(super) handed_over_at: Option<Instant>,
    pub(super) has_clients: bool,
    /// Clients that keep their connections open have yet to be sent to the peer.
    pub(super) has_clients_to_shed: bool,
    /// As the network's sentry knows it.
    pub(super) is_guarding_vips: bool,
}

impl Pair {
    pub fn new(role: Role, priority: Option<u8>) -> Box<Self> {
        Box::new(Self {
            role,
            since: Instant::now(),
            tenure: Tenure::of(priority),
            is_isolated: None,
            isolation: None,
            silent_roll_calls: 0,
            has_offered_vips: false,
            draining_since: None,
            connections: 0,
            is_reluctant: false,
            reach: Reach::default(),
            roster: Roster::default(),
            version: (Weak::new(), 0),
            last_report: None,
            outdone_since: None,
            handed_over_at: None,
            has_clients: false,
            has_clients_to_shed: false,
            is_guarding_vips: false,
        })
    }

    pub fn is_active(&self) -> bool {
        self.role == Role::Active
    }

    pub(super) fn enter(&mut self, role: Role) {
        (self.role, self.since, self.tenure) = (role, Instant::now(), Tenure::Fresh);
        (self.is_isolated, self.silent_roll_calls) = (None, 0);
        if self.has_offered_vips && self.is_active() {
            (self.tenure, self.isolation) = (Tenure::Isolated, Some((Tenure::Fresh, Instant::now())));
        }
    }

    pub(super) fn priority(&self, model: &Model, is_unopposed: bool) -> u8 {
        let tenure = match self.tenure {
            _ if self.has_offered_vips => Tenure::Isolated,
            Tenure::Fresh if is_unopposed => Tenure::Unopposed,
            tenure => tenure,
        };
        rank::priority(&model.instance, self.role, tenure, self.is_reluctant || self.reach.is_blind)
    }

    /// Not in the moment after a takeover, when hundreds may have better things to do.
    pub(super) fn should_guard_vips(&self) -> bool {
        self.is_active() && (self.tenure != Tenure::Fresh || self.since.elapsed() > AFTERMATH)
    }

    /// The MACs that are no rivals for the VIPs, because an election will settle it. An instance that has been cut off
    /// cannot know that it is still their peer.
    pub fn fellow_macs(&self, model: &Model) -> Vec<Mac> {
        let peers = model.instance.peers.iter().filter(|_| self.tenure != Tenure::Isolated);
        peers.map(|peer| instance_mac(peer.address)).collect()
    }

    pub(super) fn may_stop_passing_on(&self) -> bool {
        // A handshake that began before the handover is no connection yet.
        let is_done = |(report, at): (Report, Instant)| {
            !report.has_clients && report.role != Some(Role::Active) && at > self.since + AFTERMATH / 2
        };
        self.is_active() && self.roster.all_in_touch(is_done)
    }

    /// Whether it is waiting for a peer's word, or a peer for its own.
    pub fn is_hurried(&self) -> bool {
        let is_outdone =
            |(peer, _): (Report, _)| peer.role == Some(Role::Active) && self.outdoes(self.reach, peer.reach, peer);
        self.since.elapsed() < AFTERMATH
            || self.outdone_since.is_some()
            || self.roster.is_in_doubt()
            || (self.silent_roll_calls > 0 && !self.has_offered_vips)
            || (self.is_active() && self.draining_since.is_some_and(|since| since.elapsed() < NEXT_REPORT))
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

    pub(super) fn report(&self) -> Report {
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

    pub(super) fn standbys(&self) -> impl Iterator<Item = (Report, Instant)> {
        self.roster.reports().filter(|(report, _)| report.role == Some(Role::Standby))
    }

    /// Why a standby should have the VIPs, if one should. A peer's verdict on members may be `lag` behind.
    pub(super) fn reason_to_hand_over(
        &mut self,
        is_draining: bool,
        has_rival: bool,
        lag: impl Fn() -> Duration,
    ) -> Option<&'static str> {
        let better = self.standbys().filter(|(peer, _)| self.outdoes(peer.reach, self.reach, *peer));
        let newest = better.map(|(_, at)| at).max().filter(|_| self.is_active());
        self.outdone_since = newest.and(self.outdone_since.or(Some(Instant::now())));
        self.draining_since = self.draining_since.or(Some(Instant::now())).filter(|_| is_draining);
        if self.silent_roll_calls > 1 && !self.has_offered_vips {
            self.has_offered_vips = true;
            return Some("nobody answers this instance");
        }
        // An older report may be from before the peer broke, and another version may lack a VIP or a listener.
        let is_fit = |(peer, at): (Report, Instant)| {
            let is_current = Some(at) > self.draining_since && peer.version == self.version.1;
            is_current && !peer.is_reluctant && !self.outdoes(self.reach, peer.reach, peer)
        };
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

    /// `connections` is the total of all listeners.
    pub(super) async fn review_tenure(&mut self, namespace: &Namespace, model: &Model, connections: u64) {
        if !self.is_active() {
            (self.connections, self.isolation) = (connections, None);
            return;
        }
        let accepts = |(report, at): &(Report, Instant)| report.role != Some(Role::Active) && *at > self.since;
        let is_accepted = self.roster.reports().filter(accepts).count() == model.instance.peers.len();
        if is_accepted && self.roster.is_any_linked() {
            (self.tenure, self.is_isolated, self.connections) = (Tenure::Settled, Some(false), connections);
            self.silent_roll_calls = 0;
        } else if self.is_isolated != Some(false) || !self.roster.is_any_linked() {
            let has_new_clients = std::mem::replace(&mut self.connections, connections) < connections;
            let is_isolated = !has_new_clients && Box::pin(reach::is_isolated(namespace, model)).await;
            self.is_isolated = Some(is_isolated);
            self.silent_roll_calls = if is_isolated { self.silent_roll_calls.saturating_add(1) } else { 0 };
            if is_isolated {
                self.isolation = Some((self.isolation.map_or(self.tenure, |(before, _)| before), Instant::now()));
                self.tenure = Tenure::Isolated;
            }
        }
        // A split that has healed would have been decided by now, so the neighbours had only been slow.
        let is_over = |(_, last): &mut (Tenure, Instant)| self.is_isolated == Some(false) && last.elapsed() > HEALING;
        if let Some((before, _)) = self.isolation.take_if(is_over).filter(|_| self.tenure == Tenure::Isolated) {
            self.tenure = before;
        }
        self.has_offered_vips &= self.tenure == Tenure::Isolated;
    }
}
