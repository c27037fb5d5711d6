//! UDP under load, and members that only the agent checks.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use socket2::{Domain, Protocol, Socket, Type};

use crate::support::*;
use crate::udp::{A, B, C, Client, D, ROUND_ROBIN, VIP, VIP6, answer, file, statistic, with};

/// Only a check that is made at once can decide anything within a test.
const SELDOM: &str = "type: UDP-CONNECT, delay: 3600, timeout: 30, max_retries: 10, max_retries_down: 1";
const OFTEN: &str = "type: UDP-CONNECT, delay: 1, timeout: 1, max_retries: 1, max_retries_down: 2";

fn monitored(monitor: &str, members: &[&str]) -> String {
    file("", &format!("{ROUND_ROBIN}, healthmonitor: {{{monitor}}}"), members)
}

fn statuses(agent: &Agent) -> Vec<String> {
    let status = agent.status("dns");
    let members = status["pools"][0]["members"].as_array().unwrap().iter();
    members.map(|member| member["operating_status"].as_str().unwrap().to_owned()).collect()
}

/// Repeats `background` until `work` has ended.
pub fn during(mut background: impl FnMut() + Send, work: impl FnOnce() + Send) {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                background();
            }
        });
        let outcome = scope.spawn(work).join();
        is_over.store(true, SeqCst);
        outcome.unwrap();
    });
}

