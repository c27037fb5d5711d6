//! Taking over what an earlier release left running.
//!
//! `tests/fixtures/state/format-1/running` has the file, the state directory and the UDP rules of such an agent. Its
//! ledger has counted ten HTTP connections, five of them in the process that still ran, and three UDP flows.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::Value;

use crate::support::*;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const HTTP: &str = "192.0.2.10:80";

/// The network as that release built it.
const NETWORK: &str = "
ip netns add qlbaas-web
port() {
  ip link add tap$1 address $2 master $3 up type veth peer name ns-$1 address $4 netns qlbaas-web
  ip -n qlbaas-web link set ns-$1 addrgenmode none up
  ip -n qlbaas-web address add $5 broadcast + dev ns-$1
}
port 3095aebd535 fe:f5:8a:ea:92:2d br-lb fa:31:46:58:43:d8 192.0.2.10/24
port 7dbeaad6d00 fe:2d:a0:a8:60:d0 br-app fa:fe:0d:bd:2a:7d 198.51.100.2/24
ip -n qlbaas-web link set lo up
for to in 192.0.2.0/24 default; do ip -n qlbaas-web route add $to dev ns-3095aebd535 table 1000 proto static; done
for from in 'from 192.0.2.10' 'fwmark 1000'; do ip -n qlbaas-web rule add $from priority 100 table 1000; done
";

/// Starts haproxy as that release did, and gives its pid.
fn start_haproxy(agent: &Agent, more: &str) -> i32 {
    let directory = agent.directory("web").display().to_string();
    let files = format!("-f {directory}/haproxy.conf -p {directory}/haproxy.pid");
    Machine::existing("qlbaas-web")
        .sh(&format!("cd {directory}; /var/cache/lbaas-agent-tests/haproxy-3.0 {files} -D {more} >/dev/null 2>&1"));
    fs::read_to_string(format!("{directory}/haproxy.pid")).unwrap().trim().parse().unwrap()
}

