//! `close_on_failure` and `close_on_failback`

use std::io::ErrorKind;

use serde_json::{Value, json};

use crate::support::*;

on_each_haproxy!(sessions_follow_the_primary_in_every_process);

const PRIMARY: &str = "192.0.2.21:5432";
const BACKUP: &str = "192.0.2.22:5432";

/// A session that this member has greeted.
#[track_caller]
pub fn session(host: &Host, port: u16, member: &str) -> Connection {
    eventually(&format!("a session with {member}"), || {
        let mut connection = host.client.connect(&vip(port)).map_err(|error| error.to_string())?;
        let name = connection.read_line().map_err(|error| error.to_string())?;
        if name == member { Ok(connection) } else { Err(name) }
    })
}

#[track_caller]
fn assert_ends(mut session: Connection) {
    let end = session.read_line().unwrap_err().kind();
    assert!(matches!(end, ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset), "{end}");
}

#[track_caller]
fn assert_lives(session: &mut Connection) {
    assert_eq!(session.echo("alive").unwrap(), "alive");
}

/// The pool `db` on port 5432 closes sessions. `reports` on 5433 has the same primary, and does not. Another `version`
/// takes a reload.
fn database(check: &str, members: Value, version: u32) -> String {
    let monitor = monitor(check, json!({"timeout": if check == "PING" { 1 } else { 30 }}));
    let closing = json!({"close_on_failure": true, "close_on_failback": true, "healthmonitor": monitor});
    // No session may end by a timeout while a test waits for its end.
    let patient = json!({"timeout_client_data": 600_000 + version, "timeout_member_data": 600_000});
    balancer(json!({
        "listeners": [listener("TCP", 5432, "db", patient.clone()), listener("TCP", 5433, "reports", patient)],
        "pools": [
            pool("db", "TCP", &[], merged(closing, json!({"members": members}))),
            pool("reports", "TCP", &[PRIMARY], json!({})),
        ],
    }))
}

fn backup() -> Value {
    member(BACKUP, json!({"backup": true}))
}

fn sessions_follow_the_primary_in_every_process(host: &Host, haproxy: &str) {
    let (primary, _backup) = (host.tcp_member("primary", PRIMARY), host.tcp_member("backup", BACKUP));
    // Nothing may have to wait for the usual poll.
    let agent = Agent::start(&format!("{haproxy}\n[DEFAULT]\nperiodic_interval = 1h"));
    let both = json!([member(PRIMARY, json!({})), backup()]);
    agent.apply("db", &database("TCP", json!([backup()]), 0));
    let before_the_primary = session(host, 5432, "backup");
    agent.apply("db", &database("TCP", both.clone(), 0));
    assert_ends(before_the_primary);

    // One process that an earlier agent replaced, one that this agent has, and the one that serves.
    let (mut writers, mut readers) = (Vec::new(), Vec::new());
    for version in 1..=3 {
        writers.push(session(host, 5432, "primary"));
        readers.push(session(host, 5433, "primary"));
        if version == 2 {
            agent.restart();
        }
        if version < 3 {
            agent.apply("db", &database("TCP", both.clone(), version));
        }
    }
    writers.iter_mut().for_each(assert_lives);
    primary.stop();
    writers.into_iter().for_each(assert_ends);
    readers.iter_mut().for_each(assert_lives);

    let mut replaced = session(host, 5432, "backup");
    agent.apply("db", &database("TCP", both, 3));
    let serving = session(host, 5432, "backup");
    assert_lives(&mut replaced);
    agent.while_paused(|| {
        primary.resume();
        assert_ends(serving);
    });
    assert_ends(replaced);

    // A member that is removed has not failed.
    let mut leaving = session(host, 5432, "primary");
    agent.apply("db", &database("TCP", json!([backup()]), 3));
    session(host, 5432, "backup");
    assert_lives(&mut leaving);
}

#[test]
fn sessions_and_flows_follow_the_agents_own_probes() {
    isolated(|host| {
        let _tcp = [host.tcp_member("primary", PRIMARY), host.tcp_member("backup", BACKUP)];
        let _udp = [host.udp_member("primary", PRIMARY), host.udp_member("backup", BACKUP)];
        let agent = Agent::start("");
        let apply = |weight: u16, version| {
            let members = json!([member(PRIMARY, json!({"weight": weight})), backup()]);
            let mut file: Value = serde_json::from_str(&database("PING", members, version)).unwrap();
            let udp = merged(file["pools"][0].clone(), json!({"name": "udp", "protocol": "UDP"}));
            file["pools"].as_array_mut().unwrap().push(udp);
            file["listeners"].as_array_mut().unwrap().push(listener("UDP", 5432, "udp", json!({})));
            agent.apply("db", &file.to_string());
        };
        apply(1, 0);
        let flow = host.client.udp_flow(&vip(5432));
        let flow_reaches = |name: &str| wait_for_eq("the flow's member", || flow.ask().unwrap_or_default(), name);
        flow_reaches("primary");
        let replaced = session(host, 5432, "primary");
        apply(1, 1);
        let (serving, mut reader) = (session(host, 5432, "primary"), session(host, 5433, "primary"));

        host.servers.sh("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }'
                         nft add rule ip t c ip daddr 192.0.2.21 icmp type echo-request drop");
        [replaced, serving].into_iter().for_each(assert_ends);
        flow_reaches("backup");
        assert_lives(&mut reader);

        let on_backup = session(host, 5432, "backup");
        host.servers.sh("nft delete table ip t");
        assert_ends(on_backup);
        flow_reaches("primary");

        // A primary also returns by getting its weight back.
        let mut draining = session(host, 5432, "primary");
        apply(0, 1);
        let on_backup = session(host, 5432, "backup");
        apply(1, 1);
        assert_ends(on_backup);
        assert_lives(&mut draining);
    });
}
