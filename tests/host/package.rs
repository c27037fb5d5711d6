//! The Debian package and its units, under a real systemd.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use crate::docs::blocks;
use crate::support::*;

const UNIT: &str = "lbaas-agent-standalone";
const VIP: &str = "192.0.2.10:80";
const READ_PID: &str = "cat /var/lib/lbaas-agent/v2/web/haproxy.pid";
const FILES: &str = "/etc/lbaas-agent/load-balancers";

/// It needs nft and raw sockets, which the unit's hardening must leave possible.
const DEMANDING: &str = "
vip_address: 192.0.2.11
vip_network: {bridge: br-lb, cidr: 192.0.2.0/24}
listeners:
  - {protocol: UDP, protocol_port: 53, default_pool: dns}
pools:
  - name: dns
    protocol: UDP
    lb_algorithm: ROUND_ROBIN
    healthmonitor: {type: PING, delay: 1, timeout: 1, max_retries: 1, max_retries_down: 10}
    members: [{address: 192.0.2.21, protocol_port: 53}]
";

/// One boot serves the whole life of the package.
#[test]
fn the_package_installs_by_the_docs_and_no_restart_upgrade_or_removal_fails_a_request() {
    isolated(|host| {
        let _members = [
            host.http_member("a", "192.0.2.21:8000"),
            host.http_member("b", "192.0.2.22:8000"),
            host.udp_member("dns", "192.0.2.21:53"),
        ];
        let system = Container::boot();
        build_package(&system.root.join("root/"), "1");
        build_package(&system.root.join("root/upgrade/"), "2");
        system.sh("echo python | tee /usr/bin/neutron-lbaas-agent /usr/bin/neutron-lbaasv2-agent");

        system.sh(&documented("## Install"));
        wait_for("web to be served", || system.sh("lbaas-agent status web --json").contains("ACTIVE"));
        assert_eq!(host.client.members_answering(VIP, 4), ["a", "b"]);
        check_installation(&system);
        check_hardening_leaves_enough(&system, host);
        check_default_memory_limit(&system);
        check_scope(&system, host);
        check_memory_limit_is_enforced(&system, host);

        let (peer, keepalived) = check_instance(&system, host);

        under_load(host, |let_traffic_flow| {
            let before = system.sh(READ_PID);
            for step in [
                &format!("systemctl restart {UNIT}"),
                &format!("systemctl kill --signal=KILL --kill-whom=main {UNIT}"),
                "apt-get install --yes ./upgrade/lbaas-agent_*.deb",
            ] {
                let agent = system.property(UNIT, "MainPID");
                system.sh(step);
                wait_for(&format!("a new agent after `{step}`"), || {
                    ![&agent, "0"].contains(&system.property(UNIT, "MainPID").as_str())
                        && system.property(UNIT, "ActiveState") == "active"
                });
                let_traffic_flow();
                assert_eq!(system.sh(READ_PID), before, "after `{step}`");
            }

            system.sh("apt-get remove --yes lbaas-agent");
            assert_eq!(system.property(UNIT, "MainPID"), "0");
            assert_eq!(system.sh("cat /usr/bin/neutron-lbaas-agent /usr/bin/neutron-lbaasv2-agent"), "python\npython");
        });

        assert_eq!((keepalived_pids(&system), &peer.agent.status("pair")["takeovers"]), (keepalived, &0.into()));

        system.sh(&format!("apt-get install --yes ./upgrade/lbaas-agent_*.deb; systemctl start {UNIT}"));
        check_watchdog_is_fed(&system);
        system.sh(&documented("## Remove"));
        let left = system.sh("ip netns; find /etc /usr /var/lib /var/log -xdev -name '*lbaas-agent*'");
        assert_eq!(left, "/usr/bin/neutron-lbaas-agent", "only the Python agent's program stays");
        assert_eq!(system.sh(&format!("cat {left}")), "python");
        wait_for_eq("the scopes", || system.sh("systemctl list-units --no-legend 'lbaas-*.scope'"), "");
    });
}

