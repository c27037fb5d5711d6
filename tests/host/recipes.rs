//! Each recipe of docs/recipes.md, followed from the page's own text. A test names every block of its recipe, so none
//! can be added untested.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use serde_json::{Value, json};

use crate::docs::{Block, PROJECT, blocks, shell, with_usual_directories};
use crate::package::build_package;
use crate::support::*;

const FILES: &str = "/etc/lbaas-agent/load-balancers";
const TRUSTED: &str = "/etc/trusted-by-the-test.pem";
const WEB: &str = "192.0.2.10:80";

fn recipe<const N: usize>(title: &str) -> [Block; N] {
    blocks("docs/recipes.md", &format!("## {title}")).try_into().unwrap()
}

/// A clean Debian system with one interface.
struct DebianHost {
    name: &'static str,
    system: Container,
}

impl DebianHost {
    fn power_on(name: &'static str, root: PathBuf) -> Self {
        let machine = Machine::new(name, "br-lb", &[]);
        // A real interface is down at boot, and has the same MAC each time.
        machine.sh(&format!("ip link set eth0 down address 52:54:00:00:00:0{}", name.trim_start_matches("lb")));
        Self { name, system: Container::start(root, &machine) }
    }

    /// Gives the files that it leaves.
    fn power_off(self) -> PathBuf {
        sh(&format!("ip link delete to-{0}; ip netns delete {0}", self.name));
        self.system.root.clone()
    }

    /// Starts with `address` on its interface, as Debian's installer leaves it, and follows the recipe for a bridge.
    fn bridged(name: &'static str, address: &str, client: &Machine) -> Self {
        let root = Container::install(name);
        let interfaces = format!("auto eth0\niface eth0 inet static\naddress {address}/24\ngateway 192.0.2.1\n");
        fs::write(root.join("etc/network/interfaces"), interfaces).unwrap();
        let host = Self::power_on(name, root);
        assert_eq!(host.system.sh("for it in haproxy keepalived nft brctl; do command -v $it || true; done"), "");
        let mac = host.system.sh("cat /sys/class/net/eth0/address");

        let [prepare, file, switch] = recipe("Bridging a real interface");
        host.follow(&[&prepare, &file.with("192.0.2.2/", &format!("{address}/")), &switch]);
        host.check_bridge(address, client);
        assert_eq!(host.system.sh("cat /sys/class/net/br-lb/address"), mac);
        host
    }

    fn check_bridge(&self, address: &str, client: &Machine) {
        assert_eq!(self.system.sh("ip -4 address show eth0"), "");
        assert!(self.system.sh("ip route show default").starts_with("default via 192.0.2.1 dev br-lb"));
        let answer = || client.connect(&format!("{address}:22")).map(drop).map_err(|error| error.kind());
        wait_for_eq("the host's own answer", answer, Err(std::io::ErrorKind::ConnectionRefused));
    }

    fn follow(&self, blocks: &[&Block]) {
        blocks.iter().for_each(|block| drop(block.follow(|script| self.system.shell(script))));
    }

    fn status(&self) -> Value {
        serde_json::from_str(&self.system.try_sh("lbaas-agent status web --json").stdout).unwrap_or_default()
    }
}

/// Gives the active host and then the standby, once each knows of the other.
fn active_first(mut hosts: [DebianHost; 2]) -> [DebianHost; 2] {
    eventually("one active host and one standby", || {
        hosts.reverse();
        let statuses = hosts.each_ref().map(DebianHost::status);
        let seen = statuses.each_ref().map(|it| json!([it["role"], it["peers"][0]["role"], it["error"]]));
        let is_settled = seen == [json!(["active", "standby", null]), json!(["standby", "active", null])];
        if is_settled { Ok(()) } else { Err(statuses.map(|it| it.to_string())) }
    });
    hosts
}

