//! The host and the other machines on its networks come to no harm.

use std::collections::BTreeSet;
use std::fs;
use std::net::UdpSocket;
use std::process::{Command, Stdio};

use crate::support::*;

pub fn mtu_of(device: &str) -> u32 {
    sh(&format!("cat /sys/class/net/{device}/mtu")).trim().parse().unwrap()
}

/// Of a load balancer with one port, or 0 while it has none.
pub fn mtu_of_port(id: &str) -> u32 {
    try_sh(&format!("ip netns exec qlbaas-{id} sh -c 'cat /sys/class/net/ns-*/mtu || cat /sys/class/net/tap*/mtu'"))
        .stdout
        .trim()
        .parse()
        .unwrap_or(0)
}

fn mac_of(machine: &Machine) -> String {
    machine.sh("ip -brief link show eth0 | awk '{print $3}'").trim().to_owned()
}

/// A load balancer without listeners. `network` adds to its network.
fn idle(host: u8, bridge: &str, network: &str) -> String {
    format!(
        "vip_address: 192.0.2.{host}\nvip_network: {{{network}bridge: {bridge}, cidr: 192.0.2.0/24}}\nlisteners: []\n"
    )
}

fn addresses_of(id: &str) -> String {
    try_sh(&format!("ip -n qlbaas-{id} -brief address")).stdout
}

/// Returns all that the kernel said of a device while `work` ran.
fn news_of(device: &str, work: impl FnOnce()) -> String {
    let path = format!("{SCRATCH}/news");
    let mut command = Command::new("ip");
    command.args(["monitor", "link", "dev", device]).stdin(Stdio::null()).stdout(fs::File::create(&path).unwrap());
    let mut monitor = command.spawn().unwrap();
    let mark = |group: u32| {
        wait_for("the monitor", || {
            sh(&format!("ip link set {device} group 0; ip link set {device} group {group}"));
            fs::read_to_string(&path).unwrap().contains(&format!("group {group}"))
        });
    };
    mark(71);
    work();
    mark(72);
    monitor.kill().unwrap();
    monitor.wait().unwrap();
    fs::read_to_string(path).unwrap()
}

#[test]
fn a_port_takes_and_follows_its_bridges_mtu_and_never_lowers_it() {
    isolated(|_| {
        add_bridge("br-big");
        sh("ip link add nic mtu 9000 master br-big up type veth peer name cable");
        let agent = Agent::start("");
        let mtus = || [mtu_of("br-big"), mtu_of_port("web"), mtu_of_port("small")];
        let news = news_of("br-big", || {
            agent.apply("web", &idle(10, "br-big", ""));
            agent.apply("small", &idle(11, "br-big", "mtu: 1460, "));
        });
        assert_eq!(news.matches(" mtu ").count(), news.matches(" mtu 9000 ").count(), "{news}");
        assert_eq!(mtus(), [9000, 9000, 1460]);

        // As an earlier release left them.
        agent.stop();
        sh("for port in $(ls /sys/class/net/br-big/brif | grep ^tap); do ip link set $port mtu 1500; done");
        assert_eq!(mtu_of("br-big"), 1500);
        agent.launch();
        wait_for_eq("the MTUs after an upgrade", mtus, [9000, 9000, 1460]);

        for (change, mtu) in [("nic", 9100), ("nic", 1450), ("nic", 1500), ("br-big", 1400)] {
            sh(&format!("ip link set {change} mtu {mtu}"));
            wait_for_eq("the MTUs", mtus, [mtu, mtu, mtu.min(1460)]);
        }
        agent.expect_error(
            "web",
            &idle(10, "br-big", "mtu: 1500, "),
            "mtu 1500 is more than br-big carries, which is 1400",
        );
        sh("ip link set br-big mtu 1200");
        let ipv6 = http_balancer("2001:db8::10", &[]).replace("br-lb", "br-big");
        agent.expect_error("six", &ipv6, "IPv6 needs an MTU of 1280");
    });
}

#[test]
fn large_answers_cross_a_small_bridge() {
    isolated(|host| {
        sh("for device in to-client to-servers; do ip link set $device mtu 1450; done");
        host.servers.sh("ip link set eth0 mtu 1450");
        let _member = host.tcp_member("a", "192.0.2.21:8000");
        let agent = Agent::start("");
        agent.apply("web", &http_balancer(VIP, &["192.0.2.21"]).replace("HTTP", "TCP"));
        let (mut connection, text) = (host.client.connect(&vip(80)).unwrap(), "x".repeat(5000));
        assert_eq!(connection.read_line().unwrap(), "a");
        assert_eq!(connection.echo(&text).unwrap(), text);
    });
}

