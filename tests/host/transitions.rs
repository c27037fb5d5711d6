//! A change is all or nothing, and it adds before it takes away.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

/// An agent whose `nft` first runs `SCRATCH/before-nft`, if there is such a script, and whose `haproxy` does the like.
fn agent_with_hook(ini: &str) -> Agent {
    for program in ["nft", "haproxy"] {
        let (real, hook) = (sh(&format!("command -v {program}")), format!("{SCRATCH}/before-{program}"));
        let script = format!("#!/bin/sh\n[ ! -e {hook} ] || . {hook}\nexec {} \"$@\"\n", real.trim());
        fs::write(format!("{SCRATCH}/{program}"), script).unwrap();
        sh(&format!("chmod +x {SCRATCH}/{program}"));
    }
    let agent = Agent::new(ini);
    launch_with_hook(&agent);
    agent
}

fn launch_with_hook(agent: &Agent) {
    let mut command = agent.command();
    command.env("PATH", format!("{SCRATCH}:{}", std::env::var("PATH").unwrap()));
    agent.spawn(command);
    eventually("the agent to answer", || agent.cli(&["status"]).ok());
}

/// Runs the commands when haproxy is to start, but not when it only checks a configuration.
fn before_haproxy_starts(commands: &str) {
    fs::write(format!("{SCRATCH}/before-haproxy"), format!("case \"$*\" in *-D*) {commands};; esac")).unwrap();
}

/// HTTP and UDP at 192.0.2.1n, with members at 192.0.2.2n.
fn version(n: u8, algorithm: &str) -> String {
    let member = |port| format!("192.0.2.2{n}:{port}");
    json!({
        "vip_address": format!("192.0.2.1{n}"),
        "vip_network": {"bridge": "br-lb", "cidr": "192.0.2.0/24"},
        "listeners": [listener("HTTP", 80, "web", json!({})), listener("UDP", 52 + u16::from(n), "dns", json!({}))],
        "pools": [
            pool("web", "HTTP", &[&member(8000)], json!({"lb_algorithm": algorithm})),
            pool("dns", "UDP", &[&member(53)], json!({})),
        ],
    })
    .to_string()
}

fn start_members(host: &Host) -> [[Member; 2]; 2] {
    [1, 2].map(|n| {
        let name = format!("m{n}");
        [host.http_member(&name, &format!("192.0.2.2{n}:8000")), host.udp_member(&name, &format!("192.0.2.2{n}:53"))]
    })
}

fn addresses() -> Vec<String> {
    let listed = sh("ip -n qlbaas-web -oneline address show scope global | awk '{print $4}' | sort");
    listed.lines().map(str::to_owned).collect()
}

#[track_caller]
fn assert_serves(host: &Host, agent: &Agent, n: u8) {
    let (vip, member) = (format!("192.0.2.1{n}"), format!("m{n}"));
    let reply = host.client.get(&format!("{vip}:80"), "/");
    assert_eq!(reply.member(), member);
    assert!(reply.head.header("x-peer").unwrap().starts_with(&vip), "{reply:?}");
    let flow = host.client.udp_flow(&format!("{vip}:{}", 52 + n));
    assert_eq!(eventually("an answer over UDP", || flow.ask()), member);
    assert_eq!(agent.status("web")["vip_address"], vip);
}

#[track_caller]
fn assert_serves_only(host: &Host, agent: &Agent, n: u8) {
    assert_serves(host, agent, n);
    // A failed change is tried again and again, and for a moment each try has both addresses.
    wait_for_eq("the addresses", addresses, [format!("192.0.2.1{n}/24")]);
}

fn start_load(host: &Host, agent: &Agent, vip: &str) -> [Load; 2] {
    let loads = [true, false].map(|keeps_alive| Load::start(&host.client, &format!("http://{vip}/"), keeps_alive));
    await_traffic(agent);
    loads
}

fn await_traffic(agent: &Agent) {
    let bytes = |status: &Value| status["stats"]["bytes_in"].as_u64().unwrap();
    let before = bytes(&agent.status("web"));
    agent.wait_for_status("web", "to carry more traffic", |status| bytes(status) > before + 5000);
}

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