/// `lb1` has followed the README first, and `lb2` starts clean.
#[test]
fn the_manual_alone_turns_clean_debian_hosts_into_a_pair_that_outlasts_a_loss_of_power() {
    isolated(|host| {
        let _members = [host.http_member("a", "192.0.2.21:8000"), host.http_member("b", "192.0.2.22:8000")];
        let address_of = |name| if name == "lb1" { "192.0.2.2" } else { "192.0.2.3" };
        let wait_for_both_members = || ["a", "b"].map(|member| host.client.wait_for_member(WEB, member));
        let built = Path::new(SCRATCH).join("built/");
        let [lb1, lb2] = thread::scope(|scope| {
            let hosts =
                ["lb1", "lb2"].map(|it| scope.spawn(move || DebianHost::bridged(it, address_of(it), &host.client)));
            build_package(&built, "1");
            hosts.map(|it| it.join().unwrap())
        });
        for home in [&lb1, &lb2].map(|it| it.system.root.join("root")) {
            sh(&format!(
                "cd {}; mkdir -p target/debian; cp {}* .; ln *.deb target/debian",
                home.display(),
                built.display()
            ));
        }

        let [install, file, start, status, drain, cancel] = recipe("A pair of hosts");
        thread::scope(|scope| {
            scope.spawn(|| lb2.follow(&[&install]));
            let [_picture, install, file, start, _demo] = blocks("README.md", "").try_into().unwrap();
            // The package is built already, from a debug build.
            lb1.follow(&[&install.with("make deb", ":"), &file, &start]);
        });
        wait_for_both_members();
        lb1.follow(&[&install, &file, &start]);
        lb2.follow(&[&file, &start]);

        // On a busy machine keepalived can miss its turns, so the roles are looked up at each step.
        let [active, standby] = active_first([lb1, lb2]);
        assert!(
            !standby.system.sh("journalctl --output=cat LB_ID=web").contains("not permitted"),
            "the unit is too strict"
        );
        active.follow(&[&status.with("lb2", standby.name)]);
        let mut open = host.client.connect(WEB).unwrap();
        assert_eq!(open.get("/", &[]).unwrap().status, 200);
        thread::scope(|scope| {
            scope.spawn(|| active.follow(&[&drain]));
            wait_for_eq("the other host's role", || standby.status()["role"].clone(), "active");
            assert_eq!(open.get("/", &[]).unwrap().status, 200);
            drop(open);
        });
        active.follow(&[&cancel]);

        let [active, survivor] = active_first([active, standby]);
        let (name, takeovers) = (active.name, survivor.status()["takeovers"].as_u64().unwrap());
        let root = active.power_off();
        wait_for_both_members();
        wait_for("a takeover", || survivor.status()["takeovers"].as_u64() > Some(takeovers));

        let returned = DebianHost::power_on(name, root);
        returned.check_bridge(address_of(name), &host.client);
        active_first([returned, survivor]);
    });
}

/// The page's host: it has 192.0.2.2, and an agent that runs as the unit runs it.
fn with_running_agent(test: impl FnOnce(&Host)) {
    with_usual_directories(|host| {
        sh(&format!("mkdir {FILES}; ip address add 192.0.2.2/24 dev br-lb"));
        let agent = Agent::new("");
        agent.spawn(shell(&format!("exec lbaas-agent standalone {FILES}")));
        eventually("the agent to answer", || run(&mut shell("lbaas-agent status")).ok());
        test(host);
    });
}

fn follow(blocks: &[&Block]) {
    blocks.iter().for_each(|block| drop(block.follow(shell)));
}

/// Let's Encrypt's test server, on the client's machine, as the only one that certbot knows. The host trusts it.
fn start_authority(machine: &Machine) -> Server {
    let pki = Pki::new();
    pki.issue("acme.example");
    fs::write("/etc/hosts", "192.0.2.10 shop.example\n192.0.2.101 acme.example\n").unwrap();
    let settings = "server = https://acme.example:14000/dir\nno-random-sleep-on-renew = true\n";
    fs::write("/etc/letsencrypt/cli.ini", settings).unwrap();
    let config = json!({"pebble": {
        "listenAddress": "192.0.2.101:14000",
        "managementListenAddress": "192.0.2.101:15000",
        "certificate": pki.path("acme.example.crt"),
        "privateKey": pki.path("acme.example.key"),
        "httpPort": 80,
        "tlsPort": 443,
    }});
    let path = format!("{SCRATCH}/pebble.json");
    fs::write(&path, config.to_string()).unwrap();
    // By default it delays and rejects at random, and may renew without a new challenge.
    let arguments =
        ["PEBBLE_VA_NOSLEEP=1", "PEBBLE_WFE_NONCEREJECT=0", "PEBBLE_AUTHZREUSE=0", "pebble", "-config", &path];
    let server = Server::start(machine, "192.0.2.101:14000", "env", &arguments);
    let fetch = format!("curl -fsS --cacert {} https://acme.example:15000/roots/0", pki.path("ca.crt").display());
    let root = eventually("the authority's root", || try_sh(&fetch).ok());
    fs::write(TRUSTED, [pki.read("ca.crt"), root.into_bytes()].concat()).unwrap();
    server
}

#[test]
fn certbot_gets_a_certificate_through_the_load_balancer_and_its_renewal_is_served() {
    with_running_agent(|host| {
        let member = host.http_member("web", "192.0.2.21:8000");
        let _authority = start_authority(&host.client);
        let trusting = |script: &str| -> Command {
            let mut command = shell(script);
            command.envs(["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"].map(|name| (name, TRUSTED)));
            command
        };
        let issued = || sh("openssl x509 -noout -serial -in /etc/letsencrypt/live/shop.example/cert.pem");
        let served = || {
            let connect = format!("openssl s_client -connect shop.example:443 -verify_return_error -CAfile {TRUSTED}");
            host.client.sh(&format!("{connect} </dev/null | openssl x509 -noout -serial"))
        };

        let [file, obtain, listener, visit, renew] = recipe("HTTPS with certbot");
        [file, obtain, listener, visit].iter().for_each(|block| drop(block.follow(trusting)));
        let request = member.take_requests().remove(0);
        assert_eq!((request.word(1), request.header("x-forwarded-proto")), ("/cart", Some("https")));
        let first = issued();
        assert_eq!(served(), first);

        renew.follow(trusting);
        assert_ne!(issued(), first);
        wait_for_eq("the certificate", served, issued());
    });
}