pub fn build_package(directory: &Path, revision: &str) {
    let mut build = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/cargo-deb"));
    build.args([BINARY, "--deb-revision", revision, "--fast", "--compress-type", "gz", "--compress-system"]);
    // cargo-deb runs cargo, which sudo has taken off the PATH.
    let cargo = Path::new(env!("CARGO")).parent().unwrap().display();
    build.env("PATH", format!("{cargo}:{}", std::env::var("PATH").unwrap()));
    run(build.arg("--output").arg(directory)).ok().unwrap();
}

/// The first block of commands under a heading of the manual.
fn documented(heading: &str) -> String {
    blocks("docs/operations.md", heading).remove(0).text
}

fn check_installation(system: &Container) {
    assert!(system.sh("dpkg-query --control-show lbaas-agent md5sums").contains("usr/bin/lbaas-agent"));
    assert_eq!(system.sh("dpkg --verify lbaas-agent"), "");
    // cargo-deb only warns when it cannot find the libraries.
    assert!(system.sh("dpkg-query --show --showformat='${Depends}' lbaas-agent").contains("libc6 (>= "));
    let modes = system.sh(&format!("stat --format=%a /etc/lbaas-agent/agent.conf {FILES} /var/log/lbaas-agent"));
    assert_eq!(modes, "600\n755\n755");
    assert_eq!(system.sh("systemd-analyze verify --man=no /lib/systemd/system/lbaas-agent-*.service 2>&1"), "");
    // Both modes start keepalived, which only the standalone unit is seen to do here.
    let capabilities = |unit| system.property(unit, "CapabilityBoundingSet");
    assert_eq!(capabilities("lbaas-agent-octavia"), capabilities(UNIT));
    assert_eq!(capabilities("lbaas-agent-lbaas-v1"), capabilities("lbaas-agent-neutron"));
    for alias in ["neutron-lbaas-agent", "neutron-lbaasv2-agent"] {
        assert!(system.sh(&format!("{alias} --version")).starts_with("lbaas-agent "));
    }
    assert!(system.sh("zcat /usr/share/man/man8/lbaas-agent.8.gz").contains("doctor"));
    let completion =
        system.sh("bash -c '. /usr/share/bash-completion/completions/lbaas-agent; complete -p lbaas-agent'");
    assert!(completion.ends_with(" lbaas-agent"), "{completion}");
    // Only the machine's first namespace has these settings, so they cannot take effect here.
    assert!(
        system
            .try_sh("/lib/systemd/systemd-sysctl --cat-config")
            .stdout
            .contains("-net.ipv4.neigh.default.gc_thresh3 = 65536")
    );
    assert_ne!(system.property("lbaas.slice", "MemoryMax"), "infinity");
    system.sh("logrotate --debug /etc/logrotate.d/lbaas-agent");

    assert!(system.sh(&documented("## When something is wrong")).contains("inet 192.0.2.10/24"));
    assert!(system.property(UNIT, "StatusText").contains("load balancer"));
    wait_for("a line with fields in the journal", || {
        system.sh("journalctl --output=cat LB_ID=web").contains("lb_id=web")
    });
}

fn check_hardening_leaves_enough(system: &Container, host: &Host) {
    fs::write(system.root.join("root/dns.yaml"), DEMANDING).unwrap();
    system.sh(&format!("mv dns.yaml {FILES}; systemctl reload {UNIT}; lbaas-agent resync"));
    let flow = host.client.udp_flow("192.0.2.11:53");
    assert_eq!(eventually("an answer over UDP", || flow.ask()), "dns");
    assert_eq!(system.sh("journalctl --quiet --priority=warning LB_ID=dns"), "");
}

fn keepalived_pids(system: &Container) -> String {
    system.sh("grep -l '^keepalived' /proc/[0-9]*/comm | cut -d/ -f3")
}

