//! What an instance knows of itself and its peers, and what follows from that.

use std::sync::Weak;
use std::time::Duration;

use tokio::time::Instant;

use super::rank::{self, Tenure};
use super::reach::{self, Reach};
use super::roster::{Report, Roster};
use super::term::Term;
use crate::engine::view::PairView;
use crate::model::{Instance, Mac, Model, Role, Standing};
use crate::net::{Namespace, instance_mac};

/// For how long after a change of role the peers' answers are looked for more often.
const AFTERMATH: Duration = Duration::from_secs(3);
/// For a standby to report again.
const NEXT_REPORT: Duration = Duration::from_secs(10);
/// Between handovers that did not last.
const BETWEEN_HANDOVERS: Duration = Duration::from_secs(5);

pub struct Pair {
    pub(super) role: Role,
    since: Instant,
    pub(super) term: Term,
    draining_since: Option<Instant>,
    /// The total at the last review.
    connections: u64,
    is_reluctant: bool,
    standing: Standing,
    has_former_peer: bool,
    reach: Reach,
    pub(super) roster: Roster,
    /// Of this model.
    pub(super) version: (Weak<Model>, u32),
    pub(super) last_report: Option<Report>,
    /// Since when a standby has reached more than this instance does.
    outdone_since: Option<Instant>,
    handed_over_at: Option<Instant>,
    pub(super) has_clients: bool,
    /// Clients that keep their connections open have yet to be sent to the peer.
    has_clients_to_shed: bool,
    /// As the network's sentry knows it.
    pub(super) is_guarding_vips: bool,
}

