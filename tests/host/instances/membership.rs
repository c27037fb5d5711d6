//! `instances` that are added, changed and removed, one host at a time.

use super::*;

#[test]
fn a_serving_file_gains_instances_and_loses_them_again() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        let (lone, pair) = (web(&[], json!({})), web(&["a", "b"], json!({})));
        a.agent.apply(WEB, &lone);
        let state = || {
            a.inside(WEB)
                .sh("ip -oneline address | cut -d' ' -f2-7 | sort; ip route show table all | sort; nft list ruleset")
        };
        let (fresh, mut open) = (state(), [VIP, VIP6].map(|vip| echo_connection(host, vip)));
        let load = Load::start(&host.client, "http://192.0.2.10/", false);

        // The newcomer gets the file first, and must leave the VIP alone.
        b.agent.expect_error(WEB, &pair, "192.0.2.10 on br-lb is in use by the machine with MAC");
        assert!(b.agent.status(WEB)["role"] == "fault" && !b.holds(WEB, VIP));
        let draft = format!("{SCRATCH}/web.yaml");
        std::fs::write(&draft, &pair).unwrap();
        let plan = a.agent.cli(&["plan", &draft]).ok().unwrap();
        assert!(plan.contains("add the peer b at 192.0.2.12"), "{plan}");
        a.agent.apply(WEB, &pair);
        assert_eq!(settled(WEB, &[&a, &b]), 0);

        a.agent.apply(WEB, &lone);
        a.wait_for_warning(WEB, "b at 192.0.2.12 has another version of the file, and stays a peer");
        b.wait_for_warning(WEB, "a at 192.0.2.11 has another version of the file");
        assert!(!b.holds(WEB, VIP));
        b.agent.remove(WEB);
        a.agent
            .wait_for_status(WEB, "to be lone", |status| status["peers"] == json!([]) && status["warning"].is_null());
        open.iter_mut().for_each(|connection| assert_eq!(connection.echo("still").unwrap(), "still"));
        load.assert_no_failure();

        drop(open);
        wait_for_eq("the state of a fresh build", state, fresh);
        assert_eq!(sh("pgrep --runstates R,S,D,T keepalived || ls /run/lbaas-agent"), "");
    });
}

#[test]
fn instances_move_to_other_hosts_while_they_serve() {
    isolated(|host| {
        let (_members, [a, b, c]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));

        // A misspelt name stops nothing.
        for node in [&a, &b] {
            assert!(node.agent.refuse(WEB, &web(&["x", "y"], json!({}))).contains("is not among x, y"));
        }
        wait_for_holder(host, &a, &[&b]);

        let moved = web(&["b", "c"], json!({}));
        b.agent.apply(WEB, &moved);
        c.agent.expect_error(WEB, &moved, "which sends this instance no VRRP");
        wait_for_holder(host, &a, &[&b, &c]);
        a.agent.write(WEB, &moved);
        wait_for_holder(host, &b, &[&a, &c]);
        assert_eq!(settled(WEB, &[&b, &c]), 0);
        let is_gone =
            |status: &Value| status["vip_address"].is_null() && status["error"].to_string().contains("this host, a,");
        a.agent.wait_for_status(WEB, "to have left", is_gone);
    });
}

fn renumbered() -> String {
    let instances = json!([{"host": "a", "address": "192.0.2.31"}, {"host": "b", "address": "192.0.2.32"}]);
    web(&[], json!({"instances": instances}))
}

#[test]
fn a_host_that_changes_its_address_right_after_it_was_handed_the_vips_keeps_them() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        a.agent.write(WEB, &renumbered());
        a.agent.wait_for_log("a peer took the VIPs");
        b.agent.apply(WEB, &renumbered());
        b.agent.wait_for_log("keeps the VIPs, which no peer took");
        assert_eq!((settled(WEB, &[&a, &b]), &b.agent.status(WEB)["takeovers"]), (1, &json!(1)));
        wait_for_holder(host, &b, &[&a]);
    });
}

