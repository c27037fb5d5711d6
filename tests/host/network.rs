//! Namespaces, ports, addresses and routes on Linux bridges, as `ip` and real traffic see them.

use serde_json::Value;

use crate::support::*;

const ROUTED: &str = "
vip_address: 192.0.2.10
vip_network:
  bridge: br-lb
  cidr: 192.0.2.0/24
  gateway_ip: 192.0.2.1
  mac_address: fa:16:3e:00:00:10
  mtu: 1450
  host_routes: [{destination: 203.0.113.0/24, nexthop: 192.0.2.254}]
";

const MORE_VIPS: &str = "
additional_vips:
  - {ip_address: 192.0.2.11, cidr: 192.0.2.0/24, gateway_ip: 192.0.2.1}
  - {ip_address: '2001:db8::10', cidr: '2001:db8::/64', gateway_ip: '2001:db8::1'}
";

const MEMBER_NETWORK: &str = "
member_networks:
  - {bridge: br-app, cidr: 198.51.100.0/24, address: 198.51.100.2, mac_address: 'fa:16:3e:00:00:02'}
";

fn web(member: &str) -> String {
    format!(
        "
listeners: [{{protocol: HTTP, protocol_port: 80, default_pool: web}}]
pools: [{{name: web, protocol: HTTP, lb_algorithm: ROUND_ROBIN, members: [{{address: {member}, protocol_port: 8000}}]}}]
"
    )
}

fn namespace() -> Machine {
    Machine::existing("qlbaas-web")
}

/// The outer end of the one port on `bridge`.
fn tap_on(bridge: &str) -> String {
    sh(&format!("ls /sys/class/net/{bridge}/brif | grep ^tap")).trim().to_owned()
}

/// All that the agent decides about the network, a sorted line for each fact, or the error of a look that met a change.
fn snapshot() -> Result<Vec<String>, String> {
    const FIELDS: [&str; 13] = [
        "ifname",
        "address",
        "mtu",
        "master",
        "local",
        "prefixlen",
        "dst",
        "gateway",
        "dev",
        "table",
        "src",
        "fwmark",
        "operstate",
    ];
    let script =
        "ip -j link; for what in address '-4 route show table all' '-6 route show table all' '-4 rule' '-6 rule'
                  do ip -n qlbaas-web -j $what; done";
    let output = try_sh(script).ok().map_err(|failed| failed.stderr)?;
    let describe = |object: &Value| {
        let fields = FIELDS.iter().filter_map(|field| Some(format!("{field}={}", object.get(field)?)));
        fields.collect::<Vec<_>>().join(" ").replace('"', "")
    };
    let mut facts = Vec::new();
    for object in output.lines().flat_map(|line| serde_json::from_str::<Vec<Value>>(line).unwrap()) {
        let is_foreign =
            object["ifname"].as_str().is_some_and(|name| !name.starts_with("tap") && !name.starts_with("ns-"));
        // The kernel fills the local table by itself, and in its own time.
        if !is_foreign && object["table"] != "local" {
            facts.push(describe(&object));
            facts.extend(object["addr_info"].as_array().into_iter().flatten().map(describe));
        }
    }
    facts.sort();
    Ok(facts)
}

/// A snapshot from when the kernel has noticed every carrier.
fn settled_snapshot() -> Vec<String> {
    eventually("every link to be up", || match snapshot()? {
        facts if facts.iter().all(|fact| !fact.contains("operstate") || fact.ends_with("operstate=UP")) => Ok(facts),
        facts => Err(facts.join("\n")),
    })
}

