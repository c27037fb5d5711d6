//! The checks that haproxy makes. Those of the agent itself are in `ping` and `udp`.

use std::io::{self, BufReader, Write};
use std::sync::mpsc;

use serde_json::{Value, json};

use crate::support::*;

const WEB: &str = "192.0.2.21:8000";
const SICK: &str = "192.0.2.22:8000";

#[test]
fn each_type_of_monitor_tells_good_members_from_bad() {
    isolated(|host| {
        let (_web, sick) = (host.http_member("web", WEB), host.http_member("sick", SICK));
        sick.set_healthy(false);
        let watched = host.http_member("watched", "[2001:db8::23]:8001");
        let _silent =
            Member::custom(&host.servers, "192.0.2.22:7", |mut it| io::copy(&mut it, &mut io::sink()).map(drop));
        let _greeter = host.tcp_member("not TLS", "192.0.2.22:22");
        let pki = Pki::new();
        pki.issue("member");
        start_mirror(&host.servers, &[(443, format!("ssl crt {}", pki.path("member.pem").display()))]);
        let (secure, closed) = ("192.0.2.30:443", "192.0.2.22:9");

        let elsewhere = |more| member(SICK, more);
        let plain = |endpoint| member(endpoint, json!({}));
        let request = json!({
            "http_method": "OPTIONS",
            "http_version": 1.1,
            "domain_name": "shop.example",
            "url_path": "/a b/é?'\"$HOME%20\\",
        });
        let expecting = |codes| monitor("HTTP", json!({"url_path": "/status/204", "expected_codes": codes}));
        let cases: [(Value, Value, &str); 16] = [
            (monitor("TCP", json!({})), plain(SICK), "ONLINE"),
            (monitor("TCP", json!({})), plain(closed), "ERROR"),
            (monitor("HTTP", json!({})), plain(WEB), "ONLINE"),
            (monitor("HTTP", json!({})), plain(SICK), "ERROR"),
            (monitor("HTTP", json!({"timeout": 1})), plain("192.0.2.22:7"), "ERROR"),
            (expecting("200-204"), plain(WEB), "ONLINE"),
            (expecting("200,204"), plain(WEB), "ONLINE"),
            (expecting("200,205"), plain(WEB), "ERROR"),
            (monitor("HTTPS", json!({})), plain(secure), "ONLINE"),
            (monitor("HTTPS", json!({"expected_codes": "201"})), plain(secure), "ERROR"),
            (monitor("HTTPS", json!({})), plain("192.0.2.22:22"), "ERROR"),
            (monitor("TLS-HELLO", json!({})), plain(secure), "ONLINE"),
            (monitor("TLS-HELLO", json!({})), plain("192.0.2.22:22"), "ERROR"),
            (monitor("TCP", json!({})), elsewhere(json!({"monitor_port": 9})), "ERROR"),
            (monitor("HTTP", json!({})), elsewhere(json!({"monitor_address": "192.0.2.21"})), "ONLINE"),
            (
                monitor("HTTP", request),
                elsewhere(json!({"monitor_address": "2001:db8::23", "monitor_port": 8001})),
                "ONLINE",
            ),
        ];
        let (mut listeners, mut pools) = (Vec::new(), Vec::new());
        for ((monitor, member, _), port) in cases.iter().zip(1..) {
            let name = format!("p{port}");
            listeners.push(listener("TCP", port, &name, json!({})));
            pools.push(pool(&name, "TCP", &[], json!({"healthmonitor": monitor, "members": [member]})));
        }
        let agent = Agent::start("");
        agent.apply("lb", &balancer(json!({"listeners": listeners, "pools": pools})));

        wait_for_eq(
            "the passed checks",
            || agent.passed_checks("lb"),
            cases.iter().filter(|case| case.2 == "ONLINE").count(),
        );
        let verdicts = || {
            let status = agent.status("lb");
            (1..=cases.len()).map(|port| pool_status(&status, &format!("p{port}")).remove(1)).collect::<Vec<_>>()
        };
        wait_for_eq("the verdicts", verdicts, cases.each_ref().map(|case| case.2));

        let seen = watched.take_requests().remove(0);
        assert_eq!(seen.0.lines().next(), Some("OPTIONS /a%20b/%C3%A9?'\"$HOME%20\\ HTTP/1.1"));
        assert_eq!(seen.header("host"), Some("shop.example"));
        assert!(sick.take_requests().iter().all(|seen| seen.0.starts_with("GET / HTTP/1.0\r\n")));
    });
}

