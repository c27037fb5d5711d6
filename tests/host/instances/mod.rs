//! Load balancers with an instance on each of several hosts.

mod chaos;
mod failures;
mod handovers;
mod membership;
mod sharing;

use serde_json::{Value, json};

use crate::support::*;

const WEB: &str = "web";

/// A machine that is busy with other tests may stall keepalived for longer than three default intervals.
const PATIENT: &str = "[keepalived]\nadvert_interval = 0.3\n";

fn nodes<const N: usize>(ini: &str) -> [Node; N] {
    std::array::from_fn(|place| Node::start(["a", "b", "c"][place], &format!("{ini}\n{PATIENT}")))
}

/// HTTP on port 80 and an echo on port 7 of both VIPs, on these hosts. `more` replaces fields.
fn web(hosts: &[&str], more: Value) -> String {
    let fields = json!({
        "instances": instances(hosts, &[]),
        "listeners": [listener("HTTP", 80, "web", json!({})), listener("TCP", 7, "echo", json!({}))],
        "pools": [
            pool("web", "HTTP", &["192.0.2.21:8000"], json!({})),
            pool("echo", "TCP", &["192.0.2.21:7"], json!({})),
        ],
    });
    balancer(merged(fields, more))
}

fn members(host: &Host) -> [Member; 2] {
    [host.http_member("m", "192.0.2.21:8000"), host.tcp_member("m", "192.0.2.21:7")]
}

/// Gives the nodes the file one after another, so that the first is active.
#[track_caller]
fn serve(nodes: &[&Node], file: &str) {
    nodes.iter().for_each(|node| drop(node.agent.apply(WEB, file)));
    assert_eq!(settled(WEB, nodes), 0);
}

/// Waits until this node alone has the VIP, and clients are answered through it.
#[track_caller]
fn wait_for_holder(host: &Host, holder: &Node, others: &[&Node]) {
    wait_for(&format!("{} alone to have the VIP", holder.name), || {
        holder.holds(WEB, VIP) && !others.iter().any(|other| other.holds(WEB, VIP))
    });
    wait_for_traffic(host, holder);
}

#[track_caller]
fn wait_for_traffic(host: &Host, through: &Node) {
    let own = through.inside(WEB).sh("ip -oneline -4 address");
    eventually(&format!("traffic through {}", through.name), || {
        let reply = host.client.try_sh("curl -sS --max-time 1 -o /dev/null -D - http://192.0.2.10/").stdout;
        let source = Head(reply.clone()).header("x-peer").and_then(|peer| peer.split(':').next()).map(str::to_owned);
        source.filter(|source| own.contains(&format!(" {source}/"))).ok_or(reply)
    });
}

#[track_caller]
fn echo_connection(host: &Host, vip: &str) -> Connection {
    let mut connection = host.client.connect(&format!("{vip}:7")).unwrap();
    assert_eq!(connection.read_line().unwrap(), "m");
    connection
}

/// A script that makes the bridges drop these frames, until the table is deleted.
fn dropping(table: &str, hook: &str, frames: &str) -> String {
    format!(
        "nft 'add table bridge {table}; add chain bridge {table} c {{ type filter hook {hook} priority 0; }};
        add rule bridge {table} c {frames} drop'"
    )
}

fn kill_all(node: &Node, program: &str) {
    // Each is stopped first, so that none sees another die.
    let pids = node.inside(WEB).processes(program);
    for signal in [nix::sys::signal::SIGSTOP, nix::sys::signal::SIGKILL] {
        pids.iter().for_each(|pid| _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(*pid), signal));
    }
}
