//! What moves with the VIPs, what instances share, and who else can take part.

use std::collections::BTreeSet;

use super::*;

on_each_haproxy!(sticky_clients_keep_their_members_and_hashes_agree_across_a_takeover);

fn sticky_clients_keep_their_members_and_hashes_agree_across_a_takeover(host: &Host, haproxy: &str) {
    let addresses = ["192.0.2.21:8000", "192.0.2.22:8000", "192.0.2.23:8000"];
    let _members = addresses.map(|address| (host.http_member(address, address), host.udp_member(address, address)));
    let sticky = json!({"session_persistence": {"type": "SOURCE_IP"}});
    let file = |hosts: &[&str], timeout: u32| {
        let fields = json!({
            "listeners": [
                listener("HTTP", 80, "sticky", json!({"timeout_client_data": timeout})),
                listener("HTTP", 81, "hashed", json!({})),
                listener("UDP", 53, "udp", json!({})),
            ],
            "pools": [
                pool("sticky", "HTTP", &addresses, sticky.clone()),
                pool("hashed", "HTTP", &addresses, json!({"lb_algorithm": "SOURCE_IP"})),
                pool("udp", "UDP", &addresses, sticky.clone()),
            ],
        });
        web(hosts, fields)
    };
    let clients: Vec<_> = (101..113).map(|part| format!("192.0.2.{part}")).collect();
    clients.iter().for_each(|client| host.client.add_address(&format!("{client}/24")));
    let over_http = |client: &String, port: u16| {
        let head = host.client.sh(&format!("curl -sS --interface {client} -o /dev/null -D - http://{VIP}:{port}/"));
        Head(head).header("x-member").unwrap().to_owned()
    };
    let over_udp = |client: &String| {
        let socket = host.client.run(|| std::net::UdpSocket::bind((&**client, 0))).unwrap();
        socket.connect(vip(53)).unwrap();
        socket.set_read_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
        let flow = Flow(socket);
        eventually("an answer", || flow.ask())
    };
    let members_of = |client: &String| [over_http(client, 80), over_http(client, 81), over_udp(client)];

    // Some clients come while it is lone, some before a reload, and some after.
    let [a, b] = nodes(haproxy);
    a.agent.apply(WEB, &file(&[], 50_000));
    let early: Vec<_> = clients[..4].iter().map(|client| over_http(client, 80)).collect();
    serve(&[&a, &b], &file(&["a", "b"], 50_000));
    let mut before: Vec<_> = clients[4..8].iter().map(members_of).collect();
    serve(&[&a, &b], &file(&["a", "b"], 60_000));
    before.extend(clients[8..].iter().map(members_of));
    assert!((0..3).all(|kind| before.iter().map(|members| &members[kind]).collect::<BTreeSet<_>>().len() > 1));
    let entries = || b.agent.ask_haproxy(WEB, "show table sticky").matches(" key=").count();
    wait_for_eq("the standby's sticky clients", entries, clients.len());

    a.cut("br-lb");
    wait_for("a takeover", || b.holds(WEB, VIP));
    // In the same order, a round robin would give the same members.
    assert!(clients[4..].iter().rev().map(members_of).eq(before.into_iter().rev()));
    assert!(clients[..4].iter().rev().map(|client| over_http(client, 80)).eq(early.into_iter().rev()));
}

