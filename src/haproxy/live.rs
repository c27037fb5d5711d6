//! Decides whether a change can be made through the runtime API, and with which commands. No I/O.

use std::collections::BTreeMap;
use std::fmt;

use super::capabilities::Capabilities;
use super::config::names::pool_of;
use super::layout::{Layout, Section, Server, Target};
use super::lists::{Differences, Read, Refill};

/// Servers that have left the configuration but are still in the process, in maintenance. haproxy deletes a server
/// only once its connections have ended, and 2.2 never does.
pub type Retired = BTreeMap<Target, Server>;

#[derive(Debug, PartialEq, Eq)]
pub enum Command {
    /// The server is born in maintenance, with its check off.
    Add(Target, Server),
    StartChecking(Target),
    StopChecking(Target),
    /// As if it had failed its checks, or passed them.
    HoldBack(Target),
    Admit(Target),
    Weigh(Target, u16),
    Enable(Target),
    Disable(Target),
    Delete(Target),
    CloseConnections(Target),
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Add(target, server) => {
                // A server in a file has these by default. Without them, 2.6 reuses no connection.
                const REUSE: &str = "pool-max-conn -1 pool-purge-delay 5s";
                write!(f, "add server {target} {} weight {} {REUSE}", server.address, server.weight)?;
                let escape = |word: &str| word.replace('\\', "\\\\").replace(' ', "\\ ").replace(';', "\\;");
                let mut words = server.options.iter().map(String::as_str).chain(implied_check_options(server));
                words.try_for_each(|word| write!(f, " {}", escape(word)))
            }
            Self::StartChecking(target) => write!(f, "enable health {target}"),
            Self::StopChecking(target) => write!(f, "disable health {target}"),
            Self::CloseConnections(target) => write!(f, "shutdown sessions server {target}"),
            Self::HoldBack(target) => write!(f, "set server {target} health down"),
            Self::Admit(target) => write!(f, "set server {target} health up"),
            Self::Weigh(target, weight) => write!(f, "set server {target} weight {weight}"),
            Self::Enable(target) => write!(f, "set server {target} state ready"),
            Self::Disable(target) => write!(f, "set server {target} state maint"),
            Self::Delete(target) => write!(f, "del server {target}"),
        }
    }
}

/// A server in a file is checked with its own TLS and PROXY header, unless the check has an address or port. One that
/// is added at run time is checked with neither unless told, and so would be found dead.
fn implied_check_options<'a>(server: &Server) -> impl Iterator<Item = &'a str> {
    let implies = server.has("check") && !server.has("addr") && !server.has("port");
    let sends_proxy = server.options.iter().any(|word| word.starts_with("send-proxy"));
    let options = [("check-ssl", server.has("ssl") && !server.has("check-ssl")), ("check-send-proxy", sends_proxy)];
    options.into_iter().filter_map(move |(option, applies)| (implies && applies).then_some(option))
}

impl Command {
    /// The server that would lose its connections as a side effect, in a process that runs `layout`.
    pub fn cuts_in(&self, layout: &Layout) -> Option<&Target> {
        let Self::Disable(target) = self else { return None };
        layout.servers.get(target)?.loses_connections_if_disabled().then_some(target)
    }

    /// The socket has no status codes, so any reply but the known one is a refusal.
    pub fn succeeded(&self, reply: &str) -> bool {
        match self {
            Self::Add(..) => reply.ends_with("New server registered."),
            Self::Delete(_) => reply.ends_with("Server deleted.") || reply.ends_with("No such server."),
            _ => reply.is_empty(),
        }
    }
}

/// Capacity is added before any is taken away, so that the pool is never empty on the way.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct LiveUpdate {
    pub gains: Vec<Command>,
    /// The checked servers that are to take traffic, each through `join`.
    pub joining: BTreeMap<Target, Server>,
    pub refills: Vec<Refill>,
    pub losses: Vec<Command>,
    /// What is retired afterwards.
    pub retired: Retired,
}

impl LiveUpdate {
    pub fn is_empty(&self) -> bool {
        self.gains.is_empty() && self.joining.is_empty() && self.refills.is_empty() && self.losses.is_empty()
    }
}

/// Adds a server that is checked at once, and gets no traffic meanwhile: haproxy takes an enabled one for healthy.
pub fn join(target: &Target, server: &Server) -> [Command; 5] {
    [
        Command::Add(target.clone(), Server { weight: 0, ..server.clone() }),
        Command::StartChecking(target.clone()),
        Command::Enable(target.clone()),
        Command::HoldBack(target.clone()),
        Command::Weigh(target.clone(), server.weight),
    ]
}

