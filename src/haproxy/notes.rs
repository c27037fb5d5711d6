//! The stick table in which each agent keeps a note on its instance, and haproxy's links to its peers. No I/O.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::config::{NOTE_LIFE, peer_name};

/// What the numbers mean is the engine's business.
pub type Note = [u32; 2];

/// What haproxy knows of one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Contact {
    pub is_linked: bool,
    /// With its age.
    pub note: Option<(Note, Duration)>,
}

/// Leaves `note`, and asks for all that `parse` reads.
pub fn exchange(own: IpAddr, [one, two]: Note) -> String {
    let key = match own {
        IpAddr::V4(own) => own.to_ipv6_mapped(),
        IpAddr::V6(own) => own,
    };
    format!("set table .instances key {key} data.gpt0 {one} data.gpc0 {two};show table .instances;show peers")
}

pub fn parse(reply: &str, peers: &[IpAddr]) -> BTreeMap<IpAddr, Contact> {
    fn field<T: std::str::FromStr>(line: &str, name: &str) -> Option<T> {
        line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
    }
    let contact = |peer: IpAddr| {
        let is_its = |line: &&str| field::<IpAddr>(line, "key").is_some_and(|key| key.to_canonical() == peer);
        let note = reply.lines().find(is_its).and_then(|line| {
            let age = NOTE_LIFE.saturating_sub(Duration::from_millis(field(line, "exp")?));
            Some(([field(line, "gpt0")?, field(line, "gpc0")?], age))
        });
        // The status stays that of the last connection after it has ended.
        let id = format!(" id={}(remote", peer_name(peer));
        let is_linked = |line: &str| line.contains(&id) && line.contains("status=ESTA") && !line.contains("inactive)");
        Contact { is_linked: reply.lines().any(is_linked), note }
    };
    peers.iter().map(|peer| (*peer, contact(*peer))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_linked_only_while_it_has_a_connection() {
        let reply = "0x1: key=::ffff:192.0.2.1 use=0 exp=24000 shard=0 gpt0=4294967295 gpc0=7\n\
            0x2: id=at_192.0.2.1(remote,inactive) addr=192.0.2.1:1023 last_status=ESTA\n\
            0x3: id=at_192.0.2.12(remote,active) addr=192.0.2.12:1023 last_status=ESTA\n\
            0x4: id=at_192.0.2.13(remote,active) addr=192.0.2.13:1023 last_status=CONN";
        let found = parse(reply, &[1, 12, 13].map(|host| [192, 0, 2, host].into()));
        let found: Vec<_> = found.values().map(|it| (it.is_linked, it.note)).collect();
        assert_eq!(found, [(false, Some(([u32::MAX, 7], Duration::from_secs(1)))), (true, None), (false, None)]);
    }
}
