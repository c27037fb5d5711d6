//! Changes are invisible to traffic. The public scenarios run again in `versions`, on other versions of haproxy.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::*;

pub const VIP: &str = "192.0.2.10:80";

/// An HTTP load balancer whose member `n` is at 192.0.2.2n:8000 and answers as `mn`.
#[derive(Clone, Default)]
pub struct Web {
    /// Further fields of each member.
    pub members: BTreeMap<u8, &'static str>,
    /// Further fields of the pool.
    pub pool: &'static str,
    /// Shows in the listener, so a new one takes a reload.
    pub generation: u32,
}

impl Web {
    pub fn of(members: &[u8]) -> Self {
        Self { members: members.iter().map(|n| (*n, "")).collect(), ..Self::default() }
    }

    pub fn text(&self) -> String {
        let member = |(n, fields)| format!("{{address: 192.0.2.2{n}, protocol_port: 8000, {fields}}}");
        format!(
            "vip_address: 192.0.2.10
vip_network: {{bridge: br-lb, cidr: 192.0.2.0/24}}
listeners:
  - {{protocol: HTTP, protocol_port: 80, default_pool: web, timeout_client_data: {}}}
pools:
  - {{name: web, protocol: HTTP, lb_algorithm: ROUND_ROBIN, members: [{}], {}}}
",
            600_000 + self.generation,
            self.members.iter().map(member).collect::<Vec<_>>().join(", "),
            self.pool
        )
    }

