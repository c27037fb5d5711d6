//! One load balancer's haproxy can reach nothing of the agent's, or of another's.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::changes::{VIP, Web, start_members};
use crate::support::*;

/// A line of `/proc/PID/status`, without its name.
fn status_of(pid: i32, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The agent, run by a shell after `preparation`.
pub fn launch_after(agent: &Agent, preparation: &str) {
    let plain = agent.command();
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("{preparation}; exec \"$@\""), "sh"]).arg(plain.get_program()).args(plain.get_args());
    agent.spawn(command);
    eventually("the agent to answer", || agent.cli(&["status", "--json"]).ok());
}

#[test]
fn each_haproxy_is_jailed_under_its_own_uid_with_nothing_of_the_agents() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::new("[haproxy]\nuid_range = 70000-70001");
        launch_after(&agent, &format!("umask 0; export OS_PASSWORD=secret; exec 7>{SCRATCH}/inherited"));
        // The second id makes the sockets' paths too long for a socket address.
        let ids = ["web".to_owned(), "long-".repeat(12) + "name"];
        let text =
            |host: u8| format!("access_log: true\n{}", http_balancer(&format!("192.0.2.{host}"), &["192.0.2.21"]));
        agent.apply(&ids[0], &text(10));
        agent.apply(&ids[1], &text(11));
        assert!(agent.refuse("third", &text(12)).contains("widen `uid_range`"));
        agent.remove("third");

        let uids = || ids.clone().map(|id| status_of(agent.only_haproxy(&id), "Uid"));
        let first_uids = uids();
        let mut sorted = first_uids.clone();
        sorted.sort();
        assert_eq!(sorted, ["70000 70000 70000 70000", "70001 70001 70001 70001"]);
        for id in &ids {
            let pid = agent.only_haproxy(id);
            assert_eq!(status_of(pid, "Gid"), status_of(pid, "Uid"));
            assert_eq!(status_of(pid, "Groups"), "");
            assert_eq!(status_of(pid, "CapPrm"), "0000000000000000");
            assert_eq!(status_of(pid, "NSsid"), pid.to_string());
            assert_eq!(fs::read_link(format!("/proc/{pid}/root")).unwrap(), agent.directory(id).join("jail"));
            assert_eq!(sh(&format!("ls -A /proc/{pid}/root/")), "log.sock\n");
            assert!(!fs::read_to_string(format!("/proc/{pid}/environ")).unwrap().contains("secret"));
            for descriptor in fs::read_dir(format!("/proc/{pid}/fd")).unwrap() {
                let target = fs::read_link(descriptor.unwrap().path()).unwrap_or_default();
                assert!(!target.is_absolute() || target == *"/dev/null", "haproxy holds {target:?}");
            }
        }
        let state = agent.state.display();
        assert_eq!(sh(&format!("find {state} -ignore_readdir_race -perm /go+w")), "");
        assert_eq!(sh(&format!("find {state} -ignore_readdir_race -type f -perm /go+r ! -name haproxy.pid")), "");
        assert_eq!(sh(&format!("find {state} -ignore_readdir_race ! -user root ! -name log.sock")), "");

        let config = agent.directory("web").join("haproxy.conf").display().to_string();
        sh(&format!("chmod 644 {config}"));
        wait_for_eq("the mode", || sh(&format!("stat -c %a {config}")), "600\n");

        // The next agent keeps the numbers, and relays access logs again.
        agent.restart();
        for (id, vip) in ids.iter().zip(["192.0.2.10:80", "192.0.2.11:80"]) {
            agent.wait_until_applied(id);
            host.client.get(vip, "/logged");
            let is_its_line = |line: &str| line.contains("GET /logged HTTP/1.1") && line.contains(&format!("={id}"));
            wait_for("an access log line", || agent.log().lines().any(is_its_line));
        }
        assert_eq!(uids(), first_uids);
    });
}

#[test]
fn no_haproxy_can_signal_another_by_default_even_under_another_agent() {
    isolated(|_| {
        // The ids prefer the same number.
        let agents = [("Aa", "", 10), ("BB", "[haproxy]\nuser_group = daemon", 11)].map(|(id, ini, host)| {
            let agent = Agent::start(ini);
            agent.apply(id, &http_balancer(&format!("192.0.2.{host}"), &[]));
            agent.only_haproxy(id)
        });
        let number = |pid, name| status_of(pid, name).split(' ').next().unwrap().parse::<u32>().unwrap();
        let [first, second] = agents.map(|pid| number(pid, "Uid"));
        assert!(first != second && [first, second].iter().all(|uid| (70_000..100_000).contains(uid)));
        assert_eq!(agents.map(|pid| number(pid, "Gid")), [first, 1]);
        let may_signal =
            |pid| try_sh(&format!("setpriv --reuid {first} --regid {first} --clear-groups kill -0 {pid}")).ok().is_ok();
        assert_eq!(agents.map(may_signal), [true, false]);
    });
}

