//! haproxy's checks tell healthy members from dead ones: as they join, over TLS, and across reloads.

use std::io::{self, BufReader, Write};
use std::net::TcpStream;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::changes::{VIP as WEB, Web, server_name, start_members};
use crate::support::*;

on_each_haproxy!(
    a_member_that_joins_is_checked_at_once_and_gets_nothing_until_it_passes,
    replacing_every_member_fails_no_request,
    reloads_in_a_row_do_not_keep_a_silent_member_in,
    checks_count_across_reloads,
    a_member_serves_until_its_successor_has_passed,
    healthy_tls_members_pass_and_serve,
);

/// The second check would come after the test's patience.
const RARELY: &str = "healthmonitor: {type: HTTP, delay: 600, timeout: 600, max_retries: 3}";

/// Checks that the test answers itself.
fn checks_at(host: &Host, address: &str) -> (Member, Receiver<TcpStream>) {
    let (arrived, checks) = mpsc::channel();
    let port = Member::custom(&host.servers, address, move |stream| {
        Head::read(&mut BufReader::new(&stream))?;
        arrived.send(stream).map_err(io::Error::other)
    });
    (port, checks)
}

fn answer(mut check: TcpStream, status: u16) {
    // A reload may have abandoned it.
    let _ = write!(check, "HTTP/1.0 {status} Checked\r\nContent-Length: 0\r\n\r\n");
}

fn a_member_that_joins_is_checked_at_once_and_gets_nothing_until_it_passes(host: &Host, haproxy: &str) {
    let members = start_members::<2>(host);
    let (_port, checks) = checks_at(host, "192.0.2.22:8001");
    let agent = Agent::start(haproxy);
    let mut web = Web { pool: RARELY, ..Web::of(&[1]) };
    let statuses = || pool_status(&agent.status("web"), "web");

    // With the first build, in the running process, when it is enabled, and with a reload.
    for (before, generation, status) in
        [(None, 0, 200), (None, 0, 503), (Some("monitor_port: 8001, admin_state_up: false"), 0, 200), (None, 1, 200)]
    {
        if agent.file("web").exists() {
            web.members = [(1, "")].into_iter().chain(before.map(|fields| (2, fields))).collect();
            web.apply(&agent);
        }
        web.members.insert(2, "monitor_port: 8001");
        web.generation = generation;
        members[1].take_requests();
        agent.write("web", &web.text());
        let check = checks.recv_timeout(PATIENCE).unwrap();
        agent.wait_until_applied("web");
        wait_for_eq("the statuses", statuses, ["ONLINE", "ONLINE", "OFFLINE"]);
        assert_eq!(host.client.members_answering(WEB, 6), ["m1"]);
        assert!(members[1].take_requests().is_empty());

        answer(check, status);
        let (expected, answering) = if status == 200 {
            (["ONLINE"; 3], &["m1", "m2"][..])
        } else {
            (["DEGRADED", "ONLINE", "ERROR"], &["m1"][..])
        };
        wait_for_eq("the statuses", statuses, expected);
        assert_eq!(host.client.members_answering(WEB, 6), answering);
        // A reload checks the members that stay, too.
        checks.try_iter().for_each(drop);
    }
}

fn replacing_every_member_fails_no_request(host: &Host, haproxy: &str) {
    let members = start_members::<4>(host);
    members[3].set_healthy(false);
    let agent = Agent::start(haproxy);
    let mut web = Web::of(&[1]);
    web.apply(&agent);
    let load = Load::start(&host.client, &format!("http://{WEB}/"), false);
    agent.wait_for_status("web", "to be under load", |status| status["stats"]["bytes_in"].as_u64() > Some(1000));

    web.pool = RARELY;
    web.apply(&agent);
    for (n, generation) in [(2, 0), (3, 1)] {
        web = Web { pool: RARELY, generation, ..Web::of(&[n, 4]) };
        web.apply(&agent);
        assert_eq!(host.client.members_answering(WEB, 4), [format!("m{n}")]);
    }
    agent.apply("web", &web.text().replace("pool: web", "pool: renamed").replace("name: web", "name: renamed"));
    load.assert_no_failure();
    assert!(!agent.haproxy_config("web").contains("rehearsal"));
}

