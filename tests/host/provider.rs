//! The Octavia mode against a real RabbitMQ, for orders of events that `tests/octavia` cannot arrange.

use std::fs;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256;
use hpke::{Deserializable, OpModeS, Serializable};
use serde_json::{Value, json};

use crate::guards::{assert_only_known_clients_get_metrics, exporter_pki};
use crate::support::*;

const TERM: u64 = 5;

/// One test, because the broker takes longer to start than any part takes to run.
#[test]
fn a_host_refuses_only_what_haproxy_rejects_and_yields_until_it_has() {
    isolated(|host| {
        let (_broker, provider) = (Broker::start(Broker::ACCOUNT), Plugin::as_provider());
        let _member = host.http_member("a", "192.0.2.21:8000");
        only_the_culprits_are_refused_on_a_host_with_no_history(host, &provider);
        what_promises_protection_takes_effect_or_is_refused(host, &provider);
        a_deposed_leader_is_not_obeyed(&provider);
        a_yield_that_fails_is_tried_again(&provider);
    });
}

/// An agent that is the host `name`.
pub fn start(name: &str, ini: &str) -> Agent {
    let url = format!("rabbit://{}/{}", Broker::host("127.0.0.1"), Broker::VHOST);
    let agent = Agent::new(&format!("host = {name}\ntransport_url = {url}\n{ini}"));
    let mut command = Command::new(BINARY);
    command.arg("octavia").arg("--config-file").arg(&agent.config).arg("--state-dir").arg(&agent.state);
    agent.spawn(command);
    agent
}

pub fn last_from(provider: &Plugin, host: &str, method: &str) -> Result<Value, String> {
    let last = provider.calls().into_iter().rfind(|cast| cast["method"] == method && cast["args"]["host"] == host);
    last.map(|cast| cast["args"].clone()).ok_or(format!("no {method}"))
}

/// Sends the snapshot until the host reports on it, as the provider does.
#[track_caller]
pub fn apply(provider: &Plugin, host: &str, id: &str, version: u64, listeners: Value, pools: Value) -> Value {
    apply_with_secrets(provider, host, (id, version), listeners, pools, &json!({}))
}

#[track_caller]
fn apply_with_secrets(
    provider: &Plugin,
    host: &str,
    (id, version): (&str, u64),
    listeners: Value,
    pools: Value,
    secrets: &Value,
) -> Value {
    let beat = eventually("a heartbeat", || last_from(provider, host, "heartbeat"));
    let mut snapshot = snapshot(id, version, 10, listeners, pools);
    seal_into(&mut snapshot, secrets, &beat);
    let mut last_clock = Value::Null;
    eventually("a report", || {
        let beat = last_from(provider, host, "heartbeat")?;
        if std::mem::replace(&mut last_clock, beat["clock"].clone()) != beat["clock"] {
            send(provider, &beat, &snapshot);
        }
        let report = last_from(provider, host, "report")?;
        if report["version"] == version { Ok(report) } else { Err(report.to_string()) }
    })
}

/// Of a lone instance whose VIP ends in `number`. Its port is named after it.
pub fn snapshot(id: &str, version: u64, number: u8, listeners: Value, pools: Value) -> Value {
    let address = |number: u8| json!([{"cidr": format!("192.0.2.{number}/24"), "gateway": null, "host_routes": []}]);
    let mac = format!("fa:16:3e:00:00:{number:02}");
    json!({
        "format": 3, "id": id, "version": version, "digest": "",
        "load_balancer": {
            "admin_state_up": true, "flavor": {}, "vips": address(number), "listeners": listeners, "pools": pools,
        },
        "instance": {
            "vip_port": {"id": format!("{id}-port"), "mac": mac, "addresses": address(number + 200)},
            "member_ports": [], "peers": [], "standing": "willing",
        },
    })
}

pub fn seal_into(snapshot: &mut Value, secrets: &Value, beat: &Value) {
    let key = Deserializable::from_bytes(&BASE64_STANDARD.decode(beat["key"].as_str().unwrap()).unwrap()).unwrap();
    let info = format!("haproxy_ns secrets {} {}", snapshot["id"].as_str().unwrap(), snapshot["version"]);
    let seal = hpke::single_shot_seal::<ChaCha20Poly1305, HkdfSha256, X25519HkdfSha256>;
    let (sender, data) = seal(&OpModeS::Base, &key, info.as_bytes(), secrets.to_string().as_bytes(), &[]).unwrap();
    let [sender, data] = [&sender.to_bytes()[..], &data].map(|bytes| BASE64_STANDARD.encode(bytes));
    snapshot["sealed"] = json!({"sender": sender, "data": data});
}

