//! `wait`

use std::io::Write;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::closing::session;
use crate::support::*;

const BLUE: &str = "192.0.2.21:8000";

fn file(members: Value, version: u32) -> String {
    balancer(json!({
        "listeners": [listener("TCP", 80, "app", json!({"timeout_client_data": 600_000 + version}))],
        "pools": [pool("app", "TCP", &[], json!({"members": members}))],
    }))
}

fn blue(weight: u16) -> Value {
    json!([member(BLUE, json!({"name": "blue", "weight": weight}))])
}

#[track_caller]
fn assert_look(agent: &Agent, member: &str, code: i32, text: &str) {
    let Finished { code: got, stdout, stderr } = agent.cli(&["wait", "web", member, "--timeout", "0"]);
    assert!(got == Some(code) && format!("{stdout}{stderr}").contains(text), "{got:?} {stdout}{stderr}");
}

#[test]
fn a_member_is_idle_only_once_no_process_has_a_connection_to_it() {
    isolated(|host| {
        let _blue = host.tcp_member("blue", BLUE);
        let agent = Agent::start("");
        agent.apply("web", &file(blue(1), 0));
        assert_look(&agent, "blue", 0, "192.0.2.21:8000 can still get new connections");
        for typo in ["bleu", "", "192.0.2.21:8001"] {
            assert_look(&agent, typo, 1, "web has no member");
        }
        agent.write("web", &file(blue(0), 0).replace("weight", "wieght"));
        assert_look(&agent, "blue", 1, "did you mean weight?");

        let replaced = session(host, 80, "blue");
        agent.apply("web", &file(blue(1), 1));
        let serving = session(host, 80, "blue");
        agent.write("web", &file(json!([]), 1));
        assert_look(&agent, BLUE, 3, "2 connections to 192.0.2.21:8000 did not end");
        agent.restart();
        assert_look(&agent, "192.0.2.21", 3, "2 connections");

        drop(serving);
        let look = || agent.cli(&["wait", "web", "blue", "--timeout", "10ms"]).stdout;
        wait_for_eq("the count", look, "1 connection to finish\n");
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| agent.cli(&["wait", "web", "blue", "--timeout", "1m"]));
            assert_look(&agent, "blue", 3, "1 connection");
            drop(replaced);
            assert!(waiting.join().unwrap().ok().unwrap().ends_with("192.0.2.21:8000 has no connections.\n"));
        });
    });
}

#[test]
fn flows_count_and_a_silent_haproxy_is_not_taken_for_an_idle_one() {
    isolated(|host| {
        let _members = [host.tcp_member("blue", BLUE), host.udp_member("dns", "192.0.2.22:53")];
        let agent = Agent::start("");
        let file = balancer(json!({
            "listeners": [listener("TCP", 80, "app", json!({})), listener("UDP", 53, "dns", json!({}))],
            "pools": [pool("app", "TCP", &[BLUE], json!({})), pool("dns", "UDP", &["192.0.2.22:53"], json!({}))],
        }));
        agent.apply("web", &file);
        let flow = host.client.udp_flow(&vip(53));
        eventually("an answer", || flow.ask());
        assert_look(&agent, "192.0.2.22:53", 3, "1 connection");

        signal(agent.only_haproxy("web"), Signal::SIGSTOP);
        assert_look(&agent, BLUE, 1, "haproxy does not answer");
    });
}

fn a_removed_members_request_counts_and_a_connection_that_awaits_reuse_does_not(host: &Host, haproxy: &str) {
    const MEMBER: &str = "[2001:db8::21]:8000";
    let member = host.http_member("blue", MEMBER);
    let agent = Agent::start(haproxy);
    agent.apply("web", &http_balancer("2001:db8::10", &["2001:db8::21"]));
    let mut client = host.client.connect(&format!("{VIP6}:80")).unwrap();
    client.get("/", &[]).unwrap();
    agent.cli(&["wait", "web", MEMBER, "--timeout", "30s"]).ok().unwrap();

    client.0.get_mut().write_all(b"POST / HTTP/1.1\r\nHost: web\r\nContent-Length: 2\r\n\r\na").unwrap();
    wait_for_eq("the exit code", || agent.cli(&["wait", "web", MEMBER, "--timeout", "0"]).code, Some(3));
    agent.write("web", &http_balancer("2001:db8::10", &[]));
    assert_look(&agent, MEMBER, 3, "1 connection");
    client.0.get_mut().write_all(b"b").unwrap();
    agent.cli(&["wait", "web", MEMBER, "--timeout", "30s"]).ok().unwrap();
    assert_eq!(member.take_requests().len(), 2);
}
on_each_haproxy!(a_removed_members_request_counts_and_a_connection_that_awaits_reuse_does_not);
