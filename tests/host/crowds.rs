//! One client or listener cannot block the others.

use std::fs;
use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::sync::mpsc;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use crate::support::*;

on_each_haproxy!(
    a_listener_grows_at_once_and_when_full_blocks_no_other,
    a_trickled_head_has_a_deadline_and_a_timeout_of_zero_is_the_default,
    http2_requests_take_no_other_listeners_descriptors,
    short_connections_use_up_no_source_ports,
);

const WEB: &str = "192.0.2.21:8000";
const ECHO: &str = "192.0.2.21:8001";

/// The test itself gets as many as it may have.
fn start_with_descriptors(ini: &str, descriptors: u64) -> Agent {
    let agent = Agent::new(ini);
    let inner = agent.command();
    let mut command = std::process::Command::new("prlimit");
    command.arg(format!("--nofile={descriptors}")).arg(inner.get_program()).args(inner.get_args());
    agent.spawn(command);
    eventually("the agent to answer", || agent.cli(&["status"]).ok());
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    agent
}

fn trickling(host: &Host, port: u16, count: usize) -> Vec<TcpStream> {
    let begin = |_| {
        let mut stream = TcpStream::connect(vip(port)).unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\nHost: a").unwrap();
        stream
    };
    host.client.run(|| (0..count).map(begin).collect())
}

fn assert_others_serve(host: &Host) {
    assert_eq!(host.client.get(&vip(81), "/").member(), "web");
    assert_eq!(host.client.connect(&vip(82)).unwrap().read_line().unwrap(), "echo");
}

fn with_two_others(first: serde_json::Value, member: &str) -> String {
    let others = [listener("HTTP", 81, "web", json!({"connection_limit": 10})), listener("TCP", 82, "echo", json!({}))];
    let pools = [("first", "HTTP", member), ("web", "HTTP", WEB), ("echo", "TCP", ECHO)];
    let pools = pools.map(|(name, protocol, member)| pool(name, protocol, &[member], json!({})));
    balancer(json!({"listeners": [first, others[0], others[1]], "pools": pools}))
}

fn a_listener_grows_at_once_and_when_full_blocks_no_other(host: &Host, haproxy: &str) {
    let _members = [host.http_member("web", WEB), host.tcp_member("echo", ECHO)];
    // No poll comes to the rescue.
    let agent = start_with_descriptors(&format!("{haproxy}[DEFAULT]\nperiodic_interval = 3600"), 16_384);
    let file = with_two_others(listener("HTTP", 80, "first", json!({})), WEB);
    assert!(agent.apply("lb", &file)["warning"].is_null());
    let size = || {
        let csv = agent.ask_haproxy("lb", "show stat -1 1 -1");
        csv.lines().find(|line| line.starts_with("http_80,")).map(|line| line.split(',').nth(6).unwrap().to_owned())
    };
    assert_eq!(size().unwrap(), "2000");

    let mut crowd = trickling(host, 80, 2_110);
    assert_others_serve(host);
    assert_eq!(host.client.get(&vip(80), "/").member(), "web");
    let status = agent.wait_for_status("lb", "to name its limit", |status| status["warning"].is_string());
    assert!(status["warning"].as_str().unwrap().contains("to fit the limit of 16384 open files"), "{status}");

    // The next agent keeps the size, and a listener that is full for good still blocks only itself.
    agent.restart();
    let full = eventually("the grown process", || {
        size().and_then(|it| it.parse::<usize>().ok().filter(|&it| it > 4_000)).ok_or(())
    });
    crowd.extend(trickling(host, 80, full + 10));
    assert_others_serve(host);
}

#[test]
fn a_listener_with_no_limit_grows_to_the_setting_before_it_is_full() {
    isolated(|host| {
        let _members = [host.http_member("web", WEB), host.tcp_member("echo", ECHO)];
        let agent = start_with_descriptors("[haproxy]\nmax_connections = 3000", 20_000);
        agent.apply("lb", &with_two_others(listener("HTTP", 80, "first", json!({})), WEB));
        let _crowd = trickling(host, 80, 1_000);
        agent.wait_for_log("made room for more connections on http_80");
        assert!(agent.haproxy_config("lb").contains("maxconn 3000\n") && agent.status("lb")["warning"].is_null());
    });
}

fn a_trickled_head_has_a_deadline_and_a_timeout_of_zero_is_the_default(host: &Host, haproxy: &str) {
    let _member = host.http_member("web", WEB);
    let agent = Agent::start(haproxy);
    let zero = json!({"timeout_client_data": 0, "timeout_member_connect": 0, "timeout_member_data": 0});
    let file = |first| {
        let listeners =
            [listener("HTTP", 80, "web", first), listener("HTTP", 81, "web", json!({"timeout_client_data": 500}))];
        balancer(json!({"listeners": listeners, "pools": [pool("web", "HTTP", &[WEB], json!({}))]}))
    };
    agent.apply("lb", &file(json!({})));
    let usual = agent.haproxy_config("lb");
    agent.apply("lb", &file(zero));
    assert_eq!(agent.haproxy_config("lb"), usual);
    assert_eq!(host.client.get(&vip(80), "/").member(), "web");

    let mut client = trickling(host, 81, 1).remove(0);
    wait_for("the trickle to be cut off", || client.write_all(b"a").is_err());
}