/// To the host of this heartbeat.
pub fn send(provider: &Plugin, beat: &Value, snapshot: &Value) {
    order(provider, beat, "apply", json!({"term": TERM, "clock": beat["clock"], "snapshot": snapshot}));
}

fn order(provider: &Plugin, beat: &Value, method: &str, arguments: Value) {
    let queue = format!("haproxy_ns_hosts.{}", beat["host"].as_str().unwrap());
    provider.publish("", &queue, &seal(&json!({"method": method, "args": arguments})));
}

fn a_deposed_leader_is_not_obeyed(provider: &Plugin) {
    let agent = start("loyal", "interface_driver = linuxbridge");
    apply(provider, "loyal", "kept", 1, json!([]), json!([]));
    let beat = eventually("the term to be told", || {
        last_from(provider, "loyal", "heartbeat").ok().filter(|beat| beat["term"] == TERM).ok_or("not yet")
    });
    order(provider, &beat, "remove", json!({"term": TERM - 1, "id": "kept", "version": 2}));
    wait_for("the refusal", || agent.log().contains("it is from a controller that no longer leads"));
    assert_eq!(agent.status("kept")["provisioning_status"], "ACTIVE");
    order(provider, &beat, "remove", json!({"term": TERM + 1, "id": "kept", "version": 2}));
    wait_for("the removal", || !agent.directory("kept").exists());
}

fn what_promises_protection_takes_effect_or_is_refused(host: &Host, provider: &Plugin) {
    let agent = start("guarded", "interface_driver = linuxbridge");
    let pki = exporter_pki();
    let pem = |file| String::from_utf8(pki.read(file)).unwrap();
    let secrets = json!({"identities": {"site": pem("site.pem")}, "trust": {"ca": pem("ca.crt")}});
    let mandatory = |id: &str, protocol: &str, port: u16, certificate: Option<&str>| {
        json!({"id": id, "protocol": protocol, "protocol_port": port, "default_tls_container_ref": certificate,
               "client_authentication": "MANDATORY", "client_ca_tls_container_ref": "ca"})
    };
    let listeners = json!([
        mandatory("metrics", "PROMETHEUS", 9100, Some("site")),
        mandatory("bare", "PROMETHEUS", 9101, None),
        mandatory("plain", "HTTP", 81, None),
        {"id": "web", "protocol": "HTTP", "protocol_port": 80, "default_pool_id": "pool"},
    ]);
    let members = [member("192.0.2.21:8000", json!({"id": "server"})), member(&vip(80), json!({"id": "itself"}))];
    let pools = json!([{"id": "pool", "protocol": "HTTP", "lb_algorithm": "ROUND_ROBIN", "members": members}]);
    let report = apply_with_secrets(provider, "guarded", ("safe", 1), listeners, pools, &secrets);
    assert!(report["refusals"].as_object().unwrap().keys().eq(["bare", "itself", "plain"]), "{report}");

    sh("ip link set tapsafe-port master br-lb");
    host.client.wait_for_member(&vip(80), "a");
    assert_eq!(host.client.members_answering(&vip(80), 4), ["a"]);
    assert_only_known_clients_get_metrics(host, &pki);
    assert!(host.client.connect(&vip(9101)).is_err() && host.client.connect(&vip(81)).is_err());
    drop(agent);
    sh("ip link del tapsafe-port");
}

