//! An instance that cannot serve gives the VIPs up, and one that returns takes nothing back.

use nix::sys::signal::Signal;

use super::*;

#[test]
fn a_host_that_is_cut_off_loses_the_vips_and_takes_nothing_back_with_no_agent_running() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        // The higher address would win a tie.
        serve(&[&b, &a], &web(&["a", "b"], json!({})));
        let status = a.agent.status(WEB);
        assert_eq!(
            status["peers"],
            json!([{"host": "b", "address": "192.0.2.12", "role": "active", "has_same_version": true}])
        );
        assert_eq!((&status["takeovers"], &b.agent.status(WEB)["takeovers"]), (&json!(0), &json!(0)));
        wait_for_holder(host, &b, &[&a]);
        a.agent.stop();
        b.agent.stop();

        b.cut("br-lb");
        wait_for_traffic(host, &a);
        let mut open = [VIP, VIP6].map(|vip| echo_connection(host, vip));
        b.heal("br-lb");
        wait_for_holder(host, &a, &[&b]);
        open.iter_mut().for_each(|connection| assert_eq!(connection.echo("still").unwrap(), "still"));

        a.agent.launch();
        b.agent.launch();
        assert_eq!(settled(WEB, &[&a, &b]), 0);
        assert_eq!(a.agent.status(WEB)["takeovers"], 1);
        let table = a.agent.cli(&["status"]).ok().unwrap();
        assert!(table.contains("TAKEOVERS  ROLE    PEERS") && table.contains("1  active  b (standby)"), "{table}");
        let tree = b.agent.cli(&["status", WEB]).ok().unwrap();
        assert!(tree.contains("Role: standby, after 0 takeovers\nPeer: a at 192.0.2.11, active\n"), "{tree}");
    });
}

#[test]
fn a_standby_that_is_cut_off_does_not_take_the_vips_when_it_returns() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        let mut open = echo_connection(host, VIP);
        b.cut("br-lb");
        b.wait_for_warning(WEB, "its host may be cut off");
        let status = a.wait_for_warning(WEB, "it has no standby; b at 192.0.2.12 does not answer");
        assert_eq!((&status["role"], &status["peers"][0]["role"]), (&json!("active"), &Value::Null));
        b.heal("br-lb");
        assert_eq!(settled(WEB, &[&a, &b]), 0);
        wait_for_holder(host, &a, &[&b]);
        assert_eq!(open.echo("still").unwrap(), "still");
    });
}

#[test]
fn connections_outlast_a_split_that_the_standby_wins() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        let mut open = [VIP, VIP6].map(|vip| echo_connection(host, vip));
        // Nothing tells it that it is cut off, as when the cut is too short.
        b.agent.stop();
        b.cut("br-lb");
        wait_for("a takeover", || b.holds(WEB, VIP));
        b.heal("br-lb");
        wait_for_holder(host, &b, &[&a]);
        open.iter_mut().for_each(|connection| assert_eq!(connection.echo("still").unwrap(), "still"));
    });
}

#[test]
fn a_standby_whose_uplink_comes_late_takes_nothing() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        let mut open = echo_connection(host, VIP);
        b.agent.remove(WEB);
        b.cut("br-lb");
        b.agent.apply(WEB, &web(&["a", "b"], json!({})));
        b.heal("br-lb");
        assert_eq!(settled(WEB, &[&a, &b]), 0);
        assert_eq!((open.echo("still").unwrap().as_str(), &a.agent.status(WEB)["takeovers"]), ("still", &json!(0)));
    });
}

#[test]
fn an_instance_that_is_heard_but_hears_nothing_leaves_the_vips_to_its_peer() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        // First the active one, and then the standby.
        for _ in 0..2 {
            a.machine.sh(&dropping("deaf", "prerouting", "iifname != \"tap*\""));
            a.agent.wait_for_log("nobody answers this instance");
            wait_for("the client to stay away from it for three announcements", || {
                let (both_hold, watch) =
                    (a.holds(WEB, VIP) && b.holds(WEB, VIP), "timeout 3 ip monitor neigh; ip neigh");
                both_hold
                    && !host
                        .client
                        .sh(&format!("set +e; {watch}"))
                        .contains(&format!("{VIP} dev eth0 lladdr fa:76:c0:00:02:0b"))
            });
            wait_for_traffic(host, &b);
            a.machine.sh("nft delete table bridge deaf");
            assert_eq!(settled(WEB, &[&a, &b]), 1);
        }
    });
}