/// Gives the standby, and the active side's keepalived.
fn check_instance(system: &Container, host: &Host) -> (Node, String) {
    let instances =
        format!("[{{host: {}, address: 192.0.2.31}}, {{host: b, address: 192.0.2.32}}]", system.sh("uname -n"));
    let file = http_balancer("192.0.2.13", &["192.0.2.21"]) + "instances: " + &instances;
    fs::write(system.root.join("root/pair.yaml"), &file).unwrap();
    // Other tests may stall keepalived for longer than three default intervals.
    system.sh(&format!(
        "printf '[keepalived]\\nadvert_interval = 0.5\\n' >>/etc/lbaas-agent/agent.conf; systemctl restart {UNIT}
         mv pair.yaml {FILES}; lbaas-agent resync pair"
    ));
    assert_eq!(host.client.get("192.0.2.13:80", "/").member(), "a");
    let peer = Node::start("b", "[keepalived]\nadvert_interval = 0.5");
    assert_eq!(peer.agent.apply("pair", &file)["role"], "standby");
    let pids = keepalived_pids(system);
    let [parent, child] = pids.lines().collect::<Vec<_>>()[..] else { panic!("{pids}") };
    for pid in [parent, child] {
        assert!(system.sh(&format!("cat /proc/{pid}/cgroup")).contains("/lbaas.slice/lbaas-pair.scope"));
    }
    assert!(
        system.sh(&format!("cut -d' ' -f19 /proc/{parent}/stat /proc/{child}/stat")).contains("-20"),
        "its nice value"
    );
    (peer, pids)
}

fn check_default_memory_limit(system: &Container) {
    let half_of_host: u64 = system.sh("awk '/MemTotal/ {print int($2 / 2048)}' /proc/meminfo").parse().unwrap();
    let mib = || system.property("lbaas-web.scope", "MemoryMax").parse::<u64>().map(|bytes| bytes >> 20);
    wait_for_eq("the limit for 2,000 connections", mib, Ok(5312.min(half_of_host)));
    for (edit, expected) in [("s/default_pool: web/&\\n    connection_limit: 100/", 512), ("/connection_limit/d", 5312)]
    {
        system.sh(&format!("sed -i '{edit}' {FILES}/web.yaml; lbaas-agent resync web"));
        wait_for_eq("the limit", mib, Ok(half_of_host.min(expected)));
    }
}

/// Each client that has sent a part of its request holds one of haproxy's buffers.
fn check_memory_limit_is_enforced(system: &Container, host: &Host) {
    let file = http_balancer("192.0.2.12", &["192.0.2.21"]) + "tuning: {memory_mib: 16}\n";
    fs::write(system.root.join("root/small.yaml"), file).unwrap();
    system.sh(&format!("mv small.yaml {FILES}; lbaas-agent resync small"));
    let neighbour = system.sh(READ_PID);
    let mut clients = Vec::new();
    wait_for("the kernel to end the haproxy", || {
        for mut client in (0..100).flat_map(|_| host.client.connect("192.0.2.12:80")) {
            let _ = write!(client.0.get_mut(), "GET /{}", "x".repeat(14_000));
            clients.push(client);
        }
        // Below the usual limit on a test's descriptors.
        clients.drain(..clients.len().saturating_sub(900));
        system.sh("journalctl --output=cat LB_ID=small").contains("has died")
    });
    drop(clients);
    host.client.wait_for_member("192.0.2.12:80", "a");
    assert_eq!((system.sh(READ_PID), host.client.get(VIP, "/").status), (neighbour, 200));
    system.sh(&format!("rm {FILES}/small.yaml; lbaas-agent resync small"));
}

