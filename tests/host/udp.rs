//! UDP listeners, with real datagrams.

use std::cell::Cell;
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use serde_json::Value;

use crate::support::*;

pub const VIP: &str = "192.0.2.10:53";
pub const VIP6: &str = "[2001:db8::10]:53";

pub const A: &str = "{name: a, address: 192.0.2.21, protocol_port: 5353}";
pub const B: &str = "{name: b, address: 192.0.2.22, protocol_port: 5353}";
pub const C: &str = "{name: c, address: '2001:db8::23', protocol_port: 5353}";
pub const D: &str = "{name: d, address: '2001:db8::24', protocol_port: 5353}";

pub const ROUND_ROBIN: &str = "lb_algorithm: ROUND_ROBIN";

/// `listener` and `pool` are further fields.
pub fn file(listener: &str, pool: &str, members: &[&str]) -> String {
    format!(
        "vip_address: 192.0.2.10
vip_network: {{bridge: br-lb, cidr: 192.0.2.0/24}}
additional_vips: [{{ip_address: '2001:db8::10', cidr: '2001:db8::/64'}}]
listeners: [{{protocol: UDP, protocol_port: 53, default_pool: dns, {listener}}}]
pools: [{{name: dns, protocol: UDP, members: [{}], {pool}}}]
",
        members.join(", ")
    )
}

pub fn with(member: &str, fields: &str) -> String {
    member.replace('}', &format!(", {fields}}}"))
}

fn members(host: &Host) -> [Member; 4] {
    // A kernel that rations its refusals would let a closed port pass a check now and then.
    host.servers.sh("echo 0 > /proc/sys/net/ipv4/icmp_ratemask; echo 0 > /proc/sys/net/ipv6/icmp/ratelimit");
    [("a", "192.0.2.21"), ("b", "192.0.2.22"), ("c", "[2001:db8::23]"), ("d", "[2001:db8::24]")]
        .map(|(name, address)| host.udp_member(name, &format!("{address}:5353")))
}

/// Opens flows from ports that it has never used, so that none can be taken for an earlier one.
pub struct Client<'a> {
    machine: &'a Machine,
    last_port: Cell<u16>,
}

impl<'a> Client<'a> {
    pub fn new(host: &'a Host) -> Self {
        Self { machine: &host.client, last_port: Cell::new(20_000) }
    }

    pub fn flow_from(&self, source: &str, vip: &str) -> Flow {
        self.last_port.set(self.last_port.get() + 1);
        let source = (source.parse::<IpAddr>().unwrap(), self.last_port.get());
        let socket = self.machine.run(|| UdpSocket::bind(source)).unwrap();
        socket.connect(vip).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        Flow(socket)
    }

    pub fn flow(&self, vip: &str) -> Flow {
        self.flow_from(if vip == VIP6 { "2001:db8::100" } else { "192.0.2.100" }, vip)
    }

    /// The names of the members that answer so many new flows, sorted.
    pub fn answers(&self, vip: &str, flows: usize) -> String {
        sorted((0..flows).map(|_| answer(&self.flow(vip))))
    }

    /// Gives the client these further addresses in 192.0.2.0/24.
    pub fn add_addresses(&self, hosts: std::ops::Range<u8>) -> Vec<String> {
        let addresses: Vec<String> = hosts.map(|host| format!("192.0.2.{host}")).collect();
        self.machine.sh(&format!("for ip in {}; do ip address add $ip/24 dev eth0; done", addresses.join(" ")));
        addresses
    }
}

fn sorted(names: impl Iterator<Item = String>) -> String {
    let mut names: Vec<String> = names.collect();
    names.sort();
    names.concat()
}

#[track_caller]
pub fn answer(flow: &Flow) -> String {
    eventually("an answer", || flow.ask())
}

pub fn statistic(status: &Value, name: &str) -> u64 {
    status["listeners"][0]["stats"][name].as_u64().unwrap()
}

/// Sends until the listener has counted a further refusal, and checks that the flow was not forwarded.
#[track_caller]
fn assert_refused(agent: &Agent, flow: &Flow) {
    let before = statistic(&agent.status("dns"), "request_errors");
    wait_for("a refusal", || {
        flow.0.send(b"who").unwrap();
        statistic(&agent.status("dns"), "request_errors") > before
    });
    let source = format!(" sport={} dport=53 ", flow.0.local_addr().unwrap().port());
    let flows = sh("for family in ipv4 ipv6; do ip netns exec qlbaas-dns conntrack -L -f $family; done");
    assert!(!flows.contains(&source), "{flows}");
}

