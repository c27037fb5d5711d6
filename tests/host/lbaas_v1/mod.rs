//! LBaaS v1 against a real RabbitMQ, with real traffic. No registry has a v1 server, so `server` stands in for one.

mod captures;
mod server;

use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use self::server::{Server, port_id};
use crate::support::*;

const VIP: &str = "192.0.2.10:80";
const MONITOR: &str = "health_monitor";

struct Cloud<'a> {
    server: Server,
    agent: Agent,
    client: &'a Machine,
    /// a, b and c, at 192.0.2.21 and onwards.
    members: [Member; 3],
}

/// One test, because the broker takes longer to start than any part takes to run.
#[test]
fn pools_are_taken_over_changed_moved_and_deleted_through_outages() {
    isolated(|host| {
        let _broker = Broker::start(Broker::ACCOUNT);
        let members = [("a", 21), ("b", 22), ("c", 23)]
            .map(|(name, last)| host.http_member(name, &format!("192.0.2.{last}:8000")));
        let agent = Agent::new(&configuration("lab"));
        let mut cloud = Cloud { server: Server::default(), agent, client: &host.client, members };
        cloud.the_python_agents_pools_are_taken_over();
        cloud.a_pool_is_built_up();
        cloud.health_and_statistics_are_reported();
        cloud.each_object_can_be_disabled();
        cloud.bad_input_spoils_only_its_object();
        cloud.members_and_vips_move();
        cloud.a_disabled_agent_withdraws();
        cloud.a_restart_with_the_server_down_interrupts_nothing();
        cloud.lost_casts_are_made_up_for();
        cloud.a_pool_is_taken_apart();
        cloud.server.stop();
    });
}

/// A test of its own, because it mostly waits for the agent to give up.
#[test]
fn a_haproxy_that_cannot_start_is_an_error_until_it_can() {
    isolated(|host| {
        let (_broker, _member) = (Broker::start(Broker::ACCOUNT), host.http_member("a", "192.0.2.21:8000"));
        let (mut server, agent) = (Server::default(), Agent::new(&configuration("lab")));
        server.create("pool", "web", "web", json!({}));
        server.create("member", "a", "web", json!({}));
        server.create("vip", "front", "web", json!({"address": "192.0.2.10"}));
        server.start();
        launch(&agent, as_subcommand(Command::new(BINARY)));
        server.wait_for("vip", "front", "ACTIVE");

        sh(&format!("{WIRE_PORTS}; mount --bind /dev/null /usr/sbin/haproxy"));
        signal(agent.only_haproxy("web"), Signal::SIGKILL);
        server.wait_for("vip", "front", "ERROR");
        server.update("member", "a", json!({"weight": 2}));
        server.wait_for("member", "a", "ERROR");
        sh("umount /usr/sbin/haproxy");
        eventually("a resync", || agent.cli(&["resync"]).ok());
        assert_eq!([server.status("vip", "front"), server.status("member", "a")], ["ACTIVE"; 2]);
        host.client.wait_for_member(VIP, "a");
    });
}

/// As Mitaka's installation guide has it.
fn configuration(host: &str) -> String {
    format!(
        "host = {host}\nrpc_backend = rabbit\nrpc_response_timeout = 5\nnetwork_device_mtu = 1450\n\
         interface_driver = neutron.agent.linux.interface.BridgeInterfaceDriver\n\
         device_driver = neutron_lbaas.services.loadbalancer.drivers.haproxy.namespace_driver.HaproxyNSDriver\n\
         [oslo_messaging_rabbit]\nrabbit_host = 192.0.2.1\nrabbit_userid = lb@aas\nrabbit_password = hunter,/2\n\
         rabbit_virtual_host = cloud/1\n[agent]\nreport_interval = 1\n[DEFAULT]"
    )
}

fn launch(agent: &Agent, mut command: Command) {
    command.arg("--config-file").arg(&agent.config).arg("--state-dir").arg(&agent.state);
    agent.spawn(command);
    eventually("the agent to answer", || agent.cli(&["status"]).ok());
}

