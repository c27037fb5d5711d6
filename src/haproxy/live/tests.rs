use super::*;
use crate::haproxy::config::{Renderer, Site};
use crate::model::example::{self, id, member, port_number};
use crate::model::{Algorithm, Label, Listener, ListenerProtocol, LoadBalancer, Persistence};

type Edit = fn(&mut LoadBalancer);
type CommandsOrReason = Result<Vec<String>, String>;

/// The verdict on the last of a series of edits to the example. Servers' numeric ids, and the options that all have, are left out.
fn verdict((major, minor): (u32, u32), edits: &[Edit]) -> CommandsOrReason {
    let capabilities = Capabilities::for_version(major, minor);
    let renderer = Renderer::new(&crate::settings::Settings::parse("").unwrap().haproxy, capabilities).unwrap();
    let site = Site::imaginary("/state".into());
    let mut lb = example::web();
    let (mut retired, mut last) = (Retired::new(), Ok(Vec::new()));
    for edit in edits {
        let old = renderer.render(&lb, &site).unwrap().config;
        edit(&mut lb);
        let new = renderer.render(&lb, &site).unwrap().config;
        let planned = plan(&Layout::parse(&old), &Layout::parse(&new), &retired, &|_| None, &capabilities);
        retired = planned.as_ref().map(|plan| plan.retired.clone()).unwrap_or_default();
        last = planned.map(|plan| {
            let joins = plan.joining.iter().flat_map(|(target, server)| join(target, server));
            plan.gains.into_iter().chain(joins).chain(plan.losses).map(|command| in_short(&command)).collect()
        });
    }
    last
}

fn in_short(command: &Command) -> String {
    let text = command.to_string().replace(" pool-max-conn -1 pool-purge-delay 5s", "");
    let text = text.replace(" source 0.0.0.0", "");
    let Some((before, after)) = text.split_once(" id ") else { return text };
    format!("{before}{}", after.trim_start_matches(|digit: char| digit.is_ascii_digit()))
}

fn live(commands: &[&str]) -> CommandsOrReason {
    Ok(commands.iter().map(|&command| command.to_owned()).collect())
}

fn reload(reason: &str) -> CommandsOrReason {
    Err(reason.to_owned())
}

#[test]
fn each_change_has_its_commands_or_its_reason_to_reload() {
    const OLD: (u32, u32) = (2, 2);
    const USUAL: (u32, u32) = (2, 6);
    const NEW: (u32, u32) = (3, 0);
    let add: Edit = |lb| lb.pools[0].members.push(member(3));
    let remove: Edit = |lb| lb.pools[0].members.retain(|member| member.id != id("m2"));
    let disable: Edit = |lb| lb.pools[0].members[1].admin_state_up = false;
    let monitor: Edit = |lb| lb.pools[0].monitor = Some(example::tcp_monitor());
    let cookies: Edit = |lb| lb.pools[0].persistence = Some(Persistence::HttpCookie);
    let (ready, maint) = ("set server web/m3 state ready", "set server web/m2 state maint");

    let cases: &[(&str, _, &[Edit], CommandsOrReason)] = &[
        ("a new name", USUAL, &[|lb| lb.name = Label::new("shop")], live(&[])),
        ("members in another order", USUAL, &[|lb| lb.pools[0].members.reverse()], live(&[])),
        ("a new member", USUAL, &[add], live(&["add server web/m3 192.0.2.23:8000 weight 1", ready])),
        ("a new member, too old", OLD, &[add], reload("haproxy 2.2 cannot add a member while it runs")),
        (
            "a new member with a monitor",
            USUAL,
            &[monitor, add],
            live(&[
                "add server web/m3 192.0.2.23:8000 weight 0 check inter 2s rise 2 fall 3",
                "enable health web/m3",
                ready,
                "set server web/m3 health down",
                "set server web/m3 weight 1",
            ]),
        ),
        (
            "an enabled member with a monitor, too old",
            OLD,
            &[monitor, disable, |lb| lb.pools[0].members[1].admin_state_up = true],
            reload("haproxy 2.2 cannot add a member while it runs"),
        ),
        (
            "a new member with a cookie",
            NEW,
            &[cookies, add],
            live(&["add server web/m3 192.0.2.23:8000 weight 1 cookie m3", ready]),
        ),
        (
            "a new member with a cookie, too old",
            USUAL,
            &[cookies, add],
            reload("haproxy 2.6 cannot add a member with a persistence cookie while it runs"),
        ),
        (
            "the first member of an empty pool",
            USUAL,
            &[|lb| lb.pools[0].members.clear(), add],
            live(&["add server web/m3 192.0.2.23:8000 weight 1", ready]),
        ),
        ("a removed member", OLD, &[remove], live(&[maint])),
        ("a disabled member", OLD, &[disable], live(&[maint])),
        ("a disabled member, removed", USUAL, &[disable, remove], live(&[])),
        (
            "a removed member that returns",
            OLD,
            &[remove, |lb| lb.pools[0].members.push(member(2))],
            live(&["set server web/m2 state ready"]),
        ),
        (
            "a replaced member, the new one first",
            USUAL,
            &[|lb| lb.pools[0].members[1] = member(3)],
            live(&["add server web/m3 192.0.2.23:8000 weight 1", ready, maint]),
        ),
        (
            "weights, the drain last",
            OLD,
            &[|lb| [lb.pools[0].members[0].weight, lb.pools[0].members[1].weight] = [0, 9]],
            live(&["set server web/m2 weight 9", "set server web/m1 weight 0"]),
        ),
        (
            "a member's port",
            NEW,
            &[|lb| lb.pools[0].members[0].port = port_number(81)],
            reload("member m1 changed in more than its weight and state"),
        ),
        ("the algorithm", NEW, &[|lb| lb.pools[0].algorithm = Algorithm::SourceIp], reload("pool web changed")),
        ("a limit", NEW, &[|lb| lb.listeners[0].connection_limit = Some(9)], reload("listener http changed")),
        (
            "a new listener",
            NEW,
            &[|lb| lb.listeners.push(Listener::new(id("tcp"), ListenerProtocol::Tcp, port_number(22)))],
            reload("listener tcp was added"),
        ),
        ("threads", NEW, &[|lb| lb.tuning.threads = Some(2)], reload("a process-wide setting changed")),
    ];
    for (name, version, edits, expected) in cases {
        assert_eq!(verdict(*version, edits), *expected, "{name}");
    }
}
