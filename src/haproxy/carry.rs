//! What a new process must know before its first connection: which members are dead, and where clients stick.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::net::IpAddr;

use super::config::names::pool_of;
use super::layout::{Layout, Target};
use super::runtime::{RuntimeError, Session};
use super::stats::{self, FirstCheck, ServerStats, State};
use crate::model::{Id, Persistence, Pool, PoolProtocol};

/// The server state file for a new process, and what haproxy cannot take from it.
#[derive(Default)]
pub struct ServerStates {
    pub file: String,
    pub joining: BTreeSet<Target>,
    /// Most versions begin every server's count afresh, so the file asks that of all.
    pub streaks: Streaks,
}

/// The checks in a row that disagreed with a server's state under earlier processes.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Streaks(BTreeMap<Target, (State, u32)>);

impl Streaks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds them to a fresh reading, and forgets those that it shows to have ended.
    pub fn add_to(&mut self, servers: &mut [ServerStats]) {
        if self.is_empty() {
            return;
        }
        let mut earlier = std::mem::take(&mut self.0);
        for server in servers {
            if let Some((target, (state, length))) = earlier.remove_entry(&server.target())
                && let Some(streak) = &mut server.streak
                && state == server.state
                && (streak.length > 0 || server.first_check != FirstCheck::Done)
            {
                streak.length = streak.length.saturating_add(length);
                self.0.insert(target, (state, length));
            }
        }
    }
}

/// haproxy's own dump would override a changed port and keep a lifted maintenance. So every value here comes from the
/// new configuration, except the check results of members whose address and port are the same.
///
/// A checked member that was not `seen` is down until it passes one check, and so is a dead one that `is_new`.
/// With `seen` unknown, every member is given the benefit of the doubt.
pub fn server_states(
    new: &Layout,
    seen: Option<&[ServerStats]>,
    is_new: impl Fn(&ServerStats) -> bool,
    withheld: &BTreeSet<Id>,
) -> ServerStates {
    const STOPPED: u8 = 0;
    const RUNNING: u8 = 2;
    const CHECK_CONFIGURED_AND_ENABLED: u8 = 6;
    let seen = seen.map(stats::by_member);
    let withheld: BTreeSet<&str> = withheld.iter().map(|id| &**id).collect();
    let mut states = ServerStates { file: "1\n".into(), ..ServerStates::default() };

    for (target @ Target { backend, name }, server) in new.servers.iter().filter(|(_, server)| !server.disabled) {
        let Some(endpoint) = server.endpoint() else { continue };
        let checked = server.has("check");
        let (state, maintenance) = match seen.as_ref().filter(|_| checked).map(|it| it.find(name, endpoint)) {
            _ if withheld.contains(&**name) => (STOPPED, 1),
            None | Some(Some(ServerStats { state: State::Up, streak: None, .. })) => continue,
            Some(Some(known)) if known.state == State::Up || !is_new(known) => {
                let unfinished = known.streak.filter(|streak| streak.length > 0 && !known.is_due_to_turn());
                states.streaks.0.extend(unfinished.map(|streak| (target.clone(), (known.state, streak.length))));
                (if known.is_well() { RUNNING } else { STOPPED }, 0)
            }
            Some(_) => {
                states.joining.insert(target.clone());
                (STOPPED, 0)
            }
        };
        let check = if checked { CHECK_CONFIGURED_AND_ENABLED } else { 0 };
        let (rise, fall) = (server.number("rise").unwrap_or(2).max(1), server.number("fall").unwrap_or(3).max(1));
        let health = if state == RUNNING { rise.saturating_add(fall - 1) } else { 0 };
        let (weight, port) = (server.weight, endpoint.port());
        // The twenty fields that every supported version reads; `show servers state` in its manual names them.
        let _ = writeln!(
            states.file,
            "0 {backend} 0 {name} - {state} {maintenance} {weight} {weight} 0 1 0 {health} {check} 0 0 0 - {port} -"
        );
    }
    states
}

/// Whether the pool remembers its clients in a stick table.
pub fn has_stick_table(pool: &Pool) -> bool {
    pool.protocol != PoolProtocol::Udp
        && matches!(pool.persistence, Some(Persistence::SourceIp { .. } | Persistence::AppCookie(_)))
}

/// Before the number of a server in an entry that the agent made, which has no name until its client returns.
const UNNAMED: char = '#';

/// A process's stick table, with keys as the map has them: addresses as text, and cookies in hexadecimal.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct StickTable {
    capacity: usize,
    pub members: BTreeMap<String, String>,
}

/// Every stick table of a process that runs `config`, by pool.
pub async fn read_stick_tables(
    session: &mut Session,
    config: &str,
) -> Result<BTreeMap<String, StickTable>, RuntimeError> {
    let mut tables = BTreeMap::new();
    for header in session.ask("show table").await?.lines() {
        if let Some((name, _)) = header.strip_prefix("# table: ").and_then(|rest| rest.split_once(',')) {
            let dump = session.ask(&format!("show table {name}")).await?;
            tables.insert(pool_of(name).to_owned(), StickTable::parse(&dump).with_names(name, config));
        }
    }
    Ok(tables)
}