    /// Gives the way in which the change was made.
    #[track_caller]
    pub fn apply(&self, agent: &Agent) -> String {
        agent.apply("web", &self.text())["last_change"]["method"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn reload(&mut self, agent: &Agent) {
        self.generation += 1;
        assert_eq!(self.apply(agent), "reload");
    }
}

pub fn start_members<const N: usize>(host: &Host) -> [Member; N] {
    std::array::from_fn(|n| host.http_member(&format!("m{}", n + 1), &format!("192.0.2.2{}:8000", n + 1)))
}

pub fn server_name(n: u8) -> String {
    format!("web_192.0.2.2{n}_8000")
}

/// A connection that haproxy has accepted, and that stays open and idle.
pub fn hold(host: &Host) -> Connection {
    let mut connection = host.client.connect(VIP).unwrap();
    assert_eq!(connection.get("/", &[]).unwrap().status, 200);
    connection
}

/// A restart from the file would give the servers that run now, once the removed ones have been deleted.
#[track_caller]
fn assert_file_matches_process(agent: &Agent) {
    let config = agent.haproxy_config("web");
    let lines = config.lines().filter_map(|line| line.trim().strip_prefix("server "));
    let on_disk: BTreeMap<_, _> = lines
        .map(|line| {
            let word = |text: &str| text.split(' ').next().unwrap().to_owned();
            (word(line), (word(line.split_once(" weight ").unwrap().1), line.contains(" disabled")))
        })
        .collect();
    let running = || -> BTreeMap<_, _> {
        let states = agent.server_column("web", "status");
        let is_disabled = |name: &String| states.get(name).is_some_and(|state| state == "MAINT");
        let weights = agent.server_column("web", "uweight").into_iter();
        weights.map(|(name, weight)| (name.clone(), (weight, is_disabled(&name)))).collect()
    };
    wait_for_eq("the running servers", running, on_disk);
}

#[test]
fn members_change_in_the_running_process_unless_it_refuses() {
    isolated(|host| {
        let _members = start_members::<3>(host);
        let agent = Agent::start("");
        let mut web = Web::of(&[]);
        assert_eq!(web.apply(&agent), "start");
        let pid = agent.only_haproxy("web");

        let steps: [(u8, Option<&str>, &[&str]); 7] = [
            (1, Some(""), &["m1"]),
            (2, Some("weight: 3"), &["m1", "m2"]),
            (1, Some("weight: 0"), &["m2"]),
            (1, Some("weight: 2"), &["m1", "m2"]),
            (2, Some("admin_state_up: false"), &["m1"]),
            (2, Some(""), &["m1", "m2"]),
            (1, None, &["m2"]),
        ];
        for (n, fields, answering) in steps {
            match fields {
                Some(fields) => web.members.insert(n, fields),
                None => web.members.remove(&n),
            };
            assert_eq!(web.apply(&agent), "live", "{n} {fields:?}");
            assert_eq!(host.client.members_answering(VIP, 12), answering, "{n} {fields:?}");
            assert_file_matches_process(&agent);
        }
        assert_eq!(agent.only_haproxy("web"), pid);

        // The name is taken by a server that the agent knows nothing of.
        agent.ask_haproxy("web", &format!("add server web/{} 192.0.2.99:1", server_name(3)));
        web.members.insert(3, "");
        let change = &agent.apply("web", &web.text())["last_change"];
        assert_eq!(change["method"], "reload");
        assert!(change["reason"].as_str().unwrap().starts_with("haproxy refused `add server"), "{change}");
        assert_eq!(host.client.members_answering(VIP, 4), ["m2", "m3"]);
        assert_ne!(agent.only_haproxy("web"), pid);
        assert_file_matches_process(&agent);
    });
}

#[test]
fn a_member_that_is_added_live_is_checked_with_the_pools_tls_or_proxy_header() {
    isolated(|host| {
        let agent = Agent::start("");
        host.servers.add_address("192.0.2.22/24");
        let (sender, first_bytes) = std::sync::mpsc::channel();
        let _member = Member::custom(&host.servers, "192.0.2.22:8000", move |mut stream| {
            let mut byte = [0];
            std::io::Read::read_exact(&mut stream, &mut byte)?;
            sender.send(byte[0]).map_err(std::io::Error::other)
        });
        const TLS_HANDSHAKE: u8 = 0x16;
        let mut earlier = None;
        for (protocol, expected) in [
            ("protocol: PROXY, lb", b'P'),
            ("protocol: HTTP, tls_enabled: true, alpn_protocols: [http/1.1], lb", TLS_HANDSHAKE),
        ] {
            let pool = "healthmonitor: {type: HTTP, delay: 1, timeout: 1, max_retries: 1}";
            let text = |members: &[u8]| Web { pool, ..Web::of(members) }.text().replace("protocol: HTTP, lb", protocol);
            agent.apply("web", &text(&[1]));
            assert_eq!(agent.apply("web", &text(&[1, 2]))["last_change"]["method"], "live");
            let mut checks = std::iter::repeat_with(|| first_bytes.recv_timeout(PATIENCE).unwrap());
            assert_eq!(checks.find(|byte| Some(*byte) != earlier), Some(expected));
            earlier = Some(expected);
        }
    });
}

#[test]
fn long_connections_outlast_changes_within_the_bounds_on_draining() {
    isolated(|host| {
        let _members = [host.tcp_member("m1", "192.0.2.21:8000"), host.tcp_member("m2", "192.0.2.22:8000")];
        let agent = Agent::start("[haproxy]\nmax_draining_processes = 2");
        let mut web = Web::of(&[1]);
        let apply = |web: &Web| {
            let text = web.text().replace("HTTP", "TCP").replace("timeout_", "timeout_member_data: 600000, timeout_");
            agent.apply("web", &text)["last_change"]["method"].clone()
        };
        let connect = |member: &str| {
            let mut connection = host.client.connect(VIP).unwrap();
            assert_eq!(connection.read_line().unwrap(), member);
            connection
        };
        let is_open = |connection: &mut Connection| connection.echo("hello").is_ok_and(|line| line == "hello");
        apply(&web);

        // A removed member keeps its connection, can come back meanwhile, and is deleted after it.
        let mut first = connect("m1");
        for (members, answering) in [([2], "m2"), ([1], "m1"), ([2], "m2")] {
            web = Web::of(&members);
            assert_eq!(apply(&web), "live");
            connect(answering);
        }
        agent.restart();
        assert!(is_open(&mut first));
        drop(first);
        assert_file_matches_process(&agent);

        let mut held = Vec::new();
        for _ in 0..3 {
            held.push(connect("m2"));
            web.generation += 1;
            assert_eq!(apply(&web), "reload");
        }
        wait_for_eq("the number of processes", || haproxy_pids("web").len(), 3);
        assert_eq!(held.iter_mut().map(is_open).collect::<Vec<_>>(), [false, true, true]);

        // The next agent finds the draining processes, and holds them to its own limit.
        agent.configure("[haproxy]\nmax_draining_time = 0.1");
        agent.restart();
        agent.only_haproxy("web");
        assert!(!held.iter_mut().any(is_open));

        // Closing the last listener drains too, and a delete ends everything.
        agent.configure("");
        agent.restart();
        let mut last = connect("m2");
        let closed = agent.apply("web", &format!("admin_state_up: false\n{}", web.text()));
        assert_eq!(closed["last_change"]["method"], "stop");
        assert!(host.client.connect(VIP).is_err() && is_open(&mut last));
        assert_eq!(apply(&web), "start");
        let pids = haproxy_pids("web");
        assert_eq!(pids.len(), 2);
        agent.remove("web");
        wait_for("every process to end", || pids.iter().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap()));
    });
}

pub fn dead_members_stay_out(host: &Host, ini: &str) {
    let members = start_members::<3>(host);
    let agent = Agent::start(ini);
    let mut web = Web::of(&[1, 2]);
    web.pool = "healthmonitor: {type: HTTP, delay: 1, timeout: 1, max_retries: 1, max_retries_down: 1}";
    members[1].set_healthy(false);
    web.apply(&agent);
    let second = |status: &Value| status["pools"][0]["members"][1].clone();
    agent.wait_for_status("web", "to have a dead member", |status| second(status)["operating_status"] == "ERROR");

    // From here a new process would need a minute to find out for itself, because the member answers no check.
    members[1].stop();
    let _silent = Member::custom(&host.servers, "192.0.2.22:8000", |mut stream| {
        std::io::copy(&mut stream, &mut std::io::sink()).map(drop)
    });
    web.pool = "healthmonitor: {type: HTTP, delay: 60, timeout: 60, max_retries: 1, max_retries_down: 1}";
    web.members.extend([(1, "weight: 7"), (3, "admin_state_up: false")]);
    web.reload(&agent);
    web.members.insert(3, "");
    web.reload(&agent);
    let assert_states = || {
        agent.only_haproxy("web");
        assert_eq!(agent.server_column("web", "status")[&server_name(2)], "DOWN");
        assert_eq!(agent.server_column("web", "addr")[&server_name(2)], "192.0.2.22:8000");
        assert_eq!(agent.server_column("web", "weight")[&server_name(1)], "7");
        assert_eq!(second(&agent.status("web"))["operating_status"], "ERROR");
    };
    // The first member may have missed a one-second check on a busy machine.
    agent.only_haproxy("web");
    agent.ask_haproxy("web", &format!("set server web/{} health up", server_name(1)));
    assert_states();
    assert_eq!(host.client.members_answering(VIP, 16), ["m1", "m3"]);

    signal(agent.only_haproxy("web"), Signal::SIGKILL);
    agent.wait_for_log("started haproxy again");
    assert_states();

    web.pool = "";
    web.reload(&agent);
    agent.only_haproxy("web");
    assert_eq!(agent.server_column("web", "status")[&server_name(2)], "no check");
}

pub fn sticky_clients_keep_their_members(host: &Host, ini: &str) {
    let clients = ["192.0.2.101", "192.0.2.102", "192.0.2.103"];
    clients.iter().for_each(|client| host.client.add_address(&format!("{client}/24")));
    let _members = [1, 2, 3].map(|n| {
        host.servers.add_address(&format!("192.0.2.2{n}/24"));
        Member::custom(&host.servers, &format!("192.0.2.2{n}:8000"), move |stream| {
            let request = Head::read(&mut std::io::BufReader::new(&stream))?;
            let cookie =
                if request.word(1) == "/login" { format!("Set-Cookie: sid=#{n}=\\$\r\n") } else { String::new() };
            let reply = format!("HTTP/1.1 200 OK\r\n{cookie}Connection: close\r\nContent-Length: 1\r\n\r\n{n}");
            std::io::Write::write_all(&mut &stream, reply.as_bytes())
        })
    });
    let agent = Agent::start(ini);
    let mut web = Web { pool: "session_persistence: {type: SOURCE_IP}", ..Web::of(&[1, 2, 3]) };
    web.apply(&agent);

    // Each client asks twice, so round robin alone could not give these answers.
    let by_address = |client: &str| host.client.sh(&format!("curl -s --interface {client} {VIP} {VIP}"));
    let before = clients.map(by_address);
    assert_eq!(BTreeSet::from(before.clone()), ["11", "22", "33"].map(String::from).into());
    web.reload(&agent);
    web.reload(&agent);
    for index in [2, 0, 1] {
        assert_eq!(by_address(clients[index]), before[index]);
        web.reload(&agent);
    }

    web.pool = "session_persistence: {type: APP_COOKIE, cookie_name: sid}";
    web.reload(&agent);
    let logins = [(); 3].map(|()| host.client.get(VIP, "/login"));
    web.reload(&agent);
    web.reload(&agent);
    for login in logins.iter().rev().flat_map(|login| [login; 2]) {
        let cookie = format!("Cookie: {}", login.head.header("set-cookie").unwrap());
        assert_eq!(host.client.try_get(VIP, "/", &[&cookie]).unwrap().body, login.body);
    }
}

#[test]
fn statistics_count_draining_processes_and_never_fall() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::start("");
        let mut web = Web::of(&[1]);
        web.apply(&agent);
        let stats = || agent.status("web")["listeners"][0]["stats"].clone();
        let connections = || ["total_connections", "active_connections"].map(|name| stats()[name].as_u64().unwrap());