/// However slow the machine, no flow ends by itself in the middle of a test.
fn keep_idle_flows() {
    Machine::existing("qlbaas-dns").sh("cd /proc/sys/net/netfilter; echo 3600 | tee nf_conntrack_udp_timeout*");
}

fn rules() -> String {
    sh("ip netns exec qlbaas-dns nft --stateless --terse list ruleset | sort")
}

#[test]
fn flows_are_shared_by_weight_and_keep_their_member_until_it_goes() {
    isolated(|host| {
        let (_members, client, agent) = (members(host), Client::new(host), Agent::start(""));
        let weighted = file("", ROUND_ROBIN, &[&with(A, "weight: 3"), B, C, &with(D, "weight: 2")]);
        agent.apply("dns", &weighted);
        keep_idle_flows();
        assert_eq!((client.answers(VIP, 8), client.answers(VIP6, 6)), ("aaaaaabb".into(), "ccdddd".into()));
        assert_eq!(haproxy_pids("dns"), [0; 0]);
        let fresh_rules = rules();

        let flows: Vec<Flow> = [VIP; 4].into_iter().chain([VIP6; 3]).map(|vip| client.flow(vip)).collect();
        let owners = || flows.iter().map(answer).collect::<String>();
        let first_owners = owners();
        agent.apply("dns", &file("", "lb_algorithm: SOURCE_IP", &[&with(A, "weight: 0"), B, &with(C, "weight: 0"), D]));
        assert_eq!(owners(), first_owners);
        assert_eq!(client.answers(VIP, 3) + &client.answers(VIP6, 3), "bbbddd");

        agent.kill();
        assert_eq!(owners(), first_owners);
        agent.launch();
        agent.apply("dns", &file("", ROUND_ROBIN, &[B, &with(C, "admin_state_up: false"), D]));
        assert_eq!(owners(), "bbbbddd");

        agent.apply("dns", &weighted);
        assert_eq!(rules(), fresh_rules);
        for damage in ["flush chain inet lbaas balance", "flush ruleset"] {
            sh(&format!("ip netns exec qlbaas-dns nft {damage}"));
            wait_for_eq(&format!("the rules after `{damage}`"), rules, fresh_rules.clone());
        }
        agent.stop();
        let log_before = agent.log().len();
        agent.launch();
        agent.apply("dns", &format!("{weighted}# The same again."));
        assert!(!agent.log()[log_before..].contains("UDP rules"), "the rules were written again");

        // The listener goes while no agent is there to remember it.
        agent.stop();
        agent.write("dns", &http_balancer("192.0.2.10", &[]));
        agent.launch();
        agent.wait_until_applied("dns");
        assert_eq!(rules() + &sh("ip netns exec qlbaas-dns cat /proc/sys/net/ipv4/ip_forward"), "0\n");
        wait_for("the port to be closed", || {
            flows[0].ask().is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
        });
    });
}