#[test]
fn two_active_sides_are_reported_and_a_client_with_the_wrong_one_is_put_right() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        sh(&dropping("split", "forward", "ip protocol 112"));
        a.wait_for_warning(WEB, "b at 192.0.2.12 has the VIPs too");
        b.wait_for_warning(WEB, "a at 192.0.2.11 has the VIPs too");
        sh("nft delete table bridge split");
        let all = [&a, &b];
        let active = settled(WEB, &all);

        // As after a lost announcement. Left to itself, the client would trust this for an hour.
        host.client
            .sh("sysctl -qw net.ipv4.neigh.eth0.base_reachable_time=3600 net.ipv6.neigh.eth0.base_reachable_time=3600");
        for vip in [VIP, "2001:db8::10"] {
            host.client.sh(&format!("ip neighbour replace {vip} lladdr 02:00:00:00:00:99 dev eth0 nud reachable"));
        }
        wait_for("an announcement", || !host.client.sh("ip neighbour").contains("02:00:00:00:00:99"));
        wait_for_holder(host, all[active], &[all[1 - active]]);
    });
}

#[test]
fn a_link_that_is_down_costs_the_vips() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        a.machine.sh("ip link set br-lb down");
        wait_for_holder(host, &b, &[&a]);
        assert_eq!(a.wait_for_role(WEB, "fault")["operating_status"], "ERROR");
        a.machine.sh("ip link set br-lb up");
        assert_eq!(settled(WEB, &[&a, &b]), 1);

        // The agent would raise the port again.
        b.agent.stop();
        let port = b.machine.sh("ip -oneline link | grep -o 'tap[0-9a-f]*'");
        b.machine.sh(&format!("ip link set {} down", port.trim()));
        wait_for_holder(host, &a, &[&b]);
        b.agent.launch();
        assert_eq!(settled(WEB, &[&a, &b]), 0);
    });
}

#[test]
fn a_haproxy_costs_the_vips_only_if_it_stays_dead() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        // It dies in the middle of a poll.
        signal(a.inside(WEB).processes("haproxy")[0], Signal::SIGSTOP);
        wait_for("the agent to ask it", || a.inside(WEB).sh("ss -Hxl | awk '$3 > 0'").contains("haproxy_agent"));
        kill_all(&a, "haproxy");
        a.agent.wait_for_log("started haproxy again");
        assert_eq!(settled(WEB, &[&a, &b]), 0);

        a.agent.kill();
        kill_all(&a, "haproxy");
        wait_for_holder(host, &b, &[&a]);
        a.agent.configure(&format!("host = a\n{PATIENT}[agent]\ncheck_child_processes_interval = 0"));
        a.agent.launch();
        assert_eq!(settled(WEB, &[&a, &b]), 1);

        b.cut("br-lb");
        wait_for_traffic(host, &a);
        b.heal("br-lb");
        assert_eq!(settled(WEB, &[&a, &b]), 0);
        kill_all(&a, "haproxy");
        wait_for_holder(host, &b, &[&a]);
        assert_eq!(a.wait_for_role(WEB, "fault")["operating_status"], "ERROR");
        b.wait_for_warning(WEB, "it has no standby");
    });
}

#[test]
fn a_haproxy_that_hangs_costs_the_vips() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes("[haproxy]\nanswer_timeout = 3"));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        signal(a.inside(WEB).processes("haproxy")[0], Signal::SIGSTOP);
        wait_for_holder(host, &b, &[&a]);
        assert_eq!(settled(WEB, &[&a, &b]), 1);
    });
}

#[test]
fn the_vips_go_from_a_side_whose_keepalived_is_killed_or_stopped() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        kill_all(&a, "keepalived");
        wait_for_holder(host, &b, &[&a]);
        assert_eq!(settled(WEB, &[&a, &b]), 1);

        signal(b.inside(WEB).processes("keepalived")[1], Signal::SIGSTOP);
        wait_for_holder(host, &a, &[&b]);
        assert_eq!(settled(WEB, &[&a, &b]), 0);

        // With no agent, either process sees to it.
        a.agent.stop();
        signal(a.inside(WEB).processes("keepalived")[0], Signal::SIGKILL);
        wait_for_holder(host, &b, &[&a]);
        a.agent.launch();
        assert_eq!(settled(WEB, &[&a, &b]), 1);
        b.agent.stop();
        let [parent, child] = b.inside(WEB).processes("keepalived")[..] else { panic!("keepalived is two processes") };
        signal(parent, Signal::SIGSTOP);
        signal(child, Signal::SIGKILL);
        wait_for("a takeover", || a.holds(WEB, VIP));
        signal(parent, Signal::SIGCONT);
        wait_for_holder(host, &a, &[&b]);
        b.agent.launch();
        assert_eq!(settled(WEB, &[&a, &b]), 0);
    });
}

