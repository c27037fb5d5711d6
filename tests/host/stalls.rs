//! No disk, socket or client holds up the agent.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::changes::{VIP, Web, hold, start_members};
use crate::support::*;

/// Until the guard is dropped, whatever touches the path waits, as on a network file system whose server has gone.
fn hang(path: &Path) -> impl Drop + use<> {
    let server = File::options().read(true).write(true).open("/dev/fuse").unwrap();
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", server.as_raw_fd());
    mount(Some("silent"), path, Some("fuse"), MsFlags::empty(), Some(&*options)).unwrap();
    scopeguard::guard((server, path.to_owned()), |(_server, path)| umount2(&path, MntFlags::MNT_DETACH).unwrap())
}

#[track_caller]
fn wait_for_error(agent: &Agent, id: &str, text: &str) {
    agent.wait_for_status(id, text, |status| status["error"].as_str().is_some_and(|error| error.contains(text)));
}

fn kill_and_await_a_start(host: &Host) {
    let pid = *haproxy_pids("web").last().unwrap();
    signal(pid, Signal::SIGKILL);
    wait_for("another haproxy", || haproxy_pids("web").last().is_some_and(|new| *new > pid));
    host.client.wait_for_member(VIP, "m1");
}

#[test]
fn a_dead_haproxy_is_replaced_on_a_disk_that_is_read_only_or_out_of_inodes() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::new("");
        let (state, web) = (agent.state.display(), agent.directory("web").display().to_string());
        sh(&format!("mkdir {state}; mount -t tmpfs -o nr_inodes=100 tmpfs {state}"));
        agent.launch();
        Web::of(&[1]).apply(&agent);
        for (damage, repair) in [
            (format!("mount --bind -o ro {web} {web}"), format!("umount --lazy {web}")),
            (format!("mkdir {state}/full; cd {state}/full; touch $(seq 100) || true"), format!("rm -r {state}/full")),
        ] {
            sh(&damage);
            kill_and_await_a_start(host);
            let is_in_refuge = || agent.status("web")["warning"].to_string().contains("runs from /run/lbaas-agent");
            wait_for("a warning", is_in_refuge);
            assert_eq!(sh("find /run/lbaas-agent -type f -perm /go+rw ! -name haproxy.pid"), "");
            let pids = haproxy_pids("web");
            agent.restart();
            wait_for("the next agent to know", is_in_refuge);
            assert_eq!(haproxy_pids("web"), pids);

            sh(&repair);
            wait_for("its return", || !is_in_refuge());
            assert!(!pids.contains(&agent.only_haproxy("web")) && sh("ls /run/lbaas-agent").is_empty());
            assert_eq!(host.client.get(VIP, "/").status, 200);
        }
    });
}

#[test]
fn a_certificate_that_does_not_answer_holds_up_no_other_load_balancer() {
    isolated(|_| {
        let agent = Agent::start("");
        let mount = Path::new(SCRATCH).join("certificates");
        fs::create_dir(&mount).unwrap();
        let hanging = hang(&mount);
        let tls = format!("TERMINATED_HTTPS, default_tls_container_ref: {}/site.pem, protocol_port", mount.display());
        // More than there are readers.
        for n in 1..=5 {
            agent.write(
                &format!("secure{n}"),
                &http_balancer(&format!("192.0.2.1{n}"), &[]).replace("HTTP, protocol_port", &tls),
            );
        }
        (1..=5).for_each(|n| wait_for_error(&agent, &format!("secure{n}"), "site.pem: it does not answer"));
        agent.apply("web", &http_balancer("192.0.2.10", &[]));
        agent.remove("web");
        drop(hanging);
        wait_for_error(&agent, "secure1", "cannot read");
    });
}

#[test]
fn a_directory_that_does_not_answer_holds_up_no_respawn_command_stop_or_start() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::start("");
        Web::of(&[1]).apply(&agent);
        fs::write(agent.files.join(".new"), http_balancer("192.0.2.11", &[])).unwrap();
        let beneath = File::open(&agent.files).unwrap();

        let hanging = hang(&agent.files);
        for _ in 0..2 {
            wait_for_error(&agent, "web", "does not answer");
            kill_and_await_a_start(host);
            assert_eq!(agent.cli(&["resync", "web"]).code, Some(1));
            agent.restart();
        }
        rustix::fs::renameat(&beneath, ".new", &beneath, "late.yaml").unwrap();
        wait_for_error(&agent, "web", "does not answer");
        drop(hanging);
        agent.wait_until_applied("web");
        agent.wait_until_applied("late");
    });
}

