//! `drain`, and the connections that are open when the VIPs move.

use super::*;

#[test]
fn drain_hands_over_with_no_failed_request_and_open_connections_go_on() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        let on_standby = b.agent.cli(&["wait", WEB, "192.0.2.21"]);
        assert!(on_standby.code == Some(1) && on_standby.stderr.contains("does not have the VIPs"), "{on_standby:?}");
        let mut open = Vec::new();
        let loads = [("192.0.2.10", false), ("192.0.2.10", true), (VIP6, false)];
        let loads = loads.map(|(vip, keeps_alive)| Load::start(&host.client, &format!("http://{vip}/"), keeps_alive));
        for (from, to) in [(&a, &b), (&b, &a), (&a, &b)] {
            open.extend([VIP, VIP6].map(|vip| echo_connection(host, vip)));
            let said = from.agent.cli(&["drain", "--timeout", "3"]).ok().unwrap();
            assert!(said.contains("open connections will go on") && said.contains("Peers have every VIP"), "{said}");
            assert!(to.holds(WEB, VIP) && to.holds(WEB, "2001:db8::10") && !from.holds(WEB, VIP));
            open.iter_mut().for_each(|connection| assert_eq!(connection.echo("still").unwrap(), "still"));
            from.agent.cli(&["drain", "--cancel"]).ok().unwrap();
            assert_eq!(settled(WEB, &[to, from]), 0);
        }
        // Clients that keep their connections alive have left too.
        drop(open);
        let said = a.agent.cli(&["drain"]).ok().unwrap();
        assert!(!said.contains("will go on"), "{said}");
        assert_eq!(a.agent.status(WEB)["stats"]["active_connections"], 0);
        wait_for("b to stop passing segments on", || {
            !b.inside(WEB).sh("nft list set inet lbaas_peers former_holder").contains("elements")
        });
        loads.into_iter().for_each(Load::assert_no_failure);
    });
}

const LOST_POOL: &str = "b at 192.0.2.12 has a pool in which it reaches no member";

/// Serves a second pool, with these fields, whose member the second node then cannot reach.
fn serve_with_a_pool_walled_off(host: &Host, nodes: &[&Node], more: Value) -> Member {
    let member = host.tcp_member("m", "192.0.2.22:7");
    let pools = [pool("web", "HTTP", &["192.0.2.21:8000"], json!({})), pool("echo", "TCP", &["192.0.2.22:7"], more)];
    serve(nodes, &web(&Vec::from_iter(nodes.iter().map(|node| node.name)), json!({"pools": pools})));
    nodes[1].machine.sh(&dropping("wall", "forward", "ip daddr 192.0.2.22"));
    member
}

#[test]
fn a_drain_waits_for_a_standby_that_cannot_reach_a_pool_with_no_monitor() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        let _member = serve_with_a_pool_walled_off(host, &[&a, &b], json!({}));
        assert!(a.agent.cli(&["drain", "--timeout", "1"]).ok().is_err());
        a.wait_for_warning(WEB, LOST_POOL);
        assert!(a.agent.cli(&["drain", "--timeout", "7"]).ok().is_err());
        assert_eq!(b.agent.status(WEB)["takeovers"], 0);
        b.machine.sh("nft delete table bridge wall");
        wait_for_holder(host, &b, &[&a]);
        echo_connection(host, VIP);
    });
}

#[test]
fn of_three_instances_the_one_that_reaches_every_pool_gets_the_vips() {
    isolated(|host| {
        let (_members, [a, b, c]) = (members(host), nodes(""));
        let checked = json!({"healthmonitor": monitor("TCP", json!({}))});
        let _member = serve_with_a_pool_walled_off(host, &[&a, &b, &c], checked);
        a.wait_for_warning(WEB, LOST_POOL);
        a.agent.cli(&["drain"]).ok().unwrap();
        assert!(c.holds(WEB, VIP));
        assert_eq!(b.agent.status(WEB)["takeovers"], 0);
        echo_connection(host, VIP);
    });
}

#[test]
fn a_pair_on_open_vswitch_hands_over_and_takes_over() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        [&a, &b].iter().for_each(|node| node.start_switch());
        let network = json!({"ovs_bridge": "br-int", "vlan": 7, "cidr": "192.0.2.0/24"});
        serve(&[&a, &b], &web(&["a", "b"], json!({"vip_network": network})));
        let mut open = [VIP, VIP6].map(|vip| echo_connection(host, vip));
        a.agent.cli(&["drain", "--timeout", "3"]).ok().unwrap();
        wait_for_holder(host, &b, &[&a]);
        open.iter_mut().for_each(|connection| assert_eq!(connection.echo("still").unwrap(), "still"));
        a.agent.cli(&["drain", "--cancel"]).ok().unwrap();
        assert_eq!(settled(WEB, &[&a, &b]), 1);

        b.cut("br-lb");
        wait_for_traffic(host, &a);
        b.wait_for_warning(WEB, "its host may be cut off");
        b.heal("br-lb");
        assert_eq!(settled(WEB, &[&a, &b]), 0);
    });
}

#[test]
fn a_draining_host_serves_while_no_peer_can_and_says_what_it_cannot_hand_over() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        let file = web(&["a", "b"], json!({}));
        a.agent.apply(WEB, &file);
        a.agent.apply("lone", &http_balancer("192.0.2.9", &["192.0.2.21"]));
        assert_eq!((&a.agent.status("lone")["role"], &a.agent.status("lone")["peers"]), (&json!("active"), &json!([])));
        assert_eq!(a.inside("lone").processes("keepalived"), [0; 0]);
        let refusal = a.agent.cli(&["drain", "--timeout", "1"]).ok().unwrap_err().stderr;
        assert!(refusal.contains("no peer is known to serve web"), "{refusal}");
        wait_for_holder(host, &a, &[]);

        a.agent.restart();
        b.agent.apply(WEB, &file);
        wait_for_holder(host, &b, &[&a]);
        let refusal = a.agent.cli(&["drain"]).ok().unwrap_err().stderr;
        assert!(refusal.contains("this host still serves lone"), "{refusal}");

        b.cut("br-lb");
        wait_for_traffic(host, &a);
        b.heal("br-lb");
        wait_for_holder(host, &b, &[&a]);
    });
}

#[test]
fn of_three_instances_the_one_that_is_not_draining_gets_the_vips() {
    isolated(|host| {
        let (_members, [a, b, c]) = (members(host), nodes(""));
        serve(&[&a, &b, &c], &web(&["a", "b", "c"], json!({})));
        let (mut open, load) = (echo_connection(host, VIP), Load::start(&host.client, "http://192.0.2.10/", false));
        b.agent.cli(&["drain"]).ok().unwrap();
        wait_for_eq("b's priority", || b.priority(WEB), Some(74));
        a.agent.cli(&["drain", "--timeout", "2"]).ok().unwrap();
        assert_eq!(settled(WEB, &[&a, &b, &c]), 2);
        assert_eq!(open.echo("still").unwrap(), "still");
        load.assert_no_failure();

        open = echo_connection(host, VIP);
        c.cut("br-lb");
        wait_for("one of the others to take over", || a.holds(WEB, VIP) != b.holds(WEB, VIP));
        host.client.wait_for_member(&vip(80), "m");
        // Its host is gone, so its client is told at once.
        assert_eq!(open.echo("gone").unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    });
}