/// The member is at `member`, and the load balancer has `own` on br-app, if anything.
fn with_member_at(member: &str, own: Option<&str>, generation: u32) -> String {
    let networks =
        Vec::from_iter(own.map(|own| json!({"bridge": "br-app", "cidr": "198.51.100.0/24", "address": own})));
    let patient = json!({"timeout_client_data": 600_000 + generation, "timeout_member_data": 600_000});
    balancer(json!({
        "member_networks": networks,
        "listeners": [listener("HTTP", 80, "web", json!({})), listener("TCP", 81, "echo", patient)],
        "pools": [
            pool("web", "HTTP", &[&format!("{member}:8000")], json!({})),
            pool("echo", "TCP", &[&format!("{member}:8001")], json!({})),
        ],
    }))
}

const NEAR: &str = "192.0.2.21";
const FAR: &str = "198.51.100.21";

fn start_near_and_far(host: &Host) -> [Member; 4] {
    add_bridge("br-app");
    let app = Machine::new("app", "br-app", &[&format!("{FAR}/24")]);
    [
        host.http_member("near", &format!("{NEAR}:8000")),
        host.tcp_member("near", &format!("{NEAR}:8001")),
        Member::http(&app, "far", &format!("{FAR}:8000")),
        Member::tcp(&app, "far", &format!("{FAR}:8001")),
    ]
}

fn ports_on_the_member_network() -> usize {
    sh("ls /sys/class/net/br-app/brif").matches("tap").count()
}

#[test]
fn no_request_fails_while_members_leave_a_network_or_its_port_is_replaced() {
    isolated(|host| {
        let _members = start_near_and_far(host);
        let agent = Agent::start("");
        agent.apply("web", &with_member_at(FAR, Some("198.51.100.2"), 0));
        let loads = start_load(host, &agent, VIP);
        let steps = [
            (NEAR, None, 0, "live"),
            (FAR, Some("198.51.100.2"), 0, "live"),
            (FAR, Some("198.51.100.3"), 0, "reload"),
            (NEAR, None, 1, "reload"),
            (FAR, Some("198.51.100.2"), 0, "reload"),
        ];
        for (member, own, generation, method) in steps.into_iter().cycle().take(3 * steps.len()) {
            let status = agent.apply("web", &with_member_at(member, own, generation));
            assert_eq!(status["last_change"]["method"], method, "{member} {own:?}");
            wait_for_eq("the ports", ports_on_the_member_network, own.iter().len());
            await_traffic(&agent);
            let reply = host.client.get(&format!("{VIP}:80"), "/");
            assert!(reply.head.header("x-peer").unwrap().starts_with(&format!("{}:", own.unwrap_or(VIP))), "{reply:?}");
        }
        loads.into_iter().for_each(Load::assert_no_failure);
        assert!(!agent.log().contains("repaired"), "{}", agent.log());
    });
}

#[test]
fn no_request_fails_when_a_port_with_a_fixed_mac_gets_another_address() {
    isolated(|host| {
        let _members = start_near_and_far(host);
        let agent = Agent::start("");
        let at = |own: &str| {
            let mut file: Value = serde_json::from_str(&with_member_at(FAR, Some(own), 0)).unwrap();
            file["member_networks"][0]["mac_address"] = "fa:16:3e:00:00:07".into();
            file.to_string()
        };
        agent.apply("web", &at("198.51.100.2"));
        let loads = start_load(host, &agent, VIP);
        for own in ["198.51.100.3", "198.51.100.4", "198.51.100.2"] {
            let mut connection = host.client.connect(&format!("{VIP}:81")).unwrap();
            assert_eq!(connection.read_line().unwrap(), "far");
            agent.apply("web", &at(own));
            await_traffic(&agent);
            assert_eq!(connection.echo("hello").unwrap(), "hello");
            drop(connection);
            wait_for_eq("the addresses", addresses, ["192.0.2.10/24", &format!("{own}/24"), "2001:db8::10/64"]);
        }
        loads.into_iter().for_each(Load::assert_no_failure);
    });
}