#[test]
fn an_instance_that_reaches_no_member_hands_over_only_to_a_peer_that_does() {
    isolated(|host| {
        add_bridge("br-app");
        let servers = Machine::new("app", "br-app", &["198.51.100.21/24"]);
        let (member, [a, b]) = (Member::http(&servers, "m", "198.51.100.21:8000"), nodes(""));
        [&a, &b].iter().for_each(|node| node.join("br-app"));
        let file = |more| {
            let fields = json!({
                "instances": instances(&["a", "b"], &["198.51.100."]),
                "member_networks": [{"bridge": "br-app", "cidr": "198.51.100.0/24"}],
                "listeners": [listener("HTTP", 80, "web", json!({"timeout_member_connect": 200}))],
                "pools": [pool("web", "HTTP", &["198.51.100.21:8000"], more)],
            });
            web(&[], fields)
        };
        serve(&[&a, &b], &file(json!({"healthmonitor": monitor("HTTP", json!({"timeout": 2}))})));
        wait_for_holder(host, &a, &[&b]);

        member.set_healthy(false);
        [&a, &b].iter().for_each(|node| node.agent.wait_for_members_down(WEB, &[""]));
        member.set_healthy(true);
        [&a, &b].iter().for_each(|node| node.agent.wait_for_members_down(WEB, &[]));
        assert_eq!((settled(WEB, &[&a, &b]), &b.agent.status(WEB)["takeovers"]), (0, &json!(0)));

        a.cut("br-app");
        wait_for_holder(host, &b, &[&a]);
        b.wait_for_warning(WEB, "a at 192.0.2.11 reaches no member");
        a.heal("br-app");
        assert_eq!(settled(WEB, &[&a, &b]), 1);

        // Without a monitor, requests that fail are the sign.
        [&a, &b].iter().for_each(|node| drop(node.agent.apply(WEB, &file(json!({})))));
        b.cut("br-app");
        wait_for_traffic(host, &a);
    });
}

#[test]
fn agents_that_restart_adopt_everything_and_move_nothing() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        let processes = || [&a, &b].map(|node| ["keepalived", "haproxy"].map(|name| node.inside(WEB).processes(name)));
        let (before, load) = (processes(), Load::start(&host.client, "http://192.0.2.10/", false));
        for node in [&a, &b] {
            node.agent.restart();
            assert_eq!(settled(WEB, &[&a, &b]), 0);
            node.agent.kill();
            node.agent.launch();
            assert_eq!(settled(WEB, &[&a, &b]), 0);
        }
        load.assert_no_failure();
        assert_eq!((processes(), &b.agent.status(WEB)["takeovers"]), (before, &json!(0)));

        // The keepalived of a state directory that was lost is replaced, and not doubled.
        b.agent.stop();
        std::fs::remove_dir_all(&b.agent.state).unwrap();
        b.agent.launch();
        assert_eq!(settled(WEB, &[&a, &b]), 0);
        assert_eq!(b.inside(WEB).processes("keepalived").len(), 2);
    });
}

#[test]
fn what_is_deleted_from_an_instance_is_put_back() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        let all = [&a, &b];
        let state = |node: &Node| {
            node.inside(WEB)
                .sh("nft --stateless list ruleset | grep comment | sed s/comment.*// | sort; ip route show table local proto static")
        };
        for script in [
            "nft flush ruleset",
            "ip link delete lifeline",
            "ip route flush table local proto static",
            "ip link delete $(ip -oneline link | grep -o 'ns-[0-9a-f]*')",
        ] {
            let active = all[settled(WEB, &all)];
            let before = state(active);
            active.inside(WEB).sh(script);
            wait_for_eq(script, || state(active), before);
            let active = settled(WEB, &all);
            wait_for_holder(host, all[active], &[all[1 - active]]);
        }
        for node in all {
            wait_for("haproxy to hold the new lifeline", || {
                let holds = |pid: &i32| {
                    std::fs::read_to_string(format!("/proc/{pid}/fdinfo/3")).is_ok_and(|it| it.contains("lifeline"))
                };
                node.inside(WEB).processes("haproxy").iter().all(holds)
            });
        }
    });
}
