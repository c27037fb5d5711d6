//! A port or an address that a change takes away stays for as long as traffic needs it.

use super::*;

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
    let other = "vip_address: 198.51.100.2\nvip_network: {bridge: br-app, cidr: 198.51.100.0/24}\nlisteners: []";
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