#[test]
fn a_state_disk_that_takes_no_writes_stops_no_check_or_respawn_and_is_named() {
    isolated(|host| {
        let _web = start_members::<1>(host);
        let _dns = [host.udp_member("a", "192.0.2.31:53"), host.udp_member("b", "192.0.2.32:53")];
        let agent = Agent::new("metrics_address = 127.0.0.1:9876");
        let state = agent.state.display();
        sh(&format!(
            "cd {SCRATCH}; truncate -s 16M disk; mkfs.ext4 -q disk; mkdir {state}; mount -o loop disk {state}"
        ));
        agent.launch();
        let pools = [
            pool("web", "HTTP", &["192.0.2.21:8000"], json!({})),
            pool(
                "dns",
                "UDP",
                &["192.0.2.31:53", "192.0.2.32:53"],
                json!({"healthmonitor": monitor("PING", json!({"timeout": 2}))}),
            ),
        ];
        let listeners = [listener("HTTP", 80, "web", json!({})), listener("UDP", 53, "dns", json!({}))];
        agent.apply("web", &balancer(json!({"listeners": listeners, "pools": pools})));
        agent.wait_for_status("web", "to be online", |status| status["operating_status"] == "ONLINE");

        sh(&format!("fsfreeze --freeze {state}"));
        let frozen = scopeguard::guard((), |()| drop(try_sh(&format!("fsfreeze --unfreeze {state}"))));
        host.client.get(VIP, "/");
        wait_for_error(&agent, "web", "the disk of the state directory does not answer");
        assert!(sh("curl --silent --include 127.0.0.1:9876/healthz").starts_with("HTTP/1.1 503"));
        for n in 1..=3 {
            agent.write(&format!("new{n}"), &http_balancer(&format!("192.0.2.1{n}"), &[]));
        }
        host.servers.sh("ip address delete 192.0.2.32/24 dev eth0");
        agent.wait_for_log("member dns_192.0.2.32_53 is down");
        wait_for("the dead member to get no flow", || (0..4).all(|_| host.client.udp_flow(&vip(53)).ask().is_ok()));

        kill_and_await_a_start(host);

        drop(frozen);
        wait_for("haproxy to run from the state directory", || agent.status("web")["warning"].is_null());
        agent.only_haproxy("web");
        for id in ["web", "new1", "new2", "new3"] {
            agent.wait_until_applied(id);
        }
        assert!(listener_status(&agent.status("web"), 80)["stats"]["total_connections"].as_u64() >= Some(1));
    });
}

#[test]
fn a_state_disk_that_does_not_answer_holds_up_no_heartbeat_command_or_stop() {
    isolated(|_| {
        let (_broker, provider) = (Broker::start(Broker::ACCOUNT), Plugin::as_provider());
        let agent = crate::provider::start("stalled", "interface_driver = linuxbridge");
        // One for each of the threads that tend them.
        for id in ["one", "two", "three"] {
            crate::provider::apply(&provider, "stalled", id, id.len() as u64, json!([]), json!([]));
            agent.wait_for_status(id, "to be served", |status| status["provisioning_status"] == "ACTIVE");
        }

        let _hanging = hang(&agent.state.join("v2"));
        wait_for_error(&agent, "one", "the agent's work is held up");
        let clock = || crate::provider::last_from(&provider, "stalled", "heartbeat").unwrap()["clock"].clone();
        let before = clock();
        wait_for("another heartbeat", || clock() != before);
        agent.stop();
    });
}

/// Sessions on one of haproxy's sockets, of which haproxy has accepted the first `answered`.
fn readers(agent: &Agent, socket: &str, count: usize, answered: usize) -> Vec<UnixStream> {
    let open = |index| {
        let mut reader = UnixStream::connect(agent.directory("web").join(socket)).unwrap();
        reader.write_all(b"prompt\nset timeout cli 600\n").unwrap();
        if index < answered {
            reader.read_exact(&mut [0]).unwrap();
        }
        reader
    };
    (0..count).map(open).collect()
}

fn readers_of_its_socket_get_no_haproxy_killed(host: &Host, haproxy: &str) {
    let _members = start_members::<2>(host);
    let agent = Agent::start(haproxy);
    let mut web = Web::of(&[1]);
    web.apply(&agent);
    let (pid, mut held, _readers) =
        (agent.only_haproxy("web"), hold(host), readers(&agent, "haproxy_stats.sock", 70, 50));

    agent.wait_for_status("web", "to be read", |status| status["stats"]["total_connections"] == 1);
    web.members.insert(1, "weight: 2");
    assert_eq!(web.apply(&agent), "live");
    assert_eq!((agent.only_haproxy("web"), held.get("/", &[]).unwrap().status), (pid, 200));
    web.reload(&agent);
    assert_eq!(host.client.get(VIP, "/").status, 200);
    assert!(!agent.log().contains("WARN"));
}

