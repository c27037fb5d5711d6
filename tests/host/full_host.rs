//! What load balancers share so that a full host stays fast, and what a large UDP pool shares among its members.

use std::fs;
use std::net::UdpSocket;
use std::process::Command;

use crate::support::*;
use crate::udp::{A, Client, ROUND_ROBIN, VIP, file};

fn start_two(agent: &Agent) {
    agent.apply("one", &http_balancer("192.0.2.10", &["192.0.2.21"]));
    agent.apply("two", &http_balancer("192.0.2.11", &["192.0.2.21"]));
}

/// The sockets in its namespace that listen for changes to the network.
fn listeners(id: &str) -> usize {
    let sockets = sh(&format!("ip netns exec qlbaas-{id} cat /proc/net/netlink"));
    let rows = sockets.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    rows.filter(|row| row[1] == "0" && row[3] != "00000000").count()
}

fn lose_address(id: &str) {
    sh(&format!("ip -n qlbaas-{id} address flush scope global"));
}

fn wait_for_address(id: &str) {
    wait_for("the address", || sh(&format!("ip -n qlbaas-{id} address")).contains("192.0.2."));
}

#[test]
fn one_socket_hears_of_drift_in_every_namespace_even_when_another_floods_it() {
    isolated(|_| {
        let agent = Agent::start("");
        start_two(&agent);
        assert_eq!(["one", "two"].map(listeners), [0, 0]);
        for id in ["one", "two"] {
            lose_address(id);
            wait_for_address(id);
        }

        let flood = "route add blackhole 203.0.113.0/24\nroute del blackhole 203.0.113.0/24\n".repeat(10_000);
        fs::write(format!("{SCRATCH}/flood"), flood).unwrap();
        agent.while_paused(|| {
            sh(&format!("ip -n qlbaas-one -batch {SCRATCH}/flood"));
            lose_address("two");
        });
        wait_for_address("two");
    });
}

#[test]
fn without_the_capability_for_that_each_namespace_has_a_socket() {
    isolated(|_| {
        let (agent, mut command) = (Agent::new(""), Command::new("setpriv"));
        command.args(["--bounding-set=-net_broadcast", BINARY]).args(agent.command().get_args());
        agent.spawn(command);
        eventually("the agent to answer", || agent.cli(&["status"]).ok());
        start_two(&agent);
        assert_eq!(["one", "two"].map(listeners), [1, 1]);
        lose_address("two");
        wait_for_address("two");
    });
}

#[test]
fn a_member_of_a_large_busy_udp_pool_gets_its_ports_from_the_blocks_in_turn() {
    isolated(|host| {
        host.servers.add_address("192.0.2.21/24");
        let member = host.servers.run(|| UdpSocket::bind("192.0.2.21:5353").unwrap());
        member.set_read_timeout(Some(PATIENCE)).unwrap();
        let idle: Vec<_> =
            (1..200).map(|port| format!("{{address: 192.0.2.22, protocol_port: {port}, weight: 0}}")).collect();
        let (client, agent) = (Client::new(host), Agent::start(""));
        agent.apply("dns", &file("", ROUND_ROBIN, &[A, &idle.join(", ")]));
        crate::udp_defaults::mark_as_busy(&agent);
        let flows = [(); 4].map(|()| client.flow(VIP));
        let blocks = flows.each_ref().map(|flow| {
            flow.0.send(b"who").unwrap();
            member.recv_from(&mut [0; 3]).unwrap().1.port() / 128
        });
        assert_eq!(blocks, [8, 9, 10, 11]);
    });
}