/// Counts the servers' datagrams that match, and gives a way to read the count.
fn count(host: &Host, name: &str, matching: &str) -> impl Fn() -> u64 + Sync {
    let (servers, table) = (host.servers.clone(), format!("inet {name}"));
    let chain = format!("type filter hook input priority 0; {matching} counter;");
    servers.sh(&format!("nft 'add table {table}; add chain {table} c {{ {chain} }}'"));
    move || {
        let rules = servers.sh(&format!("nft list table {table}"));
        rules.split_once("packets ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
    }
}

/// Waits until so many more checks, which are the datagrams of one byte, have reached the servers.
fn wait_for_checks(host: &Host, name: &str, checks: u64) {
    let seen = count(host, name, "udp length 9");
    wait_for("further checks", || seen() >= checks);
}

#[test]
fn a_member_that_joins_gets_nothing_until_one_check_has_passed() {
    isolated(|host| {
        let (a, b) = (host.udp_member("a", "192.0.2.21:5353"), host.udp_member("b", "192.0.2.22:5353"));
        let (client, agent) = (Client::new(host), Agent::start(""));
        let to_b = count(host, "to_b", "ip daddr 192.0.2.22 udp length > 9");
        b.stop();
        agent.apply("dns", &monitored(SELDOM, &[A, B]));
        wait_for_eq("the members", || statuses(&agent), ["ONLINE", "ERROR"]);
        assert_eq!((client.answers(VIP, 4), to_b()), ("aaaa".into(), 0));

        // One pass is enough even after failures and a restart, and it does not wait for the delay.
        agent.restart();
        agent.wait_until_applied("dns");
        b.resume();
        wait_for_eq("the members of new flows", || client.answers(VIP, 2), "ab");

        // A check that hangs leaves it untried, whether it is enabled again or moved.
        let slow = SELDOM.replace("UDP-CONNECT", "PING").replace("30", "600");
        host.servers.sh("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }'
                         nft add rule ip t c ip daddr != 192.0.2.21 icmp type echo-request drop");
        agent.apply("dns", &monitored(&slow, &[A, B]));
        assert_eq!(client.answers(VIP, 2), "ab", "a member that serves goes on when its monitor is edited");
        let _moved = host.udp_member("moved", "192.0.2.32:5353");
        agent.apply("dns", &monitored(&slow, &[A, &B.replace(".22", ".32")]));
        assert_eq!(statuses(&agent), ["ONLINE", "OFFLINE"]);
        assert_eq!(client.answers(VIP, 4), "aaaa");
        agent.apply("dns", &file("", ROUND_ROBIN, &[A, &with(B, "admin_state_up: false")]));
        agent.apply("dns", &monitored(&slow, &[A, B]));
        agent.restart();
        agent.wait_until_applied("dns");
        assert_eq!(statuses(&agent), ["ONLINE", "OFFLINE"]);
        assert_eq!(client.answers(VIP, 4), "aaaa");

        // Members that serve when a monitor is added go on, until the check that is made at once fails.
        agent.apply("dns", &file("", ROUND_ROBIN, &[A, B]));
        agent.apply("dns", &monitored(&slow, &[A, B]));
        assert_eq!(client.answers(VIP, 2), "ab");

        // After a reboot nothing is known of any of them.
        agent.stop();
        sh("ip netns delete qlbaas-dns");
        agent.launch();
        agent.wait_until_applied("dns");
        wait_for_eq("the members", || statuses(&agent), ["ONLINE", "OFFLINE"]);
        a.stop();
        agent.apply("dns", &monitored(SELDOM, &[A, B]));
        wait_for_eq("the members", || statuses(&agent), ["ERROR", "ONLINE"]);
    });
}

#[test]
fn replacing_every_member_with_a_silent_one_drops_nothing() {
    isolated(|host| {
        host.servers.add_address("192.0.2.22/24");
        let _a = host.udp_member("a", "192.0.2.21:5353");
        let _silent = host.servers.run(|| UdpSocket::bind("192.0.2.22:5353")).unwrap();
        // Without an echo, its first check takes longer than a change usually waits.
        host.servers.sh("echo 1 > /proc/sys/net/ipv4/icmp_echo_ignore_all");
        let (agent, monitor) = (Agent::start(""), SELDOM.replace("30", "600"));
        agent.apply("dns", &monitored(&monitor, &[A]));
        wait_for_eq("the members", || statuses(&agent), ["ONLINE"]);

        let (client, to_b) = (Client::new(host), count(host, "to_b", "ip daddr 192.0.2.22 udp length > 9"));
        let send = move || drop(client.flow(VIP).ask().map(|_| std::thread::sleep(Duration::from_millis(10))));
        during(send, || {
            agent.apply("dns", &monitored(&monitor, &[B]));
            assert_eq!(statuses(&agent), ["ONLINE"]);
            wait_for("a flow to the new member", || to_b() > 0);
        });
        assert_eq!(statistic(&agent.status("dns"), "request_errors"), 0);
    });
}

#[test]
fn a_change_that_fails_leaves_the_old_members_serving() {
    isolated(|host| {
        let _members = [host.udp_member("a", "192.0.2.21:5353"), host.udp_member("b", "192.0.2.22:5353")];
        let (client, agent) = (Client::new(host), Agent::start(""));
        let monitor = SELDOM.replace("UDP-CONNECT", "PING").replace("30", "600");
        agent.apply("dns", &monitored(&monitor, &[A]));
        wait_for_eq("the members", || statuses(&agent), ["ONLINE"]);
        // It could not pass a first check again.
        let chain = "type filter hook input priority 0; ip daddr 192.0.2.21 icmp type echo-request drop;";
        host.servers.sh(&format!("nft 'add table ip t; add chain ip t c {{ {chain} }}'"));

        let _squatter = Machine::existing("qlbaas-dns").run(|| TcpListener::bind("192.0.2.10:80")).unwrap();
        let unservable = "listeners: [{protocol: TCP, protocol_port: 80}, ";
        let moved = monitored(&monitor, &[&A.replace(".21", ".22")]).replace("listeners: [", unservable);
        agent.expect_error("dns", &moved, "haproxy");
        agent.apply("dns", &monitored(&monitor, &[A]));
        assert_eq!((statuses(&agent), client.answers(VIP, 2)), (vec!["ONLINE".to_owned()], "aa".into()));
    });
}

#[test]
fn frequent_edits_of_a_monitor_do_not_put_off_its_verdict() {
    isolated(|host| {
        let (_a, agent) = (host.udp_member("a", "192.0.2.21:5353"), Agent::start(""));
        host.servers.sh("echo 1 > /proc/sys/net/ipv4/icmp_echo_ignore_all");
        agent.apply("dns", &file("", ROUND_ROBIN, &[A]));
        let mut delays = 100..;
        wait_for("the member to be found dead", || {
            let pace = format!("delay: {}, timeout: 2, max_retries: 1, max_retries_down: 2", delays.next().unwrap());
            agent.apply("dns", &monitored(&format!("type: PING, {pace}"), &[A]));
            statuses(&agent) == ["ERROR"]
        });
    });
}

#[test]
fn a_closed_port_is_found_and_stays_out_although_clients_use_up_its_errors() {
    isolated(|host| {
        let members = [("a", "192.0.2.21"), ("b", "192.0.2.22"), ("c", "[2001:db8::23]"), ("d", "[2001:db8::24]")]
            .map(|(name, address)| host.udp_member(name, &format!("{address}:5353")));
        let agent = Agent::start("");
        agent.apply("dns", &monitored(OFTEN, &[A, B, C, D]));
        wait_for_eq("the members", || statuses(&agent), ["ONLINE"; 4]);
        // No check ever draws an error, as if a client's packet had always just taken the last.
        let chain = "type filter hook input priority 1; udp length 9 drop;";
        host.servers.sh(&format!("nft 'add table inet t; add chain inet t c {{ {chain} }}'"));
        // Another listener without a monitor keeps sending to them after they are out.
        let plain = format!("{{name: plain, protocol: UDP, {ROUND_ROBIN}, members: [{A}, {C}]}}");
        let both = monitored(OFTEN, &[A, B, C, D])
            .replace("listeners: [", "listeners: [{protocol: UDP, protocol_port: 54, default_pool: plain}, ")
            .replace("}}]\n", &format!("}}}}, {}]\n", plain.replace("name: a, ", "").replace("name: c, ", "")));
        agent.apply("dns", &both);

        let vips = [VIP, VIP, VIP6, VIP6, "192.0.2.10:54", "[2001:db8::10]:54"];
        let flows = vips.map(|vip| host.client.udp_flow(vip));
        let send = || {
            flows.iter().for_each(|flow| drop(flow.0.send(b"who")));
            std::thread::sleep(Duration::from_millis(5));
        };
        during(send, || {
            members[0].stop();
            members[2].stop();
            agent.wait_for_members_down("dns", &["a", "c"]);
            let before = agent.log().len();
            wait_for_checks(host, "checks", 4 * 4);
            assert!(!agent.log()[before..].contains(" is up"), "a closed port came back");
            members[0].resume();
            members[2].resume();
            agent.wait_for_members_down("dns", &[]);
        });
    });
}

#[test]
fn the_kernels_own_ration_of_errors_hides_no_closed_port_and_no_host_behind_a_router() {
    isolated(|host| {
        let member = host.udp_member("a", "192.0.2.21:5353");
        let _silent = host.servers.run(|| UdpSocket::bind("192.0.2.21:54")).unwrap();
        add_bridge("br-far");
        let far = Machine::new("far", "br-far", &["198.51.100.22/24"]);
        let _b = Member::udp(&far, "b", "198.51.100.22:5353");
        far.sh("ip route add default via 198.51.100.1");
        sh("ip address add 198.51.100.1/24 dev br-far; echo 1 > /proc/sys/net/ipv4/ip_forward");
        let members = [with(A, "monitor_port: 54"), B.replace("192.0.2", "198.51.100")];
        let file = monitored(OFTEN, &[&members[0], &members[1]]).replace("0/24}", "0/24, gateway_ip: 192.0.2.1}");
        let (client, agent) = (Client::new(host), Agent::start(""));
        agent.apply("dns", &file);
        wait_for_eq("the members", || statuses(&agent), ["ONLINE"; 2]);

        let send = move || {
            client.flow(VIP).0.send(b"who").unwrap();
            std::thread::sleep(Duration::from_millis(5));
        };
        during(send, || {
            member.stop();
            agent.wait_for_members_down("dns", &["a"]);
            let before = agent.log().len();
            wait_for_checks(host, "checks", 2 * 5);
            assert!(!agent.log()[before..].contains(" is up"), "a closed port came back");
            member.resume();
            agent.wait_for_members_down("dns", &[]);

            far.sh("ip address flush dev eth0");
            sh("ip neighbour flush dev br-far");
            agent.wait_for_members_down("dns", &["b"]);
            let before = agent.log().len();
            wait_for_checks(host, "more_checks", 10);
            assert!(!agent.log()[before..].contains(" is up"), "a missing host came back");
        });
    });
}

#[test]
fn a_host_that_is_gone_is_found_idle_or_loaded_and_a_silent_one_that_filters_pings_stays() {
    isolated(|host| {
        let quiet = Machine::new("quiet", "br-lb", &["192.0.2.21/24", "2001:db8::23/64"]);
        let gone = Machine::new("gone", "br-lb", &["192.0.2.22/24", "2001:db8::24/64"]);
        let _silent = [&quiet, &gone].map(|machine| machine.run(|| UdpSocket::bind("[::]:5353")).unwrap());
        quiet.sh("cd /proc/sys/net; echo 1 | tee ipv4/icmp_echo_ignore_all ipv6/icmp/echo_ignore_all");
        let agent = Agent::start("");
        agent.apply("dns", &monitored(OFTEN, &[A, B, C, D]));
        // Left to itself, the kernel would never doubt a neighbour within this test.
        Machine::existing("qlbaas-dns")
            .sh("echo 3600000 | tee /proc/sys/net/ipv[46]/neigh/ns-*/base_reachable_time_ms");
        wait_for_eq("the members", || statuses(&agent), ["ONLINE"; 4]);
        let vanish = || {
            gone.sh("ip link set eth0 arp off; nft 'add table inet t
                     add chain inet t c { type filter hook input priority 0; policy drop; }'");
            agent.wait_for_members_down("dns", &["b", "d"]);
        };
        vanish();
        gone.sh("ip link set eth0 arp on; nft flush ruleset");
        agent.wait_for_members_down("dns", &[]);

        let client = Client::new(host);
        let flows = [VIP, VIP, VIP6, VIP6].map(|vip| client.flow(vip));
        let send = || {
            flows.iter().cycle().take(40).for_each(|flow| drop(flow.0.send(&[0; 1200])));
            std::thread::sleep(Duration::from_millis(5));
        };
        during(send, vanish);
        assert_eq!(agent.log().matches(" is down").count(), 4, "{}", agent.log());
    });
}

/// A "port unreachable" about an IPv4 datagram between these ends.
fn port_unreachable(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let octets = |end: SocketAddr| match end.ip() {
        IpAddr::V4(ip) => ip.octets(),
        IpAddr::V6(_) => unreachable!(),
    };
    let headers = [3, 3, 0, 0, 0, 0, 0, 0, 0x45, 0, 0, 28, 0, 0, 0, 0, 64, 17, 0, 0];
    let (addresses, ports) = ([from, to].map(octets), [from, to].map(|end| end.port().to_be_bytes()));
    let mut packet = [&headers[..], addresses.as_flattened(), ports.as_flattened(), &[0, 8, 0, 0]].concat();
    let sum: u32 = packet.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
    packet[2..4].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    packet
}

#[test]
fn no_error_that_a_client_sends_or_provokes_takes_a_silent_member_out() {
    isolated(|host| {
        host.servers.add_address("192.0.2.21/24");
        host.servers.add_address("2001:db8::23/64");
        let member = host.servers.run(|| UdpSocket::bind("192.0.2.21:5353")).unwrap();
        let _member6 = host.servers.run(|| UdpSocket::bind("[2001:db8::23]:5353")).unwrap();
        let agent = Agent::start("");
        agent.apply("dns", &monitored(&OFTEN.replace("down: 2", "down: 1"), &[A, C]));
        wait_for_eq("the members", || statuses(&agent), ["ONLINE"; 2]);

        let flows = [VIP, VIP6].map(|vip| host.client.udp_flow(vip));
        flows[0].0.send(b"who").unwrap();
        let received = std::iter::repeat_with(|| member.recv_from(&mut [0; 8]).unwrap());
        let (_, translated) = { received }.find(|(length, _)| *length == 3).unwrap();
        let errors = [
            port_unreachable(VIP.parse().unwrap(), flows[0].0.local_addr().unwrap()),
            port_unreachable(translated, member.local_addr().unwrap()),
        ];
        let raw = host.client.run(|| Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::ICMPV4))).unwrap();
        let passed_on = count(host, "errors", "icmp type destination-unreachable");
        let send = || {
            for (flow, error) in flows.iter().zip(&errors) {
                raw.send_to(error, &SocketAddr::from(([192, 0, 2, 10], 0)).into()).unwrap();
                [8, 9000].iter().for_each(|size| drop(flow.0.send(&vec![0; *size])));
            }
            std::thread::sleep(Duration::from_millis(20));
        };
        during(send, || wait_for_checks(host, "checks", 2 * 4));
        assert!(passed_on() > 0, "the errors were not taken for a flow's");
        assert!(!agent.log().contains(" is down"), "{}", agent.log());
    });
}

/// Sends a datagram from each port, on a new socket, and gives the number that were answered.
fn one_packet_flows(host: &Host, source: &str, ports: std::ops::Range<u16>, query: &[u8], patience: Duration) -> usize {
    let send = |port: &u16| {
        let socket = UdpSocket::bind((source, *port)).unwrap();
        socket.set_read_timeout(Some(patience)).unwrap();
        socket.send_to(query, VIP).unwrap();
        socket
    };
    let is_answered = |socket: &UdpSocket| match socket.recv(&mut [0; 512]) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => false,
        received => received.is_ok(),
    };
    let batch = |ports: &[u16]| {
        // It holds the rate below 10,000 a second.
        std::thread::sleep(Duration::from_millis(5));
        let sockets: Vec<_> = ports.iter().map(send).collect();
        sockets.into_iter().filter(is_answered).count()
    };
    host.client.run(|| ports.collect::<Vec<_>>().chunks(50).map(batch).sum())
}