fn as_subcommand(mut command: Command) -> Command {
    command.arg("lbaas-v1");
    command
}

/// What the Linux bridge L2 agent would do.
const WIRE_PORTS: &str = "for tap in $(ip -brief link | grep -o '^tap[^@]*'); do ip link set $tap master br-lb; done";

fn namespaces() -> Vec<String> {
    let names = fs::read_dir("/run/netns").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut pools: Vec<_> = names.filter_map(|name| Some(name.strip_prefix("qlbaas-")?.to_owned())).collect();
    pools.sort();
    pools
}

/// Builds what the Python agent would for the VIP 192.0.2.`last` and the member a, and gives its haproxy's pid.
fn deploy_as_python_agent(state: &Path, pool: &str, last: u8) -> i32 {
    let (directory, stem) = (state.join(pool).display().to_string(), &port_id(last)[..11]);
    fs::create_dir_all(&directory).unwrap();
    let config = format!(
        "global\n\tdaemon\n\tuser nobody\n\tgroup nogroup\n\tstats socket {directory}/sock mode 0666 level user\n\
         defaults\n\ttimeout connect 5000\n\ttimeout client 50000\n\ttimeout server 50000\n\
         frontend vip\n\tbind 192.0.2.{last}:80\n\tmode tcp\n\tdefault_backend {pool}\n\
         backend {pool}\n\tmode tcp\n\tserver old 192.0.2.21:8000 weight 1\n"
    );
    fs::write(format!("{directory}/conf"), config).unwrap();
    sh(&format!(
        "ip netns add qlbaas-{pool}
         ip link add tap{stem} up master br-lb type veth peer ns-{stem} netns qlbaas-{pool} address fa:16:3e:00:00:{last:02x}
         ip -n qlbaas-{pool} address add 192.0.2.{last}/24 dev ns-{stem}; ip -n qlbaas-{pool} link set ns-{stem} up
         ip netns exec qlbaas-{pool} haproxy -f {directory}/conf -p {directory}/pid"
    ));
    fs::read_to_string(format!("{directory}/pid")).unwrap().trim().parse().unwrap()
}

fn runs(pid: i32) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