        let mut held = hold(host);
        host.client.members_answering(VIP, 4);
        web.reload(&agent);
        host.client.members_answering(VIP, 2);
        wait_for_eq("the connections", connections, [7, 1]);

        // This is the old process's last request: it exits as soon as it has answered.
        let before = stats()["bytes_in"].as_u64().unwrap();
        assert_eq!(held.get("/", &[&format!("X-Padding: {}", "x".repeat(5000))]).unwrap().status, 200);
        let pid = agent.only_haproxy("web");
        wait_for("its last bytes to be counted", || stats()["bytes_in"].as_u64().unwrap() > before + 5000);
        wait_for_eq("the connections", connections, [7, 0]);

        signal(pid, Signal::SIGKILL);
        agent.wait_for_log("started haproxy again");
        assert_eq!(connections(), [7, 0]);
        host.client.members_answering(VIP, 1);
        wait_for_eq("the connections", connections, [8, 0]);

        agent.kill();
        host.client.members_answering(VIP, 1);
        agent.launch();
        assert!(connections()[0] >= 8);
        wait_for_eq("the connections", connections, [9, 0]);
    });
}

#[test]
fn a_rejected_configuration_or_a_full_disk_leaves_the_old_one_serving() {
    isolated(|host| {
        let _members = start_members::<2>(host);
        let templates = format!("{SCRATCH}/templates");
        fs::create_dir(&templates).unwrap();
        let template = "{% if pool.algorithm == 'LEAST_CONNECTIONS' %}\n    nonsense\n{% endif %}\n";
        fs::write(format!("{templates}/backend.j2"), template).unwrap();
        let agent = Agent::new(&format!("[haproxy]\ntemplate_dir = {templates}"));
        sh(&format!("mkdir {0}; mount -t tmpfs -o size=1m,mode=755 tmpfs {0}", agent.state.display()));
        agent.launch();
        let web = Web::of(&[1]);
        web.apply(&agent);
        let (pid, config) = (agent.only_haproxy("web"), agent.haproxy_config("web"));
        let assert_untouched = || {
            assert_eq!(host.client.members_answering(VIP, 4), ["m1"]);
            assert_eq!((agent.only_haproxy("web"), agent.haproxy_config("web")), (pid, config.clone()));
        };

        let reason = agent.refuse("web", &web.text().replace("ROUND_ROBIN", "LEAST_CONNECTIONS"));
        assert!(reason.contains("haproxy rejects the configuration") && reason.contains("'nonsense'"), "{reason}");
        assert_untouched();
        web.apply(&agent);

        // Once it has counted everything, the agent has no temporary file whose removal would leave room.
        agent.wait_for_status("web", "to count", |status| {
            status["stats"]["total_connections"] == 4 && status["stats"]["active_connections"] == 0
        });
        let filler = agent.state.join("filler");
        assert!(fs::write(&filler, vec![1; 1 << 20]).is_err());
        for change in [Web::of(&[1, 2]), Web { generation: 1, ..Web::of(&[2]) }] {
            let reason = agent.refuse("web", &change.text());
            assert!(reason.contains("No space left on device"), "{reason}");
            assert_untouched();
        }

        signal(pid, Signal::SIGKILL);
        agent.wait_for_log("started haproxy again");
        assert_eq!(host.client.members_answering(VIP, 4), ["m1"]);

        fs::remove_file(filler).unwrap();
        agent.wait_until_applied("web");
        assert_eq!(host.client.members_answering(VIP, 4), ["m2"]);
    });
}

