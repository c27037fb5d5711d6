//! A change is complete when it is ACTIVE, and cuts nothing else.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::mpsc;

use serde_json::json;

use crate::changes::{VIP as WEB, Web, hold, start_members};
use crate::support::*;

on_each_haproxy!(
    an_idle_clients_next_request_follows_the_change,
    a_slow_answer_outlasts_a_change_and_the_next_request_follows_it,
    a_sticky_clients_open_connection_keeps_its_member,
    a_session_that_begins_in_a_replaced_process_keeps_its_member,
    a_session_outlasts_any_number_of_reloads_and_idle_clients_hold_no_process,
    a_member_that_is_added_live_is_like_one_from_the_file,
);

/// As clients do it: on the open connection, or on a new one if that has been closed.
fn next_request(host: &Host, held: &mut Connection, path: &str) -> Reply {
    held.get(path, &[]).unwrap_or_else(|_| host.client.get(WEB, path))
}

/// Whether the load balancer closes it, with nothing more said.
fn is_closed(held: &mut Connection) -> bool {
    held.0.fill_buf().is_ok_and(|unread| unread.is_empty())
}

fn rejecting(web: &Web) -> String {
    let policy = "{action: REJECT, rules: [{type: PATH, compare_type: EQUAL_TO, value: /private}]}";
    web.text().replace("default_pool: web", &format!("default_pool: web, l7policies: [{policy}]"))
}

fn an_idle_clients_next_request_follows_the_change(host: &Host, haproxy: &str) {
    let _members = start_members::<4>(host);
    let agent = Agent::start(haproxy);
    let mut web = Web::of(&[1, 2, 3]);
    web.apply(&agent);
    let answering = |held: [Connection; 4]| {
        Vec::from_iter(BTreeSet::from(held.map(|mut it| next_request(host, &mut it, "/").member().to_owned())))
    };

    // One that goes with a reload, which costs no client its connection.
    let held = [(); 4].map(|()| hold(host));
    web.members.remove(&1);
    web.reload(&agent);
    let members = held.map(|mut it| it.get("/", &[]).unwrap().member().to_owned());
    assert_eq!(Vec::from_iter(BTreeSet::from(members)), ["m2", "m3"]);

    // One that goes after a reload, even one that an earlier agent made.
    for restarts in [false, true] {
        web.members.insert(2, "");
        web.apply(&agent);
        let held = [(); 4].map(|()| hold(host));
        web.reload(&agent);
        if restarts {
            agent.restart();
        }
        web.members.remove(&2);
        assert_eq!(web.apply(&agent), "live");
        assert_eq!(answering(held), ["m3"], "restarts: {restarts}");
    }

    let held = [(); 4].map(|()| hold(host));
    web.members = [(4, "")].into();
    web.reload(&agent);
    assert_eq!(answering(held), ["m4"]);

    let mut held = hold(host);
    agent.apply("web", &rejecting(&web));
    assert!(is_closed(&mut held));
    let mut held = hold(host);
    agent.apply("web", &format!("admin_state_up: false\n{}", web.text()));
    assert!(is_closed(&mut held));
}

fn a_slow_answer_outlasts_a_change_and_the_next_request_follows_it(host: &Host, haproxy: &str) {
    host.servers.add_address("192.0.2.21/24");
    let (begun, answers) = mpsc::channel();
    let _member = Member::custom(&host.servers, "192.0.2.21:8000", move |mut stream| {
        Head::read(&mut BufReader::new(&stream))?;
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\na")?;
        begun.send(stream).map_err(io::Error::other)
    });
    let (agent, web) = (Agent::start(haproxy), Web::of(&[1]));
    web.apply(&agent);
    let mut client = host.client.connect(WEB).unwrap();
    client.0.get_mut().write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    Head::read(&mut client.0).unwrap();

    agent.apply("web", &rejecting(&web));
    answers.recv_timeout(PATIENCE).unwrap().write_all(b"b").unwrap();
    let mut body = [0; 2];
    client.0.read_exact(&mut body).unwrap();
    assert_eq!(&body, b"ab");
    assert_eq!(next_request(host, &mut client, "/private").status, 403);
}

fn a_sticky_clients_open_connection_keeps_its_member(host: &Host, haproxy: &str) {
    let _members = start_members::<3>(host);
    let agent = Agent::start(haproxy);
    let mut web = Web { pool: "session_persistence: {type: SOURCE_IP}", ..Web::of(&[1, 2, 3]) };
    web.apply(&agent);
    let (mut held, own) = (hold(host), host.client.members_answering(WEB, 3));
    web.reload(&agent);
    assert_eq!([next_request(host, &mut held, "/").member()], own[..]);
}

