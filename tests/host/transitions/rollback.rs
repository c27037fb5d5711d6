//! A change that fails, or that a crash cuts short, leaves the recorded model serving.

use super::*;

#[test]
fn a_change_that_fails_in_udp_or_in_haproxy_leaves_every_part_as_it_was() {
    isolated(|host| {
        let _members = start_members(host);
        fs::create_dir(format!("{SCRATCH}/templates")).unwrap();
        let template = "{% if pool.algorithm == 'LEAST_CONNECTIONS' %}\n    nonsense\n{% endif %}\n";
        fs::write(format!("{SCRATCH}/templates/backend.j2"), template).unwrap();
        let agent = agent_with_hook(&format!("[haproxy]\ntemplate_dir = {SCRATCH}/templates"));

        agent.expect_error("web", &version(1, "LEAST_CONNECTIONS"), "haproxy rejects");
        assert_eq!(Machine::existing("qlbaas-web").sh("nft list ruleset"), "", "half of a first build serves");
        agent.apply("web", &version(1, "ROUND_ROBIN"));
        let (pid, config) = (agent.only_haproxy("web"), agent.haproxy_config("web"));
        let flow = host.client.udp_flow("192.0.2.11:53");
        eventually("an answer over UDP", || flow.ask());
        let loads = start_load(host, &agent, "192.0.2.11");
        let flows = || agent.status("web")["listeners"][1]["stats"]["total_connections"].clone();

        let assert_flow_goes_on = || assert_eq!((flow.ask().unwrap(), flows()), ("m1".to_owned(), json!(1)));

        agent.expect_error(
            "web",
            &version(2, "LEAST_CONNECTIONS").replace("192.0.2.12", "192.0.2.11"),
            "haproxy rejects",
        );
        assert_flow_goes_on();

        before_haproxy_starts("exit 1");
        agent.expect_error("web", &version(2, "SOURCE_IP").replace("192.0.2.12", "192.0.2.11"), "cannot start haproxy");
        assert_flow_goes_on();

        fs::write(format!("{SCRATCH}/before-nft"), "echo out of order >&2; exit 1").unwrap();
        let mut without_udp: Value = serde_json::from_str(&version(2, "ROUND_ROBIN")).unwrap();
        without_udp["listeners"].as_array_mut().unwrap().pop();
        for change in [without_udp.to_string(), version(2, "ROUND_ROBIN")] {
            agent.expect_error("web", &change, "out of order");
            await_traffic(&agent);
            assert_flow_goes_on();
        }
        assert_serves_only(host, &agent, 1);
        agent.expect_error("web", &version(2, "LEAST_CONNECTIONS"), "haproxy rejects");
        await_traffic(&agent);
        loads.into_iter().for_each(Load::assert_no_failure);

        // With no connection from the new address, it goes at once.
        fs::remove_file(format!("{SCRATCH}/before-nft")).unwrap();
        agent.expect_error("web", &version(2, "SOURCE_IP"), "cannot start haproxy");
        agent.expect_error("web", &version(2, "LEAST_CONNECTIONS"), "haproxy rejects");
        before_haproxy_starts(":");
        assert_serves_only(host, &agent, 1);
        assert_eq!((agent.only_haproxy("web"), agent.haproxy_config("web")), (pid, config));

        agent.apply("web", &version(2, "ROUND_ROBIN"));
        assert_serves_only(host, &agent, 2);
    });
}

#[test]
fn a_change_that_a_crash_cut_short_is_rolled_back_whole_if_its_file_is_broken_by_then() {
    isolated(|host| {
        let _members = start_members(host);
        let agent = agent_with_hook("");
        agent.apply("web", &version(1, "ROUND_ROBIN"));
        // The second call tidies up, after haproxy has changed and before the record is saved.
        let once = format!("{SCRATCH}/once");
        let hook = format!("if [ -e {once} ]; then kill -KILL {}; exit 1; fi; touch {once}", agent.pid());
        fs::write(format!("{SCRATCH}/before-nft"), hook).unwrap();
        agent.write("web", &version(2, "ROUND_ROBIN"));
        wait_for("the agent to be killed", || agent.exit_status().is_some());
        host.client.wait_for_member("192.0.2.12:80", "m2");

        agent.write("web", "vip_address: [");
        agent.launch();
        agent.expect_error("web", "vip_address: [", "invalid YAML");
        assert_serves_only(host, &agent, 1);
    });
}

#[test]
fn the_old_vip_serves_through_a_crash_before_the_handover_even_if_haproxy_then_cannot_start() {
    isolated(|host| {
        let _members = start_members(host);
        let agent = agent_with_hook("");
        let old = version(1, "ROUND_ROBIN");
        agent.apply("web", &old);
        let loads = start_load(host, &agent, "192.0.2.11");

        before_haproxy_starts(&format!("kill -KILL {}", agent.pid()));
        agent.write("web", &old.replace("192.0.2.11", "192.0.2.12"));
        wait_for("the agent to be killed", || agent.exit_status().is_some());
        host.client.wait_for_member("192.0.2.12:80", "m1");
        assert_eq!(host.client.udp_flow("192.0.2.11:53").ask().unwrap(), "m1");

        before_haproxy_starts("exit 1");
        agent.write("web", &old);
        launch_with_hook(&agent);
        agent.expect_error("web", &old, "cannot start haproxy");
        assert_serves(host, &agent, 1);

        before_haproxy_starts(":");
        agent.wait_for_status("web", "to recover", |status| status["error"].is_null());
        wait_for_eq("the processes", || haproxy_pids("web").len(), 1);
        assert_serves_only(host, &agent, 1);
        loads.into_iter().for_each(Load::assert_no_failure);
    });
}