/// The first member always stays, and the others come, go, drain and rest. Every fourth change is a reload.
pub fn mixed_changes_fail_no_request(host: &Host, ini: &str, changes: usize, keep_alive: &[bool]) {
    let _members = start_members::<4>(host);
    let agent = Agent::start(ini);
    let mut web = Web::of(&[1, 2]);
    web.apply(&agent);
    host.client.members_answering(VIP, 2);
    let start = |keeps_alive: &bool| Load::start(&host.client, &format!("http://{VIP}/"), *keeps_alive);
    let loads: Vec<_> = keep_alive.iter().map(start).collect();
    agent.wait_for_status("web", "to be under load", |status| status["stats"]["bytes_in"].as_u64() > Some(5000));

    let mut random = fastrand::Rng::with_seed(7);
    for step in 0..changes {
        if step % 4 == 3 {
            let monitor = "healthmonitor: {type: TCP, delay: 60, timeout: 60, max_retries: 1}";
            web.pool = ["", monitor, "session_persistence: {type: HTTP_COOKIE}"][random.usize(..3)];
            web.reload(&agent);
            continue;
        }
        let before = web.members.clone();
        while web.members == before {
            let n = random.u8(2..=4);
            match [None, None, Some(""), Some("weight: 0"), Some("weight: 5"), Some("admin_state_up: false")]
                [random.usize(..6)]
            {
                Some(fields) => web.members.insert(n, fields),
                None => web.members.remove(&n),
            };
        }
        web.apply(&agent);
    }
    loads.into_iter().for_each(Load::assert_no_failure);
    agent.only_haproxy("web");
    assert!(!agent.log().contains("has died"));
}

#[test]
fn a_hundred_mixed_changes_fail_no_request_in_either_connection_mode() {
    isolated(|host| mixed_changes_fail_no_request(host, "", 100, &[true, false]));
}
