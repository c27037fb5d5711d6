//! What makes traffic fast changes nothing that clients and members see.

use std::fs;
use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use rustix::net::{SendFlags, send};
use rustix::process::{Pid, setpriority_process};
use serde_json::{Value, json};

use crate::support::*;

on_each_haproxy!(
    large_answers_arrive_whole_and_are_counted,
    a_members_reset_reaches_a_slow_client,
    urgent_data_stops_no_stream
);

const MEMBER: &str = "192.0.2.21:8000";

/// One listener of each protocol, on the ports from 80.
fn with_listeners(protocols: &[&str], more: &Value) -> Value {
    let on = |(&protocol, port)| listener(protocol, port, protocol, more.clone());
    let behind = |&protocol: &&str| pool(protocol, &protocol.replace("TERMINATED_HTTPS", "HTTP"), &[MEMBER], json!({}));
    let listeners = Vec::from_iter(protocols.iter().zip(80..).map(on));
    json!({"listeners": listeners, "pools": Vec::from_iter(protocols.iter().map(behind))})
}

fn connect(host: &Host, port: u16) -> TcpStream {
    let stream = host.client.run(|| TcpStream::connect(vip(port)).unwrap());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn ask(host: &Host, port: u16) -> TcpStream {
    let mut stream = connect(host, port);
    stream.write_all(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n").unwrap();
    stream
}

fn large_answers_arrive_whole_and_are_counted(host: &Host, haproxy: &str) {
    let body = Arc::new(Vec::from_iter((0..250_000_u32).flat_map(u32::to_be_bytes)));
    let sent = body.clone();
    host.servers.add_address("192.0.2.21/24");
    let _member = Member::custom(&host.servers, MEMBER, move |mut stream| {
        Head::read(&mut BufReader::new(&stream))?;
        write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", sent.len())?;
        stream.write_all(&sent)
    });
    let agent = Agent::start(haproxy);
    let assert_whole = |mut stream: TcpStream| {
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer).unwrap();
        assert!(answer.ends_with(&body) && answer.len() < body.len() + 100, "{} bytes came", answer.len());
    };

    agent.apply("lb", &balancer(with_listeners(&["TCP"], &json!({}))));
    assert_whole(ask(host, 80));

    // So few connections get 16 pipes, and more clients than that are slow to read.
    let file = with_listeners(&["HTTP", "HTTPS"], &json!({"connection_limit": 30}));
    agent.apply("lb", &balancer(file));
    let serving = agent.only_haproxy("lb");
    let info = |name: &str| {
        let info = agent.ask_haproxy("lb", "show info");
        info.lines().find_map(|line| line.strip_prefix(name)).unwrap().to_owned()
    };
    let version = Vec::from_iter(info("Version: ").split('.').take(2).map(|number| number.parse::<u32>().unwrap()));
    for (port, spliced_from) in [(80, vec![3, 0]), (81, vec![2, 6])] {
        let slow = Vec::from_iter((0..20).map(|_| ask(host, port)));
        slow.iter().for_each(|stream| assert_eq!(stream.peek(&mut [0]).unwrap(), 1));
        wait_for_eq("whether answers are spliced", || info("PipesUsed: ") != "0", version >= spliced_from);
        slow.into_iter().for_each(assert_whole);
        wait_for("the pipes to be given back", || info("PipesUsed: ") == "0");
    }
    assert_eq!(agent.only_haproxy("lb"), serving, "it spun, and so was given more threads");
    let bytes_out = || {
        let csv = agent.ask_haproxy("lb", "show stat -1 1 -1");
        csv.lines().filter_map(|line| line.split(',').nth(9)?.parse::<usize>().ok()).sum::<usize>()
    };
    wait_for("every byte to be counted", || bytes_out() >= 40 * body.len());
}

fn a_members_reset_reaches_a_slow_client(host: &Host, haproxy: &str) {
    const CLIENTS: usize = 12;
    let (has_reset, resets) = mpsc::channel();
    host.servers.add_address("192.0.2.21/24");
    let _member = Member::custom(&host.servers, MEMBER, move |mut stream| {
        Head::read(&mut BufReader::new(&stream))?;
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", u32::MAX)?;
        // This ends once every buffer on the way is full.
        stream.set_write_timeout(Some(Duration::from_millis(200)))?;
        while stream.write_all(&[0; 1 << 16]).is_ok() {}
        set_socket_linger(&stream, Some(Duration::ZERO))?;
        drop(stream);
        has_reset.send(()).map_err(io::Error::other)
    });
    let agent = Agent::start(haproxy);
    // No timeout ends a stalled answer before the client gives up.
    let patient = json!({"timeout_client_data": 600_000, "timeout_member_data": 600_000});
    agent.apply("lb", &balancer(with_listeners(&["HTTP", "HTTPS"], &patient)));

    for port in [80, 81] {
        let slow = [port; CLIENTS].map(|port| ask(host, port));
        (0..CLIENTS).for_each(|_| resets.recv_timeout(PATIENCE).unwrap());
        for mut stream in slow {
            let end = io::copy(&mut stream, &mut io::sink()).map_err(|error| error.kind());
            assert!(matches!(end, Ok(1..) | Err(io::ErrorKind::ConnectionReset)), "{end:?} on port {port}");
        }
    }
}

/// Telnet, FTP and Oracle's clients send it. haproxy drops the urgent byte.
fn urgent_data_stops_no_stream(host: &Host, haproxy: &str) {
    fn say_with_urgency(stream: &mut TcpStream) {
        send(&*stream, b"!", SendFlags::OOB).unwrap();
        stream.write_all(b"after").unwrap();
    }
    fn assert_hears(stream: &mut TcpStream, words: &str) {
        let mut heard = vec![0; words.len()];
        stream.read_exact(&mut heard).unwrap();
        assert_eq!(heard, words.as_bytes());
    }
    let (arrived, at_member) = mpsc::channel();
    host.servers.add_address("192.0.2.21/24");
    let _member = Member::custom(&host.servers, MEMBER, move |stream| arrived.send(stream).map_err(io::Error::other));
    let agent = Agent::start(haproxy);
    agent.apply("lb", &balancer(with_listeners(&["TCP", "HTTPS", "HTTP"], &json!({}))));

    for (port, is_tcp) in [(80, true), (81, false)] {
        let mut client = connect(host, port);
        let mut member = at_member.recv_timeout(PATIENCE).unwrap();
        member.set_read_timeout(Some(PATIENCE)).unwrap();
        client.write_all(b"hello").unwrap();
        assert_hears(&mut member, "hello");
        member.write_all(b"hello").unwrap();
        assert_hears(&mut client, "hello");

        say_with_urgency(&mut client);
        assert_hears(&mut member, "after");
        if is_tcp {
            say_with_urgency(&mut member);
            assert_hears(&mut client, "after");
        }
    }
}

#[test]
fn a_busy_load_balancer_gains_threads_and_keeps_them_unless_it_is_given_a_number() {
    isolated(|host| {
        let _member = host.http_member("web", MEMBER);
        let pki = Pki::new();
        // A handshake then costs haproxy far more than its client.
        pki.create("site", "-subj /CN=site -newkey rsa:3072");
        let agent = Agent::start("[haproxy]\nmax_threads = 2");
        let mut file =
            with_listeners(&["TERMINATED_HTTPS"], &json!({"default_tls_container_ref": pki.path("site.pem")}));
        agent.apply("lb", &balancer(file.clone()));
        let serving = || fs::read_to_string(agent.directory("lb").join("haproxy.pid")).unwrap().trim().to_owned();
        let threads = || fs::read_dir(format!("/proc/{}/task", serving())).unwrap().count();
        assert_eq!(threads(), 1);

        // Other tests must keep neither haproxy nor its clients from the cores.
        setpriority_process(Pid::from_raw(serving().parse().unwrap()), -20).unwrap();
        // Some kernels first share the cores among sessions, and haproxy has one of its own.
        drop(fs::write(format!("/proc/{}/autogroup", serving()), "-20"));
        let shake_hands = |_| {
            let mut command = host.client.command("nice");
            command.args(["-n-20", "openssl", "s_time", "-new", "-time", "100", "-connect", &vip(80)]);
            command.stdout(Stdio::null()).spawn().unwrap()
        };
        let clients = [1, 2, 3].map(shake_hands);
        agent.wait_for_log("gave haproxy 2 threads");
        for mut client in clients {
            assert!(client.try_wait().unwrap().is_none(), "a handshake failed");
            client.kill().unwrap();
            client.wait().unwrap();
        }
        assert_eq!(threads(), 2);

        let grown = serving();
        agent.restart();
        file["pools"][0]["members"][0]["weight"] = json!(2);
        agent.apply("lb", &balancer(file.clone()));
        assert_eq!(serving(), grown);
        let status =
            format!("curl --silent --insecure --output /dev/null --write-out %{{http_code}} https://{}/", vip(80));
        assert_eq!(host.client.sh(&status), "200");

        file["tuning"] = json!({"threads": 1});
        agent.apply("lb", &balancer(file));
        assert_eq!(threads(), 1);
    });
}
