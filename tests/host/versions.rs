//! The oldest supported haproxy and newer ones, where they differ from Debian 12's.

use serde_json::json;

use crate::changes::{
    VIP, Web, dead_members_stay_out, mixed_changes_fail_no_request, server_name, start_members,
    sticky_clients_keep_their_members,
};
use crate::support::*;

/// How each kind of member change is made, in a pool with cookies: add, reweight, remove, add again.
fn ways_of_changing_members(host: &Host, ini: &str) -> [String; 4] {
    let _members = start_members::<2>(host);
    let agent = Agent::start(ini);
    let mut web = Web { pool: "session_persistence: {type: HTTP_COOKIE}", ..Web::of(&[1]) };
    web.apply(&agent);
    [(Some(""), &["m1", "m2"][..]), (Some("weight: 0"), &["m1"]), (None, &["m1"]), (Some(""), &["m1", "m2"])].map(
        |(fields, answering)| {
            match fields {
                Some(fields) => web.members.insert(2, fields),
                None => web.members.remove(&2),
            };
            let method = web.apply(&agent);
            assert_eq!(host.client.members_answering(VIP, 4), answering);
            let cookie = format!("Cookie: SRV={}", server_name(2));
            for _ in 0..2 {
                let member = if fields.is_some() { "m2" } else { "m1" };
                assert_eq!(host.client.try_get(VIP, "/", &[&cookie]).unwrap().member(), member);
            }
            method
        },
    )
}

#[test]
fn haproxy_2_2_reloads_only_for_a_member_that_it_has_never_had() {
    isolated(|host| {
        assert_eq!(ways_of_changing_members(host, &haproxy_version("2.2")), ["reload", "live", "live", "live"]);
    });
}

#[test]
fn haproxy_3_0_adds_members_with_cookies_as_it_runs() {
    isolated(|host| assert_eq!(ways_of_changing_members(host, &haproxy_version("3.0")), ["live"; 4]));
}

on_each_haproxy!(
    dead_members_stay_out,
    sticky_clients_keep_their_members,
    mixed_changes_fail_no_request_in_either_connection_mode,
    a_reload_keeps_the_listening_sockets_of_both_families,
);

/// A socket that closes can refuse a client, however soon another takes its place.
fn a_reload_keeps_the_listening_sockets_of_both_families(_: &Host, haproxy: &str) {
    let agent = Agent::start(haproxy);
    let [before, after] = [1000, 2000].map(|timeout| {
        let listeners = [listener("HTTP", 80, "web", json!({"timeout_client_data": timeout}))];
        agent.apply("web", &balancer(json!({"listeners": listeners, "pools": [pool("web", "HTTP", &[], json!({}))]})));
        (agent.only_haproxy("web"), sh("ss -N qlbaas-web -Hltne | grep -o 'ino:[0-9]*' | sort"))
    });
    assert_ne!(before.0, after.0);
    assert_eq!((after.1.lines().count(), after.1), (2, before.1));
}

#[test]
fn many_reloads_that_outdate_their_predecessors_fail_no_request() {
    isolated(|host| {
        let agent = Agent::start("");
        let _member = host.http_member("m", "[2001:db8::21]:8000");
        let apply = |round: u32| {
            let name = format!("web{}", round % 2);
            let listeners = [listener("HTTP", 80, &name, json!({}))];
            let pools = [pool(&name, "HTTP", &["[2001:db8::21]:8000"], json!({}))];
            agent.apply("web", &balancer(json!({"listeners": listeners, "pools": pools})));
        };
        apply(0);
        let loads = [true, false, true]
            .map(|keeps_alive| Load::start(&host.client, &format!("http://{VIP6}:80/"), keeps_alive));
        (1..=40).for_each(apply);
        loads.into_iter().for_each(Load::assert_no_failure);
    });
}

fn mixed_changes_fail_no_request_in_either_connection_mode(host: &Host, haproxy: &str) {
    mixed_changes_fail_no_request(host, haproxy, 24, &[true, false]);
}