#[test]
fn hashing_and_persistence_keep_clients_with_their_members() {
    isolated(|host| {
        let (_members, client, agent) = (members(host), Client::new(host), Agent::start(""));
        let sources = client.add_addresses(128..144);
        let by_source = || sources.iter().map(|source| answer(&client.flow_from(source, VIP))).collect::<String>();
        let apply = |pool: &str, members: &[&str]| agent.apply("dns", &file("", pool, members));

        apply("lb_algorithm: SOURCE_IP", &[A, B]);
        let hashed = by_source();
        assert!(hashed.contains('a') && hashed.contains('b'), "{hashed}");
        assert_eq!(by_source(), hashed);
        let _third = host.udp_member("e", "192.0.2.25:5353");
        apply("lb_algorithm: SOURCE_IP", &[A, B, "{address: 192.0.2.25, protocol_port: 5353}"]);
        let rehashed = by_source();
        assert!(rehashed.chars().zip(hashed.chars()).all(|(now, was)| now == was || now == 'e'), "{rehashed}");

        // Large pools are balanced by other rules. Here one member stands behind many ports.
        let chain = "type nat hook prerouting priority 0; udp dport 6000-6099 dnat to 192.0.2.21:5353;";
        host.servers.sh(&format!("nft 'add table ip t; add chain ip t c {{ {chain} }}'"));
        let many: Vec<String> =
            (6000..6100).map(|port| with(A, "weight: 256").replace("5353", &port.to_string())).collect();
        for algorithm in ["lb_algorithm: SOURCE_IP_PORT", ROUND_ROBIN] {
            apply(algorithm, &many.iter().map(String::as_str).collect::<Vec<_>>());
            assert_eq!(client.answers(VIP, 2), "aa");
        }

        apply("lb_algorithm: SOURCE_IP_PORT", &[A, B, C, D]);
        let spread = client.answers(VIP, 40) + &client.answers(VIP6, 40);
        assert!("abcd".chars().all(|name| spread.contains(name)), "{spread}");
        let flows: Vec<Flow> = (0..16).map(|_| client.flow(VIP)).collect();
        let hashed: String = flows.iter().map(answer).collect();
        sh("ip netns exec qlbaas-dns conntrack -F");
        assert_eq!(flows.iter().rev().map(answer).collect::<String>(), hashed.chars().rev().collect::<String>());

        let sticky = |fields: &str| format!("{ROUND_ROBIN}, session_persistence: {{type: SOURCE_IP, {fields}}}");
        let per_client = sticky("persistence_timeout: 3600");
        apply(&per_client, &[A, B, C, D]);
        assert_eq!(by_source(), "ab".repeat(8));
        assert_eq!(client.answers(VIP6, 4), "cccc");
        apply(&per_client, &[&with(A, "weight: 0"), B, C, D]);
        assert_eq!(by_source(), "ab".repeat(8));
        apply(&per_client, &[B]);
        apply(&per_client, &[A, B]);
        assert_eq!(by_source(), "abbb".repeat(4), "only the removed member's clients are shared out afresh");

        apply(&sticky("persistence_granularity: 255.255.255.252"), &[A, B]);
        assert!(["aaaabbbb".repeat(2), "bbbbaaaa".repeat(2)].contains(&by_source()));

        apply(&sticky("persistence_timeout: 1"), &[A, B]);
        let first = client.answers(VIP, 1);
        wait_for("the client to be forgotten", || {
            !sh("ip netns exec qlbaas-dns nft list ruleset").contains("192.0.2.100")
        });
        assert_ne!(client.answers(VIP, 1), first);
    });
}

#[test]
fn only_allowed_flows_pass_and_they_are_counted() {
    isolated(|host| {
        let (_members, client, agent) = (members(host), Client::new(host), Agent::start(""));
        let outsider = client.flow_from(&client.add_addresses(200..201)[0], VIP);
        let apply = |listener: &str| agent.apply("dns", &file(listener, ROUND_ROBIN, &[A, C]));

        apply("");
        keep_idle_flows();
        let (insider, insider6) = (client.flow(VIP), client.flow(VIP6));
        assert_eq!([&insider, &outsider, &insider6].map(answer), ["a", "a", "c"]);
        // Each datagram and each answer has its headers: 28 bytes over IPv4 and 48 over IPv6.
        let counted = agent.wait_for_status("dns", "to count three flows", |status| {
            ["total_connections", "active_connections"].map(|name| statistic(status, name)) == [3, 3]
                && statistic(status, "bytes_in") >= 31 + 31 + 51
                && statistic(status, "bytes_out") >= 29 + 29 + 49
        });

        apply("allowed_cidrs: [192.0.2.96/28, 192.0.2.0/25]");
        assert_eq!(answer(&insider), "a");
        assert_refused(&agent, &outsider);
        assert_refused(&agent, &insider6);
        apply("allowed_cidrs: ['2001:db8::/64']");
        assert_eq!(answer(&insider6), "c");
        assert_refused(&agent, &insider);

        apply("admin_state_up: false");
        wait_for("the port to be closed", || {
            insider.ask().is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
        });
        apply("connection_limit: 2");
        assert_eq!([&insider, &outsider].map(answer), ["a", "a"]);
        assert_refused(&agent, &client.flow(VIP));
        agent.apply("dns", &file("connection_limit: 2", ROUND_ROBIN, &[A, B]));
        assert_refused(&agent, &client.flow(VIP));
        assert_eq!(answer(&insider), "a");

        agent.restart();
        let status =
            agent.wait_for_status("dns", "to count six flows", |status| statistic(status, "total_connections") == 6);
        assert!(statistic(&status, "bytes_out") > statistic(&counted, "bytes_out"));
    });
}