#[test]
fn any_path_of_changes_ends_as_a_fresh_build_and_a_delete_leaves_nothing() {
    isolated(|host| {
        add_bridge("br-app");
        let _member = host.http_member("a", "192.0.2.21:8000");
        sh("echo 1 > /proc/sys/net/ipv4/ip_forward");
        let devices_before = sh("ls /sys/class/net");
        let web = web("192.0.2.21");
        let plain = format!("{ROUTED}{web}");
        let full = format!("{ROUTED}{MORE_VIPS}{MEMBER_NETWORK}{web}");
        let agent = Agent::start("");

        agent.apply("web", &plain);
        let (outer, fresh_plain) = (tap_on("br-lb"), settled_snapshot());
        let inner = outer.replace("tap", "ns-");
        for fact in [
            format!("ifname={inner} address=fa:16:3e:00:00:10 mtu=1450 operstate=UP"),
            "local=192.0.2.10 prefixlen=24".to_owned(),
            format!("dst=default gateway=192.0.2.1 dev={inner}"),
            format!("dst=203.0.113.0/24 gateway=192.0.2.254 dev={inner}"),
        ] {
            assert!(fresh_plain.contains(&fact), "{fact} is not in {fresh_plain:#?}");
        }
        assert!(sh("ip netns list").contains("qlbaas-web"));
        assert_eq!(sh("findmnt --noheadings --output PROPAGATION /run/netns").trim(), "shared");
        assert_eq!(sh(&format!("cat /sys/class/net/{outer}/mtu; ip -o address show {outer}")), "1500\n");
        assert_eq!(namespace().sh("cat /proc/sys/net/ipv4/ip_forward"), "0\n", "the host's setting was inherited");
        let mut connection = host.client.connect("192.0.2.10:80").unwrap();

        agent.apply("web", &full);
        for vip in ["192.0.2.10:80", "192.0.2.11:80", "[2001:db8::10]:80"] {
            assert_eq!(host.client.members_answering(vip, 1), ["a"]);
        }
        assert_eq!(connection.get("/", &[]).unwrap().member(), "a");
        let grown = settled_snapshot();

        for detour in [
            full.replace("192.0.2.1\n", "192.0.2.2\n").replace("1450", "1400").replace(":00:10", ":00:99"),
            full.replace("192.0.2.10", "192.0.2.12").replace("/64", "/80").replace("203.0.113.0", "203.0.114.0"),
            full.replace("br-lb", "br-swap").replace("br-app", "br-lb").replace("br-swap", "br-app"),
            format!("vip_address: '2001:db8::10'\nvip_network: {{bridge: br-lb, cidr: '2001:db8::/64'}}{web}"),
            full.clone(),
        ] {
            agent.apply("web", &detour);
        }
        assert_eq!(settled_snapshot(), grown);
        agent.apply("web", &plain);
        assert_eq!(settled_snapshot(), fresh_plain);

        agent.remove("web");
        assert_eq!(sh("ls /sys/class/net"), devices_before);
        assert!(!sh("ls /run/netns; cat /proc/self/mounts").contains("qlbaas"));
        agent.apply("web", &full);
        assert_eq!(settled_snapshot(), grown);
    });
}

#[test]
fn members_are_reached_on_their_own_network_and_replies_leave_by_the_vips_port() {
    isolated(|host| {
        add_bridge("br-app");
        sh("ip address add 198.51.100.1/24 dev br-app; echo 1 > /proc/sys/net/ipv4/ip_forward");
        let app = Machine::new("app", "br-app", &["198.51.100.21/24"]);
        let _members = [Member::http(&app, "a", "198.51.100.21:8000"), Member::udp(&app, "b", "198.51.100.21:53")];
        // As under Neutron's port security, a reply that takes the short way from the member port is lost.
        let neighbour = Machine::new("neighbour", "br-app", &["198.51.100.99/24"]);
        neighbour.sh("ip route add default via 198.51.100.1
             nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }'
             nft add rule ip t c ether saddr fa:16:3e:00:00:02 drop");

        let agent = Agent::start("");
        let services = "
listeners:
  - {protocol: HTTP, protocol_port: 80, default_pool: web}
  - {protocol: UDP, protocol_port: 53, default_pool: dns}
pools:
  - {name: web, protocol: HTTP, lb_algorithm: ROUND_ROBIN, members: [{address: 198.51.100.21, protocol_port: 8000}]}
  - {name: dns, protocol: UDP, lb_algorithm: ROUND_ROBIN, members: [{address: 198.51.100.21, protocol_port: 53}]}
";
        agent.apply("web", &format!("{ROUTED}{MORE_VIPS}{MEMBER_NETWORK}{services}"));

        for (client, vip) in [(&host.client, "192.0.2.10"), (&neighbour, "192.0.2.10"), (&neighbour, "192.0.2.11")] {
            let reply = client.get(&format!("{vip}:80"), "/");
            assert!(reply.head.header("x-peer").unwrap().starts_with("198.51.100.2:"), "{reply:?}");
            let flow = client.udp_flow(&format!("{vip}:53"));
            assert_eq!(eventually("an answer over UDP", || flow.ask()), "b");
        }
    });
}

