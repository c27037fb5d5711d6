//! Large and truncated input: served within bounds, or refused.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const WEB: &str = "192.0.2.21:1";

/// The binary, which aborts if it asks for more memory than this.
fn capped(mebibytes: u64) -> Command {
    let mut command = Command::new("prlimit");
    command.arg(format!("--data={}", mebibytes << 20)).arg(BINARY);
    command
}

fn many(count: u16, make: impl Fn(u16) -> Value) -> Value {
    (1..=count).map(make).collect()
}

/// Listeners with a data timeout each, and the one pool that they share.
fn sharing(protocol: &str, listeners: u16, members: u16) -> Value {
    let members = many(members, |port| member(&format!("192.0.2.21:{port}"), json!({})));
    json!({
        "additional_vips": [],
        "listeners": many(listeners, |n| listener(protocol, n, "web", json!({"timeout_member_data": 60_000 + u32::from(n)}))),
        "pools": [pool("web", protocol, &[], json!({"members": members}))],
    })
}

fn with_vips(count: u16, file: Value) -> Value {
    merged(file, json!({"additional_vips": many(count - 1, |n| json!({"ip_address": format!("192.0.2.{}", 100 + n)}))}))
}

fn with_routes(count: u16, file: Value) -> Value {
    let routes =
        many(count, |n| json!({"destination": format!("10.{}.{}.0/24", n / 256, n % 256), "nexthop": "192.0.2.1"}));
    merged(file, json!({"vip_network": {"bridge": "br-lb", "cidr": "192.0.2.0/24", "host_routes": routes}}))
}

fn one_listener(fields: Value) -> Value {
    merged(sharing("HTTP", 1, 1), json!({"listeners": [listener("HTTP", 80, "web", fields)]}))
}

fn policies(count: u16, rules: impl Fn(u16) -> u16) -> Value {
    let rule = |n, place| json!({"type": "PATH", "compare_type": "STARTS_WITH", "value": format!("/{n}/{place}")});
    let policy = |n| json!({"action": "REJECT", "rules": many(rules(n), |place| rule(n, place))});
    one_listener(json!({"l7policies": many(count, policy)}))
}

/// `make` gives a file that is `extra` past the limit. Each is rendered in 256 MiB, or refused in half of that.
#[track_caller]
fn assert_limit(words: &str, make: impl Fn(u16) -> Value) {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("large.json");
    fs::write(&file, balancer(make(0))).unwrap();
    let Finished { code, stderr, .. } = run(capped(256).arg("render").arg(&file));
    assert_eq!(code, Some(0), "{stderr}");
    fs::write(&file, balancer(make(1))).unwrap();
    let Finished { code, stderr, .. } = run(capped(128).arg("validate").arg(&file));
    assert!(code == Some(1) && stderr.contains(&format!("at most {words}")), "{code:?}: {stderr}");
}

#[test]
fn networks_have_limits() {
    assert_limit("64 VIPs", |extra| with_vips(64 + extra, sharing("HTTP", 1, 1)));
    assert_limit("2000 host routes", |extra| with_routes(2000 + extra, sharing("HTTP", 1, 1)));
    assert_limit("10000 routes from VIPs", |extra| with_vips(50, with_routes(200 + extra, sharing("HTTP", 1, 1))));
    let network = |n| json!({"bridge": "br-app", "cidr": format!("10.{n}.0.0/24"), "address": format!("10.{n}.0.2")});
    assert_limit("100 member subnets", |extra| json!({"listeners": [], "member_networks": many(100 + extra, network)}));
}

#[test]
fn listeners_have_limits() {
    assert_limit("2000 listeners", |extra| sharing("HTTP", 2000 + extra, 1));
    assert_limit("250 UDP listeners", |extra| sharing("UDP", 250 + extra, 1));
    assert_limit("10000 sockets", |extra| with_vips(50, sharing("HTTP", 200 + extra, 1)));
    let cidrs = |count| many(count, |n| format!("2001:db8:{n:x}::/48").into());
    assert_limit("50000 allowed_cidrs", |extra| one_listener(json!({"allowed_cidrs": cidrs(50_000 + extra)})));
}

#[test]
fn policies_have_limits() {
    assert_limit("5000 L7 policies", |extra| policies(5000 + extra, |_| 1));
    assert_limit("10000 L7 rules", |extra| policies(200 + extra, |n| if n > 200 { 1 } else { 50 }));
}

#[test]
fn pools_have_limits() {
    let pools = |count| many(count, |n| pool(&format!("p{n}"), "TCP", &[], json!({})));
    assert_limit("5000 pools", |extra| json!({"listeners": [], "pools": pools(5000 + extra)}));
    assert_limit("10000 members", |extra| sharing("HTTP", 1, 10_000 + extra));
    assert_limit("30000 servers", |extra| sharing("TCP", 100 + extra, 300));
    assert_limit("20000 UDP paths", |extra| with_vips(2, sharing("UDP", 100 + extra, 100)));
}

