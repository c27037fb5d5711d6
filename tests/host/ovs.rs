//! Ports on a real Open vSwitch, as `ovs-vsctl` and real traffic see them.

use std::net::UdpSocket;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::neighbours::{mtu_of, mtu_of_port, wait_for_health};
use crate::provider;
use crate::support::*;

/// A switch whose VLAN 7 is joined to the host's Linux bridge, and so to its client and its servers.
fn switch() -> OpenVswitch {
    let switch = OpenVswitch::start();
    switch.add_bridge("br-int");
    sh("ovs-vsctl add-port br-int uplink tag=7 -- set interface uplink type=internal");
    sh("ip link set uplink master br-lb up");
    switch
}

fn on_switch(members: &[&str]) -> String {
    let network = "ovs_bridge: br-int, vlan: 7, mtu: 1400, mac_address: 'fa:16:3e:00:00:10'";
    http_balancer("192.0.2.10", members).replace("bridge: br-lb", network)
}

fn our_ports() -> String {
    sh("ovs-vsctl list-ports br-int | sed /uplink/d").trim().to_owned()
}

#[track_caller]
fn wait_until_served(host: &Host) {
    host.client.wait_for_member("192.0.2.10:80", "a");
}

fn life_cycle(host: &Host, ini: &str, kind: &str, inner_prefix: &str) {
    let (mut switch, _member) = (switch(), host.http_member("a", "192.0.2.21:8000"));
    let devices_before = sh("ls /sys/class/net");
    let (agent, file) = (Agent::start(ini), on_switch(&["192.0.2.21"]));
    agent.apply("web", &file);
    let port = our_ports();
    let inner = port.replace("tap", inner_prefix);
    wait_until_served(host);
    let id = sh(&format!("ovs-vsctl get interface {port} external_ids:iface-id")).replace('"', "");
    assert!(id.starts_with(&port["tap".len()..]), "{id}");

    let describe = || {
        let script = format!(
            "ovs-vsctl get port {port} tag
             ovs-vsctl get interface {port} type external_ids:iface-status external_ids:attached-mac
             ip netns exec qlbaas-web sh -c 'cd /sys/class/net/{inner} && cat address mtu carrier'
             ip -n qlbaas-web -4 -brief address show {inner} | grep -o '192.*4'"
        );
        try_sh(&script).stdout.replace('"', "").replace('\n', " ")
    };
    let intact = format!("7 {kind} active fa:16:3e:00:00:10 fa:16:3e:00:00:10 1400 1 192.0.2.10/24 ");
    assert_eq!(describe(), intact);

    let row = || sh(&format!("ovs-vsctl get port {port} _uuid"));
    let first_row = row();
    agent.restart();
    agent.apply("web", &file.replace("vlan: 7, ", ""));
    assert!(describe().starts_with("[] "));
    agent.apply("web", &file);
    assert_eq!((describe(), row()), (intact.clone(), first_row));

    for damage in [
        format!("ovs-vsctl set port {port} tag=8 -- set interface {port} external_ids:attached-mac=none"),
        format!("ovs-vsctl del-port {port}"),
        format!("ip -n qlbaas-web link del {inner}"),
    ] {
        sh(&damage);
        wait_for_eq(&format!("the port after `{damage}`"), describe, intact.clone());
        wait_until_served(host);
    }
    switch.restart_switch();
    wait_for_eq("the port after a restart of the switch", describe, intact);
    wait_until_served(host);

    agent.remove("web");
    assert_eq!(our_ports(), "");
    wait_for_eq("the host's devices", || sh("ls /sys/class/net"), devices_before);

    sh(&format!("ovs-vsctl --no-wait add-port br-int {port}"));
    agent.expect_error("web", &file, &format!("a port {port} that is not ours"));
    agent.expect_error("web", &file.replace("br-int", "br-none"), "ovs-vsctl add-br br-none");
    agent.remove("web");
    assert_eq!(our_ports(), port);
}

#[test]
fn an_internal_port_is_plugged_repaired_and_removed() {
    isolated(|host| life_cycle(host, "", "internal", "tap"));
}

#[test]
fn a_veth_is_plugged_repaired_and_removed() {
    isolated(|host| life_cycle(host, "ovs_use_veth = true", "", "ns-"));
}

#[test]
fn a_frozen_or_dead_database_holds_up_only_what_needs_it() {
    isolated(|host| {
        let mut switch = switch();
        let _members = [host.http_member("a", "192.0.2.21:8000"), host.http_member("b", "192.0.2.22:8000")];
        // No call gives up during this test, so whatever finishes did not wait for one.
        let agent = Agent::start("[ovs]\novsdb_timeout = 600");
        agent.apply("web", &on_switch(&["192.0.2.21"]));
        wait_until_served(host);

        signal(switch.database.id().cast_signed(), Signal::SIGSTOP);
        agent.write("waiting", &on_switch(&["192.0.2.21"]).replace(".10'", ".11'").replace(":10'", ":11'"));
        wait_for("the second load balancer to be begun", || sh("ip netns").contains("qlbaas-waiting"));
        agent.apply("bridged", &http_balancer("192.0.2.12", &["192.0.2.22"]));
        assert_eq!(host.client.members_answering("192.0.2.12:80", 1), ["b"]);
        agent.remove("bridged");

        switch.stop_database();
        agent.wait_for_log("cannot use Open vSwitch's database at /run/openvswitch/db.sock");
        agent.apply("web", &on_switch(&["192.0.2.22"]));

        // The userspace datapath carries nothing until its database is back.
        switch.resume_database();
        host.client.wait_for_member("192.0.2.10:80", "b");
        agent.wait_until_applied("waiting");
        host.client.wait_for_member("192.0.2.11:80", "a");
    });
}