#[test]
fn a_dns_server_answers_more_flows_than_there_are_ports_and_slow_flows_are_kept() {
    isolated(|host| {
        let options = "--keep-in-foreground --conf-file=/dev/null --pid-file= --user=root --no-resolv --no-hosts \
                       --port=5353 --address=/test/192.0.2.1";
        let _dns = Server::start(&host.servers, "192.0.2.21:5353", "dnsmasq", &Vec::from_iter(options.split(' ')));
        let (client, agent) = (Client::new(host), Agent::start(""));
        agent.apply("dns", &file("", ROUND_ROBIN, &[A]));
        let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x04test\0\0\x01\0\x01";
        let sources = client.add_addresses(128..131);
        let flood = |source, ports| one_packet_flows(host, source, ports, query, PATIENCE);
        // Nothing answers these, and the kernel's own idle time must be theirs.
        let lasting = Machine::existing("qlbaas-dns");
        lasting.sh("echo 3600 > /proc/sys/net/netfilter/nf_conntrack_udp_timeout");
        let assert_is_kept = |source: &str| {
            let flow = client.flow_from(source, VIP);
            flow.0.send(b"log").unwrap();
            let filter = format!("-p udp -s {source} --sport {}", flow.0.local_addr().unwrap().port());
            let seconds_left = || lasting.sh(&format!("conntrack -L {filter}")).split_whitespace().nth(2)?.parse().ok();
            assert!(eventually::<u32, _>("the flow", || seconds_left().ok_or("none")) > 3000);
        };

        assert_is_kept("192.0.2.100");
        assert_eq!(flood(&sources[0], 10_000..50_000), 40_000);
        assert_is_kept(&sources[2]);
        assert_eq!(flood(&sources[1], 10_000..50_000), 40_000);
        let status =
            agent.wait_for_status("dns", "to count the flows", |it| statistic(it, "total_connections") > 80_000);
        assert_eq!(statistic(&status, "request_errors"), 0);
    });
}

