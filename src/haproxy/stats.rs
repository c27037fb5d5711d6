//! The reply to `show stat`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use parking_lot::Mutex;

use super::layout::Target;
use crate::model::{Counters, Id};

pub const OF_LISTENERS: &str = "show stat -1 1 -1";
pub const OF_EVERYTHING: &str = "show stat -1 7 -1";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub listeners: Vec<(Id, Counters)>,
    pub backends: Vec<(String, Outcomes)>,
    pub servers: Vec<ServerStats>,
}

/// A backend's requests or connections that have ended, and those of them that reached no server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcomes {
    pub ended: u64,
    pub unconnected: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerStats {
    pub backend: String,
    pub name: String,
    /// The Python agent's socket does not show it.
    pub endpoint: Option<SocketAddr>,
    pub state: State,
    /// For a server that haproxy checks.
    pub streak: Option<Streak>,
    /// `None` until this process has finished a check.
    pub last_check: Option<String>,
    /// Whether that one succeeded.
    pub has_passed: bool,
    pub first_check: FirstCheck,
    /// How often its checks have taken it out.
    pub falls: u64,
    pub seconds_since_change: u32,
    pub traffic: Counters,
}

/// The checks in a row that disagree with a server's state, and how many would change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Streak {
    pub length: u32,
    pub needed: u32,
}

impl Streak {
    /// haproxy has one count, which runs from 0 to `rise + fall - 1`. A server that begins up begins it lower than the
    /// top, so the count tells of failures only if the server `has_failed` its last check.
    fn parse(state: State, has_failed: bool, [health, rise, fall]: [&str; 3]) -> Option<Self> {
        let [health, rise, fall]: [u32; 3] = [health.parse().ok()?, rise.parse().ok()?, fall.parse().ok()?];
        Some(match state {
            State::Up if !has_failed => Self { length: 0, needed: fall },
            State::Up => Self { length: rise.saturating_add(fall).saturating_sub(health).max(1) - 1, needed: fall },
            State::Down | State::Maintenance => Self { length: health, needed: rise },
        })
    }
}

/// Of this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstCheck {
    NotBegun,
    UnderWay,
    Done,
}

impl ServerStats {
    pub fn target(&self) -> Target {
        Target { backend: self.backend.clone(), name: self.name.clone() }
    }

    /// Whether it is up, or would be if haproxy had counted its whole streak.
    pub fn is_well(&self) -> bool {
        (self.state == State::Up) != self.is_due_to_turn()
    }

    pub fn is_due_to_turn(&self) -> bool {
        self.state != State::Maintenance
            && self.first_check == FirstCheck::Done
            && self.streak.is_some_and(|streak| streak.length >= streak.needed)
    }
}

/// The servers that are not in maintenance, by their members' ids. A member may be in several backends.
pub struct ByMember<'a>(BTreeMap<&'a str, Vec<&'a ServerStats>>);

pub fn by_member(servers: &[ServerStats]) -> ByMember<'_> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for server in servers.iter().filter(|server| server.state != State::Maintenance) {
        found.entry(&*server.name).or_default().push(server);
    }
    ByMember(found)
}

impl<'a> ByMember<'a> {
    /// The least healthy. What was found at another address says nothing of this one.
    pub fn find(&self, member: &str, endpoint: SocketAddr) -> Option<&'a ServerStats> {
        let same = self.0.get(member)?.iter().filter(|server| server.endpoint.is_none_or(|seen| seen == endpoint));
        same.min_by_key(|server| server.is_well()).copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Up,
    Down,
    Maintenance,
}

const COLUMNS: [&str; 20] = [
    "# pxname",
    "svname",
    "type",
    "status",
    "scur",
    "stot",
    "bin",
    "bout",
    "ereq",
    "check_status",
    "check_desc",
    "check_code",
    "check_health",
    "check_rise",
    "check_fall",
    "addr",
    "econ",
    "chkdown",
    "lastchg",
    "last_chk",
];