fn reloads_in_a_row_do_not_keep_a_silent_member_in(host: &Host, haproxy: &str) {
    let members = start_members::<2>(host);
    let agent = Agent::start(haproxy);
    let pool = "healthmonitor: {type: HTTP, delay: 1, timeout: 2, max_retries: 1, max_retries_down: 1}";
    let mut web = Web { pool, ..Web::of(&[1, 2]) };
    web.apply(&agent);
    let second = || pool_status(&agent.status("web"), "web").remove(2);
    wait_for_eq("the second member", second, "ONLINE");

    members[1].stop();
    let (_port, _never_answered) = checks_at(host, "192.0.2.22:8000");
    let after_a_reload = || {
        web.reload(&agent);
        second()
    };
    wait_for_eq("the second member", after_a_reload, "ERROR");
}

fn checks_count_across_reloads(host: &Host, haproxy: &str) {
    let members = start_members::<2>(host);
    let agent = Agent::start(haproxy);
    let pool = "healthmonitor: {type: HTTP, delay: 600, timeout: 600, max_retries: 3, max_retries_down: 3}";
    let mut web = Web { pool, ..Web::of(&[1, 2]) };
    web.apply(&agent);
    let second = || pool_status(&agent.status("web"), "web").remove(2);
    wait_for_eq("the second member", second, "ONLINE");

    // Each process makes one check.
    for (passes, expected) in [
        (&[false, false, true, false, false][..], &["m1", "m2"][..]),
        (&[false], &["m1"]),
        (&[true, true, false, true, true], &["m1"]),
        (&[true], &["m1", "m2"]),
    ] {
        for &is_healthy in passes {
            members[1].set_healthy(is_healthy);
            web.reload(&agent);
            agent.only_haproxy("web");
            let verdict = || agent.server_column("web", "check_status").remove(&server_name(2)).unwrap();
            wait_for_eq("the check", verdict, if is_healthy { "L7OK" } else { "L7STS" });
        }
        wait_for_eq("the second member", second, if expected.len() == 2 { "ONLINE" } else { "ERROR" });
        members[1].set_healthy(true);
        assert_eq!(host.client.members_answering(WEB, 6), expected, "{passes:?}");
    }
}

