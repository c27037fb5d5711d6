//! What a listener admits, passes on and waits for.

use std::io::{self, BufRead, ErrorKind, Write};

use serde_json::json;

use crate::support::*;

const WEB: &str = "192.0.2.21:8000";
const ECHO: &str = "192.0.2.21:7000";
const HOUR: u32 = 3_600_000;

/// Whether the connection is open with nothing to read, at this moment.
fn is_waiting(connection: &mut Connection) -> bool {
    connection.0.get_ref().set_nonblocking(true).unwrap();
    let is_waiting = connection.0.fill_buf().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    connection.0.get_ref().set_nonblocking(false).unwrap();
    is_waiting
}

#[test]
fn each_protocol_serves_on_every_vip_and_is_counted() {
    isolated(|host| {
        let _members = [host.http_member("web", WEB), host.tcp_member("echo", ECHO)];
        let agent = Agent::start("");
        let headers = json!({"X-Forwarded-For": true, "X-Forwarded-Port": true, "X-Forwarded-Proto": true});
        let file = balancer(json!({
            "listeners": [
                listener("HTTP", 80, "web", json!({})),
                listener("HTTP", 8080, "web", json!({"insert_headers": headers})),
                listener("TCP", 81, "web", json!({})),
                listener("TCP", 7, "echo", json!({})),
                listener("HTTPS", 443, "opaque", json!({})),
                {"protocol": "PROMETHEUS", "protocol_port": 9100},
                {"protocol": "HTTP", "protocol_port": 82},
            ],
            "pools": [
                pool("web", "HTTP", &[WEB], json!({})),
                pool("echo", "TCP", &[ECHO], json!({})),
                pool("opaque", "HTTPS", &[ECHO], json!({})),
            ],
        }));
        agent.apply("lb", &file);

        for (address, client) in [(VIP, "192.0.2.100"), (VIP6, "2001:db8::100")] {
            for port in [80, 81] {
                let reply = host.client.get(&format!("{address}:{port}"), "/");
                assert_eq!((reply.member(), reply.request().header("x-forwarded-for")), ("web", None));
            }
            let claims = ["X-Forwarded-Proto: https", "X-Forwarded-Port: 443"];
            let request = host.client.try_get(&format!("{address}:8080"), "/", &claims).unwrap().request();
            let seen = ["for", "port", "proto"].map(|name| request.header(&format!("x-forwarded-{name}")));
            assert_eq!(seen, [Some(client), Some("8080"), Some("http")]);
            for port in [7, 443] {
                let mut connection = host.client.connect(&format!("{address}:{port}")).unwrap();
                assert_eq!(connection.read_line().unwrap(), "echo");
                assert_eq!(connection.echo("\x16\x03 not HTTP").unwrap(), "\x16\x03 not HTTP");
            }
        }
        assert_eq!(host.client.get(&vip(82), "/").status, 503);

        let metrics = host.client.sh(&format!("curl -sSf http://{}/metrics", vip(9100)));
        let sessions =
            metrics.lines().find(|line| line.starts_with("haproxy_frontend_sessions_total") && line.contains("8080"));
        assert!(sessions.is_some_and(|line| line.ends_with(" 2")), "{metrics}");
        agent.wait_for_status("lb", "to count the traffic", |status| {
            let stats = &listener_status(status, 8080)["stats"];
            stats["total_connections"] == 2 && stats["bytes_in"] != 0 && stats["bytes_out"] != 0
        });
    });
}

#[test]
fn allowed_cidrs_and_the_connection_limit_keep_clients_out() {
    isolated(|host| {
        let _member = host.tcp_member("echo", ECHO);
        let agent = Agent::start("");
        let file = balancer(json!({
            "listeners": [
                listener("TCP", 4, "echo", json!({"allowed_cidrs": ["198.51.100.0/24", "192.0.2.96/28"]})),
                listener("TCP", 6, "echo", json!({"allowed_cidrs": ["2001:db8::100/128"]})),
                listener("TCP", 1, "echo", json!({"connection_limit": 1})),
                listener("TCP", 2, "echo", json!({"connection_limit": -1})),
            ],
            "pools": [pool("echo", "TCP", &[ECHO], json!({}))],
        }));
        agent.apply("lb", &file);
        let admits =
            |machine: &Machine, address: &str| machine.connect(address).and_then(|mut it| it.read_line()).is_ok();
        assert!(admits(&host.client, &vip(4)) && admits(&host.client, &format!("{VIP6}:6")));
        assert!(!admits(&host.client, &vip(6)) && !admits(&host.client, &format!("{VIP6}:4")));
        assert!(!admits(&host.servers, &vip(4)) && admits(&host.servers, &vip(2)));

        let mut first = host.client.connect(&vip(1)).unwrap();
        assert_eq!(first.read_line().unwrap(), "echo");
        let mut second = host.client.connect(&vip(1)).unwrap();
        assert!(admits(&host.client, &vip(2)), "a later client of another listener");
        assert!(is_waiting(&mut second));
        drop(first);
        assert_eq!(second.read_line().unwrap(), "echo");
    });
}