fn a_session_that_begins_in_a_replaced_process_keeps_its_member(host: &Host, haproxy: &str) {
    let (arrived, logins) = mpsc::channel();
    let _members = [1, 2].map(|n| {
        let arrived = arrived.clone();
        host.servers.add_address(&format!("192.0.2.2{n}/24"));
        Member::custom(&host.servers, &format!("192.0.2.2{n}:8000"), move |mut stream| {
            let is_login = Head::read(&mut BufReader::new(&stream))?.word(1) == "/login";
            write!(stream, "HTTP/1.0 200 OK\r\nX-Member: m{n}\r\n")?;
            if is_login { arrived.send(stream).map_err(io::Error::other) } else { stream.write_all(b"\r\n") }
        })
    });
    let agent = Agent::start(haproxy);
    let mut web = Web { pool: "session_persistence: {type: APP_COOKIE, cookie_name: sid}", ..Web::of(&[1, 2]) };
    web.apply(&agent);
    let visit = |path: &str| {
        let head = host.client.sh(&format!("curl -s -D - -b {SCRATCH}/jar -c {SCRATCH}/jar http://{WEB}{path}"));
        Head(head).header("x-member").unwrap().to_owned()
    };
    let own = std::thread::scope(|scope| {
        let login = scope.spawn(|| visit("/login"));
        let mut stream = logins.recv_timeout(PATIENCE).unwrap();
        web.reload(&agent);
        stream.write_all(b"Set-Cookie: sid=1234\r\nContent-Length: 0\r\n\r\n").unwrap();
        login.join().unwrap()
    });
    assert_eq!([(); 4].map(|()| visit("/")), [&*own; 4]);
}

/// HTTP on port 80, TLS on 443 and an echo on 81. Each `round` has another timeout, and so takes a reload.
fn three_listeners(pki: &Pki, round: usize) -> String {
    let patient = json!({"timeout_client_data": 3_600_000, "timeout_member_data": 3_600_000});
    let secure = merged(
        patient.clone(),
        json!({"default_tls_container_ref": pki.path("site.pem"), "timeout_client_data": 3_600_000 + round}),
    );
    let listeners = [
        listener("HTTP", 80, "web", patient.clone()),
        listener("TERMINATED_HTTPS", 443, "web", secure),
        listener("TCP", 81, "database", patient),
    ];
    let pools = [
        pool("web", "HTTP", &["192.0.2.21:8000"], json!({})),
        pool("database", "TCP", &["192.0.2.21:8001"], json!({})),
    ];
    balancer(json!({"listeners": listeners, "pools": pools}))
}

fn session(host: &Host) -> Connection {
    let mut connection = host.client.connect(&vip(81)).unwrap();
    assert_eq!(connection.read_line().unwrap(), "database");
    connection
}

fn a_session_outlasts_any_number_of_reloads_and_idle_clients_hold_no_process(host: &Host, haproxy: &str) {
    let _members = (start_members::<1>(host), host.tcp_member("database", "192.0.2.21:8001"));
    let (agent, pki) = (Agent::start(haproxy), Pki::new());
    pki.issue("site");
    let reload = |round| agent.apply("web", &three_listeners(&pki, round));
    reload(0);
    let (mut sessions, mut idle) = (Vec::new(), Vec::new());
    let mut slow = hold(host);
    // The kernel times a socket in ticks, and tells by them who spoke last.
    std::thread::sleep(std::time::Duration::from_millis(20));
    slow.0.get_mut().write_all(b"GET / HTTP/1.1\r\nHo").unwrap();
    for round in 0..20 {
        sessions.extend((round < 10).then(|| session(host)));
        idle.push(hold(host));
        assert!(reload(round + 1)["warning"].is_null());
    }
    assert!(idle.iter_mut().all(is_closed));
    slow.0.get_mut().write_all(b"st: a\r\n\r\n").unwrap();
    assert_eq!(Head::read(&mut slow.0).unwrap().word(1), "200");
    wait_for_eq("the processes", || haproxy_pids("web").len(), 1 + sessions.len());
    assert!(sessions.iter_mut().all(|session| session.echo("still here").unwrap() == "still here"));
}