#[test]
fn a_dead_member_gets_no_traffic_and_its_status_rolls_up() {
    isolated(|host| {
        let members = [host.http_member("a", WEB), host.http_member("b", SICK)];
        let agent = Agent::start("");
        let file = balancer(json!({
            "listeners": [listener("HTTP", 80, "web", json!({}))],
            "pools": [pool("web", "HTTP", &[WEB, SICK], json!({"healthmonitor": monitor("HTTP", json!({}))}))],
        }));
        agent.apply("lb", &file);
        let statuses = || {
            let status = agent.status("lb");
            let above =
                [&status, &status["listeners"][0]].map(|it| it["operating_status"].as_str().unwrap().to_owned());
            [&above[..], &pool_status(&status, "web")].concat()
        };
        wait_for_eq("the statuses", statuses, ["ONLINE"; 5]);

        members[1].set_healthy(false);
        wait_for_eq("the statuses", statuses, ["DEGRADED", "DEGRADED", "DEGRADED", "ONLINE", "ERROR"]);
        assert!((0..4).all(|_| host.client.get(&vip(80), "/").member() != "b"));

        members[0].stop();
        wait_for_eq("the statuses", || statuses().split_off(2), ["ERROR"; 3]);
        assert_eq!(host.client.get(&vip(80), "/").status, 503);
    });
}

/// The test answers each check itself. By the time that a check arrives, haproxy has acted on the one before.
#[test]
fn the_thresholds_down_and_up_are_separate() {
    isolated(|host| {
        let _web = host.http_member("web", WEB);
        let (arrived, checks) = mpsc::channel();
        let _checked = Member::custom(&host.servers, "192.0.2.21:8001", move |stream| {
            Head::read(&mut BufReader::new(&stream))?;
            arrived.send(stream).map_err(io::Error::other)
        });
        let thresholds = monitor("HTTP", json!({"max_retries": 1, "max_retries_down": 2, "timeout": 600}));
        let members = [member(WEB, json!({"monitor_port": 8001}))];
        let agent = Agent::start("");
        let file = balancer(json!({
            "listeners": [listener("HTTP", 80, "web", json!({}))],
            "pools": [pool("web", "HTTP", &[], json!({"healthmonitor": thresholds, "members": members}))],
        }));
        agent.apply("lb", &file);

        let mut waiting = checks.recv_timeout(PATIENCE).unwrap();
        let mut serves_after = |status: u16| {
            // haproxy may have given the check up, and then the outcome below says so.
            let _ = write!(waiting, "HTTP/1.0 {status} Checked\r\nContent-Length: 0\r\n\r\n");
            waiting = checks.recv_timeout(PATIENCE).unwrap();
            host.client.get(&vip(80), "/").status == 200
        };
        // A haproxy that is kept off the processor for a whole delay fails a check by itself, which spoils that round.
        wait_for_eq("a round", || [200, 503, 503, 200].map(&mut serves_after), [true, true, false, true]);
    });
}

on_each_haproxy!(a_verdict_does_not_wait_for_the_next_poll);

fn a_verdict_does_not_wait_for_the_next_poll(host: &Host, haproxy: &str) {
    let web = host.http_member("web", WEB);
    let agent = Agent::start(&format!("{haproxy}[DEFAULT]\nperiodic_interval = 3600"));
    let pool = pool("web", "HTTP", &[WEB], json!({"healthmonitor": monitor("HTTP", json!({}))}));
    agent.apply("lb", &balancer(json!({"listeners": [listener("HTTP", 80, "web", json!({}))], "pools": [pool]})));
    web.set_healthy(false);
    agent.wait_for_log("is down");
    agent.restart();
    agent.wait_until_applied("lb");
    web.set_healthy(true);
    agent.wait_for_log("is up");
}
