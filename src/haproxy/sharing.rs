//! What the agent puts in the stick tables that peers share: a note on its instance, and clients from before a reload.
//! No I/O.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::config::names::pool_of;
use super::config::{NOTE_LIFE, peer_name};
use super::layout::{Layout, Target};
use crate::model::Pool;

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

/// The commands that put a pool's `map` into its table in a process that runs `config`, since peers learn only the table.
/// A cookie that could mean something on haproxy's socket joins it with its client's next request.
pub fn table_entries(map: &str, pool: &Pool, config: &Layout) -> Vec<String> {
    let mut backends = config.sections.iter().filter_map(|section| section.header.strip_prefix("backend "));
    // The pool's first backend has the table.
    let Some(table) = backends.find(|backend| pool_of(backend) == &*pool.id) else { return Vec::new() };
    let entry = |line: &str| {
        let (key, member) = line.split_once(' ')?;
        let number =
            config.servers.get(&Target { backend: table.to_owned(), name: member.to_owned() })?.number("id")?;
        let key = match key.parse() {
            Ok(IpAddr::V4(client)) => client.to_ipv6_mapped().to_string(),
            Ok(client) => client.to_string(),
            Err(_) => String::from_utf8(hex::decode(key).ok()?).ok()?,
        };
        let is_plain = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"%+-./:=_|~".contains(&byte));
        is_plain.then(|| format!("set table {table} key {key} data.server_id {number}"))
    };
    map.lines().filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_returns_to_the_table_by_number_and_a_cookie_only_if_it_is_plain() {
        let (pool, config) =
            (crate::model::example::web().pools.remove(0), "backend web\n server m1 192.0.2.1:80 id 7");
        let commands = table_entries("192.0.2.9 m1\n613D62 m1\n613B62 m1\n6162 gone\n", &pool, &Layout::parse(config));
        assert_eq!(
            commands,
            ["::ffff:192.0.2.9", "a=b"].map(|key| format!("set table web key {key} data.server_id 7"))
        );
    }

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