#[test]
fn a_databases_clients_go_to_the_backup_when_the_primary_is_cut_off_and_come_back_with_it() {
    with_running_agent(|host| {
        let redis = |address: &str, more: &[&str]| {
            let arguments =
                [&["--bind", address, "--protected-mode", "no", "--save", "", "--dir", SCRATCH], more].concat();
            Server::start(&host.servers, &format!("{address}:6379"), "redis-server", &arguments)
        };
        let _servers = [
            redis("192.0.2.21", &["--repl-diskless-sync-delay", "0"]),
            redis("192.0.2.22", &["--replicaof", "192.0.2.21", "6379"]),
        ];
        let session = || host.client.connect("192.0.2.10:6379").unwrap();
        // A connection that was merely left hanging would time out instead.
        let is_closed = |mut it: Connection| it.read_line().unwrap_err().kind() != std::io::ErrorKind::WouldBlock;
        follow(&recipe::<2>("A database with a backup").each_ref());
        let mut to_primary = session();
        assert_eq!(to_primary.echo("SET cart full").unwrap(), "+OK");
        wait_for_eq("the replica's copy", || sh("redis-cli -h 192.0.2.22 get cart"), "full\n");

        // The primary falls silent, so nothing but the load balancer can end its connections.
        host.servers.sh("nft 'add table cut; add chain cut out { type filter hook output priority 0; }
            add rule cut out ip saddr 192.0.2.21 drop'");
        assert!(is_closed(to_primary));
        let mut to_backup = session();
        assert_eq!(to_backup.echo("STRLEN cart").unwrap(), ":4");
        assert!(to_backup.echo("SET cart empty").unwrap().starts_with("-READONLY"));

        host.servers.sh("nft delete table cut");
        assert!(is_closed(to_backup));
        assert_eq!(session().echo("SET cart empty").unwrap(), "+OK");
    });
}

#[test]
fn a_rollout_fails_no_request_and_waits_for_the_last_one_to_the_old_version() {
    with_running_agent(|host| {
        let [_blue, green] =
            [host.http_member("blue", "192.0.2.21:8000"), host.http_member("green", "192.0.2.22:8000")];
        let [file, preview, switch] = recipe("A blue/green rollout");
        follow(&[&file, &preview]);
        assert_eq!(green.take_requests().len(), 1);
        assert_eq!(host.client.members_answering(WEB, 4), ["blue"]);

        let mut upload = host.client.connect(WEB).unwrap();
        write!(upload.0.get_mut(), "POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 2\r\n\r\n1").unwrap();
        let is_at_blue = || sh("ip netns exec qlbaas-app ss -Hnti dst 192.0.2.21").contains("bytes_sent");
        wait_for("the upload to begin", is_at_blue);
        thread::scope(|scope| {
            let mut rollout = None;
            with_new_connections(host, || {
                rollout = Some(scope.spawn(|| follow(&[&switch])));
                host.client.wait_for_member(WEB, "green");
            });
            assert_eq!(run(&mut shell("lbaas-agent wait app blue-1 --timeout 0")).code, Some(3));
            assert!(!rollout.unwrap().is_finished());
            write!(upload.0.get_mut(), "2").unwrap();
            assert_eq!(Head::read(&mut upload.0).unwrap().header("x-member"), Some("blue"));
            drop(upload);
        });
        assert_eq!(host.client.members_answering(WEB, 4), ["green"]);
    });
}

/// Runs `work` while requests flow. None may fail.
fn with_new_connections(host: &Host, work: impl FnOnce() + Send) {
    thread::scope(|scope| {
        let work = scope.spawn(work);
        while !work.is_finished() {
            assert_eq!(host.client.get(WEB, "/").status, 200);
        }
    });
}

#[test]
fn grpc_calls_on_one_connection_are_balanced_and_streams_and_statuses_pass() {
    with_running_agent(|host| {
        let pki = Pki::new();
        pki.issue("api.example");
        let [pem, authority] = [("api.example.pem", "api.pem"), ("ca.crt", "ca.pem")].map(|(made, name)| {
            fs::copy(pki.path(made), format!("{FILES}/{name}")).unwrap();
            format!("{FILES}/{name}")
        });
        // Debian's grpcio is for Debian's Python.
        let (python, peer) = ("/usr/bin/python3", format!("{PROJECT}/tests/host/support/grpc_peer.py"));
        let _servers = [("a", "192.0.2.21:50051"), ("b", "192.0.2.22:50051")].map(|(name, address)| {
            Server::start(&host.servers, address, python, &[&peer, "serve", address, name, &pem])
        });
        follow(&recipe::<1>("gRPC").each_ref());

        let call =
            || host.client.try_sh(&format!("{python} {peer} call 192.0.2.10:443 api.example {authority}")).stdout;
        run(&mut shell("lbaas-agent resync api")).ok().unwrap();
        wait_for_eq("the answers", call, "a b\none\ntwo\nOK\nNOT_FOUND no cart\n");
    });
}
