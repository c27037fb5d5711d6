//! What holds after many changes, crashes and deletions.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::*;

const IDS: [&str; 2] = ["a", "b"];

/// `ENDURANCE_SEED` and `ENDURANCE_ROUNDS` make another or a longer run.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// A valid file. Most draws keep the same shape, so that successive ones differ by live changes as well as reloads.
fn random_file(rng: &mut Rng, index: usize) -> String {
    let mut members = |protocol_port: u16| -> Vec<Value> {
        let member = |n| {
            let (address, weight, enabled) = (format!("192.0.2.2{n}"), rng.u8(0..4), rng.u8(0..5) > 0);
            let member = json!({"address": address, "protocol_port": protocol_port, "weight": weight, "admin_state_up": enabled});
            rng.bool().then_some(member)
        };
        (1..=4).filter_map(member).collect()
    };
    let (web, dns) = (members(8000), members(53));
    let mut rarely = || rng.u8(0..6) == 0;
    let algorithm = if rarely() { "SOURCE_IP" } else { "ROUND_ROBIN" };
    let port = if rarely() { 81 } else { 80 };
    let mut file = json!({
        "admin_state_up": !rarely(),
        "vip_address": format!("192.0.2.{}", if rarely() { 12 } else { 10 } + index),
        "vip_network": {"bridge": "br-lb", "cidr": "192.0.2.0/24"},
        "listeners": [{"protocol": "HTTP", "protocol_port": port, "default_pool": "web", "admin_state_up": !rarely()}],
        "pools": [{"name": "web", "protocol": "HTTP", "lb_algorithm": algorithm, "members": web}],
    });
    if rarely() {
        file["vip_network"]["gateway_ip"] = json!("192.0.2.1");
    }
    if rarely() {
        file["additional_vips"] = json!([{"ip_address": format!("2001:db8::1{index}"), "cidr": "2001:db8::/64"}]);
    }
    if rarely() {
        let address = format!("198.51.100.1{index}");
        file["member_networks"] = json!([{"bridge": "br-app", "cidr": "198.51.100.0/24", "address": address}]);
    }
    if rarely() {
        let listener = json!({"protocol": "UDP", "protocol_port": 53, "default_pool": "dns"});
        let pool = json!({"name": "dns", "protocol": "UDP", "lb_algorithm": "ROUND_ROBIN", "members": dns});
        file["listeners"].as_array_mut().unwrap().push(listener);
        file["pools"].as_array_mut().unwrap().push(pool);
    }
    file.to_string()
}

/// Each server of the running haproxy with its address, weight and whether it is in maintenance.
fn running_servers(agent: &Agent, id: &str) -> Vec<String> {
    use std::io::{Read, Write};
    let mut table = String::new();
    if let Ok(mut socket) = std::os::unix::net::UnixStream::connect(agent.directory(id).join("haproxy_stats.sock")) {
        let _ = socket.write_all(b"show servers state\n").and_then(|()| socket.read_to_string(&mut table));
    }
    let rows = table.lines().skip(2).map(|line| line.split(' ').collect::<Vec<_>>()).filter(|row| row.len() > 18);
    let mut servers: Vec<_> = rows
        .map(|row| {
            let in_maintenance = row[6].parse::<u8>().unwrap() & 1 == 1;
            format!("{}/{} {}:{} weight {} maintenance {in_maintenance}", row[1], row[3], row[4], row[18], row[7])
        })
        .collect();
    servers.sort();
    servers
}

/// All that independent tools can see of both load balancers, line by line.
fn observed(agent: &Agent) -> Vec<String> {
    let mut text = try_sh("ip -brief link show type veth | sed 's/@.*//' | sort").stdout;
    for id in IDS {
        let script = format!(
            "ip -n qlbaas-{id} -oneline address show scope global | awk '{{print $2, $4}}' | sort
             for family in -4 -6; do
               ip -n qlbaas-{id} $family route show table all | grep -v -e fe80: -e ff00: | sort
               ip -n qlbaas-{id} $family rule | sort
             done"
        );
        text += &try_sh(&script).stdout;
        // nft lists chains in the order of their making, which means nothing. That of the rules in each does.
        let rules = try_sh(&format!("ip netns exec qlbaas-{id} nft --stateless list ruleset | grep -v comment")).stdout;
        let rules = rules.replace("\n\t\t", "; ");
        let mut chains: Vec<_> = rules.split_inclusive('\n').collect();
        chains.sort_unstable();
        text.extend(chains);
        text += &fs::read_to_string(agent.directory(id).join("haproxy.conf")).unwrap_or_default();
        text += &format!("{id} has {} haproxy\n{}\n", haproxy_pids(id).len(), running_servers(agent, id).join("\n"));
    }
    text += &format!("{} haproxy in all", processes_named("haproxy"));
    text.lines().map(str::to_owned).collect()
}