/// Makes the listener of `dns` as busy as can be, however slow the machine.
pub fn mark_as_busy(agent: &Agent) {
    let rewrites = || agent.log().matches("update the UDP rules").count();
    let before = rewrites();
    Machine::existing("qlbaas-dns")
        .sh("nft list sets | grep -o 'busy_[0-9]*' | sed 's/.*/add element inet lbaas & { 53 }/' | nft -f -");
    // The agent rewrites rules that someone has touched, and the turns then begin again.
    wait_for("the rules to be rewritten", || rewrites() > before);
}

#[test]
fn slow_answers_reach_their_own_clients_through_a_busy_listener() {
    isolated(|host| {
        let (_a, agent) = (host.udp_member("a", "192.0.2.21:5353"), Agent::start(""));
        host.servers.add_address("192.0.2.22/24");
        let slow = host.servers.run(|| UdpSocket::bind("192.0.2.22:5353")).unwrap();
        slow.set_read_timeout(Some(PATIENCE)).unwrap();
        let chain = "type nat hook prerouting priority 0; udp length 12 dnat to 192.0.2.22;";
        host.servers.sh(&format!("nft 'add table ip t; add chain ip t c {{ {chain} }}'"));
        agent.apply("dns", &file("", ROUND_ROBIN, &[A]));
        mark_as_busy(&agent);

        let flood = |ports| assert_eq!(one_packet_flows(host, "192.0.2.100", ports, b"who", PATIENCE), 500);
        flood(1000..1500);
        let client = Client::new(host);
        let ask = |number: u32| {
            let flow = client.flow(VIP);
            flow.0.send(&number.to_be_bytes()).unwrap();
            let mut query = [0; 4];
            let (_, sender) = slow.recv_from(&mut query).unwrap();
            (flow, query, sender)
        };
        let due = Instant::now() + Duration::from_millis(4500);
        let asked: Vec<_> = (0..20).map(ask).collect();
        let blocks: BTreeSet<_> = asked.iter().map(|(_, _, sender)| sender.port() / 128).collect();
        assert_eq!(blocks.len(), 20, "the ports do not fill evenly");
        let mut firsts = (21_000..65_000).step_by(500).cycle();
        let others = || firsts.next().into_iter().for_each(|first| flood(first..first + 500));
        during(others, || {
            // This is the member's slowness, and no wait of the test's.
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            asked.iter().for_each(|(_, query, sender)| drop(slow.send_to(query, sender)));
        });
        for (flow, query, _) in &asked {
            let mut answer = [0; 4];
            flow.0.recv(&mut answer).unwrap();
            assert_eq!(answer, *query);
        }
    });
}