#[test]
fn a_change_that_haproxy_rejects_does_not_touch_the_network() {
    isolated(|host| {
        let _members = start_near_and_far(host);
        fs::create_dir(format!("{SCRATCH}/templates")).unwrap();
        let template = "{% if listener.port == 82 %}\n    nonsense\n{% endif %}\n";
        fs::write(format!("{SCRATCH}/templates/frontend.j2"), template).unwrap();
        let agent = Agent::start(&format!("[haproxy]\ntemplate_dir = {SCRATCH}/templates"));
        agent.apply("web", &with_member_at(FAR, Some("198.51.100.2"), 0));
        let loads = start_load(host, &agent, VIP);
        for own in ["198.51.100.3", "198.51.100.4", "198.51.100.5"] {
            let moved = with_member_at(FAR, Some(own), 0);
            fs::write(format!("{SCRATCH}/web.json"), &moved).unwrap();
            let plan = agent.cli(&["plan", &format!("{SCRATCH}/web.json")]).ok().unwrap();
            assert!(plan.find("afterwards, delete ns-").unwrap() > plan.find("add address").unwrap(), "{plan}");
            agent.expect_error("web", &moved.replace(":81", ":82"), "haproxy rejects");
            await_traffic(&agent);
        }
        loads.into_iter().for_each(Load::assert_no_failure);
        assert_eq!(sh("ip -n app neighbour | cut -d' ' -f1 | grep -v :").trim(), "198.51.100.2");
    });
}

#[test]
fn old_members_keep_their_port_and_gateway_while_a_change_that_takes_both_fails() {
    isolated(|host| {
        let _members = start_near_and_far(host);
        add_bridge("br-new");
        // `app` answers for an address that only a route through it leads to.
        let app = Machine::existing("app");
        app.sh("ip address add 203.0.113.21/32 dev lo");
        let _beyond = [Member::http(&app, "old", "203.0.113.21:8000"), Member::tcp(&app, "old", "203.0.113.21:8001")];
        let file = |member, bridge, net: &str, generation| {
            let mut file: Value = serde_json::from_str(&with_member_at(member, None, generation)).unwrap();
            file["member_networks"] = json!([{
                "bridge": bridge, "cidr": format!("{net}.0/24"), "address": format!("{net}.2"),
                "mac_address": "fa:16:3e:00:00:07",
                "host_routes": [{"destination": "203.0.113.0/24", "nexthop": format!("{net}.21")}],
            }]);
            file.to_string()
        };
        let agent = agent_with_hook("");
        agent.apply("web", &file("203.0.113.21", "br-app", "198.51.100", 0));
        let loads = start_load(host, &agent, VIP);

        before_haproxy_starts(&format!(
            "touch {SCRATCH}/waiting; until [ -e {SCRATCH}/go ]; do sleep 0.01; done; exit 1"
        ));
        let moved = file("203.0.113.22", "br-new", "10.0.0", 1);
        agent.write("web", &moved);
        wait_for("haproxy's turn", || fs::exists(format!("{SCRATCH}/waiting")).unwrap());
        assert_eq!(host.client.connect(&format!("{VIP}:81")).unwrap().read_line().unwrap(), "old");
        fs::write(format!("{SCRATCH}/go"), "").unwrap();
        agent.expect_error("web", &moved, "cannot start haproxy");
        await_traffic(&agent);
        loads.into_iter().for_each(Load::assert_no_failure);
    });
}