fn processes_named(name: &str) -> usize {
    let stats =
        fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read_to_string(entry.ok()?.path().join("stat")).ok());
    stats.filter(|stat| stat.contains(&format!("({name}) ")) && !stat.contains(") Z ")).count()
}

fn release(agent: &Agent, id: &str) {
    fs::remove_file(agent.file(id)).unwrap();
    agent.cli(&["release", id]);
    agent.wait_for_status(id, "to be removed", Value::is_null);
}

#[test]
fn random_changes_and_kills_end_in_the_state_of_a_fresh_build() {
    isolated(|_| {
        add_bridge("br-app");
        let seed = setting("ENDURANCE_SEED", 1);
        let mut rng = Rng::with_seed(seed);
        let agent = Agent::start("");
        for round in 0..setting("ENDURANCE_ROUNDS", 6) {
            println!("seed {seed}, round {round}");
            let last = [random_file(&mut rng, 0), random_file(&mut rng, 1)];
            for (id, file) in IDS.iter().zip(&last) {
                agent.apply(id, file);
            }
            let fresh = observed(&agent);
            assert!(fresh.iter().any(|line| line.contains("192.0.2.")), "nothing was observed: {fresh:?}");

            for _ in 0..10 {
                let index = rng.usize(..IDS.len());
                agent.write(IDS[index], &random_file(&mut rng, index));
                // This chooses the moment of the next kill or change; nothing depends on what is done by then.
                sleep(Duration::from_micros(rng.u64(..60_000)));
                if rng.bool() {
                    agent.kill();
                    agent.spawn(agent.command());
                }
            }
            agent.kill();
            IDS.iter().zip(&last).for_each(|(id, file)| agent.write(id, file));
            agent.launch();
            IDS.iter().for_each(|id| drop(agent.wait_until_applied(id)));
            eventually("the state of a fresh build", || {
                let now = observed(&agent);
                let same = now.iter().zip(&fresh).take_while(|(now, fresh)| now == fresh).count();
                if now == fresh { Ok(()) } else { Err((Vec::from(&now[same..]), "in place of", &fresh[same..])) }
            });

            IDS.iter().for_each(|id| release(&agent, id));
            wait_for_eq("the number of haproxies", || processes_named("haproxy"), 0);
        }
    });
}

#[test]
fn a_thousand_creations_and_deletions_leave_nothing() {
    const AT_ONCE: usize = 100;
    isolated(|_| {
        let agent = Agent::start("periodic_interval = 10");
        let statuses = || serde_json::from_str::<Vec<Value>>(&agent.cli(&["status", "--json"]).ok().unwrap()).unwrap();
        let cycle = |ids: &[String]| {
            for (n, id) in ids.iter().enumerate() {
                agent.write(id, &http_balancer(&format!("192.0.2.{}", 110 + n), &["192.0.2.21"]));
            }
            // The newest is built last, and asking about it alone leaves the cores to the agent.
            wait_for("the last haproxy", || agent.directory(&ids[ids.len() - 1]).join("haproxy.pid").exists());
            let is_active = |status: &&Value| status["provisioning_status"] == "ACTIVE";
            wait_for_eq("active load balancers", || statuses().iter().filter(is_active).count(), ids.len());
            assert_eq!(processes_named("haproxy"), ids.len());
            ids.iter().for_each(|id| fs::remove_file(agent.file(id)).unwrap());
            wait_for_eq("state directories", || fs::read_dir(agent.state.join("v2")).unwrap().count(), 0);
        };
        let remains = || {
            let script =
                format!("ls /run/netns; ip -brief link | cut -d' ' -f1; find {} | sort", agent.state.display());
            (sh(&script), fs::read_to_string("/proc/self/mounts").unwrap(), processes_named("haproxy"))
        };
        let descriptors = || fs::read_dir(format!("/proc/{}/fd", agent.pid())).unwrap().count();

        // The first one opens what the agent keeps for good.
        cycle(&["first".to_owned()]);
        wait_for_eq("the number of haproxies", || processes_named("haproxy"), 0);
        let (before, descriptors_before) = (remains(), descriptors());
        let ids: Vec<_> = (0..1000).map(|n| format!("lb{n:04}")).collect();
        ids.chunks(AT_ONCE).for_each(cycle);
        wait_for_eq("what remains", remains, before);
        wait_for("the agent's descriptors to be closed", || descriptors() <= descriptors_before);
    });
}