fn a_member_serves_until_its_successor_has_passed(host: &Host, haproxy: &str) {
    let _members = start_members::<3>(host);
    let (_port, checks) = checks_at(host, "192.0.2.22:8001");
    let agent = Agent::start(haproxy);
    let (backup, successor) = ((3, "backup: true"), (2, "monitor_port: 8001"));
    let file = |members: &[(u8, &'static str)], generation| {
        Web { pool: RARELY, generation, members: members.iter().copied().collect() }.text()
    };

    for (generation, in_two_steps, kills) in [0, 1].into_iter().flat_map(|it| [(it, true, false), (it, false, true)]) {
        let case = format!("generation {generation}, in two steps: {in_two_steps}");
        agent.apply("web", &file(&[(1, ""), backup], 0));
        host.client.wait_for_member(WEB, "m1");
        if in_two_steps {
            agent.apply("web", &file(&[(1, ""), successor, backup], 0));
        }
        agent.write("web", &file(&[successor, backup], generation));
        let mut under_way = vec![checks.recv_timeout(PATIENCE).unwrap()];
        if kills {
            agent.kill();
            agent.launch();
        }
        // A change that counted on another member would be over by then.
        let began = Instant::now();
        while began.elapsed() < Duration::from_secs(2) {
            assert_eq!(host.client.get(WEB, "/").member(), "m1", "{case}");
        }
        wait_for("the successor to serve", || {
            under_way.drain(..).chain(checks.try_iter()).for_each(|check| answer(check, 200));
            let reply = host.client.get(WEB, "/");
            assert!(reply.status == 200 && reply.member() != "m3", "{case}: {reply:?}");
            reply.member() == "m2"
        });
        agent.wait_until_applied("web");
        agent.only_haproxy("web");
        checks.try_iter().for_each(|check| answer(check, 200));
    }
}

fn healthy_tls_members_pass_and_serve(host: &Host, haproxy: &str) {
    let pki = Pki::new();
    pki.issue("app.example");
    let [ca, certificate, key] =
        ["ca.crt", "app.example.crt", "app.example.key"].map(|it| pki.path(it).display().to_string());
    let site = |port, more| {
        format!(
            "server {{ listen {port}; ssl_certificate {certificate}; ssl_certificate_key {key}; return 200; {more} }}"
        )
    };
    let nginx = [
        site("1 ssl http2", ""),
        site("2 ssl", "ssl_protocols TLSv1.3;"),
        site("3 ssl", "ssl_protocols TLSv1.2;"),
        site("4 ssl http2", "server_name app.example;"),
        "server { listen 4 ssl http2 default_server; ssl_reject_handshake on; } server { listen 5; }".to_owned(),
    ];
    let _nginx = Server::nginx(&host.servers, "192.0.2.21:5", &nginx.concat());
    let caddy = format!("https://app.example:6, https://{VIP}:6 {{\ntls {certificate} {key}\nrespond 200\n}}");
    let _caddy = Server::caddy(&host.servers, "192.0.2.21:6", &caddy);
    std::fs::write(pki.path("index.html"), "").unwrap();
    let root = pki.path("").display().to_string();
    let _only_http2 = Server::start(&host.servers, "192.0.2.21:7", "nghttpd", &["-d", &root, "7", &key, &certificate]);
    // It closes the connection on a hello that it does not like, without an alert.
    let asyncio = format!(
        "import asyncio, ssl
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER); context.load_cert_chain('{certificate}', '{key}')
loop = asyncio.new_event_loop()
loop.run_until_complete(loop.create_server(asyncio.Protocol, '0.0.0.0', 8, ssl=context)); loop.run_forever()"
    );
    let _python = Server::start(&host.servers, "192.0.2.21:8", "/usr/bin/python3", &["-c", &asyncio]);

    let (tls, verified) = (json!({"tls_enabled": true}), json!({"tls_enabled": true, "ca_tls_container_ref": ca}));
    let https = |more| monitor("HTTPS", more);
    let named = |name| https(json!({"http_version": 1.1, "domain_name": name}));
    let (passed_through, hello) = (json!({}), monitor("TLS-HELLO", json!({})));
    let cases = [
        (1, &tls, https(json!({})), "ONLINE"),
        (1, &tls, monitor("HTTP", json!({})), "ONLINE"),
        (7, &tls, https(json!({})), "ONLINE"),
        (1, &tls, https(json!({"expected_codes": "204"})), "ERROR"),
        (1, &verified, https(json!({})), "ONLINE"),
        (2, &verified, https(json!({"http_version": 1.1})), "ONLINE"),
        (2, &verified, named("other.example"), "ERROR"),
        (4, &verified, named("app.example"), "ONLINE"),
        (6, &tls, named("app.example"), "ONLINE"),
        (4, &passed_through, named("app.example"), "ONLINE"),
        (6, &passed_through, named("app.example"), "ONLINE"),
        (2, &passed_through, hello.clone(), "ONLINE"),
        (3, &passed_through, hello.clone(), "ONLINE"),
        (4, &passed_through, hello.clone(), "ONLINE"),
        (6, &passed_through, hello.clone(), "ONLINE"),
        (8, &passed_through, hello.clone(), "ONLINE"),
        (4, &tls, hello.clone(), "ERROR"),
        (5, &passed_through, hello, "ERROR"),
    ];
    let (mut listeners, mut pools) = (Vec::new(), Vec::new());
    for ((member, more, monitor, _), port) in cases.iter().zip(1..) {
        let (name, protocol) = (format!("p{port}"), if **more == passed_through { "HTTPS" } else { "HTTP" });
        listeners.push(listener(protocol, port, &name, json!({})));
        let more = merged(Value::clone(more), json!({"healthmonitor": monitor}));
        pools.push(pool(&name, protocol, &[&format!("192.0.2.21:{member}")], more));
    }
    let agent = Agent::start(haproxy);
    agent.apply("lb", &balancer(json!({"listeners": listeners, "pools": pools})));
    let verdicts = || {
        let status = agent.status("lb");
        (1..=cases.len()).map(|port| (port, pool_status(&status, &format!("p{port}")).remove(1))).collect::<Vec<_>>()
    };
    wait_for_eq("the verdicts", verdicts, Vec::from_iter((1..).zip(cases.iter().map(|case| case.3.to_owned()))));

    for (_, port) in cases.iter().zip(1..).filter(|(case, _)| *case.1 != passed_through && case.3 == "ONLINE") {
        let reply = host.client.try_get(&vip(port), "/", &["Host: app.example"]).unwrap();
        assert_eq!(reply.status, 200, "through {port}: {reply:?}");
    }
}