fn http2_requests_take_no_other_listeners_descriptors(host: &Host, haproxy: &str) {
    let _members = [host.http_member("web", WEB), host.tcp_member("echo", ECHO)];
    let (arrived, requests) = mpsc::channel();
    let _slow = Member::custom(&host.servers, "192.0.2.21:8002", move |stream| {
        Head::read(&mut BufReader::new(&stream))?;
        arrived.send(stream).map_err(io::Error::other)
    });
    let agent = start_with_descriptors(&format!("{haproxy}[DEFAULT]\nperiodic_interval = 3600"), 20_000);
    let pki = Pki::new();
    pki.issue("site");
    let file = |limit: i32| {
        let more = json!({"default_tls_container_ref": pki.path("site.pem"), "connection_limit": limit, "timeout_member_connect": 60_000});
        with_two_others(listener("TERMINATED_HTTPS", 443, "first", more), "192.0.2.21:8002")
    };

    // With no limit all are served. With one, the listener refuses what is beyond its share.
    for (limit, clients, served) in [(-1, 40, 4_000), (100, 80, 2_600)] {
        agent.apply("lb", &file(limit));
        let mut h2load = host.client.command("h2load");
        h2load.args([
            format!("-c{clients}"),
            format!("-n{}", clients * 100),
            "-m100".into(),
            format!("https://{VIP}/"),
        ]);
        // Unlike a browser, h2load gives up when a reload asks it to use a new connection.
        let (h2load, open) = agent.while_paused(|| {
            let h2load = h2load.stdout(Stdio::piped()).spawn().unwrap();
            let open = Vec::from_iter((0..served).map(|_| requests.recv_timeout(PATIENCE).unwrap()));
            if limit > 0 {
                // A reload for a neighbour's growth would give it a process that has counted none of these.
                let refused =
                    format!("curl --silent --insecure --output /dev/null --write-out %{{http_code}} https://{VIP}/");
                assert_eq!(host.client.sh(&refused), "503");
            }
            (h2load, open)
        });
        assert_others_serve(host);
        if limit < 0 {
            // The agent was paused while the crowd came, so it takes another client to draw its attention.
            let has_grown = || agent.log().contains("made room for more connections on terminated_https_443");
            wait_for("the listener to grow", || host.client.connect(&vip(443)).is_ok() && has_grown());
        } else {
            signal(h2load.id().cast_signed(), nix::sys::signal::Signal::SIGKILL);
        }
        for mut request in open {
            let _ = request.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
        }
        let report = String::from_utf8(h2load.wait_with_output().unwrap().stdout).unwrap();
        assert!(limit > 0 || report.contains("status codes: 4000 2xx"), "{report}");
    }
}

/// The client closes first, so the load balancer does too, and is left with the closed connection.
fn short_connections_use_up_no_source_ports(host: &Host, haproxy: &str) {
    let _nginx = Server::nginx(&host.servers, WEB, "server { listen 8000; return 204; }");
    // Without timestamps, as on Windows, the kernel reuses no port early.
    host.servers.run(|| fs::write("/proc/sys/net/ipv4/tcp_timestamps", "0").unwrap());
    host.client.run(|| fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0").unwrap());
    let agent = Agent::start(haproxy);
    let file = |ports: &[u16]| {
        let listeners: Vec<_> = ports.iter().map(|&port| listener("TCP", port, "web", json!({}))).collect();
        balancer(json!({"listeners": listeners, "pools": [pool("web", "TCP", &[WEB], json!({}))]}))
    };
    agent.apply("lb", &file(&[80]));
    let ask = || {
        let mut stream = TcpStream::connect(vip(80)).unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
        assert!(stream.read(&mut [0; 1024]).unwrap() > 0);
        stream
    };
    let _open = host.client.run(|| (0..17_000).fold(ask(), |_, _| ask()));

    // The search for a port is slow once half of the range is taken.
    let namespace = Machine::existing("qlbaas-lb");
    let range = namespace.sh("cat /proc/sys/net/ipv4/ip_local_port_range");
    let range: Vec<usize> = range.split_whitespace().map(|port| port.parse().unwrap()).collect();
    let closed = namespace.sh("ss -Htn state time-wait").lines().count();
    assert!(closed <= 16_384 && closed < (range[1] - range[0]) / 3, "{closed} of {range:?}");

    let in_use = namespace.sh("ss -Htn state established dport = 8000");
    let in_use = in_use.split_whitespace().nth(2).unwrap().rsplit(':').next().unwrap().parse().unwrap();
    agent.apply("lb", &file(&[80, in_use]));
    assert_eq!(host.client.get(&vip(in_use), "/").status, 204);
}