#[test]
fn an_active_host_keeps_the_vips_when_its_standby_has_only_just_changed_its_address_too() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&b, &a], &web(&["a", "b"], json!({})));
        let mut open = echo_connection(host, VIP);
        a.agent.expect_error(WEB, &renumbered(), "which sends this instance no VRRP");
        // The announcements from its new MAC, until its keepalived is heard.
        sh("nft 'add table bridge w; add chain bridge w c { type filter hook prerouting priority 0; };
            add set bridge w heard { type ether_addr; flags dynamic; };
            add rule bridge w c ip protocol 112 add @heard { ether saddr };
            add rule bridge w c ether saddr fa:76:c0:00:02:20 ether saddr != @heard arp saddr ip 192.0.2.10 counter'");
        b.agent.apply(WEB, &renumbered());
        let announcements = sh("nft list chain bridge w c | grep -o 'packets [0-9]*' | cut -d' ' -f2");
        assert!(announcements.trim().parse::<u32>().unwrap() > 2, "{announcements}");
        b.agent.wait_for_log("keeps the VIPs, which no peer took");
        assert_eq!((settled(WEB, &[&a, &b]), &a.agent.status(WEB)["takeovers"]), (1, &json!(0)));
        wait_for_holder(host, &b, &[&a]);
        assert_eq!(open.echo("still").unwrap(), "still");
    });
}

#[test]
fn traffic_goes_on_while_hosts_have_different_versions() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        let load = Load::start(&host.client, "http://192.0.2.10/", false);
        for (first, second, extra) in [(&a, &b, "192.0.2.8"), (&b, &a, "192.0.2.9")] {
            let file = web(&["a", "b"], json!({"additional_vips": [{"ip_address": extra}]}));
            first.agent.apply(WEB, &file);
            for node in [&a, &b] {
                let status = node.wait_for_warning(WEB, "has another version of the file");
                assert_eq!(status["peers"][0]["has_same_version"], false);
            }
            second.agent.apply(WEB, &file);
            assert_eq!(host.client.get(&format!("{extra}:80"), "/").member(), "m");
            assert_eq!(settled(WEB, &[&a, &b]), 0);
        }
        load.assert_no_failure();
        assert!(!a.holds(WEB, "192.0.2.8") && !a.holds(WEB, "2001:db8::10"));
        assert_eq!(b.agent.status(WEB)["takeovers"], 0);
    });
}

#[test]
fn a_standby_refuses_a_vip_that_a_stranger_has_and_a_drain_spares_another_version() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        let _stranger = Machine::new("stranger", "br-lb", &["192.0.2.40/24"]);
        let with = |extra| web(&["a", "b"], json!({"additional_vips": [{"ip_address": extra}]}));
        b.agent.expect_error(WEB, &with("192.0.2.40"), "192.0.2.40 on br-lb is in use by the machine with MAC");

        a.agent.apply(WEB, &with("192.0.2.41"));
        assert!(a.agent.cli(&["drain", "--timeout", "7"]).ok().is_err());
        assert_eq!(host.client.get("192.0.2.41:80", "/").member(), "m");
        b.agent.apply(WEB, &with("192.0.2.41"));
        wait_for("the handover", || b.holds(WEB, "192.0.2.41"));
    });
}

#[test]
fn an_instance_that_was_dropped_while_it_was_cut_off_yields_when_it_returns() {
    isolated(|host| {
        let (_members, [a, b]) = (members(host), nodes(""));
        serve(&[&a, &b], &web(&["a", "b"], json!({})));
        a.cut("br-lb");
        a.wait_for_warning(WEB, "its host may be cut off");
        b.agent.apply(WEB, &web(&["b"], json!({})));
        b.agent.wait_for_status(WEB, "to be lone", |status| status["peers"] == json!([]));
        a.heal("br-lb");
        a.agent.wait_for_status(WEB, "to yield", |status| {
            status["error"].to_string().contains("sends this instance no VRRP")
        });
        wait_for_holder(host, &b, &[&a]);
    });
}

#[test]
fn without_keepalived_a_lone_load_balancer_serves_on_and_doctor_says_what_is_missing() {
    isolated(|host| {
        let (_members, agent) = (members(host), Agent::start("host = a\n[keepalived]\nbinary = /missing/keepalived"));
        let doctor = || {
            let [files, config] = [&agent.files, &agent.config].map(|path| path.to_str().unwrap());
            agent.cli(&["doctor", "standalone", files, "--config-file", config]).stdout
        };
        agent.apply(WEB, &web(&[], json!({})));
        assert!(doctor().contains("ok    keepalived    no file needs it"), "{}", doctor());
        agent.expect_error(WEB, &web(&["a", "b"], json!({})), "cannot find /missing/keepalived, which instances need");
        assert!(doctor().contains("FAIL  keepalived    cannot find /missing/keepalived"), "{}", doctor());
        assert_eq!(host.client.get(&vip(80), "/").member(), "m");
    });
}