on_each_haproxy!(readers_of_its_socket_get_no_haproxy_killed);

#[test]
fn an_adopted_haproxy_with_one_socket_full_of_readers_is_reloaded_and_not_killed() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::start("");
        Web::of(&[1]).apply(&agent);
        let ours = agent.only_haproxy("web");
        agent.stop();
        let directory = agent.directory("web").display().to_string();
        Machine::existing("qlbaas-web").sh(&format!(
            "cd {directory}; sed -i '/haproxy_agent.sock/d; /stats maxconn/d' haproxy.conf; rm haproxy_agent.sock
             /usr/sbin/haproxy -f {directory}/haproxy.conf -p {directory}/haproxy.pid -D -sf {ours} >/dev/null 2>&1"
        ));
        let (earlier, mut held, readers) =
            (agent.only_haproxy("web"), hold(host), readers(&agent, "haproxy_stats.sock", 10, 10));

        agent.configure("[haproxy]\nanswer_timeout = 1");
        agent.launch();
        agent.wait_until_applied("web");
        assert_eq!(held.get("/", &[]).unwrap().status, 200);
        drop((held, readers));
        assert_ne!(agent.only_haproxy("web"), earlier);
    });
}

#[test]
fn readers_of_the_agents_own_socket_bring_a_reload_and_no_kill() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::start("[haproxy]\nanswer_timeout = 1");
        Web::of(&[1]).apply(&agent);
        let (pid, mut held) = (agent.only_haproxy("web"), hold(host));
        let _readers = readers(&agent, "haproxy_agent.sock", 10, 10);
        wait_for("a second haproxy", || haproxy_pids("web").len() == 2);
        assert_eq!((held.get("/", &[]).unwrap().status, haproxy_pids("web")[0]), (200, pid));
    });
}

#[test]
fn resync_of_one_waits_for_no_other_and_fails_unless_it_is_served_as_asked() {
    isolated(|host| {
        let _members = start_members::<2>(host);
        let agent = Agent::start("");
        Web::of(&[1]).apply(&agent);
        agent.apply("stopped", &http_balancer("192.0.2.11", &["192.0.2.21"]));
        let stopped = agent.only_haproxy("stopped");
        signal(stopped, Signal::SIGSTOP);
        agent.write("stopped", &http_balancer("192.0.2.11", &["192.0.2.22"]));

        for (file, code, said) in [
            (Web::of(&[2]).text(), 0, "ACTIVE"),
            (Web::of(&[1]).text().replace("br-lb", "br-absent"), 1, "br-absent"),
            (Web::of(&[1]).text().replace("lb_algorithm", "algorithm"), 1, "unknown field"),
        ] {
            agent.write("web", &file);
            let resync = agent.cli(&["resync", "web"]);
            assert!(resync.code == Some(code) && resync.stdout.contains(said), "{resync:?}");
            assert_eq!(host.client.get(VIP, "/").member(), "m2");
        }
        fs::remove_file(agent.file("web")).unwrap();
        agent.cli(&["resync", "web"]).ok().unwrap();
        assert!(!fs::exists("/run/netns/qlbaas-web").unwrap());
        assert!(haproxy_pids("stopped") == [stopped] && !agent.log().contains("stopped answering"));
    });
}

#[test]
fn neither_idle_clients_nor_checks_use_up_the_descriptors() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::new("");
        crate::isolation::launch_after(&agent, "ulimit -n 600");
        Web::of(&[1]).apply(&agent);
        // Each check of these waits for an answer that never comes.
        host.servers.sh("nft add table ip t; nft 'add chain ip t c { type filter hook input priority 0; }'; nft add rule ip t c meta l4proto icmp drop");
        let silent: Vec<_> = (1..=700).map(|port| format!("192.0.2.21:{port}")).collect();
        let silent = pool(
            "silent",
            "UDP",
            &Vec::from_iter(silent.iter().map(String::as_str)),
            json!({"healthmonitor": monitor("PING", json!({}))}),
        );
        let fields = json!({"vip_address": "192.0.2.11", "listeners": [listener("UDP", 53, "silent", json!({}))], "pools": [silent]});
        agent.apply("checked", &balancer(fields));
        let _idle: Vec<_> = (0..700).map(|_| UnixStream::connect(agent.state.join("control.sock")).unwrap()).collect();

        kill_and_await_a_start(host);
        agent.cli(&["status"]).ok().unwrap();
        assert!(!agent.log().contains("Too many open files"));
    });
}