impl StickTable {
    /// Reads the reply to `show table NAME`.
    pub fn parse(dump: &str) -> Self {
        let mut lines = dump.lines();
        let header = lines.next().unwrap_or_default();
        let capacity = header.split(", ").find_map(|field| field.strip_prefix("size:")?.parse().ok()).unwrap_or(0);
        let of_cookies = header.contains("type: string");
        let entry = |line: &str| {
            // In a key, spaces and equals signs are escaped.
            let (key, data) = line.split_once(" key=")?.1.rsplit_once(" use=")?;
            let field = |name| data.split(' ').find_map(|field| field.strip_prefix(name));
            let named = field("server_key=").or(field("server_name=")).filter(|name| *name != "-");
            let member = named.map(str::to_owned).or_else(|| Some(format!("{UNNAMED}{}", field("server_id=")?)));
            let key =
                if of_cookies { hexadecimal(key)? } else { key.parse::<IpAddr>().ok()?.to_canonical().to_string() };
            Some((key, member?))
        };
        Self { capacity, members: lines.filter_map(entry).collect() }
    }

    fn with_names(mut self, backend: &str, config: &str) -> Self {
        let mut unnamed = self.members.values_mut().filter(|member| member.starts_with(UNNAMED)).peekable();
        if unnamed.peek().is_some() {
            let servers = Layout::parse(config).servers.into_iter().filter(|(target, _)| target.backend == backend);
            let numbered =
                servers.filter_map(|(target, it)| Some((format!("{UNNAMED}{}", it.number("id")?), target.name)));
            let names: BTreeMap<_, _> = numbered.collect();
            unnamed.for_each(|member| *member = names.get(member).cloned().unwrap_or_default());
        }
        self
    }

    /// The map that a new process consults for clients that are not in its own table yet: this table, then as much of
    /// the `earlier` map as fits. Entries that `pool` has no use for are dropped.
    pub fn map(&self, earlier: &str, pool: &Pool) -> String {
        let earlier = earlier.lines().filter_map(|line| line.split_once(' '));
        let room = if self.capacity == 0 { usize::MAX } else { self.capacity };
        let entries = self.members.iter().map(|(key, member)| (&**key, &**member));
        let entries = entries.chain(earlier.filter(|(key, _)| !self.members.contains_key(*key)));
        entries.filter(is_usable_by(pool)).take(room).flat_map(|(key, member)| [key, " ", member, "\n"]).collect()
    }

    /// The commands that bring the `loaded` map, known to haproxy as `file`, up to date with this table.
    pub fn amendments(&self, file: &str, loaded: &str, pool: &Pool) -> Vec<String> {
        let loaded: BTreeMap<_, _> = loaded.lines().filter_map(|line| line.split_once(' ')).collect();
        let amend = |(key, member): (&str, &str)| match loaded.get(key) {
            None => Some(format!("add map {file} {key} {member}")),
            Some(known) => (*known != member).then(|| format!("set map {file} {key} {member}")),
        };
        self.members
            .iter()
            .map(|(key, member)| (&**key, &**member))
            .filter(is_usable_by(pool))
            .filter_map(amend)
            .collect()
    }
}

/// Whether an entry names one of the pool's members and has its kind of key. Clients choose the keys, and one of the
/// wrong kind would make haproxy refuse the map.
fn is_usable_by(pool: &Pool) -> impl Fn(&(&str, &str)) -> bool {
    let members: BTreeSet<&str> = pool.members.iter().map(|member| &*member.id).collect();
    move |(key, member)| {
        members.contains(member)
            && match pool.persistence {
                Some(Persistence::AppCookie(_)) => !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_hexdigit()),
                _ => key.parse::<IpAddr>().is_ok(),
            }
    }
}

