//! What an instance tells its peers, and what it knows of them. No I/O.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::reach::Reach;
use crate::digest::sha256;
use crate::engine::view::PeerView;
use crate::haproxy::config::NOTE_LIFE;
use crate::haproxy::{Contact, Note};
use crate::model::{Model, Peer, Role};

/// Two haproxies that start or reload together can take two seconds to agree on one connection.
const RECONNECTION: Duration = Duration::from_secs(4);
/// A peer that has been out of touch for so long is no longer waited for.
const ABSENCE: Duration = Duration::from_secs(15);

/// Agents of different releases exchange these, so a bit keeps its meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    pub version: u32,
    /// `None` is its last word before it is removed.
    pub role: Option<Role>,
    /// It takes the VIPs only if nobody else can.
    pub is_reluctant: bool,
    /// It has connections although it lacks the VIPs.
    pub has_clients: bool,
    /// Its source has dropped one of its peers.
    pub has_former_peer: bool,
    pub reach: Reach,
}

const ROLES: [Option<Role>; 4] = [None, Some(Role::Active), Some(Role::Standby), Some(Role::Fault)];

impl Report {
    pub fn falls_short_of(self, other: Self) -> bool {
        self.reach.falls_short_of(other.reach, self.version == other.version)
    }

    pub fn exceeds(self, other: Self) -> bool {
        self.reach.exceeds(other.reach, self.version == other.version)
    }

    pub fn note(self) -> Note {
        let role = ROLES.iter().position(|role| *role == self.role).unwrap_or(0) as u32;
        let flags = role | u32::from(self.is_reluctant) << 2 | u32::from(self.reach.is_blind) << 3;
        let flags = flags | u32::from(self.has_clients) << 4 | u32::from(self.reach.is_thorough) << 5;
        [self.version, flags | u32::from(self.has_former_peer) << 6 | self.reach.lost_pools << 8]
    }

    fn of([version, flags]: Note) -> Self {
        let reach = Reach { is_blind: flags & 1 << 3 != 0, is_thorough: flags & 1 << 5 != 0, lost_pools: flags >> 8 };
        Self {
            version,
            role: ROLES[flags as usize & 3],
            is_reluctant: flags & 1 << 2 != 0,
            has_clients: flags & 1 << 4 != 0,
            has_former_peer: flags & 1 << 6 != 0,
            reach,
        }
    }
}

/// Stands for what every host should have alike: the load balancer, and who its instances are.
pub fn version(Model { load_balancer, instance }: &Model) -> u32 {
    let peers = instance.peers.iter().filter(|peer| !peer.is_former).map(|peer| peer.address);
    let mut instances: Vec<_> = peers.chain(instance.address_among_peers()).collect();
    instances.sort();
    let [a, b, c, d, ..] = sha256(&serde_json::to_vec(&(load_balancer, instances)).unwrap_or_default());
    u32::from_be_bytes([a, b, c, d])
}

#[derive(Default)]
pub struct Roster(BTreeMap<IpAddr, Acquaintance>);

#[derive(Default)]
struct Acquaintance {
    /// With the time at which it was written. It outlasts a reload of this instance's haproxy.
    report: Option<(Report, Instant)>,
    unlinked_since: Option<Instant>,
}

impl Roster {
    /// `contacts` is empty if haproxy could not be asked.
    pub fn update(&mut self, model: &Model, contacts: &BTreeMap<IpAddr, Contact>) {
        let (now, mut before) = (Instant::now(), std::mem::take(&mut self.0));
        for peer in &model.instance.peers {
            let (mut known, contact) = (before.remove(&peer.address).unwrap_or_default(), contacts.get(&peer.address));
            let written = |(note, age)| Some((Report::of(note), now.checked_sub(age)?));
            known.report = contact.and_then(|it| written(it.note?)).or(known.report);
            let is_linked = contact.is_some_and(|it| it.is_linked);
            known.unlinked_since = known.unlinked_since.or(Some(now)).filter(|_| !is_linked);
            self.0.insert(peer.address, known);
        }
    }

    /// The reports that can be believed, each with its time.
    pub fn reports(&self) -> impl Iterator<Item = (Report, Instant)> {
        self.0.values().filter_map(Acquaintance::report)
    }

    /// Whether every peer that is in touch has made such a report.
    pub fn all_in_touch(&self, is_so: impl Fn((Report, Instant)) -> bool) -> bool {
        self.0.values().filter(|known| known.is_in_touch()).all(|known| known.report().is_some_and(&is_so))
    }