#[test]
fn status_is_true_while_the_haproxy_that_a_crash_left_is_still_starting() {
    isolated(|host| {
        let _members = start_members(host);
        let agent = agent_with_hook("");
        agent.apply("web", &version(1, "ROUND_ROBIN"));
        before_haproxy_starts(&format!("kill -KILL {}; until [ -e {SCRATCH}/go ]; do sleep 0.05; done", agent.pid()));
        agent.write("web", &version(1, "SOURCE_IP"));
        wait_for("the agent to be killed", || agent.exit_status().is_some());

        before_haproxy_starts(":");
        launch_with_hook(&agent);
        assert_serves(host, &agent, 1);
        assert_eq!(agent.status("web")["listeners"][0]["operating_status"], "ONLINE");

        fs::write(format!("{SCRATCH}/go"), "").unwrap();
        agent.wait_until_applied("web");
        assert_serves(host, &agent, 1);
    });
}

#[test]
fn the_address_of_a_failed_change_stays_for_the_connections_that_began_from_it_and_no_longer() {
    isolated(|host| {
        let agent = agent_with_hook("");
        for (network, prefix) in [("192.0.2.", 24), ("2001:db8::", 64)] {
            let ip = |n: u8| format!("{network}{n}");
            let at = |n, port| std::net::SocketAddr::new(ip(n).parse().unwrap(), port).to_string();
            let _members = [host.http_member("web", &at(21, 8000)), host.tcp_member("echo", &at(21, 8001))];
            let file = |n| {
                json!({
                    "vip_address": ip(n),
                    "vip_network": {"bridge": "br-lb", "cidr": format!("{}/{prefix}", ip(0))},
                    "listeners": [listener("HTTP", 80, "web", json!({})), listener("TCP", 81, "echo", json!({}))],
                    "pools": [
                        pool("web", "HTTP", &[&at(21, 8000)], json!({})),
                        pool("echo", "TCP", &[&at(21, 8001)], json!({})),
                    ],
                })
                .to_string()
            };
            let connect = || {
                let mut connection = host.client.connect(&at(11, 81)).unwrap();
                assert_eq!(connection.read_line().unwrap(), "echo");
                connection
            };
            let from = |n| sh(&format!("ss -N qlbaas-web -Htn src [{}] dport 8001", ip(n))).lines().count();
            agent.apply("web", &file(11));
            let loads = start_load(host, &agent, &at(11, 80));

            let (waiting, go) = (format!("{SCRATCH}/waiting{prefix}"), format!("{SCRATCH}/go{prefix}"));
            before_haproxy_starts(&format!("touch {waiting}; until [ -e {go} ]; do sleep 0.01; done; exit 1"));
            agent.write("web", &file(12));
            wait_for("haproxy's turn", || fs::exists(&waiting).unwrap());
            let mut during = connect();
            assert_eq!(from(12), 1);
            fs::write(go, "").unwrap();
            agent.expect_error("web", &file(12), "cannot start haproxy");
            agent.expect_error("web", "vip_address: [", "invalid YAML");
            let mut after = connect();
            assert_eq!((during.echo("one").unwrap(), from(11), from(12)), ("one".to_owned(), 1, 1));

            before_haproxy_starts(":");
            assert_eq!(agent.apply("web", &file(11))["last_change"]["method"], "reload");
            assert_eq!([during.echo("two").unwrap(), after.echo("two").unwrap()], ["two", "two"]);
            drop((during, after));
            wait_for_eq("the addresses", addresses, [format!("{}/{prefix}", ip(11))]);
            await_traffic(&agent);
            loads.into_iter().for_each(Load::assert_no_failure);
            agent.remove("web");
        }
    });
}

#[test]
fn a_crash_while_haproxy_checks_a_change_leaves_no_copy_of_it_behind() {
    isolated(|host| {
        let _members = start_members(host);
        let agent = agent_with_hook("");
        let (old, trial) = (version(1, "ROUND_ROBIN"), agent.directory("web").join("trial"));
        let hook = format!("{SCRATCH}/before-haproxy");
        agent.apply("web", &old);
        for (after_the_crash, n) in [(old, 1), (version(2, "ROUND_ROBIN"), 2)] {
            fs::write(&hook, format!("kill -KILL {}; exit 1", agent.pid())).unwrap();
            agent.write("web", &version(2, "SOURCE_IP"));
            wait_for("the agent to be killed", || agent.exit_status().is_some());
            assert!(trial.join("tls").exists());

            fs::remove_file(&hook).unwrap();
            agent.write("web", &after_the_crash);
            launch_with_hook(&agent);
            agent.wait_until_applied("web");
            assert!(!trial.exists());
            assert_serves_only(host, &agent, n);
        }
    });
}