/// Turns a key as `show table` escapes it into what haproxy's `hex` converter gives for the same bytes.
fn hexadecimal(escaped: &str) -> Option<String> {
    let mut bytes = escaped.bytes();
    let mut text = String::new();
    while let Some(byte) = bytes.next() {
        let byte = match byte {
            b'\\' => match bytes.next()? {
                b't' => b'\t',
                b'n' => b'\n',
                b'r' => b'\r',
                b'e' => 0x1b,
                b'x' => u8::from_str_radix(str::from_utf8(&[bytes.next()?, bytes.next()?]).ok()?, 16).ok()?,
                literal => literal,
            },
            plain => plain,
        };
        let _ = write!(text, "{byte:02X}");
    }
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::haproxy::stats::Stats;
    use crate::model::example::{self, id};

    #[test]
    fn check_results_are_carried_and_a_member_without_one_needs_one_pass() {
        let new = "backend web
            server dead 192.0.2.1:80 weight 5 check
            server well 192.0.2.1:80 check rise 1 fall 2
            server moved 192.0.2.1:81 check
            server unchecked 192.0.2.1:80
            server enabled 192.0.2.1:80 check
            server newly-checked 192.0.2.1:80 check
            server pinged 192.0.2.1:80";
        let seen = Stats::parse(
            "# pxname,svname,type,status,check_health,addr,check_rise,check_fall\n\
             web,dead,2,DOWN,0,192.0.2.1:80\nother,well,2,UP,4,192.0.2.1:80,2,3\nweb,moved,2,UP,4,192.0.2.1:80\n\
             web,unchecked,2,DOWN,0,192.0.2.1:80\nweb,enabled,2,MAINT,,192.0.2.1:80\n\
             web,newly-checked,2,no check,,192.0.2.1:80\nweb,pinged,2,DOWN,0,192.0.2.1:80",
        );
        let states = server_states(&Layout::parse(new), Some(&seen.servers), |_| false, &[id("pinged")].into());
        assert_eq!(
            states.file,
            "1\n\
             0 web 0 dead - 0 0 5 5 0 1 0 0 6 0 0 0 - 80 -\n\
             0 web 0 enabled - 0 0 1 1 0 1 0 0 6 0 0 0 - 80 -\n\
             0 web 0 moved - 0 0 1 1 0 1 0 0 6 0 0 0 - 81 -\n\
             0 web 0 pinged - 0 1 1 1 0 1 0 0 0 0 0 0 - 80 -\n\
             0 web 0 well - 2 0 1 1 0 1 0 2 6 0 0 0 - 80 -\n"
        );
        assert_eq!(states.joining.iter().map(|target| &*target.name).collect::<Vec<_>>(), ["enabled", "moved"]);
    }

    #[test]
    fn a_streak_goes_on_under_a_new_process_until_a_check_ends_it() {
        let read = |row: &str| {
            let header = "# pxname,svname,type,status,check_status,check_health,check_rise,check_fall";
            Stats::parse(&format!("{header}\nweb,m,2,{row}")).servers
        };
        let layout = Layout::parse("backend web\nserver m 192.0.2.1:80 check rise 4294967295 fall 4294967295");
        for (before, afterwards, is_well) in [
            ("UP,L4CON,3,3,3", &["UP,INI,5,3,3"][..], true),
            ("UP,L4CON,3,3,3", &["UP,INI,5,3,3", "UP,L4CON,4,3,3"], false),
            ("UP,L4CON,3,3,3", &["UP,L4OK,5,3,3", "UP,L4CON,4,3,3"], true),
            ("UP,INI,0,3,3", &["UP,L4OK,1,3,3"], true),
            ("DOWN,L4OK,1,3,3", &["DOWN,L4OK,1,3,3"], false),
            ("DOWN,L4OK,1,3,3", &["DOWN,L4OK,2,3,3"], true),
            ("DOWN,L4OK,1,3,3", &["DOWN,L4CON,0,3,3", "DOWN,L4OK,2,3,3"], false),
            ("UP,L4OK,1,4294967295,4294967295", &["UP,L4OK,4294967295,4294967295,4294967295"], true),
        ] {
            let mut streaks = server_states(&layout, Some(&read(before)), |_| false, &BTreeSet::new()).streaks;
            let mut readings: Vec<_> = afterwards.iter().map(|row| read(row)).collect();
            readings.iter_mut().for_each(|servers| streaks.add_to(servers));
            assert_eq!(readings.last().unwrap()[0].is_well(), is_well, "{before}, then {afterwards:?}");
        }
    }

    #[test]
    fn the_map_holds_the_table_then_what_fits_of_the_earlier_map() {
        let mut pool = example::web().pools.remove(0);
        pool.persistence = Some(Persistence::SourceIp { timeout: None, granularity: None });
        let table = StickTable::parse(
            "# table: web, type: ipv6, size:3, used:2\n\
             0x1: key=::ffff:192.0.2.1 use=0 exp=0 server_id=2 server_name=m2\n\
             0x2: key=2001:db8::1 use=0 exp=0 shard=0 server_id=1 server_key=m1",
        );
        let earlier = "192.0.2.1 m1\n192.0.2.2 gone\n4142 m1\n192.0.2.3 m1\n192.0.2.4 m1\n";
        assert_eq!(table.map(earlier, &pool), "192.0.2.1 m2\n2001:db8::1 m1\n192.0.2.3 m1\n");
        assert_eq!(table.amendments("f", earlier, &pool), ["set map f 192.0.2.1 m2", "add map f 2001:db8::1 m1"]);
    }

    #[test]
    fn an_entry_with_no_name_is_known_by_its_servers_number() {
        let table = StickTable::parse("# table: web\n0x1: key=::ffff:192.0.2.9 use=0 server_id=7 server_key=-");
        assert_eq!(table.with_names("web", "backend web\n server m1 192.0.2.1:80 id 7").members["192.0.2.9"], "m1");
    }

    #[test]
    fn a_clients_cookie_reaches_the_map_as_digits() {
        let table = StickTable::parse(
            "# table: web, type: string, size:10, used:1\n0x1: key=\\ use\\=;\\xff\\\\ use=0 exp=0 server_key=m1",
        );
        assert_eq!(table.members, [("207573653D3BFF5C".into(), "m1".into())].into());
    }
}