/// The commands that turn a process running `old` into one running `new`, or the reason why it takes a reload.
pub fn plan(
    old: &Layout,
    new: &Layout,
    retired: &Retired,
    read: Read,
    capabilities: &Capabilities,
) -> Result<LiveUpdate, String> {
    let mut lists = Differences::default();
    if old.sections.len() != new.sections.len()
        || !old.sections.iter().zip(&new.sections).all(|(old, new)| is_same(old, new, &mut lists))
    {
        return Err(difference(&old.sections, &new.sections));
    }
    let refills = lists.plan(read, capabilities)?;
    let mut update = LiveUpdate { refills, retired: retired.clone(), ..LiveUpdate::default() };
    let LiveUpdate { gains, joining, losses, retired, .. } = &mut update;
    let has_defaults = new.sections.iter().flat_map(|it| &it.lines).any(|line| line.starts_with("default-server"));

    for (target, wanted) in &new.servers {
        let revived = retired.remove(target);
        let present = old.servers.get(target).or(revived.as_ref());
        if present.is_some_and(|present| (&present.address, &present.options) != (&wanted.address, &wanted.options)) {
            return Err(format!("member {} changed in more than its weight and state", target.name));
        }
        let joins = wanted.has("check") && !wanted.disabled && present.is_none_or(|present| present.disabled);
        let Some(present) = present.filter(|_| !joins) else {
            can_add(wanted, has_defaults, capabilities)?;
            if joins {
                // One that is only enabled would wait for its next turn to be checked.
                gains.extend(present.map(|_| Command::Delete(target.clone())));
                joining.insert(target.clone(), wanted.clone());
            } else {
                gains.push(Command::Add(target.clone(), wanted.clone()));
                gains.extend((!wanted.disabled).then(|| Command::Enable(target.clone())));
            }
            continue;
        };
        if present.weight != wanted.weight {
            let group = if wanted.weight == 0 && !present.disabled { &mut *losses } else { &mut *gains };
            group.push(Command::Weigh(target.clone(), wanted.weight));
        }
        match (present.disabled, wanted.disabled) {
            (true, false) => gains.push(Command::Enable(target.clone())),
            (false, true) => losses.push(Command::Disable(target.clone())),
            _ => {}
        }
    }

    for (target, server) in old.servers.iter().filter(|(target, _)| !new.servers.contains_key(target)) {
        losses.extend((!server.disabled).then(|| Command::Disable(target.clone())));
        retired.insert(target.clone(), Server { disabled: true, ..server.clone() });
    }
    if let Some(target) = losses.iter().find_map(|command| command.cuts_in(old)) {
        return Err(format!("taking member {} out while haproxy runs would end its connections", target.name));
    }
    Ok(update)
}

/// But for the files of its lists.
fn is_same<'a>(old: &Section<'a>, new: &Section<'a>, lists: &mut Differences<'a>) -> bool {
    (old.header, old.lines.len()) == (new.header, new.lines.len())
        && old.lines.iter().zip(&new.lines).all(|(old, new)| old == new || lists.explain(old, new))
}

fn can_add(server: &Server, has_defaults: bool, capabilities: &Capabilities) -> Result<(), String> {
    let version = capabilities.version;
    if !capabilities.dynamic_servers() {
        Err(format!("haproxy {version} cannot add a member while it runs"))
    } else if server.has("cookie") && !capabilities.dynamic_cookies() {
        Err(format!("haproxy {version} cannot add a member with a persistence cookie while it runs"))
    } else if server.offers_http2() && !capabilities.dynamic_multiplexing() {
        Err(format!("haproxy {version} would open a connection for each request to an HTTP/2 member that is added"))
    } else if has_defaults {
        Err("a member that is added while haproxy runs would miss the templates' `default-server`".to_owned())
    } else {
        Ok(())
    }
}

fn difference<'a>(old: &[Section<'a>], new: &[Section<'a>]) -> String {
    let [before, after] = [old, new].map(|sections| BTreeMap::from_iter(sections.iter().map(|it| (it.header, it))));
    let name = |section: &Section| match section.header.split_once(' ') {
        Some(("frontend", listener)) => format!("listener {listener}"),
        Some(("backend", backend)) => format!("pool {}", pool_of(backend)),
        _ => "a process-wide setting".to_owned(),
    };
    let added = new.iter().find(|section| !before.contains_key(section.header));
    let removed = old.iter().find(|section| !after.contains_key(section.header));
    // From the end, because a listener's change often changes the global limits too.
    let differs = |old, new| !is_same(old, new, &mut Differences::default());
    let changed = new.iter().rev().find(|new| before.get(new.header).is_some_and(|old| differs(old, new)));
    (added.map(|section| name(section) + " was added"))
        .or_else(|| removed.map(|section| name(section) + " was removed"))
        .or_else(|| changed.map(|section| name(section) + " changed"))
        .unwrap_or_else(|| "the order of listeners or pools changed".to_owned())
}

#[cfg(test)]
mod tests;