impl Pair {
    pub fn new(role: Role, priority: Option<u8>) -> Box<Self> {
        Box::new(Self {
            role,
            since: Instant::now(),
            term: Term::new(Tenure::of(priority)),
            draining_since: None,
            connections: 0,
            is_reluctant: false,
            standing: Standing::Willing,
            has_former_peer: false,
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
        (self.role, self.since) = (role, Instant::now());
        self.term.restart(self.is_active());
    }

    pub(super) fn priority(&self, model: &Model, is_unopposed: bool) -> u8 {
        let tenure = self.term.claim(is_unopposed);
        let is_better = |(peer, _): (Report, _)| self.report().falls_short_of(peer);
        let is_second_best = self.reach.is_blind || self.roster.reports().any(is_better);
        rank::priority(&model.instance, self.role, tenure, self.is_reluctant || is_second_best)
    }

    /// Not in the moment after a takeover, when hundreds may have better things to do.
    pub(super) fn should_guard_vips(&self) -> bool {
        self.is_active() && (self.term.tenure() != Tenure::Fresh || self.since.elapsed() > AFTERMATH)
    }

    /// The MACs that are no rivals for the VIPs, because an election will settle it. An instance that has been cut off
    /// cannot know that it is still their peer.
    pub fn fellow_macs(&self, model: &Model) -> Vec<Mac> {
        let peers = model.instance.peers.iter().filter(|_| self.term.tenure() != Tenure::Isolated);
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
        let is_outdone = |(peer, _): (Report, _)| peer.role == Some(Role::Active) && self.report().exceeds(peer);
        self.since.elapsed() < AFTERMATH
            || self.outdone_since.is_some()
            || self.roster.is_in_doubt()
            || self.term.is_in_doubt()
            || (self.is_active() && self.draining_since.is_some_and(|since| since.elapsed() < NEXT_REPORT))
            || (self.role == Role::Standby && self.roster.reports().any(is_outdone))
    }

    pub fn take_clients_to_shed(&mut self) -> bool {
        self.role == Role::Standby && std::mem::take(&mut self.has_clients_to_shed) && self.has_clients
    }

    pub fn view(&self, model: &Model) -> PairView {
        PairView {
            role: self.role,
            peers: self.roster.views(model, self.report(), self.is_active().then_some(self.since)),
            is_isolated: self.term.is_unanswered(),
        }
    }

    pub(super) fn report(&self) -> Report {
        Report {
            version: self.version.1,
            role: Some(self.role),
            is_reluctant: self.is_reluctant,
            has_clients: self.has_clients && !self.is_active(),
            has_former_peer: self.has_former_peer,
            reach: self.reach,
        }
    }

    fn standbys(&self) -> impl Iterator<Item = (Report, Instant)> {
        self.roster.reports().filter(|(report, _)| report.role == Some(Role::Standby))
    }

    /// When a standby last said that it reaches more than this instance, which has the VIPs.
    fn last_outdone(&self) -> Option<Instant> {
        let better = self.standbys().filter(|(peer, _)| peer.exceeds(self.report()));
        better.map(|(_, at)| at).max().filter(|_| self.is_active())
    }

    /// A standby has no requests that could fail, so it tries every pool when it is about to be handed the VIPs.
    pub(super) fn suspect_pools(&self) -> u32 {
        let is_leaving = |peer: Report| peer.role == Some(Role::Active) && peer.is_reluctant;
        let suspects = |(peer, _)| if is_leaving(peer) { reach::ALL_POOLS } else { peer.reach.lost_pools };
        self.roster.reports().map(suspects).fold(self.reach.lost_pools, |all, some| all | some)
    }

    pub(super) fn note_fitness(&mut self, reach: Reach, instance: &Instance, is_draining: bool, is_troubled: bool) {
        (self.standing, self.has_former_peer) = (instance.standing, instance.peers.iter().any(|peer| peer.is_former));
        let is_draining = is_draining || self.standing == Standing::Leaving;
        (self.reach, self.is_reluctant) = (reach, is_draining || is_troubled || self.standing == Standing::Joining);
        self.outdone_since = self.last_outdone().and(self.outdone_since.or(Some(Instant::now())));
        self.draining_since = self.draining_since.or(Some(Instant::now())).filter(|_| is_draining);
    }

    pub(super) fn note_handover(&mut self) {
        (self.handed_over_at, self.has_clients_to_shed) = (Some(Instant::now()), true);
        self.term.note_handover();
    }

    /// Why a standby should have the VIPs, if one should. A peer's verdict on members may be `lag` behind.
    pub(super) fn reason_to_hand_over(&self, has_rival: bool, lag: impl Fn() -> Duration) -> Option<&'static str> {
        // An older report may be from before the peer broke, and another version may lack a VIP or a listener.
        let is_fit = |(peer, at): (Report, Instant)| {
            // A source that tells an instance to leave has compared them itself.
            let is_alike = peer.version == self.version.1 || self.standing == Standing::Leaving;
            let is_current = Some(at) > self.draining_since && is_alike && peer.reach.is_thorough;
            is_current && !peer.is_reluctant && !peer.falls_short_of(self.report())
        };
        if self.term.should_offer_vips() {
            Some("nobody answers this instance")
        } else if !self.is_active() || self.handed_over_at.is_some_and(|at| at.elapsed() < BETWEEN_HANDOVERS) {
            None
        } else if self.outdone_since.is_some_and(|since| self.last_outdone() > Some(since + lag())) {
            Some("a peer reaches members that this instance does not")
        } else if has_rival && self.term.tenure() == Tenure::Isolated {
            // If that is no longer a peer, no election would settle it.
            Some("another machine has taken them while this one was cut off")
        } else {
            (self.draining_since.is_some() && self.standbys().any(is_fit)).then_some("this instance is to move")
        }
    }

    /// `connections` is the total of all listeners.
    pub(super) async fn review_tenure(&mut self, namespace: &Namespace, model: &Model, connections: u64) {
        let has_new_clients = std::mem::replace(&mut self.connections, connections) < connections;
        if !self.is_active() {
            return;
        }
        let accepts = |(report, at): &(Report, Instant)| report.role != Some(Role::Active) && *at > self.since;
        let is_accepted = self.roster.reports().filter(accepts).count() == model.instance.peers.len();
        let is_linked = self.roster.is_any_linked();
        let is_heard_from = has_new_clients || (is_linked && self.term.is_answered());
        if is_accepted && is_linked {
            self.term.settle();
        } else if is_heard_from || !Box::pin(reach::is_isolated(namespace, model)).await {
            self.term.note_answer();
        } else {
            self.term.note_silence();
        }
    }
}
