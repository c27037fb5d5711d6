//! What `status` and the log say is so.

use std::fs;

use serde_json::{Value, json};

use crate::changes::{VIP, Web, hold, server_name, start_members};
use crate::support::*;

#[track_caller]
fn wait_for_health(agent: &Agent, health: &str) -> Value {
    agent.wait_for_status("web", health, |status| status["operating_status"] == health)
}

fn members(status: &Value) -> &Vec<Value> {
    status["pools"][0]["members"].as_array().unwrap()
}

#[test]
fn what_answers_only_503_is_not_online() {
    isolated(|host| {
        let _members = start_members::<2>(host);
        let agent = Agent::start("");
        let both = |fields| Web { members: [(1, fields), (2, fields)].into(), ..Web::default() }.text();
        for file in [
            both("weight: 0"),
            both("admin_state_up: false"),
            Web { pool: "admin_state_up: false", ..Web::of(&[1]) }.text(),
            Web::of(&[]).text(),
            Web::of(&[1]).text().replace("default_pool: web,", ""),
        ] {
            assert_eq!(agent.apply("web", &both(""))["operating_status"], "ONLINE");
            assert_eq!(agent.apply("web", &file)["operating_status"], "ERROR", "{file}");
            assert_eq!(host.client.get(VIP, "/").status, 503);
        }
    });
}

fn a_pool_without_checks_is_in_error_while_no_request_reaches_a_member(host: &Host, haproxy: &str) {
    let [member] = start_members(host);
    let agent = Agent::start(haproxy);
    Web::of(&[1]).apply(&agent);
    member.stop();
    assert_eq!(host.client.get(VIP, "/").status, 503);
    let status = wait_for_health(&agent, "ERROR");
    assert_eq!(status["warning"], "no recent request to the pool web reached a member");
    member.resume();
    assert_eq!(host.client.get(VIP, "/").status, 200);
    wait_for_health(&agent, "ONLINE");

    agent.ask_haproxy("web", &format!("disable server web/{}", server_name(1)));
    wait_for("503s to show", || {
        host.client.get(VIP, "/").status == 503 && agent.status("web")["operating_status"] == "ERROR"
    });
}

#[test]
fn a_haproxy_without_descriptors_is_in_error_and_is_replaced_with_its_connections_kept() {
    isolated(|host| {
        let _members = [host.tcp_member("hello", "192.0.2.21:9000"), host.http_member("m1", "192.0.2.21:8000")];
        let agent = Agent::start("[haproxy]\nanswer_timeout = 2");
        let pools =
            [pool("raw", "TCP", &["192.0.2.21:9000"], json!({})), pool("web", "HTTP", &["192.0.2.21:8000"], json!({}))];
        let listeners = [listener("TCP", 90, "raw", json!({})), listener("HTTP", 80, "web", json!({}))];
        agent.apply("web", &balancer(json!({"listeners": listeners, "pools": pools})));
        let (pid, mut held) = (agent.only_haproxy("web"), host.client.connect(&vip(90)).unwrap());
        assert_eq!(held.read_line().unwrap(), "hello");

        // Only its own user may lower its limit without a capability that a container may lack.
        let ids = format!("$(awk '/^Uid/ {{print $2}}' /proc/{pid}/status)");
        sh(&format!("setpriv --reuid {ids} --regid {ids} --clear-groups prlimit --pid {pid} --nofile=5:"));
        assert_eq!(wait_for_health(&agent, "ERROR")["error"], "haproxy has no descriptors left");
        wait_for_health(&agent, "ONLINE");
        host.client.wait_for_member(VIP, "m1");
        assert_eq!(held.echo("still here").unwrap(), "still here");
    });
}

fn open_connections_count_on_a_draining_process(host: &Host, haproxy: &str) {
    let _members = [host.tcp_member("a", "192.0.2.21:9000"), host.tcp_member("b", "192.0.2.22:9000")];
    let agent = Agent::start(haproxy);
    let file = |weights: [u8; 2], timeout: u32| {
        let members = [0, 1].map(|n| member(&format!("192.0.2.2{}:9000", n + 1), json!({"weight": weights[n]})));
        let listener =
            listener("TCP", 90, "raw", json!({"timeout_client_data": timeout, "timeout_member_data": 600_000}));
        balancer(json!({"listeners": [listener], "pools": [pool("raw", "TCP", &[], json!({"members": members}))]}))
    };
    let connect = || {
        let mut connection = host.client.connect(&vip(90)).unwrap();
        connection.read_line().unwrap();
        connection
    };
    // The listener's, then each member's.
    let open = || {
        let status = agent.status("web");
        let objects = [&status["listeners"][0]].into_iter().chain(members(&status));
        objects.map(|it| it["stats"]["active_connections"].as_u64().unwrap()).collect::<Vec<_>>()
    };
    agent.apply("web", &file([1, 0], 600_000));
    let [first, second] = [connect(), connect()];
    assert_eq!(agent.apply("web", &file([0, 1], 600_001))["last_change"]["method"], "reload");
    let _newer = connect();
    wait_for_eq("the open connections", open, [3, 2, 1]);

    agent.restart();
    agent.wait_until_applied("web");
    assert_eq!(open(), [3, 2, 1]);
    drop(first);
    wait_for_eq("the open connections", open, [2, 1, 1]);
    drop(second);
    wait_for_eq("the open connections", open, [1, 0, 1]);
}