    pub fn is_any_linked(&self) -> bool {
        self.0.values().any(|known| known.unlinked_since.is_none())
    }

    /// Whether a link has just been lost.
    pub fn is_in_doubt(&self) -> bool {
        self.0.values().any(|known| known.unlinked_since.is_some_and(|since| since.elapsed() < RECONNECTION))
    }

    /// `own` is this instance's report, and `active_since` when it took the VIPs, if it has them.
    pub fn views(&self, model: &Model, own: Report, active_since: Option<Instant>) -> Vec<PeerView> {
        // A host has one instance, so the address that it had before is no more.
        let has_moved = |peer: &Peer| {
            let mut listed = model.instance.peers.iter().filter(|it| !it.is_former && it.host == peer.host);
            peer.is_former && listed.any(|it| self.0.get(&it.address).and_then(Acquaintance::report).is_some())
        };
        let view = |peer: &Peer| {
            let known = self.0.get(&peer.address);
            let is_overtaken =
                |(report, at): &(Report, Instant)| report.role == Some(Role::Active) && active_since > Some(*at);
            let report = known.and_then(Acquaintance::report).filter(|it| !is_overtaken(it)).map(|(report, _)| report);
            PeerView {
                peer: peer.clone(),
                role: report.and_then(|report| report.role),
                has_same_version: report.map(|report| report.version == own.version),
                is_blind: report.is_some_and(|report| report.reach.is_blind),
                misses_a_pool: report.is_some_and(|it| it.falls_short_of(own)),
                has_former_peer: report.is_some_and(|it| it.has_former_peer),
                lacks_agent: known.is_some_and(|known| known.unlinked_since.is_none() && known.report().is_none()),
                has_gone: known.is_some_and(Acquaintance::has_gone) || has_moved(peer),
            }
        };
        model.instance.peers.iter().map(view).collect()
    }
}

impl Acquaintance {
    fn is_in_touch(&self) -> bool {
        self.unlinked_since.is_none_or(|since| since.elapsed() < RECONNECTION)
    }

    fn report(&self) -> Option<(Report, Instant)> {
        self.report.filter(|(report, at)| self.is_in_touch() && report.role.is_some() && at.elapsed() < NOTE_LIFE)
    }

    fn has_gone(&self) -> bool {
        let has_said_so = self.report.is_some_and(|(report, _)| report.role.is_none());
        self.unlinked_since.is_some_and(|since| has_said_so || since.elapsed() >= ABSENCE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example;

    #[tokio::test]
    async fn a_former_address_has_gone_once_its_host_reports_from_the_new_one() {
        let mut model = example::model(example::web());
        let former = Peer { is_former: true, ..example::peer("b", "192.0.2.12") };
        model.instance.peers = vec![former, example::peer("b", "192.0.2.32"), example::peer("c", "192.0.2.33")];
        let standby = Report::of([7, 2]);
        let has_gone_after_word_from = |place: usize| {
            let mut roster = Roster::default();
            let contact = Contact { is_linked: true, note: Some((standby.note(), Duration::ZERO)) };
            roster.update(&model, &[(model.instance.peers[place].address, contact)].into());
            roster.views(&model, standby, None)[0].has_gone
        };
        assert_eq!([0, 1, 2].map(has_gone_after_word_from), [false, true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_report_is_believed_through_a_reload_but_not_after_a_takeover_or_a_silence() {
        let mut model = example::model(example::web());
        model.instance.peers = vec![example::peer("b", "192.0.2.12")];
        let reach = Reach { is_blind: true, is_thorough: true, lost_pools: 1 << 23 };
        let report = Report {
            version: 7,
            role: Some(Role::Active),
            is_reluctant: false,
            has_clients: true,
            has_former_peer: true,
            reach,
        };
        assert_eq!(report.note(), [7, 0x8000_0079], "the format of a note is fixed");
        assert_eq!(Report::of(report.note()), report);

        let mut roster = Roster::default();
        let contact = Contact { is_linked: true, note: Some((report.note(), Duration::from_secs(1))) };
        roster.update(&model, &[(model.instance.peers[0].address, contact)].into());
        roster.update(&model, &BTreeMap::new());
        let seen =
            |active_since| roster.views(&model, report, active_since).pop().map(|it| (it.role, it.has_gone)).unwrap();
        assert_eq!([seen(None), seen(Some(Instant::now()))], [(Some(Role::Active), false), (None, false)]);
        tokio::time::sleep(RECONNECTION).await;
        assert_eq!(seen(None), (None, false));
        tokio::time::sleep(ABSENCE).await;
        assert_eq!(seen(None), (None, true));
    }
}