impl Stats {
    /// Columns are found by name, because each version adds some.
    pub fn parse(csv: &str) -> Self {
        let mut lines = csv.lines();
        let positions = column_positions(lines.next().unwrap_or_default());
        let needed = positions.iter().flatten().max().map_or(0, |last| last + 1);
        let mut stats = Self::default();
        let mut row = Vec::with_capacity(needed);
        for line in lines {
            row.clear();
            row.extend(fields(line).take(needed));
            let [
                proxy,
                name,
                kind,
                status,
                active,
                total,
                bytes_in,
                bytes_out,
                errors,
                check,
                words,
                code,
                health,
                rise,
                fall,
                addr,
                unconnected,
                falls,
                since,
                detail,
            ] = positions.map(|position| position.and_then(|position| row.get(position).copied()).unwrap_or_default());
            let count = |field: &str| field.parse().unwrap_or(0);
            let traffic = Counters {
                active_connections: count(active),
                total_connections: count(total),
                bytes_in: count(bytes_in),
                bytes_out: count(bytes_out),
                request_errors: count(errors),
            };
            let result = check.trim_start_matches("* ");
            let is_checked = !matches!(result, "" | "INI" | "UNK");
            let has_passed = result.contains("OK");
            // A streak is appended, as in "DOWN 1/2".
            let state = match status.split(' ').next() {
                Some("DOWN") => State::Down,
                Some("MAINT") => State::Maintenance,
                _ => State::Up,
            };
            match kind {
                "0" => stats.listeners.extend(proxy.parse().ok().map(|id| (id, traffic))),
                "1" => {
                    let ended = traffic.total_connections.saturating_sub(traffic.active_connections);
                    stats.backends.push((proxy.to_owned(), Outcomes { ended, unconnected: count(unconnected) }));
                }
                "2" => stats.servers.push(ServerStats {
                    backend: proxy.to_owned(),
                    name: name.to_owned(),
                    state,
                    streak: Streak::parse(state, is_checked && !has_passed, [health, rise, fall]),
                    endpoint: addr.parse().ok(),
                    last_check: is_checked.then(|| describe_check(result, words, code, detail)),
                    falls: count(falls),
                    seconds_since_change: since.parse().unwrap_or(0),
                    has_passed,
                    first_check: match (is_checked, result == check) {
                        (true, _) => FirstCheck::Done,
                        (false, true) => FirstCheck::NotBegun,
                        (false, false) => FirstCheck::UnderWay,
                    },
                    traffic,
                }),
                _ => {}
            }
        }
        stats
    }
}

/// Below HTTP the detail is the kernel's, such as "No route to host". Above, it is the member's own text.
fn describe_check(result: &str, words: &str, code: &str, detail: &str) -> String {
    let detail = detail.trim_matches('"').split(" at initial ").next().unwrap_or_default();
    let detail = detail.split(" at step ").next().unwrap_or_default().trim();
    match (result, code) {
        ("L4CON" | "SOCKERR", _) if !detail.is_empty() => format!("{words} ({detail})"),
        (_, "" | "0") => words.to_owned(),
        _ => format!("{words} ({code})"),
    }
}

type Positions = [Option<usize>; COLUMNS.len()];

/// The header has over a hundred names and is the same for every process of one version, so the last is remembered.
fn column_positions(header: &str) -> Positions {
    static LAST: Mutex<(String, Positions)> = Mutex::new((String::new(), [None; _]));
    let mut last = LAST.lock();
    if last.0 != header {
        *last = (header.to_owned(), COLUMNS.map(|name| header.split(',').position(|column| column == name)));
    }
    last.1
}

/// Splits at commas outside quotes. The text of a failed check comes from the member, and may hold commas.
fn fields(line: &str) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    line.split(move |character| {
        quoted ^= character == '"';
        character == ',' && !quoted
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_found_by_name_and_a_members_commas_shift_none() {
        let stats = Stats::parse(
            "# pxname,svname,scur,stot,bin,bout,ereq,status,type,check_status,check_code,last_chk,check_desc,check_health,check_rise,check_fall\n\
             http,FRONTEND,1,20,1480,1720,2,OPEN,0,,,,,,\n\
             web,m1,0,3,4,5,,DOWN 1/2,2,* L7STS,503,\"a, \"\"b\"\",\",Layer7 wrong status,1,2,3\n\
             web,m2,0,0,0,0,,UP,2,INI,,,Initializing,2,2,3\n\
             web,m3,0,0,0,0,,MAINT,2,,,,,,\n\
             cut short",
        );
        let counters = Counters {
            active_connections: 1,
            total_connections: 20,
            bytes_in: 1480,
            bytes_out: 1720,
            request_errors: 2,
        };
        assert_eq!(stats.listeners, [("http".parse().unwrap(), counters)]);
        let streak = |server: &ServerStats| server.streak.map(|streak| (streak.length, streak.needed));
        let servers: Vec<_> = stats.servers.iter().map(|s| (s.state, streak(s), s.last_check.as_deref())).collect();
        assert_eq!(
            servers,
            [
                (State::Down, Some((1, 2)), Some("Layer7 wrong status (503)")),
                (State::Up, Some((0, 3)), None),
                (State::Maintenance, None, None)
            ]
        );
    }
}
