//! What a change means for the HTTP connections that replaced processes still hold. No I/O.
//!
//! Such a connection carries one more request, as the old configuration says. If that would now be wrong, the old
//! process is corrected before it stops, which is the last time that it takes commands, or the connection is closed.

use std::collections::{BTreeMap, BTreeSet};

use super::config::names::LIST_DIRECTORY;
use super::layout::{Layout, Section, Server, Target};
use super::live::Command;
use super::stats::{ServerStats, State};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Succession {
    /// The listeners that the old configuration serves wrongly.
    pub outdated: BTreeSet<String>,
    /// For the process that runs it, unless that has stopped.
    pub corrections: Vec<Command>,
    /// Those that it serves wrongly even then.
    pub outdated_if_corrected: BTreeSet<String>,
}

/// `seen` is from the process that runs `old`.
pub fn plan(old: &Layout, new: &Layout, seen: &[ServerStats]) -> Succession {
    let up: BTreeSet<_> = seen.iter().filter(|it| it.state == State::Up).map(|it| (&it.backend, &it.name)).collect();
    let (mut by_backend, mut still_served) = (BTreeMap::<&str, Vec<Command>>::new(), BTreeSet::new());
    for (target, before) in old.servers.iter().filter(|(_, server)| !server.disabled) {
        match correction(target, before, new.servers.get(target)) {
            Some(command) => by_backend.entry(&target.backend).or_default().push(command),
            // A backup would get what is due to a member that only the new process has.
            None if before.weight > 0 && !before.has("backup") && up.contains(&(&target.backend, &target.name)) => {
                still_served.insert(&*target.backend);
            }
            None => {}
        }
    }

    // A member that leaves keeps its connections, so such a backend cannot be corrected.
    let cuts = |command: &Command| command.cuts_in(old).is_some();
    still_served.retain(|backend| !by_backend.get(backend).is_some_and(|commands| commands.iter().any(cuts)));

    let mut succession = Succession::default();
    let successors: BTreeMap<_, _> = new.listeners().collect();
    for (listener, section) in old.listeners() {
        let is_changed = successors.get(listener).is_none_or(|successor| !decisions(section).eq(decisions(successor)));
        let losing: Vec<_> = by_backend.keys().copied().filter(|backend| section.may_use(backend)).collect();
        if is_changed || !losing.is_empty() {
            succession.outdated.insert(listener.to_owned());
        }
        if is_changed || losing.iter().any(|backend| !still_served.contains(backend)) {
            succession.outdated_if_corrected.insert(listener.to_owned());
        }
    }
    by_backend.retain(|backend, _| still_served.contains(backend));
    // It would go on closing connections by a monitor and by backups that may have changed since.
    let closing = old.servers.iter().filter(|(_, it)| !it.disabled && it.has_checks_that_close_connections());
    let unchecked = closing.map(|(target, _)| Command::StopChecking(target.clone()));
    succession.corrections = unchecked.chain(by_backend.into_values().flatten()).collect();
    succession
}

fn correction(target: &Target, before: &Server, after: Option<&Server>) -> Option<Command> {
    match after.filter(|after| !after.disabled && after.is_reached_like(before)) {
        None => Some(Command::Disable(target.clone())),
        Some(after) => (after.weight == 0 && before.weight > 0).then(|| Command::Weigh(target.clone(), 0)),
    }
}

/// What in a frontend decides who gets what, which leaves out sizes, times, logs, its addresses and its certificates.
fn decisions<'a>(frontend: &'a Section) -> impl Iterator<Item = &'a str> {
    const NEUTRAL: [&str; 7] = [
        "bind ",
        "maxconn ",
        "timeout ",
        "tcp-request session set-var(sess.member_",
        "log ",
        "option httplog",
        "http-request deny deny_status 503 if { sc2_",
    ];
    let port_and_options = frontend.lines.iter().find_map(|line| line.strip_prefix("bind ")).and_then(|bind| {
        let address = bind.split(' ').next()?;
        bind.get(address.rfind(':')?..)
    });
    let options = port_and_options.unwrap_or_default().split(' ').filter(|word| *word != "v6only");
    let lines = frontend.lines.iter().copied().filter(|line| !NEUTRAL.iter().any(|start| line.starts_with(start)));
    options.filter(|word| !word.starts_with(LIST_DIRECTORY)).chain(lines)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::haproxy::stats::Stats;

    const OLD: &str = "
        frontend shop\n bind :443 ssl crt-list lists/443.a ca-file b.ca\n timeout client 5\n default_backend web
        frontend other\n use_backend api if TRUE
        backend web\n server a 192.0.2.1:80 check inter 1s\n server b 192.0.2.2:80 weight 2
        backend api\n server c 192.0.2.3:80\n server d 192.0.2.4:80 backup";

    #[test]
    fn only_what_would_be_served_wrongly_is_corrected_or_outdated() {
        let seen = Stats::parse("# pxname,svname,type,status\nweb,a,2,UP\nweb,b,2,UP\napi,c,2,UP\napi,d,2,UP").servers;
        for (from, to, expected) in [
            ("443.a", "443.z", "||"),
            ("client 5", "client 6", "||"),
            ("client 5", "client 5\n tcp-request session set-var(sess.member_data) int(6)", "||"),
            ("inter 1s", "inter 2s", "||"),
            ("weight 2", "weight 3", "||"),
            ("bind :443", "bind [::1]:443 v6only", "||"),
            ("bind :443", "bind :444", "shop||shop"),
            ("b.ca", "z.ca", "shop||shop"),
            ("if TRUE", "if FALSE", "other||other"),
            ("frontend other", "frontend third", "other||other"),
            ("server b", "server z", "shop|set server web/b state maint|"),
            ("server c", "server z", "other||other"),
            ("weight 2", "weight 0", "shop|set server web/b weight 0|"),
            ("192.0.2.3:80", "192.0.2.3:80 ssl", "other||other"),
        ] {
            let planned = plan(&Layout::parse(OLD), &Layout::parse(&OLD.replace(from, to)), &seen);
            let corrections: String = planned.corrections.iter().map(Command::to_string).collect();
            let [outdated, still] = [planned.outdated, planned.outdated_if_corrected].map(String::from_iter);
            assert_eq!(format!("{outdated}|{corrections}|{still}"), expected, "{to}");
        }
    }

    #[test]
    fn a_replaced_process_closes_no_connection_by_its_checks_or_for_a_member_that_leaves() {
        let seen = Stats::parse("# pxname,svname,type,status\nweb,a,2,UP\nweb,b,2,UP").servers;
        let old = OLD.replace("weight 2", "check on-marked-down shutdown-sessions");
        let planned = plan(&Layout::parse(&old), &Layout::parse(&old.replace("server b", "server z")), &seen);
        assert_eq!(Vec::from_iter(planned.corrections.iter().map(Command::to_string)), ["disable health web/b"]);
        assert_eq!(String::from_iter(planned.outdated_if_corrected), "shop");
    }
}