#[test]
fn an_upgrade_from_format_1_under_load_loses_no_request_connection_or_total() {
    isolated(|host| {
        add_bridge("br-app");
        let app = Machine::new("app", "br-app", &["198.51.100.21/24"]);
        let _members = [
            Member::http(&app, "web", "198.51.100.21:8000"),
            Member::tcp(&app, "echo", "198.51.100.21:8001"),
            Member::udp(&app, "dns", "198.51.100.21:53"),
        ];
        let agent = Agent::new(&haproxy_version("3.0"));
        let (running, files) = (format!("{FIXTURES}/state/format-1/running"), agent.files.display());
        let directory = agent.directory("web").display().to_string();
        sh(&format!(
            "{NETWORK} cp {running}/web.yaml {FIXTURES}/octavia/site.pem {files}
             mkdir -p {directory}/jail; cp -r {running}/web/* {directory}
             ip netns exec qlbaas-web nft --json --file {running}/nftables.json
             ip netns exec qlbaas-web sh -c 'echo 1 | tee /proc/sys/net/ipv[46]/conf/all/forwarding'"
        ));
        let connect = || {
            let mut connection = eventually("a connection", || host.client.connect("192.0.2.10:81"));
            assert_eq!(connection.read_line().unwrap(), "echo");
            connection
        };
        let draining = start_haproxy(&agent, "");
        let mut older = connect();
        let serving = start_haproxy(&agent, "-x haproxy_stats.sock");
        signal(draining, nix::sys::signal::SIGUSR1);
        wait_for("the old process to close its listeners", || {
            !Machine::existing("qlbaas-web").sh("ss --listening --processes").contains(&format!("pid={draining},"))
        });
        let (mut newer, flow) = (connect(), host.client.udp_flow("192.0.2.10:53"));
        eventually("an answer over UDP", || flow.ask());

        // The ledger's last haproxy is this one, and two more connections came after its last reading.
        host.client.members_answering(HTTP, 5 + 2);
        let ticks: u64 = sh(&format!("cut -d' ' -f22 /proc/{serving}/stat")).trim().parse().unwrap();
        let ledger = fs::read_to_string(format!("{directory}/ledger.json")).unwrap();
        let ledger = ledger.replace("91@2038090", &format!("{serving}@{}", ticks * 10)).replace("udp net", "udp gone");
        fs::write(format!("{directory}/ledger.json"), ledger).unwrap();

        let is_over = AtomicBool::new(false);
        let total =
            |status: &Value, listener: usize| status["listeners"][listener]["stats"]["total_connections"].as_u64();
        let requests = std::thread::scope(|scope| {
            let load = scope.spawn(|| {
                let mut requests = 0;
                while !is_over.load(SeqCst) {
                    assert_eq!(host.client.get(HTTP, "/").member(), "web");
                    assert_eq!(flow.ask().unwrap(), "dns");
                    requests += 1;
                }
                requests
            });
            let upgrade = scope.spawn(|| {
                agent.launch();
                let adopted = agent.wait_until_applied("web");
                // The configuration has changed since that release, and both processes keep their connections.
                assert_eq!(haproxy_pids("web").split_last().unwrap().1, [draining, serving]);
                assert_eq!(adopted["last_change"]["summary"], "reload haproxy");

                // The first change stores the new format, which the next agent reads.
                let file = fs::read_to_string(agent.file("web")).unwrap().replace("600000}", "600001}");
                assert_eq!(agent.apply("web", &file)["last_change"]["method"], "reload");
                agent.wait_for_status("web", "to stay under load", |status| total(status, 0) > Some(200));
                agent.restart();
                agent.wait_until_applied("web");
            });
            let upgraded = upgrade.join();
            is_over.store(true, SeqCst);
            upgraded.and(load.join()).unwrap()
        });

        assert_eq!([older.echo("hello").unwrap(), newer.echo("hello").unwrap()], ["hello"; 2]);
        host.client.sh("curl --silent --insecure --fail https://192.0.2.10/");
        let totals = || [0, 2, 3].map(|listener| total(&agent.status("web"), listener).unwrap());
        wait_for_eq("the connections by HTTP, TLS and UDP", totals, [10 + 2 + requests, 1, 3 + 1]);
        assert!(fs::read_to_string(format!("{directory}/record.json")).unwrap().starts_with(r#"{"format":2,"#));
        assert!(!agent.log().contains("WARN"), "{}", agent.log());
    });
}

#[test]
fn a_record_with_an_object_that_is_now_refused_comes_back_after_a_reboot_without_it() {
    isolated(|host| {
        let _members = [host.http_member("a", "192.0.2.21:8000"), host.http_member("b", "192.0.2.22:8000")];
        let agent = Agent::start("");
        let good = http_balancer("192.0.2.10", &["192.0.2.21", "192.0.2.22"]);
        agent.apply("web", &good);
        agent.stop();
        signal(haproxy_pids("web")[0], nix::sys::signal::SIGKILL);
        sh("ip link del $(ls /sys/class/net | grep ^tap); ip netns del qlbaas-web");

        // The release of format 1 accepted a member that leads back to its own pool.
        let path = agent.directory("web").join("record.json");
        let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let member = &mut record["model"]["load_balancer"]["pools"][0]["members"][1];
        (member["address"], member["port"]) = ("192.0.2.10".into(), 80.into());
        fs::write(path, record.to_string()).unwrap();
        agent.write("web", &good.replace("'192.0.2.22', protocol_port: 8000", "'192.0.2.10', protocol_port: 80"));

        agent.launch();
        let status = agent.wait_for_status("web", "to serve", |status| status["operating_status"] == "ONLINE");
        assert!(status["error"].as_str().unwrap().contains("traffic would loop"), "{status}");
        assert_eq!(host.client.members_answering(HTTP, 4), ["a"]);

        agent.apply("web", &good);
        assert_eq!(host.client.members_answering(HTTP, 4), ["a", "b"]);
    });
}