#[test]
fn drift_is_repaired() {
    isolated(|host| {
        add_bridge("br-app");
        let _member = host.http_member("a", "192.0.2.21:8000");
        let agent = Agent::start("");
        agent.apply("web", &format!("{ROUTED}{MORE_VIPS}{MEMBER_NETWORK}{}", web("192.0.2.21")));
        let (outer, intact, haproxy) = (tap_on("br-lb"), settled_snapshot(), haproxy_pids("web"));
        let inner = outer.replace("tap", "ns-");

        for damage in [
            format!("ip -n qlbaas-web address flush dev {inner}"),
            format!("ip -n qlbaas-web address add 192.0.2.77/24 dev {inner}"),
            "ip -n qlbaas-web route del default".to_owned(),
            format!("ip -n qlbaas-web route add 10.0.0.0/8 dev {inner}"),
            "ip -n qlbaas-web route del 198.51.100.0/24".to_owned(),
            "ip -n qlbaas-web -6 route replace default via 2001:db8::2".to_owned(),
            "ip -n qlbaas-web rule del from 192.0.2.10".to_owned(),
            format!("ip -n qlbaas-web link set {inner} down mtu 1300 address 02:00:00:00:00:01"),
            format!("ip link set {outer} nomaster"),
            format!("ip link del {outer}"),
            "ip netns del qlbaas-web".to_owned(),
        ] {
            // Paused, the agent cannot mend half of the damage while `ip` is still doing the rest.
            agent.while_paused(|| sh(&damage));
            wait_for_eq(&format!("the network after `{damage}`"), snapshot, Ok(intact.clone()));
        }
        host.client.wait_for_member("192.0.2.10:80", "a");
        assert_eq!(haproxy_pids("web"), haproxy);

        // With no agent to hold on to it, the namespace cannot be had back, and its port is in the way of the new one.
        agent.stop();
        sh("ip netns del qlbaas-web");
        agent.launch();
        agent.wait_until_applied("web");
        wait_for_eq("the network in a new namespace", snapshot, Ok(intact));
        host.client.wait_for_member("192.0.2.10:80", "a");
    });
}

#[test]
fn the_python_agents_port_is_adopted_and_a_strangers_device_is_left_alone() {
    isolated(|_| {
        let agent = Agent::start("");
        let idle = format!("{ROUTED}listeners: []\n");
        agent.apply("web", &idle);
        let outer = tap_on("br-lb");
        let inner = outer.replace("tap", "ns-");
        let indexes = format!("cat /sys/class/net/{outer}/ifindex /sys/class/net/{outer}/iflink");

        agent.stop();
        sh(&format!(
            "ip link del {outer}; ip netns del qlbaas-web; ip netns add qlbaas-web
             ip link add {outer} master br-lb up type veth peer name {inner} netns qlbaas-web"
        ));
        namespace().sh(&format!(
            "ip link set lo up; ip link set {inner} address fa:16:3e:00:00:10 mtu 1450 up
             ip address add 192.0.2.10/24 broadcast + dev {inner}
             ip route add 203.0.113.0/24 via 192.0.2.254; ip route add default via 192.0.2.1"
        ));
        wait_for("the kernel's own address", || namespace().sh("ip address").contains("fe80::"));
        let (before, log_before) = ((settled_snapshot(), sh(&indexes)), agent.log().len());
        agent.launch();
        agent.apply("web", &format!("{idle}# The same again."));
        assert_eq!((settled_snapshot(), sh(&indexes)), before);
        assert!(!agent.log()[log_before..].contains(&inner), "the port was changed");

        agent.remove("web");
        sh(&format!("ip link add {outer} type veth peer name theirs netns client"));
        let strangers = sh(&format!("ip link show {outer}"));
        agent.expect_error("web", &idle, &format!("a device {outer} that is not ours"));
        agent.expect_error("web", &idle.replace("br-lb", "br-none"), "there is no bridge br-none");
        agent.remove("web");
        assert_eq!(sh(&format!("ip link show {outer}")), strangers);
        assert!(!sh("ls /run/netns").contains("qlbaas"));
    });
}

#[test]
fn neighbours_are_told_again_and_again_where_the_vips_are() {
    isolated(|host| {
        let mislead = || {
            host.client.sh("for vip in 192.0.2.10 192.0.2.11 2001:db8::10
                            do ip neighbour replace $vip dev eth0 lladdr 02:00:00:00:00:01 nud stale; done")
        };
        let corrected = || host.client.sh("ip neighbour").matches("fa:16:3e:00:00:10").count();
        mislead();
        let agent = Agent::start("[haproxy]\nsend_gratuitous_arp = 1000");
        agent.apply("web", &format!("{ROUTED}{MORE_VIPS}listeners: []"));
        wait_for_eq("the entries that were corrected", corrected, 3);
        mislead();
        wait_for_eq("the entries that were corrected again", corrected, 3);
    });
}