#[test]
fn vips_of_both_families_move_with_their_routes_member_networks_and_udp() {
    isolated(|host| {
        add_bridge("br-app");
        add_bridge("br-far");
        let app = Machine::new("app", "br-app", &["198.51.100.21/24", "2001:db8:1::21/64"]);
        let far = Machine::new("far", "br-far", &["203.0.113.2/24", "2001:db8:2::2/64"]);
        sh("ip address add 203.0.113.1/24 dev br-far; ip address add 2001:db8:2::1/64 dev br-far nodad
            sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1");
        far.sh("ip route add default via 203.0.113.1; ip route add default via 2001:db8:2::1");
        let _members = [
            Member::http(&app, "web", "198.51.100.21:8000"),
            Member::udp(&app, "four", "198.51.100.21:53"),
            Member::udp(&app, "six", "[2001:db8:1::21]:53"),
        ];
        let [a, b] = nodes("");
        [&a, &b].iter().for_each(|node| node.join("br-app"));
        let fields = json!({
            "vip_network": {"bridge": "br-lb", "cidr": "192.0.2.0/24", "gateway_ip": "192.0.2.1"},
            "additional_vips": [{"ip_address": "2001:db8::10", "cidr": "2001:db8::/64", "gateway_ip": "2001:db8::1"}],
            "member_networks": [{"bridge": "br-app", "cidr": "198.51.100.0/24"}, {"bridge": "br-app", "cidr": "2001:db8:1::/64"}],
            "instances": instances(&["a", "b"], &["198.51.100.", "2001:db8:1::"]),
            "listeners": [listener("HTTP", 80, "web", json!({})), listener("UDP", 53, "dns", json!({}))],
            "pools": [
                pool("web", "HTTP", &["198.51.100.21:8000"], json!({})),
                pool("dns", "UDP", &["198.51.100.21:53", "[2001:db8:1::21]:53"], json!({})),
            ],
        });
        serve(&[&a, &b], &web(&[], fields));
        let flows = [&host.client, &far].map(|client| [VIP, VIP6].map(|vip| client.udp_flow(&format!("{vip}:53"))));
        for (active, source) in [(&a, "198.51.100.11:"), (&b, "198.51.100.12:")] {
            wait_for("both VIPs", || active.holds(WEB, VIP) && active.holds(WEB, "2001:db8::10"));
            for (client, [four, six]) in [&host.client, &far].into_iter().zip(&flows) {
                wait_for_eq(
                    "the UDP members",
                    || [four, six].map(|flow| flow.ask().unwrap_or_default()),
                    ["four", "six"],
                );
                for vip in [VIP, VIP6] {
                    assert!(client.get(&format!("{vip}:80"), "/").head.header("x-peer").unwrap().starts_with(source));
                }
            }
            active.cut("br-lb");
        }
    });
}

#[test]
fn a_pair_may_have_only_ipv6_and_only_udp() {
    isolated(|host| {
        let (_member, [a, b]) = (host.udp_member("six", "[2001:db8::21]:53"), nodes(""));
        let file = json!({
            "vip_address": "2001:db8::10",
            "vip_network": {"bridge": "br-lb", "cidr": "2001:db8::/64"},
            "instances": [{"host": "a", "address": "2001:db8::11"}, {"host": "b", "address": "2001:db8::12"}],
            "listeners": [listener("UDP", 53, "dns", json!({}))],
            "pools": [pool("dns", "UDP", &["[2001:db8::21]:53"], json!({}))],
        });
        serve(&[&a, &b], &file.to_string());
        let flow = host.client.udp_flow("[2001:db8::10]:53");
        assert_eq!(eventually("an answer", || flow.ask()), "six");
        a.agent.cli(&["drain"]).ok().unwrap();
        a.cut("br-lb");
        assert_eq!(eventually("an answer", || flow.ask()), "six");
    });
}

#[test]
fn only_peers_take_part_and_other_vrrp_on_the_network_goes_on_beside_them() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        let other = json!([{"host": "a", "address": "192.0.2.41"}, {"host": "b", "address": "192.0.2.42"}]);
        let other = web(&[], json!({"vip_address": "192.0.2.40", "additional_vips": [], "instances": other}));
        [&b, &a].iter().for_each(|node| drop(node.agent.apply("other", &other)));

        // An operator's own router with the same id, and a machine that has been given the instances for peers by mistake.
        let router = Machine::new("router", "br-lb", &["192.0.2.50/24"]);
        let stray = Machine::new("stray", "br-lb", &["192.0.2.51/24"]);
        let unicast = "unicast_src_ip 192.0.2.51\nunicast_peer {\n192.0.2.11\n192.0.2.12\n}";
        for (name, machine, how, vip) in
            [("router", &router, "", "192.0.2.52"), ("stray", &stray, unicast, "127.0.0.112 dev lo")]
        {
            let config = format!(
                "vrrp_instance it {{\nversion 3\ninterface eth0\nvirtual_router_id 76\npriority 254\nadvert_int 0.1\n{how}\n\
                 virtual_ipaddress {{\n{vip}\n}}\n}}\n"
            );
            std::fs::write(format!("{SCRATCH}/{name}.conf"), config).unwrap();
            machine.sh(&format!(
                "cd {SCRATCH}; keepalived -PG -f $PWD/{name}.conf -p $PWD/{name}.pid -r $PWD/{name}.child"
            ));
            wait_for("its address", || machine.sh("ip address").contains(vip.split(' ').next().unwrap()));
        }
        assert_eq!(stray.try_sh("curl --connect-timeout 1 192.0.2.11:1023").code, Some(28));
        assert_eq!(
            stray.try_sh("curl --connect-timeout 30 192.0.2.11:80").code,
            Some(7),
            "listeners are at the VIPs alone"
        );
        assert_eq!((settled(WEB, &[&a, &b]), settled("other", &[&a, &b])), (0, 1));

        a.cut("br-lb");
        wait_for_traffic(host, &b);
        assert!(router.sh("ip address").contains("192.0.2.52"));
        assert_eq!(b.agent.status("other")["takeovers"], 0);
    });
}

#[test]
fn an_instance_is_spared_the_announcements_of_others_unless_they_are_its_members() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        let front = |member: &str| {
            let pools = [pool("web", "HTTP", &[member], json!({}))];
            let own = json!([{"host": "b", "address": "192.0.2.41"}, {"host": "c", "address": "192.0.2.42"}]);
            let listeners = [listener("HTTP", 80, "web", json!({}))];
            balancer(
                json!({"vip_address": "192.0.2.40", "additional_vips": [], "instances": own, "listeners": listeners, "pools": pools}),
            )
        };
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        b.agent.apply("front", &front("192.0.2.21:8000"));
        let dropped = || {
            let filters = b.machine.sh("tc -json -statistics qdisc show");
            let filters: Vec<Value> = serde_json::from_str(&filters).unwrap();
            filters.iter().filter(|it| it["kind"] == "clsact").map(|it| it["drops"].as_u64().unwrap()).min()
        };
        wait_for("both of b's instances to be spared some", || dropped() > Some(0));

        b.agent.apply("front", &front("192.0.2.10:80"));
        assert_eq!(host.client.get("192.0.2.40:80", "/").member(), "m");
        b.inside("front").sh("for n in /proc/sys/net/ipv4/neigh/ns-*; do echo 3600 >$n/base_reachable_time; done");
        a.cut("br-lb");
        wait_for("its member's new MAC", || {
            b.inside("front").sh("ip neighbour show 192.0.2.10").contains("fa:76:c0:00:02:0c")
        });
        assert_eq!(host.client.get("192.0.2.40:80", "/").member(), "m");
    });
}