/// Each timeout is short on one listener and an hour on another. A client of the second starts first and outlasts it.
fn each_timeout_belongs_to_its_listener_even_with_a_shared_pool(host: &Host, haproxy: &str) {
    let _echo = host.tcp_member("echo", ECHO);
    let _silent = Member::custom(&host.servers, WEB, |mut stream| io::copy(&mut stream, &mut io::sink()).map(drop));
    host.servers.sh("nft 'add table ip test; add chain ip test input { type filter hook input priority 0; }; \
                         add rule ip test input tcp dport 9 drop'");
    let agent = Agent::start(haproxy);
    let timeouts = |name: &str, milliseconds: u32| {
        let long = json!({"timeout_client_data": HOUR, "timeout_member_connect": HOUR, "timeout_member_data": HOUR});
        merged(long, json!({name: milliseconds}))
    };
    let listeners: Vec<_> = [
        ("TCP", 10, "echo", "timeout_client_data"),
        ("HTTP", 20, "silent", "timeout_member_data"),
        ("HTTP", 30, "unreachable", "timeout_member_connect"),
        ("HTTPS", 40, "echo", "timeout_tcp_inspect"),
        ("TCP", 50, "silent", "timeout_member_data"),
        ("TCP", 60, "echo", "timeout_member_data"),
    ]
    .into_iter()
    .flat_map(|(protocol, port, pool, name)| {
        [listener(protocol, port, pool, timeouts(name, 100)), listener(protocol, port + 1, pool, timeouts(name, HOUR))]
    })
    .collect();
    let pools = [
        pool("echo", "TCP", &[ECHO], json!({})),
        pool("silent", "HTTP", &[WEB], json!({})),
        pool("unreachable", "HTTP", &["192.0.2.21:9"], json!({})),
    ];
    agent.apply("lb", &balancer(json!({"listeners": listeners, "pools": pools})));

    let mut patient = [11, 61, 21, 31, 51, 41].map(|port| host.client.connect(&vip(port)).unwrap());
    patient[..2].iter_mut().for_each(|connection| assert_eq!(connection.read_line().unwrap(), "echo"));
    for connection in &mut patient[2..5] {
        connection.0.get_mut().write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    }

    for port in [10, 60] {
        let ended = io::copy(&mut host.client.connect(&vip(port)).unwrap().0, &mut io::sink());
        assert!(!ended.is_err_and(|error| error.kind() == ErrorKind::WouldBlock), "{port} did not cut off its client");
    }
    assert_eq!([20, 50].map(|port| host.client.get(&vip(port), "/").status), [504; 2]);
    assert_eq!(host.client.get(&vip(30), "/").status, 503);
    assert_eq!(host.client.connect(&vip(40)).unwrap().read_line().unwrap(), "echo");

    assert_eq!(patient.each_mut().map(is_waiting), [true; 6]);
    assert_eq!(patient[5].echo("the first bytes end the inspection").unwrap(), "echo");
}

on_each_haproxy!(each_timeout_belongs_to_its_listener_even_with_a_shared_pool);

#[test]
fn names_are_only_shown_and_admin_state_closes_any_object() {
    isolated(|host| {
        let _members = [host.http_member("a", WEB), host.http_member("b", "192.0.2.22:8000")];
        let agent = Agent::start("");
        let file = |down: &str| {
            let object = |kind: &str| {
                let text = "店 '\"#$%\nlisten gained";
                json!({"name": text, "description": text, "tags": [text], "admin_state_up": kind != down})
            };
            let rule = merged(object("rule"), json!({"type": "PATH", "compare_type": "EQUAL_TO", "value": "/private"}));
            let policy = merged(object("policy"), json!({"action": "REJECT", "rules": [rule]}));
            let web = json!({
                "name": "web",
                "members": [member(WEB, object("member")), member("192.0.2.22:8000", json!({}))],
                "healthmonitor": monitor("TCP", merged(object("monitor"), json!({"delay": 60}))),
            });
            let listeners = [listener("HTTP", 80, "web", merged(object("listener"), json!({"l7policies": [policy]})))];
            let pools = [pool("web", "HTTP", &[], merged(object("pool"), web))];
            balancer(merged(object("balancer"), json!({"listeners": listeners, "pools": pools})))
        };
        let answer = |path| host.client.try_get(&vip(80), path, &[]).map(|reply| reply.status).ok();

        agent.apply("lb", &file("nothing"));
        assert_eq!((answer("/"), answer("/private")), (Some(200), Some(403)));
        agent.apply("lb", &file("member"));
        assert_eq!(host.client.members_answering(&vip(80), 4), ["b"]);
        for (down, path, expected) in [
            ("rule", "/private", Some(200)),
            ("policy", "/private", Some(200)),
            ("pool", "/", Some(503)),
            ("listener", "/", None),
            ("monitor", "/private", Some(403)),
        ] {
            agent.apply("lb", &file(down));
            wait_for_eq(&format!("the answer with the {down} down"), || answer(path), expected);
        }
        wait_for_eq("the members", || pool_status(&agent.status("lb"), "web"), ["ONLINE", "NO_MONITOR", "NO_MONITOR"]);
        agent.apply("lb", &file("balancer"));
        wait_for_eq("the answer with the load balancer down", || answer("/"), None);
    });
}
