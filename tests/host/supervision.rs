//! haproxy outlives the agent, and the agent replaces a haproxy that dies or hangs.

use std::fs;

use nix::sys::signal::Signal;

use crate::changes::{VIP, Web, hold, server_name, start_members};
use crate::support::*;

/// With this, nothing that a test waits for can be the work of a poll.
const NO_POLLS: &str = "periodic_interval = 86400";

#[track_caller]
fn wait_for_successor(host: &Host, agent: &Agent, pid: i32) -> i32 {
    wait_for("another haproxy", || agent.only_haproxy("web") != pid);
    eventually("it to serve", || host.client.try_get(VIP, "/", &[]));
    agent.only_haproxy("web")
}

#[test]
fn a_killed_haproxy_is_replaced_at_once_and_one_that_keeps_dying_is_reported() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::start(NO_POLLS);
        Web::of(&[1]).apply(&agent);
        let mut pid = agent.only_haproxy("web");

        // The first to die is an adopted one, and so not the agent's child.
        agent.restart();
        agent.wait_until_applied("web");
        assert_eq!(agent.only_haproxy("web"), pid);
        for deaths in 0.. {
            if agent.log().contains("haproxy keeps dying") {
                break;
            }
            assert!(deaths < 100, "it was never backed off");
            signal(pid, Signal::SIGKILL);
            pid = wait_for_successor(host, &agent, pid);
        }
        assert!(agent.log().contains("; the next start is in "));
        agent.wait_for_status("web", "to report it", |status| status["error"].to_string().contains("keeps dying"));
    });
}

#[test]
fn a_hung_haproxy_is_replaced() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::start("");
        Web::of(&[1]).apply(&agent);
        let pid = agent.only_haproxy("web");
        agent.stop();
        signal(pid, Signal::SIGSTOP);
        agent.configure("[haproxy]\nanswer_timeout = 1");
        agent.launch();
        wait_for_successor(host, &agent, pid);
        agent.wait_for_log(&format!("ending haproxy {pid}, which has stopped answering"));
    });
}

#[test]
fn check_child_processes_options_are_honoured() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::start("[agent]\ncheck_child_processes_action = exit");
        let mut web = Web::of(&[1]);
        web.apply(&agent);
        // The end of a replaced process is no death.
        web.reload(&agent);
        let pid = agent.only_haproxy("web");
        web.members.insert(1, "weight: 2");
        assert_eq!(web.apply(&agent), "live");
        signal(pid, Signal::SIGKILL);
        wait_for_eq("the agent's status", || agent.exit_status().and_then(|status| status.code()), Some(1));
        assert!(agent.log().contains("check_child_processes_action"));

        agent.configure("[agent]\ncheck_child_processes_interval = 0");
        agent.launch();
        agent.wait_until_applied("web");
        signal(wait_for_successor(host, &agent, pid), Signal::SIGKILL);
        agent.wait_for_status("web", "to stay dead", |status| status["error"].to_string().contains("has died"));
        assert_eq!(haproxy_pids("web"), [0; 0]);
    });
}

#[test]
fn a_restarted_agent_adopts_haproxy_and_repairs_its_files() {
    isolated(|host| {
        let _members = start_members::<2>(host);
        let agent = Agent::start("");
        let mut web = Web::of(&[1]);
        web.apply(&agent);
        let (pid, mut held) = (agent.only_haproxy("web"), hold(host));

        agent.kill();
        web.members.insert(2, "");
        agent.write("web", &web.text());
        agent.launch();
        assert_eq!(agent.wait_until_applied("web")["last_change"]["method"], "live");
        assert_eq!(host.client.members_answering(VIP, 4), ["m1", "m2"]);

        let (config, directory) = (agent.haproxy_config("web"), agent.directory("web"));
        for damage in ["rm haproxy.conf", "echo edited >>haproxy.conf", "rm haproxy.pid"] {
            sh(&format!("cd {}; {damage}", directory.display()));
            wait_for_eq("the configuration", || agent.haproxy_config("web"), config.clone());
            assert_eq!(agent.only_haproxy("web"), pid, "{damage}");
        }
        assert_eq!(held.get("/", &[]).unwrap().status, 200);
        drop(held);

        // Only a new process can bring the socket back.
        for socket in ["haproxy_stats.sock", "haproxy_agent.sock"] {
            let pid = agent.only_haproxy("web");
            fs::remove_file(directory.join(socket)).unwrap();
            wait_for_successor(host, &agent, pid);
            assert!(directory.join(socket).exists());
        }
        wait_for_eq("the configuration", || agent.haproxy_config("web"), config);
        assert_eq!(agent.server_column("web", "status").len(), 2);
    });
}