impl Cloud<'_> {
    #[track_caller]
    fn create(&self, kind: &'static str, id: &str, pool: &str, fields: Value) {
        self.server.create(kind, id, pool, fields);
        self.server.wait_for(kind, id, "ACTIVE");
    }

    #[track_caller]
    fn update(&self, kind: &str, id: &str, fields: Value, status: &str) {
        self.server.update(kind, id, fields);
        self.server.wait_for(kind, id, status);
    }

    fn answering(&self) -> Vec<String> {
        self.client.members_answering(VIP, 6)
    }

    fn wire_and_wait_for(&self, vip: &str, member: &str) {
        sh(WIRE_PORTS);
        self.client.wait_for_member(vip, member);
    }

    /// Returns once every pool has been fetched again, and its statuses sent.
    fn resync(&self) {
        self.agent.cli(&["resync"]).ok().unwrap();
    }

    fn the_python_agents_pools_are_taken_over(&mut self) {
        let [kept, hung, deleted] = [1, 2, 3].map(|n| format!("{n}2bdd5d3-2399-4322-a97b-6a2ca902dffe"));
        let pools = [(&kept, 11), (&hung, 12), (&deleted, 13)];
        let old = pools.map(|(pool, last)| deploy_as_python_agent(&self.agent.state, pool, last));
        for (pool, last) in &pools[..2] {
            let with = |fields| captures::patched(fields, json!({"protocol": "TCP", "status": "ACTIVE"}));
            self.server.create("pool", pool, pool, with(json!({})));
            let vip = json!({"address": format!("192.0.2.{last}"), "session_persistence": null});
            self.server.create("vip", &format!("vip-{last}"), pool, with(vip));
            self.server.create("member", &format!("old-{last}"), pool, json!({"status": "ACTIVE"}));
        }
        self.server.start();
        let doctor = self.agent.cli(&["doctor", "lbaas-v1", "--config-file", self.agent.config.to_str().unwrap()]);
        let findings = |check: &str| Vec::from_iter(doctor.stdout.lines().filter(|line| line.contains(check)));
        assert!(findings("it lists 2 load balancers for the host lab")[0].starts_with("ok"), "{doctor:?}");
        assert!(
            [" settings ", " state "].iter().flat_map(|it| findings(it)).all(|it| it.starts_with("ok")),
            "{doctor:?}"
        );

        let identity =
            || sh(&format!("stat -c %i /run/netns/qlbaas-{kept}; cat /sys/class/net/tap00000011-7f/ifindex"));
        let before = identity();
        let mut open = eventually("the Python agent's haproxy", || self.client.connect("192.0.2.11:80"));
        assert_eq!(open.get("/", &[]).unwrap().member(), "a");
        let load = Load::start(self.client, "http://192.0.2.11/", false);
        signal(old[1], Signal::SIGSTOP);
        let alias = format!("{SCRATCH}/neutron-lbaas-agent");
        std::os::unix::fs::symlink(BINARY, &alias).unwrap();
        self.agent.configure(&format!("{}\n[haproxy]\nanswer_timeout = 5", configuration("lab")));
        launch(&self.agent, Command::new(alias));

        wait_for_eq("the namespaces", namespaces, [kept.as_str(), &hung]);
        wait_for("the old directories to go", || pools.iter().all(|(pool, _)| !self.agent.state.join(pool).exists()));
        load.assert_no_failure();
        assert_eq!((identity(), old.map(runs)), (before, [true, false, false]));
        assert_eq!(open.get("/", &[]).unwrap().member(), "a", "the old process finishes its connections");
        drop(open);
        wait_for("the old process to end", || !haproxy_pids(&kept).contains(&old[0]));
        let replacement = haproxy_pids(&kept);
        self.resync();
        assert_eq!((haproxy_pids(&kept), replacement.len()), (replacement, 1));
        for (pool, last) in &pools[..2] {
            assert_eq!(self.client.members_answering(&format!("192.0.2.{last}:80"), 4), ["a"]);
            self.server.delete("vip", &format!("vip-{last}"));
            self.server.delete("pool", pool);
        }
        wait_for("the namespaces to go", || namespaces().is_empty());

        let ours = self.server.calls().into_iter().find(|call| call["method"] == "report_state").unwrap();
        let theirs = captures::captured("cast-report_state");
        for field in ["agent_type", "binary", "host", "topic", "start_flag", "configurations/device_drivers"] {
            let place = format!("/args/agent_state/agent_state/{field}");
            assert_eq!(ours.pointer(&place).unwrap(), theirs[0]["message"].pointer(&place).unwrap());
        }
        self.agent.stop();
        self.agent.configure(&configuration("lab"));
        launch(&self.agent, as_subcommand(Command::new(BINARY)));
    }

    fn a_pool_is_built_up(&self) {
        self.create("pool", "web", "web", json!({}));
        self.create("member", "a", "web", json!({}));
        assert!(namespaces().is_empty() && self.agent.status("web").is_null());

        self.create("vip", "front", "web", json!({"address": "192.0.2.10"}));
        assert_eq!(self.server.database.lock().ports["front"]["binding:host_id"], "lab");
        assert_eq!(sh("cat /sys/class/net/tap00000010-7f/mtu").trim(), "1450");
        self.wire_and_wait_for(VIP, "a");
        let reply = self.client.get(VIP, "/");
        assert_eq!(reply.request().header("X-Forwarded-For"), Some("192.0.2.100"));
        assert!(reply.head.header("Set-Cookie").unwrap().starts_with("SRV=a"));

        let load = Load::start(self.client, &format!("http://{VIP}/"), false);
        self.create("member", "b", "web", json!({"address": "192.0.2.22"}));
        self.update("vip", "front", json!({"session_persistence": null, "connection_limit": 100}), "ACTIVE");
        self.update("pool", "web", json!({"lb_method": "SOURCE_IP"}), "ACTIVE");
        load.assert_no_failure();
        assert_eq!((self.answering().len(), self.client.get(VIP, "/").head.header("Set-Cookie")), (1, None));
        self.update("pool", "web", json!({"lb_method": "ROUND_ROBIN"}), "ACTIVE");
        assert_eq!(self.answering(), ["a", "b"]);
        self.update("member", "a", json!({"weight": 0}), "ACTIVE");
        assert_eq!(self.answering(), ["b"]);
        self.update("member", "a", json!({"weight": 1}), "ACTIVE");
    }

    /// Waits for a health check that begins from now on.
    #[track_caller]
    fn expect_checks_of(&self, path: &str) {
        self.members[0].take_requests();
        wait_for(path, || self.members[0].take_requests().iter().any(|request| request.word(1) == path));
    }

    fn health_and_statistics_are_reported(&self) {
        let monitor = |path| json!({"delay": 1, "max_retries": 1, "url_path": path});
        self.create(MONITOR, "m2", "web", monitor("/second"));
        self.expect_checks_of("/second");
        self.create(MONITOR, "m1", "web", monitor("/first"));
        self.expect_checks_of("/first");
        assert_eq!(self.server.status(MONITOR, "m2"), "ACTIVE");

        self.members[1].set_healthy(false);
        self.server.wait_for("member", "b", "INACTIVE");
        assert_eq!((self.answering(), self.server.status("member", "a")), (vec!["a".to_owned()], "ACTIVE".into()));
        self.update("member", "b", json!({"weight": 2}), "INACTIVE");
        self.members[1].set_healthy(true);
        self.server.wait_for("member", "b", "ACTIVE");

        let total = || self.counter("total_connections");
        let counted = self.agent.status("web")["listeners"][0]["stats"]["total_connections"].as_u64().unwrap();
        self.answering();
        wait_for("the totals to grow", || total() >= counted + 6 && self.counter("bytes_out") > 0);
    }

    fn counter(&self, name: &str) -> u64 {
        self.server.database.lock().stats["web"][name].as_str().unwrap().parse().unwrap()
    }

    fn each_object_can_be_disabled(&self) {
        let while_disabled = |kind, id, check: &dyn Fn()| {
            self.update(kind, id, json!({"admin_state_up": false}), "DISABLED");
            self.resync();
            check();
            assert_eq!(self.server.status(kind, id), "DISABLED");
            self.update(kind, id, json!({"admin_state_up": true}), "ACTIVE");
            wait_for_eq("the members", || self.answering(), ["a", "b"]);
        };
        while_disabled("member", "b", &|| assert_eq!(self.answering(), ["a"]));
        while_disabled(MONITOR, "m1", &|| self.expect_checks_of("/second"));
        self.expect_checks_of("/first");
        while_disabled("pool", "web", &|| assert_eq!(self.client.get(VIP, "/").status, 503));
        while_disabled("vip", "front", &|| assert!(self.client.connect(VIP).is_err()));

        // The answer to one update can overwrite the PENDING of the next, and so hide the member.
        self.update("member", "b", json!({"admin_state_up": false}), "DISABLED");
        self.update("member", "b", json!({"admin_state_up": true, "status": "DISABLED"}), "ACTIVE");
        wait_for_eq("the members", || self.answering(), ["a", "b"]);
    }

    fn bad_input_spoils_only_its_object(&self) {
        let objects = [("pool", "web"), ("vip", "front"), ("member", "a"), (MONITOR, "m1"), (MONITOR, "m2")];
        let only_in_error = |bad: &str, reason: &str| {
            let resync = self.agent.cli(&["resync"]);
            assert!(resync.stdout.contains(reason), "{resync:?}");
            for (kind, id) in objects {
                assert_eq!(self.server.status(kind, id), if id == bad { "ERROR" } else { "ACTIVE" }, "{id}");
            }
            assert_eq!(self.answering(), ["a", "b"]);
        };
        self.server.create("member", "bad", "web", json!({"address": "0.0.0.0"}));
        self.server.wait_for("member", "bad", "ERROR");
        self.agent.wait_for_log("must be the address of one host");
        self.server.delete("member", "bad");
        self.update("member", "a", json!({"weight": 300}), "ERROR");
        self.update("member", "b", json!({"weight": 1}), "ACTIVE");
        only_in_error("a", "weight");

        self.update(MONITOR, "m1", json!({"url_path": "/\n\tserver evil 192.0.2.23:8000"}), "ERROR");
        self.update("member", "a", json!({"weight": 2}), "ACTIVE");
        only_in_error("m1", "url_path");
        self.expect_checks_of("/first");
        self.update(MONITOR, "m1", json!({"url_path": "/mended"}), "ACTIVE");
        self.expect_checks_of("/mended");

        self.update(MONITOR, "m2", json!({"delay": 0}), "ERROR");
        only_in_error("m2", "delay");
        self.update(MONITOR, "m2", json!({"delay": 1}), "ACTIVE");

        let cookie = json!({"session_persistence": {"type": "APP_COOKIE", "cookie_name": "a b\n"}});
        self.update("vip", "front", cookie, "ERROR");
        only_in_error("front", "cookie_name");
        self.update("pool", "web", json!({"lb_method": "SOURCE_IP"}), "ACTIVE");
        assert_eq!(self.answering().len(), 1, "the pool changes although its VIP is in ERROR");
        self.update("pool", "web", json!({"lb_method": "ROUND_ROBIN"}), "ACTIVE");
        self.server.update("vip", "front", json!({"admin_state_up": false}));
        wait_for("a VIP in ERROR to be disabled", || self.client.connect(VIP).is_err());
        self.update("vip", "front", json!({"admin_state_up": true, "session_persistence": null}), "ACTIVE");

        self.create("pool", "spare", "spare", json!({}));
        self.server.create(MONITOR, "early", "spare", json!({"expected_codes": "2xx"}));
        self.server.wait_for(MONITOR, "early", "ERROR");
        self.server.delete(MONITOR, "early");

        self.server.database.lock().drivers.insert("alien".into(), "appliance".into());
        self.server.create("pool", "alien", "alien", json!({}));
        self.server.wait_for("pool", "alien", "ERROR");
    }

    fn members_and_vips_move(&self) {
        self.create("vip", "back", "spare", json!({"address": "192.0.2.11"}));
        sh(WIRE_PORTS);
        self.update("member", "b", json!({"pool_id": "spare"}), "ACTIVE");
        self.client.wait_for_member("192.0.2.11:80", "b");
        wait_for_eq("the members that stay", || self.answering(), ["a"]);
        self.server.delete("vip", "back");

        self.update("vip", "front", json!({"pool_id": "spare"}), "ACTIVE");
        assert_eq!(namespaces(), ["spare"]);
        self.wire_and_wait_for(VIP, "b");

        // The server says nothing to the host that the VIP leaves.
        let other = Node::new("other", &configuration("other"));
        let mut command = Command::new("nsenter");
        command.args(["--target", &other.agent.beside.unwrap().to_string(), "--net", "--mount", BINARY]);
        other.machine.sh("ip address add 192.0.2.3/24 dev br-lb");
        launch(&other.agent, as_subcommand(command));
        eventually("the other host to be connected", || other.agent.cli(&["resync"]).ok());
        self.server.database.lock().hosts.insert("far".into(), "other".into());
        self.create("pool", "far", "far", json!({}));
        self.create("member", "c", "far", json!({"address": "192.0.2.23"}));
        self.update("vip", "front", json!({"pool_id": "far"}), "ACTIVE");
        assert_eq!(self.server.database.lock().ports["front"]["binding:host_id"], "other");
        wait_for("the VIP to leave", || namespaces().is_empty());
        other.machine.sh(WIRE_PORTS);
        self.client.wait_for_member(VIP, "c");

        self.update("vip", "front", json!({"pool_id": "web"}), "ACTIVE");
        other.agent.wait_for_status("far", "to go", Value::is_null);
        self.server.update("member", "b", json!({"pool_id": "web"}));
        self.wire_and_wait_for(VIP, "b");
        assert_eq!(self.server.database.lock().ports["front"]["binding:host_id"], "lab");
    }

    fn a_disabled_agent_withdraws(&self) {
        self.server.cast("lab", "agent_updated", json!({"payload": {"admin_state_up": false}}));
        wait_for("the namespace to go", || namespaces().is_empty());
        self.update("pool", "web", json!({"name": "renamed"}), "ACTIVE");
        assert!(namespaces().is_empty());
        self.server.cast("lab", "agent_updated", json!({"payload": {"admin_state_up": true}}));
        self.agent.wait_for_status("web", "to serve", |status| status["name"] == "renamed");
        self.wire_and_wait_for(VIP, "b");
        wait_for_eq("the members", || self.answering(), ["a", "b"]);
    }

    fn a_restart_with_the_server_down_interrupts_nothing(&mut self) {
        let (before, load) =
            (self.agent.only_haproxy("web"), Load::start(self.client, &format!("http://{VIP}/"), true));
        self.server.stop();
        self.agent.kill();
        self.agent.configure(&format!("{}\nresync_interval = 1", configuration("lab")));
        launch(&self.agent, as_subcommand(Command::new(BINARY)));
        self.agent.wait_for_log("get_ready_devices: no answer");
        load.assert_no_failure();
        assert_eq!(haproxy_pids("web"), [before]);
        signal(before, Signal::SIGKILL);
        self.client.wait_for_member(VIP, "a");

        self.server.delete("member", "b");
        self.server.start();
        wait_for_eq("the members", || self.answering(), ["a"]);
    }

    fn lost_casts_are_made_up_for(&mut self) {
        self.update(MONITOR, "m1", json!({"admin_state_up": false}), "DISABLED");
        self.update("member", "a", json!({"admin_state_up": false}), "DISABLED");
        self.server.loses_casts = true;
        self.server.update("member", "a", json!({"admin_state_up": true, "status": "DISABLED"}));
        self.server.update(MONITOR, "m1", json!({"admin_state_up": true}));
        self.server.create("pool", "late", "late", json!({}));
        self.server.create("vip", "late", "late", json!({"address": "192.0.2.12"}));
        self.create("member", "b", "web", json!({"address": "192.0.2.22"}));
        self.client.wait_for_member(VIP, "b");
        self.server.wait_for(MONITOR, "m1", "ACTIVE");
        self.server.wait_for("member", "a", "ACTIVE");
        self.server.wait_for("vip", "late", "ACTIVE");

        // Being left off the list is no proof that a pool has gone.
        self.server.database.lock().hosts.insert("web".into(), "elsewhere".into());
        self.server.delete("vip", "late");
        self.server.delete("pool", "late");
        wait_for_eq("the namespaces", namespaces, ["web"]);
        self.agent.wait_for_log("the server no longer lists it on this host. It keeps serving");
        assert_eq!(self.answering(), ["a", "b"]);
        self.server.database.lock().hosts.insert("web".into(), "lab".into());
        self.server.loses_casts = false;

        self.agent.stop();
        self.agent.configure(&configuration("lab"));
        launch(&self.agent, as_subcommand(Command::new(BINARY)));
        eventually("a resync", || self.agent.cli(&["resync"]).ok());
    }

    fn a_pool_is_taken_apart(&self) {
        self.server.delete(MONITOR, "m1");
        self.expect_checks_of("/second");
        self.server.delete("member", "a");
        wait_for_eq("the members", || self.answering(), ["b"]);

        let mut open = self.client.connect(VIP).unwrap();
        open.get("/", &[]).unwrap();
        wait_for("a connection to be counted", || self.counter("active_connections") > 0);
        self.members[1].set_healthy(false);
        self.server.wait_for("member", "b", "INACTIVE");
        self.server.delete("vip", "front");
        self.server.wait_for("member", "b", "ACTIVE");
        wait_for("the namespace to go", || namespaces().is_empty());
        wait_for_eq("the open connections", || self.counter("active_connections"), 0);
        assert_eq!(self.server.status("pool", "web"), "ACTIVE");
        self.server.delete("pool", "web");
        self.resync();
        assert_eq!(sh(&format!("ls {}/v2; ip -brief link | grep ^tap || true", self.agent.state.display())), "");
    }
}