#[test]
fn keys_are_roots_alone_and_go_with_their_certificate() {
    isolated(|_| {
        let agent = Agent::start("");
        let apply = |name: &str| {
            let pem = format!("{SCRATCH}/{name}.pem");
            let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
            sh(&format!(
                "openssl req -x509 {key} -subj /CN={name} -keyout {pem} -out {pem}.crt; cat {pem}.crt >>{pem}"
            ));
            let tls = format!("protocol: TERMINATED_HTTPS, default_tls_container_ref: {pem}, protocol_port: 443");
            agent.apply("web", &http_balancer("192.0.2.10", &[]).replace("protocol: HTTP, protocol_port: 80", &tls));
        };
        let directory = agent.directory("web");
        let keys = || sh(&format!("cd {}; grep -rl 'PRIVATE KEY' tls || true", directory.display()));

        apply("first");
        let first = keys();
        assert_eq!(first.lines().count(), 1);
        assert_eq!(sh(&format!("cd {}; stat -c '%U %a' tls {first}", directory.display())), "root 700\nroot 600\n");
        fs::remove_file(directory.join(first.trim())).unwrap();
        wait_for_eq("the keys", keys, first.clone());

        apply("second");
        assert!(keys().lines().count() == 1 && keys() != first);
        agent.apply("web", &http_balancer("192.0.2.10", &[]));
        assert_eq!(keys(), "");
    });
}

#[test]
fn a_limit_beyond_the_descriptors_is_capped_and_a_steady_state_is_silent() {
    isolated(|host| {
        let agent = Agent::new("");
        launch_after(&agent, "ulimit -n 1000");
        agent.apply("web", &Web::of(&[]).text().replace("default_pool", "connection_limit: 100000, default_pool"));
        agent.only_haproxy("web");
        assert_eq!(agent.log().matches("connections are capped").count(), 1);

        // Each count that arrives shows that the agent has polled again.
        let lines = || agent.log().lines().filter(|line| line.contains("lb_id")).count();
        let before = lines();
        for requests in 1..=3 {
            assert_eq!(host.client.get(VIP, "/").status, 503);
            agent.wait_for_status("web", "to count", |status| status["stats"]["total_connections"] == requests);
        }
        assert_eq!(lines(), before);
        assert!(!agent.log().contains("no server available"));
    });
}

#[test]
fn clients_that_stop_reading_hold_little_socket_memory() {
    isolated(|host| {
        host.servers.add_address("192.0.2.21/24");
        let _endless = Member::custom(&host.servers, "192.0.2.21:9000", |mut stream| {
            std::io::copy(&mut std::io::repeat(0), &mut stream).map(drop)
        });
        let agent = Agent::start("");
        let pools = [pool("raw", "TCP", &["192.0.2.21:9000"], json!({}))];
        agent.apply("web", &balancer(json!({"listeners": [listener("TCP", 90, "raw", json!({}))], "pools": pools})));
        // A namespace that an earlier release made has the kernel's settings.
        Machine::existing("qlbaas-web").sh("echo 4194304 >/proc/sys/net/ipv4/tcp_notsent_lowat");
        agent.restart();
        agent.wait_until_applied("web");
        let clients: Vec<_> = (0..20).map(|_| host.client.connect(&vip(90)).unwrap()).collect();

        // The windows of both sides close once haproxy has nowhere to put more.
        let sockets = |machine: &Machine| machine.sh("ss --tcp --numeric --options --no-header state established");
        wait_for_eq("the stalled connections", || sockets(&host.servers).matches("persist").count(), clients.len());
        let queued: Vec<Vec<u64>> = (sockets(&Machine::existing("qlbaas-web")).lines())
            .map(|line| line.split_whitespace().take(2).map(|bytes| bytes.parse().unwrap()).collect())
            .collect();
        // Together, these are within what the default memory limit allows for a connection.
        let (received, unsent) = (queued.iter().map(|it| it[0]).max(), queued.iter().map(|it| it[1]).max());
        assert!(received <= Some(2 << 20) && unsent < Some(384 << 10), "{queued:?}");
    });
}