#[test]
fn the_namespace_is_not_a_router() {
    isolated(|host| {
        add_bridge("br-app");
        let app = Machine::new("app", "br-app", &["198.51.100.21/24"]);
        let member = app.run(|| UdpSocket::bind("198.51.100.21:53")).unwrap();
        let agent = Agent::start("");
        let network = "member_networks: [{bridge: br-app, cidr: 198.51.100.0/24, address: 198.51.100.2}]";
        agent.apply("dns", &(file("", ROUND_ROBIN, &["{address: 198.51.100.21, protocol_port: 53}"]) + network));
        app.sh("ip route add default via 198.51.100.2");
        host.client.sh("ip route add 198.51.100.0/24 via 192.0.2.10");

        let (direct, balanced) = (host.client.udp_flow("198.51.100.21:53"), host.client.udp_flow(VIP));
        member.set_nonblocking(true).unwrap();
        let mut first = [0; 16];
        let length = eventually("a datagram", || {
            direct.0.send(b"routed").unwrap();
            balanced.0.send(b"balanced").unwrap();
            member.recv(&mut first)
        });
        assert_eq!(&first[..length], b"balanced");
        while let Ok(length) = member.recv(&mut first) {
            assert_eq!(&first[..length], b"balanced");
        }
    });
}

/// A check that fails here is refused at once, so the long timeout that a slow machine needs costs nothing.
fn monitored(monitor: &str) -> String {
    format!("{ROUND_ROBIN}, healthmonitor: {{delay: 1, timeout: 30, max_retries: 1, max_retries_down: 1, {monitor}}}")
}

#[test]
fn flows_leave_a_dead_member_and_a_backup_takes_over() {
    isolated(|host| {
        let ([a, _b, c, _d], client, agent) = (members(host), Client::new(host), Agent::start(""));
        let members = [A, &with(B, "backup: true"), C, &with(D, "backup: true")];
        let file = file("", &monitored("type: UDP-CONNECT"), &members);
        agent.apply("dns", &file);
        keep_idle_flows();
        let flows = [client.flow(VIP), client.flow(VIP), client.flow(VIP6)];
        assert_eq!(flows.each_ref().map(answer), ["a", "a", "c"]);

        a.stop();
        c.stop();
        assert_eq!(flows.each_ref().map(answer), ["b", "b", "d"]);
        agent.wait_for_members_down("dns", &["a", "c"]);
        agent.apply("dns", &format!("{file}# Once this is served, the verdicts are on disk."));
        agent.restart();
        agent.wait_until_applied("dns");
        assert_eq!(agent.members_down("dns"), ["a", "c"]);
        assert_eq!(client.answers(VIP, 2), "bb");

        a.resume();
        wait_for_eq("the members of new flows", || client.answers(VIP, 2), "aa");
        assert_eq!(answer(&flows[0]), "b");
    });
}

#[test]
fn a_udp_pool_can_be_checked_over_tcp_and_http_and_silence_passes_only_from_a_live_host() {
    isolated(|host| {
        let (_members, client, agent) = (members(host), Client::new(host), Agent::start(""));
        let health = [host.http_member("a", "192.0.2.21:8000"), host.http_member("b", "192.0.2.32:8000")];
        let members = [with(A, "monitor_port: 8000"), with(B, "monitor_address: 192.0.2.32, monitor_port: 8000")];
        let apply = |monitor: &str| agent.apply("dns", &file("", &monitored(monitor), &[&members[0], &members[1]]));

        health[1].set_healthy(false);
        let request = "http_method: HEAD, url_path: /status/204, http_version: 1.1, domain_name: dns.example";
        apply(&format!("type: HTTP, expected_codes: 201-204, {request}"));
        agent.wait_for_members_down("dns", &["b"]);
        wait_for_eq("the members of new flows", || client.answers(VIP, 2), "aa");
        let request = health[1].take_requests().remove(0);
        assert_eq!(
            (request.word(0), request.word(2), request.header("host")),
            ("HEAD", "HTTP/1.1", Some("dns.example"))
        );

        health[0].stop();
        apply("type: TCP");
        agent.wait_for_members_down("dns", &["a"]);
        wait_for_eq("the members of new flows", || client.answers(VIP, 2), "bb");

        let _mute = host.servers.run(|| UdpSocket::bind("192.0.2.21:54")).unwrap();
        let members =
            ["{address: 192.0.2.21, protocol_port: 54}", "{name: absent, address: 192.0.2.99, protocol_port: 54}"];
        agent.apply("dns", &file("", &monitored("type: UDP-CONNECT").replace("30", "1"), &members));
        agent.wait_for_status("dns", "to pass the mute member", |status| {
            status["pools"][0]["members"].as_array().unwrap().iter().any(|member| member["last_check"] == "not refused")
        });
        agent.wait_for_members_down("dns", &["absent"]);
    });
}
