//! A change is all or nothing, and it adds before it takes away.

mod departures;
mod rollback;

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