fn only_the_culprits_are_refused_on_a_host_with_no_history(host: &Host, provider: &Plugin) {
    // Validation cannot see into an operator's templates, so these stand for whatever else it may miss.
    let templates = format!("{SCRATCH}/templates");
    fs::create_dir(&templates).unwrap();
    let for_rule = "{% for policy in listener.policies %}{% for acl in policy.acls if 'poison' in acl %}\n";
    fs::write(format!("{templates}/frontend.j2"), format!("{for_rule}    bad-rule\n{{% endfor %}}{{% endfor %}}\n"))
        .unwrap();
    fs::write(format!("{templates}/backend.j2"), "{% if pool.algorithm == 'SOURCE_IP' %}\n    bad-pool\n{% endif %}\n")
        .unwrap();
    let agent = start("first", &format!("interface_driver = linuxbridge\n[haproxy]\ntemplate_dir = {templates}"));

    let listener = |port: u16, pool: &str, comparison: &str, value: &str| {
        let rule = json!({"id": format!("rule{port}"), "type": "PATH", "compare_type": comparison, "value": value});
        let policy = json!({"id": format!("policy{port}"), "action": "REJECT", "rules": [rule]});
        json!({"id": format!("on{port}"), "protocol": "HTTP", "protocol_port": port, "default_pool_id": pool,
               "l7policies": [policy]})
    };
    let pool = |id: &str, algorithm: &str| {
        let member = json!({"id": format!("in-{id}"), "address": "192.0.2.21", "protocol_port": 8000});
        json!({"id": id, "protocol": "HTTP", "lb_algorithm": algorithm, "members": [member]})
    };
    let listeners = |on_80, on_82| {
        let on_83 = listener(83, "good", "REGEX", "(?u)x");
        let rest = [listener(81, "bad", "ENDS_WITH", "/no"), listener(82, "good", "ENDS_WITH", on_82), on_83];
        Value::from_iter([listener(80, "good", "ENDS_WITH", on_80)].into_iter().chain(rest))
    };
    let pools = json!([pool("bad", "SOURCE_IP"), pool("good", "ROUND_ROBIN")]);
    let refused = |report: &Value| report["refusals"].as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    let status =
        |port: u16, path| host.client.try_get(&format!("{VIP}:{port}"), path, &[]).ok().map(|reply| reply.status);

    let report = apply(provider, "first", "web", 1, listeners("/no", "/poison"), pools.clone());
    assert_eq!(refused(&report), ["bad", "rule82", "rule83"], "{report}");
    for (id, words) in [("bad", "'bad-pool'"), ("rule82", "'bad-rule'"), ("rule83", "not a regular expression")] {
        assert!(report["refusals"][id].as_str().unwrap().contains(words), "{report}");
    }
    // The L2 agent's part.
    sh("ip link set tapweb-port master br-lb");
    host.client.wait_for_member(&format!("{VIP}:80"), "a");
    assert_eq!(
        [status(80, "/no"), status(81, "/"), status(82, "/"), status(83, "/")],
        [Some(403), Some(503), None, None]
    );

    // One culprit is mended, and an object that was good goes bad: its last good version stands in.
    let load = Load::start(&host.client, &format!("http://{VIP}/"), true);
    agent.wait_for_status("web", "to be under load", |status| status["stats"]["bytes_in"].as_u64() > Some(5000));
    let report = apply(provider, "first", "web", 2, listeners("/poison", "/mended"), pools.clone());
    assert_eq!(refused(&report), ["bad", "rule80", "rule83"], "{report}");
    assert_eq!([status(80, "/no"), status(82, "/"), status(82, "/mended")], [Some(403), Some(200), Some(403)]);
    let again = apply(provider, "first", "web", 3, listeners("/poison", "/mended"), pools);
    assert_eq!(again["refusals"], report["refusals"]);
    load.assert_no_failure();
    // A snapshot that was sent again just before the report may still be under way.
    wait_for("the files of haproxy's checks to go", || !agent.directory("web").join("trial").exists());
    drop(agent);
    sh("ip link del tapweb-port");
}

fn a_yield_that_fails_is_tried_again(provider: &Plugin) {
    let mut switch = OpenVswitch::start();
    switch.add_bridge("br-int");
    let agent = start(
        "second",
        "interface_driver = openvswitch\novs_use_veth = true\n[ovs]\novsdb_connection = unix:/run/openvswitch/db.sock",
    );
    let listeners = json!([{"id": "http", "protocol": "HTTP", "protocol_port": 80}]);
    apply(provider, "second", "moved", 1, listeners, json!([]));
    assert_eq!((haproxy_pids("moved").len(), sh("ovs-vsctl list-ports br-int").trim()), (1, "tapmoved-port"));

    // No roll call follows, so the lease ends. Then the new host's gratuitous ARP comes in through the port.
    switch.stop_database();
    let (mac, vip) = ("fa163e000011", "c000020a");
    let announce = || {
        let frame = format!("ffffffffffff{mac}08060001080006040001{mac}{vip}000000000000{vip}");
        let script =
            format!("s = socket(AF_PACKET, SOCK_RAW); s.sendto(bytes.fromhex('{frame}'), ('tapmoved-port', 0))");
        try_sh(&format!("python3 -c \"from socket import *; {script}\""));
    };
    wait_for("the first try to fail", || {
        announce();
        agent.status("moved")["error"].as_str().is_some_and(|error| error.contains("Open vSwitch"))
    });

    switch.resume_database();
    let status = agent.wait_for_status("moved", "to have yielded", |status| status["error"].is_null());
    assert_eq!(status["warning"], "another host has taken it over");
    assert_eq!(sh("ovs-vsctl list-ports br-int; ls /run/netns | sed -n /moved/p"), "");
}