#[test]
fn a_dead_switch_or_a_deleted_bridge_is_an_error_until_it_is_back() {
    isolated(|host| {
        let (mut switch, _member, agent) = (switch(), host.http_member("a", "192.0.2.21:8000"), Agent::start(""));
        agent.apply("web", &on_switch(&["192.0.2.21"]));
        switch.switch.kill().unwrap();
        wait_for_health(&agent, "ERROR", Some("has no carrier; check that ovs-vswitchd runs"));
        switch.restart_switch();
        wait_for_health(&agent, "ONLINE", None);
        sh("ovs-vsctl del-br br-int");
        wait_for_health(&agent, "ERROR", Some("ovs-vsctl add-br br-int"));
        switch.add_bridge("br-int");
        wait_for_health(&agent, "ONLINE", None);
    });
}

#[test]
fn a_port_follows_the_switchs_mtu_and_never_lowers_it() {
    isolated(|_| {
        let switch = OpenVswitch::start();
        switch.add_bridge("br-int");
        sh("ip link add nic mtu 4000 up type veth peer name cable; ovs-vsctl add-port br-int nic");
        let file = |vip, more| http_balancer(vip, &[]).replace("bridge: br-lb", &format!("{more}ovs_bridge: br-int"));
        let agent = Agent::start("");
        for (ini, mtu) in [("ovs_use_veth = true", 9000), ("", 2000)] {
            agent.configure(ini);
            agent.restart();
            let before = mtu_of("br-int");
            agent.apply("web", &file("192.0.2.10", ""));
            agent.apply("small", &file("192.0.2.11", "mtu: 1400, "));
            let mtus = || [mtu_of("br-int"), mtu_of_port("web"), mtu_of_port("small")];
            assert_eq!(mtus(), [before, before, 1400]);
            sh(&format!("ip link set nic mtu {mtu}"));
            wait_for_eq("the MTUs", mtus, [mtu, mtu, 1400]);
        }
        agent.expect_error("small", &file("192.0.2.11", "mtu: 2001, "), "more than br-int carries, which is 2000");
    });
}

#[test]
fn an_address_is_probed_for_on_its_own_vlan() {
    isolated(|host| {
        let (_switch, _member) = (switch(), host.http_member("a", "192.0.2.21:8000"));
        // As a copy of the file on another host would, the holder has the port's MAC too.
        let holder = Machine::new("holder", "br-lb", &["192.0.2.10/24"]);
        holder.sh("ip link set eth0 address fa:16:3e:00:00:10");
        let in_use = "192.0.2.10 on br-int is in use by the machine with MAC fa:16:3e:00:00:10";
        let (agent, file) = (Agent::start(""), on_switch(&["192.0.2.21"]));
        agent.expect_error("web", &file, in_use);
        wait_for("nothing to be left between tries", || our_ports().is_empty() && !sh("ip netns").contains("qlbaas"));

        agent.apply("web", &file.replace("vlan: 7", "vlan: 8"));
        let port = our_ports();
        agent.expect_error("web", &file, in_use);
        assert_eq!(sh(&format!("ovs-vsctl get port {port} tag")), "8\n");
        sh("ip link del to-holder");
        agent.wait_until_applied("web");
        assert_eq!(our_ports(), port);
        wait_until_served(host);

        let more = format!("{file}additional_vips: [{{ip_address: '2001:db8::100', cidr: '2001:db8::/64'}}]");
        agent.expect_error("web", &more, "2001:db8::100 on br-int is in use");
    });
}

#[test]
fn octavias_ports_hear_nobody_until_they_are_wired_and_then_stay_wired() {
    isolated(|_| {
        let (_broker, provider, switch) = (Broker::start(Broker::ACCOUNT), Plugin::as_provider(), OpenVswitch::start());
        switch.add_bridge("br-int");
        let _agent = provider::start(
            "one",
            "interface_driver = openvswitch\n[ovs]\novsdb_connection = unix:/run/openvswitch/db.sock",
        );
        let [near, far] = [("a", 1), ("b", 2)].map(|(id, host)| {
            let snapshot = provider::snapshot(id, 1, host, json!([]), json!([]));
            let namespace = Machine::existing(&format!("qlbaas-{id}"));
            eventually("the port to be built", || {
                provider::send(&provider, &provider::last_from(&provider, "one", "heartbeat")?, &snapshot);
                try_sh(&format!("ip -n qlbaas-{id} address | grep 192.0.2.")).ok().map_err(|failed| failed.stderr)
            });
            namespace.run(|| UdpSocket::bind("0.0.0.0:9").unwrap())
        });
        let vlan = || sh("ovs-vsctl get port tapa-port tag vlan_mode trunks").replace('\n', " ");
        assert_eq!(vlan(), "4095 trunk [4095] ");
        near.set_broadcast(true).unwrap();
        far.set_nonblocking(true).unwrap();
        near.send_to(b"dead", "192.0.2.255:9").unwrap();

        // As Neutron's L2 agent does it. The switch takes a port's frames in before it looks at its database again.
        sh(
            "for port in tapa-port tapb-port; do ovs-vsctl set port $port tag=3 -- clear port $port vlan_mode trunks; done",
        );
        let mut first = [0; 4];
        eventually("a broadcast", || near.send_to(b"live", "192.0.2.255:9").and_then(|_| far.recv(&mut first)));
        assert_eq!(&first, b"live");

        sh("ovs-vsctl set interface tapa-port external_ids:attached-mac=none");
        wait_for("a repair", || sh("ovs-vsctl get interface tapa-port external_ids:attached-mac").contains("fa:16"));
        assert_eq!(vlan(), "3 [] [] ");
    });
}