#[test]
fn ports_that_come_and_go_leave_a_bridge_its_mac_and_mtu() {
    isolated(|_| {
        sh("ip link add br-bare mtu 9000 up type bridge; ip link add br-high up type bridge; ip link add br-low up type bridge
            ip link add high address fe:ff:ff:ff:ff:ff master br-high up type veth peer name high-end
            ip link add low address 02:00:00:00:00:09 master br-low up type veth peer name low-end");
        let agent = Agent::start("");
        for bridge in ["br-bare", "br-high", "br-low"] {
            let look = || sh(&format!("cd /sys/class/net/{bridge}; cat address mtu"));
            let before = look();
            agent.apply("web", &idle(10, bridge, ""));
            assert_eq!((look(), mtu_of_port("web")), (before.clone(), mtu_of(bridge)));
            agent.remove("web");
            assert_eq!(look(), before);
        }
        assert_ne!(sh("cat /sys/class/net/br-low/addr_assign_type"), "3\n", "a bridge was changed without need");

        // Now the bridge has our port's MAC, as an earlier release could leave it.
        agent.apply("web", &idle(10, "br-low", ""));
        sh("ip link del low");
        let before = sh("cat /sys/class/net/br-low/address");
        agent.remove("web");
        assert_eq!(sh("cat /sys/class/net/br-low/address"), before);
        let same = format!("mac_address: '{}', ", before.trim());
        agent.expect_error("web", &idle(10, "br-low", &same), "is the host's own MAC on br-low");
    });
}

#[test]
fn an_address_in_use_is_refused_with_its_holders_mac_and_taken_once_it_is_free() {
    isolated(|host| {
        add_bridge("br-app");
        let _member = host.http_member("a", "192.0.2.21:8000");
        let holder = Machine::new("holder", "br-lb", &["192.0.2.10/24", "2001:db8::10/64"]);
        let app = Machine::new("app", "br-app", &["198.51.100.2/24"]);
        let in_use = |place: &str, by| format!("{place} is in use by the machine with MAC {}", mac_of(by));
        host.client.sh(&format!("ip neighbour replace {VIP} dev eth0 lladdr {} nud stale", mac_of(&holder)));
        let caches = || host.client.sh("ip -4 neighbour") + &holder.sh("ip -4 neighbour");
        let (agent, web, before) = (Agent::start(""), http_balancer(VIP, &["192.0.2.21"]), caches());

        agent.expect_error("web", &web, &in_use("192.0.2.10 on br-lb", &holder));
        assert!(!sh("ip netns").contains("qlbaas"));
        assert_eq!(caches(), before);
        holder.sh("ip address del 192.0.2.10/24 dev eth0");
        agent.wait_until_applied("web");

        let with_vip = |ip, cidr| format!("{web}additional_vips: [{{ip_address: '{ip}', cidr: '{cidr}'}}]");
        let of_host = format!("this host, on br-lb with MAC {}", sh("cat /sys/class/net/br-lb/address").trim());
        let before = addresses_of("web");
        for (file, error) in [
            (with_vip("2001:db8::10", "2001:db8::/64"), in_use("2001:db8::10 on br-lb", &holder)),
            (with_vip("192.0.2.1", "192.0.2.0/24"), of_host.clone()),
            (with_vip("2001:db8::1", "2001:db8::/64"), of_host),
            (web.replace(VIP, "192.0.2.100"), in_use("192.0.2.100 on br-lb", &host.client)),
            (
                format!("{web}member_networks: [{{bridge: br-app, cidr: 198.51.100.0/24, address: 198.51.100.2}}]"),
                in_use("198.51.100.2 on br-app", &app),
            ),
        ] {
            agent.expect_error("web", &file, &error);
            assert_eq!(addresses_of("web"), before);
        }
        host.client.wait_for_member(&vip(80), "a");

        // Whoever comes second does not push the load balancer out, even when the agent has lost its state.
        agent.apply("web", &web);
        holder.add_address("192.0.2.10/24");
        agent.stop();
        fs::remove_file(agent.directory("web").join("record.json")).unwrap();
        agent.launch();
        agent.wait_until_applied("web");
    });
}

#[test]
fn an_address_that_was_taken_during_a_reboot_is_left_alone() {
    isolated(|host| {
        let agent = Agent::start("");
        agent.apply("web", &idle(10, "br-lb", ""));
        agent.stop();
        sh("ip link del $(ls /sys/class/net | grep ^tap); ip netns del qlbaas-web");
        host.servers.add_address("192.0.2.10/24");
        agent.launch();
        agent.expect_error("web", &idle(10, "br-lb", ""), &mac_of(&host.servers));
        assert!(!sh("ip netns").contains("qlbaas"));

        let logged = agent.log().len();
        agent.apply("web", &idle(11, "br-lb", ""));
        assert!(!agent.log()[logged..].contains("address 192.0.2.10"), "{}", agent.log());
    });
}

#[test]
fn two_files_swap_addresses() {
    isolated(|_| {
        let agent = Agent::start("");
        agent.apply("one", &idle(10, "br-lb", ""));
        agent.apply("two", &idle(11, "br-lb", ""));
        agent.expect_error("one", &idle(11, "br-lb", ""), "belongs to the load balancer two");
        agent.apply("two", &idle(10, "br-lb", ""));
        agent.wait_until_applied("one");
        assert!(addresses_of("one").contains(".11/") && addresses_of("two").contains(".10/"));

        // Load balancers probe in turn, so by the time a real rival is shown, the swap has been looked into.
        let rival = Machine::new("rival", "br-lb", &["192.0.2.10/24"]);
        agent.wait_for_status("two", "to hear of the rival", |status| {
            rival.run(|| UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"", "192.0.2.99:9").unwrap());
            status["error"].is_string()
        });
        assert_eq!(agent.log().matches(" as well").count(), 1, "{}", agent.log());
    });
}