#[test]
fn a_process_that_a_crash_left_keeps_its_member_network_until_it_can_be_replaced() {
    isolated(|host| {
        let _members = start_near_and_far(host);
        let agent = agent_with_hook("");
        let old = with_member_at(NEAR, None, 0);
        agent.apply("web", &old);
        before_haproxy_starts(&format!("kill -KILL {}", agent.pid()));
        agent.write("web", &with_member_at(FAR, Some("198.51.100.2"), 1));
        wait_for("the agent to be killed", || agent.exit_status().is_some());
        wait_for_eq("the processes", || haproxy_pids("web").len(), 2);

        before_haproxy_starts("exit 1");
        agent.write("web", &old);
        launch_with_hook(&agent);
        agent.expect_error("web", &old, "cannot start haproxy");
        assert_eq!(ports_on_the_member_network(), 1);
        host.client.wait_for_member(&format!("{VIP}:80"), "far");

        before_haproxy_starts(":");
        agent.wait_until_applied("web");
        wait_for_eq("the ports", ports_on_the_member_network, 0);
        assert_eq!(host.client.members_answering(&format!("{VIP}:80"), 20), ["near"]);
    });
}

#[test]
fn clients_of_a_vip_that_stays_outlast_the_one_that_their_members_see() {
    isolated(|host| {
        let _members = start_near_and_far(host);
        let agent = Agent::start("");
        let at = |vip: &str| {
            let mut file: Value = serde_json::from_str(&with_member_at(NEAR, None, 0)).unwrap();
            file["vip_address"] = vip.into();
            file["vip_network"]["mac_address"] = "fa:16:3e:00:00:07".into();
            file.to_string()
        };
        agent.apply("web", &at(VIP));
        let loads = start_load(host, &agent, "[2001:db8::10]");
        let mut connection = host.client.connect("[2001:db8::10]:81").unwrap();
        assert_eq!(connection.read_line().unwrap(), "near");
        agent.apply("web", &at("192.0.2.12"));
        assert_eq!(connection.echo("hello").unwrap(), "hello");
        drop(connection);
        wait_for_eq("the addresses", addresses, ["192.0.2.12/24", "2001:db8::10/64"]);
        loads.into_iter().for_each(Load::assert_no_failure);
    });
}

#[test]
fn a_network_whose_bridge_is_gone_can_still_be_left() {
    isolated(|host| {
        let _members = start_near_and_far(host);
        let agent = Agent::start("");
        agent.apply("web", &with_member_at(FAR, Some("198.51.100.2"), 0));
        sh("ip link del br-app");
        agent.wait_for_status("web", "to miss its bridge", |status| status["error"].is_string());
        agent.apply("web", &with_member_at(NEAR, None, 0));
        assert_eq!(host.client.get(&format!("{VIP}:80"), "/").member(), "near");
        assert_eq!(addresses(), ["192.0.2.10/24", "2001:db8::10/64"]);
    });
}

fn a_port_stays_while_a_connection_uses_it(host: &Host, ini: &str) {
    let _members = start_near_and_far(host);
    let agent = Agent::start(ini);
    let other = "vip_address: 198.51.100.2\nvip_network: {bridge: br-app, cidr: 198.51.100.0/24}";
    // The connection is first a removed member's in the serving process, and then a draining process's.
    for generation in [0, 1] {
        agent.apply("web", &with_member_at(FAR, Some("198.51.100.2"), 0));
        let mut connection = host.client.connect(&format!("{VIP}:81")).unwrap();
        assert_eq!(connection.read_line().unwrap(), "far");
        agent.apply("web", &with_member_at(NEAR, None, generation));
        assert_eq!(host.client.get(&format!("{VIP}:80"), "/").member(), "near");
        agent.restart();
        agent.wait_until_applied("web");
        agent.expect_error("other", other, "belongs to the load balancer web");
        assert_eq!((connection.echo("hello").unwrap(), ports_on_the_member_network()), ("hello".to_owned(), 1));

        drop(connection);
        agent.wait_until_applied("other");
        assert_eq!(addresses(), ["192.0.2.10/24", "2001:db8::10/64"]);
        agent.remove("other");
        assert_eq!(ports_on_the_member_network(), 0);
    }
}

#[test]
fn a_port_and_its_address_stay_for_as_long_as_a_connection_uses_them() {
    isolated(|host| a_port_stays_while_a_connection_uses_it(host, ""));
}

#[test]
fn a_port_stays_with_the_oldest_haproxy_too() {
    isolated(|host| a_port_stays_while_a_connection_uses_it(host, &haproxy_version("2.2")));
}