#[test]
fn a_certificate_counts_each_time_that_it_is_named() {
    let pki = Pki::new();
    let sites: Vec<_> = (0..25).map(|n| format!("site{n}")).inspect(|name| pki.issue(name)).collect();
    let sites: Vec<_> = sites.iter().map(|name| pki.path(&format!("{name}.pem"))).collect();
    let tls = json!({"default_tls_container_ref": sites[0], "sni_container_refs": sites[1..]});
    assert_limit("5000 certificates", |extra| {
        let listeners = many(200 + extra, |port| listener("TERMINATED_HTTPS", port, "web", tls.clone()));
        merged(sharing("HTTP", 1, 1), json!({"listeners": listeners}))
    });
}

fn launch_capped(agent: &Agent) {
    let mut command = capped(256);
    command.args(agent.command().get_args());
    agent.spawn(command);
    eventually("the agent to answer", || agent.cli(&["status", "--json"]).ok());
}

#[test]
fn a_thousand_listeners_with_timeouts_of_their_own_share_five_thousand_members() {
    isolated(|host| {
        let _member = host.http_member("a", WEB);
        let agent = Agent::new("periodic_interval = 10");
        let served = balancer(sharing("HTTP", 1000, 5000));
        launch_capped(&agent);
        agent.apply("lb", &served);
        assert_eq!(agent.haproxy_config("lb").matches("\n    server ").count(), 5000);
        let haproxy = agent.only_haproxy("lb");

        // No haproxy has a timeout for one TCP connection.
        assert!(agent.refuse("lb", &balancer(sharing("TCP", 1000, 5000))).contains("at most 30000 servers"));
        assert_eq!(agent.only_haproxy("lb"), haproxy);
        assert_eq!(host.client.get(&vip(1000), "/").member(), "a");
    });
}

#[test]
fn the_kernel_is_given_the_most_routes_and_udp_paths() {
    isolated(|host| {
        let _member = host.udp_member("a", WEB);
        let agent = Agent::new("periodic_interval = 10");
        launch_capped(&agent);
        agent.apply("lb", &balancer(with_vips(50, with_routes(200, json!({"listeners": []})))));
        assert_eq!(sh("ip -n qlbaas-lb route show table all").matches("via 192.0.2.1 ").count(), 51 * 200);
        agent.remove("lb");

        agent.apply("lb", &balancer(with_vips(2, sharing("UDP", 100, 100))));
        assert_eq!(host.client.udp_flow(&vip(100)).ask().unwrap(), "a");
    });
}

#[test]
fn a_record_of_a_model_past_the_limits_is_not_expanded() {
    isolated(|host| {
        let _member = host.tcp_member("a", WEB);
        let agent = Agent::start("");
        agent.apply("lb", &balancer(sharing("TCP", 1, 1)));
        agent.stop();
        signal(haproxy_pids("lb")[0], nix::sys::signal::Signal::SIGKILL);

        let path = agent.directory("lb").join("record.json");
        let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let lb = &mut record["model"]["load_balancer"];
        let copy = |of: &Value, n: u16| merged(of.clone(), json!({"id": format!("copy{n}"), "port": n}));
        lb["pools"][0]["members"] = many(5000, |n| copy(&lb["pools"][0]["members"][0], n));
        lb["listeners"] = many(1000, |n| {
            let mut listener = copy(&lb["listeners"][0], n);
            listener["timeouts"]["member_data"] = n.into();
            listener
        });
        fs::write(path, record.to_string()).unwrap();
        agent.write("lb", "listeners: [");

        launch_capped(&agent);
        agent.wait_for_log("refused: loadbalancer lb: listeners: a load balancer can have at most 30000 servers");
        agent.write("lb", &balancer(sharing("TCP", 2, 1)));
        assert_eq!(eventually("an answer", || host.client.connect(&vip(2))?.read_line()), "a");
    });
}

#[test]
fn a_file_that_is_cut_before_its_listeners_closes_none() {
    isolated(|host| {
        let _member = host.http_member("a", "192.0.2.21:8000");
        let (agent, whole) = (Agent::start(""), http_balancer(VIP, &["192.0.2.21"]));
        agent.apply("lb", &whole);
        let start = whole.split_once("listeners:").unwrap().0;
        assert!(agent.refuse("lb", start).contains("write listeners: [] for none"));
        assert_eq!(host.client.get(&vip(80), "/").member(), "a");
        agent.apply("lb", &format!("{start}listeners: []"));
        wait_for("the listener to close", || host.client.connect(&vip(80)).is_err());
    });
}