#[test]
fn an_answer_that_finds_no_flow_is_counted_and_holds_no_port() {
    isolated(|host| {
        let machine = Machine::new("slow", "br-lb", &["192.0.2.21/24", "2001:db8::23/64"]);
        let member = machine.run(|| UdpSocket::bind("[::]:5353")).unwrap();
        member.set_read_timeout(Some(PATIENCE)).unwrap();
        let (client, agent) = (Client::new(host), Agent::start(""));
        agent.apply("dns", &file("", ROUND_ROBIN, &[A, C]));
        let senders = [VIP, VIP6].map(|vip| {
            client.flow(vip).0.send(b"who").unwrap();
            member.recv_from(&mut [0; 8]).unwrap().1
        });
        let namespace = Machine::existing("qlbaas-dns");
        namespace.sh("conntrack -F");
        senders.iter().for_each(|sender| drop(member.send_to(b"late", sender)));
        wait_for_eq("the errors", || statistic(&agent.status("dns"), "request_errors"), 2);
        assert_eq!(namespace.sh("conntrack -L -p udp -f ipv4; conntrack -L -p udp -f ipv6"), "");
    });
}

#[test]
fn packets_that_find_no_free_port_are_counted_once() {
    isolated(|host| {
        let (_a, client, agent) = (host.udp_member("a", "192.0.2.21:5353"), Client::new(host), Agent::start(""));
        let idle = "listeners: [{protocol: UDP, protocol_port: 54, default_pool: dns}, ";
        agent.apply("dns", &file("", ROUND_ROBIN, &[A]).replace("listeners: [", idle));
        let errors = || {
            let listeners = agent.status("dns")["listeners"].as_array().unwrap().clone();
            let of = |port| listeners.iter().find(|it| it["protocol_port"] == port).unwrap()["stats"].clone();
            [53, 54].map(|port| of(port)["request_errors"].as_u64().unwrap())
        };
        // Low ports, as NTP's clients have, are not confined to the low ports towards the member.
        for source in client.add_addresses(128..130) {
            assert_eq!(one_packet_flows(host, &source, 1..500, b"who", PATIENCE), 499);
        }

        // A table of the test's own leaves one source port.
        let chain = "type nat hook postrouting priority 0; meta l4proto udp masquerade to :999;";
        let namespace = Machine::existing("qlbaas-dns");
        namespace.sh("echo 3600 > /proc/sys/net/netfilter/nf_conntrack_udp_timeout");
        namespace.sh(&format!("nft 'add table ip t; add chain ip t c {{ {chain} }}'"));
        assert_eq!(answer(&client.flow(VIP)), "a");
        let lose = |packets| (0..packets).for_each(|_| drop(client.flow(VIP).0.send(b"who")));
        lose(5);
        wait_for_eq("the errors", errors, [5, 0]);
        agent.stop();
        lose(2);
        agent.launch();
        wait_for_eq("the errors", errors, [7, 0]);

        // A check that finds no port says nothing of the member.
        agent.apply("dns", &monitored(SELDOM, &[A]));
        agent.wait_for_log("this host dropped the check's packet");
        assert_eq!(statuses(&agent), ["ONLINE"]);
    });
}