#[test]
fn an_agent_killed_during_a_change_leaves_no_stray_process_and_no_half_of_it() {
    isolated(|host| {
        let _members = start_members::<2>(host);
        // A haproxy that waits at a gate before it starts, while there is one.
        let [slow, gate, waiting] = ["slow", "gate", "waiting"].map(|name| format!("{SCRATCH}/{name}"));
        let script = format!(
            "#!/bin/sh\n\
             case \"$*\" in *-D*) if [ -p {gate} ]; then : >{waiting}; read -r _ <{gate}; fi; esac\n\
             exec /usr/sbin/haproxy \"$@\"\n"
        );
        sh(&format!("cat >{slow} <<'END'\n{script}END\nchmod 755 {slow}"));
        let agent = Agent::start(&format!("[haproxy]\nbinary = {slow}"));

        // First during the start, then during a reload.
        let mut web = Web::of(&[1]);
        for generation in 0..2 {
            sh(&format!("rm -f {waiting}; mkfifo {gate}"));
            agent.write("web", &Web { generation: 10 + generation, ..Web::of(&[2]) }.text());
            wait_for("haproxy to be starting", || fs::exists(&waiting).unwrap());
            agent.kill();
            agent.write("web", &web.text());
            agent.launch();
            sh(&format!("exec 3>{gate}; rm {gate}; echo >&3"));
            agent.wait_until_applied("web");
            agent.only_haproxy("web");
            assert_eq!(host.client.members_answering(VIP, 4), ["m1"]);
        }

        // A live change stages its file, sends its commands, and only then puts the file in place.
        agent.kill();
        fs::write(agent.directory("web").join("haproxy.conf.pending"), "").unwrap();
        agent.ask_haproxy("web", &format!("set server web/{} weight 0", server_name(1)));
        agent.launch();
        agent.wait_until_applied("web");
        assert_eq!(host.client.members_answering(VIP, 4), ["m1"]);
        web.members.insert(2, "");
        assert_eq!(web.apply(&agent), "live");
    });
}

/// The lab's interoperability tests do this with the Python agent itself.
#[test]
fn haproxy_passes_from_the_python_agent_and_back() {
    isolated(|host| {
        let _members = start_members::<2>(host);
        let agent = Agent::start("");
        let mut web = Web { pool: "session_persistence: {type: HTTP_COOKIE}", ..Web::of(&[1, 2]) };
        web.apply(&agent);
        let directory = agent.directory("web").display().to_string();
        let take_over_as_python = || {
            let ours = agent.only_haproxy("web");
            agent.stop();
            let server = |n| format!("  server {0} 192.0.2.2{n}:8000 weight 1 cookie {0}\n", server_name(n));
            let config = format!(
                "global\n  daemon\n  user nobody\n  stats socket {directory}/haproxy_stats.sock mode 0666 level user\n\
                 defaults\n  mode http\n  timeout connect 60s\n  timeout client 60s\n  timeout server 60s\n\
                 frontend http_80\n  bind 192.0.2.10:80\n  default_backend web\n\
                 backend web\n  cookie SRV insert indirect nocache\n{}{}",
                server(1),
                server(2)
            );
            fs::write(format!("{directory}/haproxy.conf"), config).unwrap();
            let files = format!("-f {directory}/haproxy.conf -p {directory}/haproxy.pid");
            sh(&format!("ip netns exec qlbaas-web /usr/sbin/haproxy {files} -sf $(cat {directory}/haproxy.pid)"));
            wait_for_successor(host, &agent, ours)
        };

        let pid = take_over_as_python();
        let reply = host.client.get(VIP, "/");
        let cookie = format!("Cookie: {}", reply.head.header("set-cookie").unwrap().split(';').next().unwrap());
        fs::remove_file(format!("{directory}/record.json")).unwrap();
        for _ in 0..2 {
            agent.launch();
            agent.wait_until_applied("web");
            agent.wait_for_status("web", "to count", |status| status["stats"]["total_connections"].as_u64() > Some(0));
            assert_eq!(agent.only_haproxy("web"), pid);
            agent.stop();
        }
        assert_eq!(sh(&format!("find {directory} -perm -o+w")), "");

        agent.launch();
        web.members.insert(1, "weight: 2");
        assert_eq!(web.apply(&agent), "reload");
        for _ in 0..4 {
            assert_eq!(host.client.try_get(VIP, "/", &[&cookie]).unwrap().member(), reply.member());
        }

        // What it serves this time is not the model, so it is not kept.
        let pid = take_over_as_python();
        agent.launch();
        wait_for_successor(host, &agent, pid);
        assert_eq!(agent.server_column("web", "weight")[&server_name(1)], "2");
    });
}