#[test]
fn a_router_that_answers_for_every_address_holds_none() {
    isolated(|host| {
        // A route of the local kind makes the kernel answer even probes, which its proxy ARP does not.
        let router = Machine::new("router", "br-lb", &["192.0.2.254/24"]);
        router.sh("ip route add local 192.0.2.0/25 dev lo");
        let agent = Agent::start("");
        agent.expect_error("web", &idle(100, "br-lb", ""), &mac_of(&host.client));
        agent.apply("web", &idle(10, "br-lb", ""));
    });
}

#[test]
fn a_probe_waits_until_the_bridge_forwards() {
    isolated(|host| {
        // The holder's port starts over, and is deaf for a second or two.
        host.servers.add_address("192.0.2.10/24");
        let agent = Agent::start("");
        sh("ip link set br-lb type bridge forward_delay 200 stp_state 1; ip link set to-servers nomaster
            ip link set to-servers master br-lb");
        agent.write("web", &idle(10, "br-lb", ""));
        agent.wait_for_log("waiting for the spanning tree of br-lb");
        sh("ip link set br-lb type bridge stp_state 0");
        agent.wait_for_log(&mac_of(&host.servers));
        assert!(!sh("ip netns").contains("qlbaas"));
    });
}

#[test]
fn what_files_and_networks_cannot_share_is_refused() {
    isolated(|_| {
        let (agent, mac) = (Agent::start(""), "mac_address: '02:00:00:00:00:07', ");
        agent.apply("one", &idle(10, "br-lb", mac));
        agent.expect_error("two", &idle(11, "br-lb", mac), "the MAC 02:00:00:00:00:07 on br-lb belongs to");
        agent.expect_error("two", &idle(11, "br-lb", "gateway_ip: 192.0.2.10, "), "the gateway 192.0.2.10 on br-lb");
        let second = "member_networks: [{bridge: br-app, cidr: 192.0.2.128/25, address: 192.0.2.130}]";
        agent.expect_error("two", &(idle(11, "br-lb", "") + second), "member_networks[0]: 192.0.2.128/25 overlaps");
    });
}

#[test]
fn a_second_agent_leaves_the_first_ones_namespace_alone_until_that_has_gone() {
    isolated(|_| {
        let (first, second) = (Agent::start(""), Agent::start(""));
        first.apply("web", &idle(10, "br-lb", ""));
        let look = || (sh("stat -c %i /run/netns/qlbaas-web; ls /sys/class/net"), addresses_of("web").contains(".10/"));
        let (before, taken) = (look(), "another running agent has the namespace qlbaas-web");
        second.expect_error("web", &idle(11, "br-lb", ""), taken);
        second.remove("web");
        assert_eq!(look(), before);

        // The same holds for one whose state directory has it too, as a copy does.
        second.stop();
        sh(&format!("cp -r {} {}/v2", first.directory("web").display(), second.state.display()));
        second.write("web", &idle(11, "br-lb", ""));
        second.launch();
        second.expect_error("web", &idle(11, "br-lb", ""), taken);
        second.remove("web");
        assert_eq!(look(), before);

        second.expect_error("web", &idle(11, "br-lb", ""), taken);
        first.kill();
        second.wait_until_applied("web");
        assert_eq!(look(), (before.0, false));

        // A lock that an ordinary user holds on it is no agent's.
        second.stop();
        let script = "exec setpriv --reuid 65534 flock --no-fork /run/netns/qlbaas-web sleep infinity";
        let mut user = Command::new("sh").args(["-c", script]).spawn().unwrap();
        wait_for("the lock", || try_sh("flock --nonblock /run/netns/qlbaas-web true").code == Some(1));
        second.launch();
        second.apply("web", &idle(12, "br-lb", ""));
        user.kill().unwrap();
        user.wait().unwrap();
    });
}

/// Waits until the load balancer `web` has this health, and an error that holds `cause` or else none.
#[track_caller]
pub fn wait_for_health(agent: &Agent, health: &str, cause: Option<&str>) {
    agent.wait_for_status("web", &format!("to be {health} for {cause:?}"), |status| {
        let error = status["error"].as_str();
        status["operating_status"] == health
            && cause.map_or(error.is_none(), |it| error.is_some_and(|e| e.contains(it)))
    });
}

#[test]
fn a_port_that_carries_nothing_is_an_error_until_it_does() {
    isolated(|host| {
        add_bridge("br-app");
        let (_member, agent) = (host.http_member("a", "192.0.2.21:8000"), Agent::start(""));
        let network = "member_networks: [{bridge: br-app, cidr: 198.51.100.0/24, address: 198.51.100.2}]";
        agent.apply("web", &(http_balancer(VIP, &["192.0.2.21"]) + network));
        host.client.wait_for_member(&vip(80), "a");
        assert!(!agent.log().contains("ERROR"), "{}", agent.log());

        let port = sh("ls /sys/class/net/br-lb/brif | grep ^tap");
        let state = |number| format!("bridge link set dev {} state {number}", port.trim());
        let link = |change| format!("ip link set {change}");
        for (damage, repair, health, cause) in [
            (link("br-lb down"), link("br-lb up"), "ERROR", "the bridge br-lb is down"),
            (link("br-app down"), link("br-app up"), "DEGRADED", "the bridge br-app is down"),
            (state(0), state(3), "ERROR", "is disabled on br-lb"),
        ] {
            sh(&damage);
            wait_for_health(&agent, health, Some(cause));
            assert_eq!(agent.cli(&["resync"]).code, Some(1));
            let doctor = agent.cli(&["doctor", "standalone", agent.files.to_str().unwrap()]).stdout;
            assert!(doctor.lines().any(|line| line.starts_with("FAIL") && line.contains(cause)), "{doctor}");
            assert_eq!(agent.log().matches(cause).count(), 1, "{}", agent.log());
            sh(&repair);
            wait_for_health(&agent, "ONLINE", None);
        }
        sh("ip link del br-lb");
        wait_for_health(&agent, "ERROR", Some("there is no bridge br-lb"));
        add_bridge("br-lb");
        wait_for_health(&agent, "ONLINE", None);
    });
}

#[test]
fn of_two_agents_that_want_an_address_at_once_exactly_one_gets_it() {
    isolated(|_| {
        // The second bridge stands for another host's, whose probes have another MAC.
        sh("ip link add br-far up type bridge; ip link add near master br-lb up type veth peer name far
            ip link set far master br-far up");
        wait_for("the cable", || sh("bridge link | grep -cE ': (near|far)@.*forwarding' || true") == "2\n");
        let agents = [Agent::start(""), Agent::start("")];
        let ids = |host| [format!("a{host}"), format!("b{host}")];
        for host in 10..16 {
            let bridges = ["br-lb", if host % 2 == 0 { "br-lb" } else { "br-far" }];
            (0..2).for_each(|side| agents[side].write(&ids(host)[side], &idle(host, bridges[side], "")));
        }
        for host in 10..16 {
            let outcome = |side: usize| {
                let status = agents[side].status(&ids(host)[side]);
                let is_refused = status["error"].as_str().is_some_and(|error| error.contains("is in use"));
                (addresses_of(&ids(host)[side]).contains("192.0.2."), is_refused)
            };
            let sorted = || BTreeSet::from([outcome(0), outcome(1)]);
            wait_for_eq("who has it and who is refused", sorted, BTreeSet::from([(true, false), (false, true)]));
        }
    });
}

#[test]
fn a_machine_that_takes_a_served_address_is_shown_for_as_long_as_it_has_it() {
    isolated(|host| {
        let (_member, agent) = (host.http_member("a", "192.0.2.21:8000"), Agent::start(""));
        let more = "additional_vips: [{ip_address: '2001:db8::10', cidr: '2001:db8::/64'}]";
        agent.apply("web", &(http_balancer(VIP, &["192.0.2.21"]) + more));
        let rival = Machine::new("rival", "br-lb", &[]);
        rival.sh("cd /proc/sys/net; echo 1 >ipv4/conf/eth0/arp_notify; echo 1 >ipv6/conf/eth0/ndisc_notify");
        for (number, address) in [(4, "192.0.2.10"), (6, "2001:db8::10")] {
            // A restart makes the agent forget the last rival, so that only listening can find this one.
            agent.restart();
            let mac = format!("02:00:00:00:00:0{number}");
            rival.add_address(&format!("{address}/24"));
            // The kernel announces its addresses whenever it is given a MAC.
            agent.wait_for_status("web", "to hear of the rival", |status| {
                rival.sh(&format!("ip link set eth0 address {mac}"));
                status["error"].is_string()
            });
            let cause = format!("{address} on br-lb is in use by the machine with MAC {mac}");
            wait_for_health(&agent, "DEGRADED", Some(&cause));
            assert!(addresses_of("web").contains(address));
            rival.sh(&format!("ip address del {address}/24 dev eth0"));
            wait_for_health(&agent, "ONLINE", None);
            assert_eq!(agent.log().matches(&cause).count(), 1, "{}", agent.log());
        }
    });
}

#[test]
fn a_holder_keeps_its_address_through_a_blink_and_is_shown_if_it_returns_later() {
    isolated(|_| {
        let (holder, agent) = (Machine::new("holder", "br-lb", &["192.0.2.10/24"]), Agent::start(""));
        let in_use = format!("in use by the machine with MAC {}", mac_of(&holder));
        agent.expect_error("web", &idle(10, "br-lb", ""), &in_use);

        // It misses the next six probes, which is twice as many as a free address gets.
        holder.sh("nft 'add table arp blink; add chain arp blink in { type filter hook input priority 0; }
            add rule arp blink in arp saddr ip 0.0.0.0 arp daddr ip 192.0.2.10 numgen inc mod 1000 < 6 drop
            add rule arp blink in arp saddr ip 0.0.0.0 arp daddr ip 192.0.2.10 counter'");
        wait_for("an answer", || {
            agent.cli(&["resync"]);
            assert_eq!(addresses_of("web"), "");
            !holder.sh("nft list table arp blink").contains("packets 0 ")
        });

        holder.sh("nft delete table arp blink; ip link set eth0 down");
        agent.wait_until_applied("web");
        holder.sh("ip link set eth0 up");
        agent.expect_error("web", &idle(10, "br-lb", ""), &format!("{in_use} as well"));
    });
}

#[test]
fn a_mac_that_the_bridge_knows_elsewhere_is_refused_unless_it_is_the_files_own() {
    isolated(|host| {
        let (_member, agent) = (host.http_member("a", "192.0.2.21:8000"), Agent::start(""));
        host.client.wait_for_member("192.0.2.21:8000", "a");
        let taken = idle(10, "br-lb", &format!("mac_address: '{}', ", mac_of(&host.servers)));
        agent.expect_error("web", &taken, "is in use on br-lb, behind its port to-servers");
        agent.apply("web", &idle(10, "br-lb", ""));
        agent.expect_error("web", &taken, "is in use on br-lb, behind its port to-servers");

        // As when the file has moved here from another host.
        let derived = sh("ip netns exec qlbaas-web sh -c 'cat /sys/class/net/ns-*/address'");
        agent.remove("web");
        sh(&format!("bridge fdb replace {} dev to-servers master dynamic", derived.trim()));
        agent.apply("web", &idle(10, "br-lb", ""));
    });
}