#[test]
fn clients_stay_with_their_members_when_there_is_no_room_to_remember_them() {
    isolated(|host| {
        let _members = [host.udp_member("a", "192.0.2.21:5353"), host.udp_member("b", "192.0.2.22:5353")];
        let (client, agent) = (Client::new(host), Agent::start(""));
        agent.apply("dns", &file("", &format!("{ROUND_ROBIN}, session_persistence: {{type: SOURCE_IP}}"), &[A, B]));
        let namespace = Machine::existing("qlbaas-dns");
        let others: Vec<_> = (0..u16::MAX).map(|n| format!("10.0.{}.{}", n >> 8, n & 255)).collect();
        for set in namespace.sh("nft list sets").split_whitespace().filter(|word| word.starts_with("clients_")) {
            let script = format!("add element inet lbaas {set} {{ {} }}\n", others.join(","));
            std::fs::write(format!("{SCRATCH}/clients"), script).unwrap();
            namespace.sh(&format!("nft --file {SCRATCH}/clients"));
        }
        answer(&client.flow(VIP));
        let sources = client.add_addresses(128..143);
        let by_source = || sources.iter().map(|source| answer(&client.flow_from(source, VIP))).collect::<String>();
        let first = by_source();
        assert!(first.contains('a') && first.contains('b'), "{first}");
        assert_eq!(by_source(), first);
    });
}