fn check_scope(system: &Container, host: &Host) {
    let limits = "[haproxy]\\nmemory_limit = 256M\\ncpu_limit = 150\\ntask_limit = 32\\nanswer_timeout = 60\\n";
    system.sh(&format!("printf '{limits}' >>/etc/lbaas-agent/agent.conf; systemctl restart {UNIT}"));
    let limits =
        || ["MemoryMax", "CPUQuotaPerSecUSec", "TasksMax"].map(|name| system.property("lbaas-web.scope", name));
    wait_for_eq("the limits", limits, ["268435456", "1.500000s", "32"]);

    let wait_until_enclosed = |what, count| {
        let script = "for pid in $(ip netns pids qlbaas-web); do
            if grep -q /lbaas.slice/lbaas-web.scope$ /proc/$pid/cgroup; then echo inside; else echo outside; fi
        done";
        wait_for_eq(what, || system.try_sh(script).stdout, "inside\n".repeat(count));
    };
    // An open TCP connection keeps the old process draining.
    let _member = host.tcp_member("hello", "192.0.2.21:9000");
    let tcp =
        "  - {protocol: TCP, protocol_port: 90, default_pool: raw, timeout_client_data: 0, timeout_member_data: 0}";
    let pool = "  - {name: raw, protocol: TCP, lb_algorithm: ROUND_ROBIN, members: [{address: 192.0.2.21, protocol_port: 9000}]}";
    let edit = |script: &str| system.sh(&format!("sed -i '{script}' {FILES}/web.yaml; lbaas-agent resync"));
    edit(&format!("s/^listeners:/&\\n{tcp}/; s/^pools:/&\\n{pool}/"));
    let mut held = host.client.connect("192.0.2.10:90").unwrap();
    assert_eq!(held.read_line().unwrap(), "hello");
    edit("s/ROUND_ROBIN/LEAST_CONNECTIONS/; $a tuning: {memory_mib: 128}");
    wait_until_enclosed("the old and the new haproxy", 2);
    wait_for_eq("the load balancer's own limit", limits, ["134217728", "1.500000s", "32"]);
    drop(held);
    wait_until_enclosed("the new haproxy", 1);

    let killed = system.sh(READ_PID);
    system.sh(&format!("kill -KILL {killed}"));
    wait_for("another haproxy", || ![&killed, ""].contains(&system.try_sh(READ_PID).stdout.trim()));
    wait_until_enclosed("the respawned haproxy", 1);
    assert!(!system.sh("journalctl --output=cat LB_ID=web").contains("cannot put process"));
}

fn check_watchdog_is_fed(system: &Container) {
    let directory = format!("/run/systemd/system/{UNIT}.service.d");
    system.sh(&format!(
        "mkdir {directory}; printf '[Service]\\nWatchdogSec=4\\n' >{directory}/quick.conf
         systemctl daemon-reload; systemctl restart {UNIT}"
    ));
    let observe = || ["MainPID", "WatchdogTimestampMonotonic"].map(|name| system.property(UNIT, name));
    let mut last = observe();
    wait_for("one agent to feed the watchdog", || {
        let earlier = std::mem::replace(&mut last, observe());
        earlier[0] == last[0] && earlier[1] != last[1]
    });
    system.sh(&format!("rm -r {directory}; systemctl daemon-reload; systemctl restart {UNIT}"));
}

/// Runs `work` while requests flow, on new connections and on one that stays open. None may fail. `work` gets a
/// function that waits for some more of them.
fn under_load(host: &Host, work: impl FnOnce(&dyn Fn())) {
    let (is_over, answered) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        let client = scope.spawn(|| {
            let mut held = host.client.connect(VIP).unwrap();
            while !is_over.load(Ordering::SeqCst) {
                assert_eq!(host.client.get(VIP, "/").status, 200);
                assert_eq!(held.get("/", &[]).unwrap().status, 200);
                answered.fetch_add(1, Ordering::SeqCst);
                // Paces the load, which must not starve what it tests.
                thread::sleep(std::time::Duration::from_millis(2));
            }
        });
        let let_traffic_flow = || {
            let goal = answered.load(Ordering::SeqCst) + 20;
            wait_for("more requests", || answered.load(Ordering::SeqCst) >= goal || client.is_finished());
        };
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let_traffic_flow();
            work(&let_traffic_flow);
            let_traffic_flow();
        }));
        is_over.store(true, Ordering::SeqCst);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}