#[test]
fn a_busy_process_that_memory_ends_is_named_in_the_status_and_the_log() {
    isolated(|host| {
        let _members = (start_members::<1>(host), host.tcp_member("database", "192.0.2.21:8001"));
        let (agent, pki) = (Agent::start("[haproxy]\nmax_draining_memory = 8M"), Pki::new());
        let mut sessions = Vec::new();
        pki.issue("site");
        let warning = eventually("a process to be ended", || {
            let status = agent.apply("web", &three_listeners(&pki, sessions.len()));
            // The first has the most to lose.
            sessions.extend((0..if sessions.is_empty() { 3 } else { 1 }).map(|_| session(host)));
            status["warning"].as_str().map(str::to_owned).ok_or("none yet")
        });
        let words = "with 1 open connection, for `max_draining_memory`";
        assert!(warning.ends_with(words) && agent.log().contains(words), "{warning}");
        let open: Vec<_> = sessions.iter_mut().map(|session| session.echo("hello").is_ok()).collect();
        assert_eq!(open[..4], [true, true, true, false]);
    });
}

fn a_member_that_is_added_live_is_like_one_from_the_file(host: &Host, haproxy: &str) {
    let pki = Pki::new();
    pki.issue("member");
    let site = format!(
        "server {{ listen 8000; listen 8443 ssl http2; ssl_certificate {0}; ssl_certificate_key {0};
                   return 200 $connection; }}",
        pki.path("member.pem").display()
    );
    let _nginx = Server::nginx(&host.servers, "192.0.2.21:8443", &site);
    let way_of_adding = if haproxy == haproxy_version("2.2") { "reload" } else { "live" };
    let addresses = (2..=200).map(|n| format!("address add 10.0.0.{n}/24 dev eth0\n")).collect::<String>();
    host.servers.sh(&format!("echo '{addresses}' | ip -batch -"));
    let agent = Agent::start(haproxy);
    let file = |members: &[String], check_port: u16, generation: u32| {
        let members: Vec<_> = members.iter().map(|it| member(it, json!({"monitor_port": check_port}))).collect();
        let more = json!({"connection_limit": 2, "timeout_client_data": 600_000 + generation});
        let monitor = monitor(if check_port == 8443 { "HTTPS" } else { "HTTP" }, json!({"delay": 600, "timeout": 600}));
        balancer(json!({
            "member_networks": [{"bridge": "br-lb", "address": "10.0.0.1", "cidr": "10.0.0.0/24"}],
            "listeners": [listener(if check_port == 8001 { "TCP" } else { "HTTP" }, 80, "web", more)],
            "pools": [pool("web", "HTTP", &[], json!({"members": members, "healthmonitor": monitor, "tls_enabled": check_port == 8443}))],
        }))
    };
    let behaviour = || {
        wait_for_eq("the statuses", || pool_status(&agent.status("web"), "web"), ["ONLINE"; 2]);
        agent.only_haproxy("web");
        let mut client = host.client.connect(WEB).unwrap();
        let connections: BTreeSet<_> = (0..50).map(|_| client.get("/", &[]).unwrap().body).collect();
        let columns = [
            "status",
            "weight",
            "sid",
            "slim",
            "qlimit",
            "addr",
            "check_rise",
            "check_fall",
            "check_health",
            "src_ilim",
        ];
        // haproxy may purge an idle connection at any time.
        (connections.len() < 10, columns.map(|column| agent.server_column("web", column)))
    };
    for port in [8000, 8443] {
        let one = [format!("192.0.2.21:{port}")];
        agent.apply("web", &file(&[], port, 0));
        let change = &agent.apply("web", &file(&one, port, 0))["last_change"];
        assert!(port == 8443 || change["method"] == way_of_adding, "{change}");
        let added = behaviour();
        agent.apply("web", &file(&one, port, 1));
        assert_eq!(added, behaviour());
        assert!(port == 8443 || added.0, "connections to the member are not reused");
    }

    // Far more checks at once than the listener's two connections would give descriptors for.
    let (arrived, checks) = mpsc::channel();
    let _port = Member::custom(&host.servers, "0.0.0.0:8001", move |it| arrived.send(it).map_err(io::Error::other));
    agent.apply("web", &file(&[], 8001, 1));
    let many: Vec<_> = (2..=200).map(|n| format!("10.0.0.{n}:8000")).collect();
    assert_eq!(agent.apply("web", &file(&many, 8001, 1))["last_change"]["method"], way_of_adding);
    let _under_way: Vec<_> = many.iter().map(|_| checks.recv_timeout(PATIENCE).unwrap()).collect();
}