#[test]
fn udp_members_count_their_flows_and_bytes() {
    isolated(|host| {
        use crate::udp::{A, B, C, Client, ROUND_ROBIN, VIP, VIP6, file, with};
        let _members = [host.udp_member("a", "192.0.2.21:5353"), host.udp_member("c", "[2001:db8::23]:5353")];
        let agent = Agent::start("");
        agent.apply("web", &file("", ROUND_ROBIN, &[A, &with(B, "weight: 0"), C]));
        let client = Client::new(host);
        for flow in [client.flow(VIP), client.flow(VIP), client.flow(VIP6)] {
            eventually("an answer", || flow.ask());
            flow.ask().unwrap();
        }
        let assert_counted = || {
            let of = |status: &Value, key: &str| {
                Vec::from_iter(members(status).iter().map(|it| it["stats"][key].as_u64().unwrap()))
            };
            let status =
                agent.wait_for_status("web", "to list the flows", |it| of(it, "active_connections") == [2, 0, 1]);
            assert_eq!(of(&status, "total_connections"), [2, 0, 1]);
            // Two answers of one letter in each flow, with their headers.
            assert_eq!(of(&status, "bytes_out"), [4 * 29, 0, 2 * 49]);
            assert_eq!(status["stats"]["bytes_in"], of(&status, "bytes_in").iter().sum::<u64>());
        };
        assert_counted();
        agent.restart();
        agent.apply("web", &file("", ROUND_ROBIN, &[A, B, C]));
        assert_counted();
    });
}

#[test]
fn totals_do_not_fall_after_a_full_disk_and_a_restart() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::new("");
        let state = agent.state.display();
        sh(&format!("mkdir {state}; mount -t tmpfs -o size=1M tmpfs {state}"));
        agent.launch();
        let mut web = Web::of(&[1]);
        web.apply(&agent);
        let total = || agent.status("web")["stats"]["total_connections"].clone();
        drop(hold(host));
        wait_for_eq("the total", total, 1);

        let fill = || try_sh(&format!("cat /dev/zero >>{state}/filler"));
        fill();
        drop(hold(host));
        agent
            .wait_for_status("web", "to say so", |status| status["warning"].to_string().contains("totals stand still"));
        fs::remove_file(agent.state.join("filler")).unwrap();
        wait_for_eq("the total", total, 2);
        web.reload(&agent);

        fill();
        drop(hold(host));
        agent
            .wait_for_status("web", "to say so", |status| status["warning"].to_string().contains("totals stand still"));
        let (shown, pid) = (total(), agent.only_haproxy("web"));
        agent.kill();
        signal(pid, nix::sys::signal::SIGKILL);
        agent.launch();
        host.client.wait_for_member(VIP, "m1");
        assert!(total().as_u64() >= shown.as_u64());
    });
}

fn a_members_fall_and_rise_are_logged_with_the_reason_and_dated(host: &Host, haproxy: &str) {
    let [first] = start_members(host);
    let agent = Agent::start(haproxy);
    // Nobody has the second address, and no route leads to the third.
    let endpoints = ["192.0.2.21:8000", "192.0.2.29:8000", "203.0.113.1:8000"];
    let pool = pool(
        "web",
        "HTTP",
        &endpoints,
        json!({"healthmonitor": monitor("TCP", json!({"delay": 4, "max_retries": 2}))}),
    );
    agent.apply("web", &balancer(json!({"listeners": [listener("HTTP", 80, "web", json!({}))], "pools": [pool]})));
    assert_eq!(members(&agent.status("web"))[0]["since"], Value::Null, "it has never been down");
    let (began, since) = (jiff::Timestamp::now().as_second(), || members(&agent.status("web"))[0]["since"].clone());
    first.stop();
    let lines_of =
        |member: &str| Vec::from_iter(agent.log().lines().filter(|it| it.contains(member)).map(str::to_owned));
    for (member, reason) in [
        ("192.0.2.21", "Connection refused"),
        ("203.0.113.1", "Network is unreachable"),
        ("192.0.2.29", "No route to host"),
    ] {
        let line = format!("member web_{member}_8000 is down: ");
        agent.wait_for_log(&line);
        assert!(lines_of(&line)[0].contains(reason), "{:?}", lines_of(&line));
    }
    let fell = since();
    assert!(fell.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second() >= began - 1);
    assert!(agent.cli(&["status", "web"]).ok().unwrap().contains("  down for "));

    agent.restart();
    agent.wait_until_applied("web");
    assert_eq!((since(), lines_of(" is down").len()), (fell.clone(), 3));
    first.resume();
    agent.wait_for_log("member web_192.0.2.21_8000 is up: ");
    wait_for("a later date", || since() != fell);
}

#[test]
fn a_large_pool_that_falls_does_not_flood_the_log() {
    isolated(|host| {
        host.servers.add_address("192.0.2.21/24");
        let agent = Agent::start("");
        let endpoints: Vec<_> = (1..=100).map(|port| format!("192.0.2.21:{port}")).collect();
        let endpoints: Vec<_> = endpoints.iter().map(String::as_str).collect();
        let pool = pool("web", "HTTP", &endpoints, json!({"healthmonitor": monitor("TCP", json!({}))}));
        agent.apply("web", &balancer(json!({"listeners": [listener("HTTP", 80, "web", json!({}))], "pools": [pool]})));
        agent.wait_for_log("more times; 100 of 100 are down now");
        assert!(agent.log().matches(" is down").count() < 30);
    });
}

on_each_haproxy!(
    a_pool_without_checks_is_in_error_while_no_request_reaches_a_member,
    open_connections_count_on_a_draining_process,
    a_members_fall_and_rise_are_logged_with_the_reason_and_dated,
);
