//! The reply to `show stat`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use parking_lot::Mutex;

use super::layout::Target;
use crate::model::{Counters, Id};

pub const OF_LISTENERS: &str = "show stat -1 1 -1";
pub const OF_LISTENERS_AND_SERVERS: &str = "show stat -1 5 -1";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub listeners: Vec<(Id, Counters)>,
    pub servers: Vec<ServerStats>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerStats {
    pub backend: String,
    pub name: String,
    /// The Python agent's socket does not show it.
    pub endpoint: Option<SocketAddr>,
    pub state: State,
    /// haproxy's count towards `rise` and `fall`, for a server that it checks.
    pub health: Option<u32>,
    /// `None` until this process has finished a check.
    pub last_check: Option<String>,
    /// Whether that one succeeded.
    pub has_passed: bool,
    pub first_check: FirstCheck,
    pub traffic: Counters,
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
        same.min_by_key(|server| (server.state == State::Up, server.health.unwrap_or(u32::MAX))).copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Up,
    Down,
    Maintenance,
}

const COLUMNS: [&str; 14] = [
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
    "addr",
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
                addr,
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
            match kind {
                "0" => stats.listeners.extend(proxy.parse().ok().map(|id| (id, traffic))),
                "2" => stats.servers.push(ServerStats {
                    backend: proxy.to_owned(),
                    name: name.to_owned(),
                    // A check under way is appended, as in "DOWN 1/2".
                    state: match status.split(' ').next() {
                        Some("DOWN") => State::Down,
                        Some("MAINT") => State::Maintenance,
                        _ => State::Up,
                    },
                    health: health.parse().ok(),
                    endpoint: addr.parse().ok(),
                    last_check: is_checked
                        .then(|| if matches!(code, "" | "0") { words.to_owned() } else { format!("{words} ({code})") }),
                    has_passed: result.contains("OK"),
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
            "# pxname,svname,scur,stot,bin,bout,ereq,status,type,check_status,check_code,last_chk,check_desc,check_health,\n\
             http,FRONTEND,1,20,1480,1720,2,OPEN,0,,,,,,\n\
             web,m1,0,3,4,5,,DOWN 1/2,2,* L7STS,503,\"a, \"\"b\"\",\",Layer7 wrong status,1,\n\
             web,m2,0,0,0,0,,UP,2,INI,,,Initializing,2,\n\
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
        let servers: Vec<_> = stats.servers.iter().map(|s| (s.state, s.health, s.last_check.as_deref())).collect();
        assert_eq!(
            servers,
            [
                (State::Down, Some(1), Some("Layer7 wrong status (503)")),
                (State::Up, Some(2), None),
                (State::Maintenance, None, None)
            ]
        );
    }
}
