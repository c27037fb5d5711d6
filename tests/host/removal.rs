//! Nothing is removed, or served twice, by accident.

use std::fs;
use std::os::fd::AsRawFd;
use std::process::Command;

use serde_json::{Value, json};

use crate::changes::{VIP, Web, hold, start_members};
use crate::standalone::idle;
use crate::support::*;

const ELSEWHERE: &str = "is not the directory that had its file";

/// Returns once a delete would have been carried out.
#[track_caller]
fn assert_kept(agent: &Agent, ids: &[&str]) {
    for id in ids {
        let resync = agent.cli(&["resync", id]);
        let is_explained = resync.stdout.contains(ELSEWHERE) && resync.stdout.contains(&format!("release {id}"));
        assert!(resync.code == Some(1) && is_explained, "{resync:?}");
        assert!(fs::exists(format!("/run/netns/qlbaas-{id}")).unwrap());
    }
}

#[test]
fn a_wrong_directory_removes_nothing_until_it_is_released() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let mut agent = Agent::start("");
        Web::of(&[1]).apply(&agent);
        agent.apply("spare", &idle(11));
        agent.apply("old", &idle(12));
        let (pid, right) = (agent.only_haproxy("web"), agent.files.clone());

        agent.files = right.with_extension("wrong");
        fs::create_dir(&agent.files).unwrap();
        agent.restart();
        assert_kept(&agent, &["web", "spare", "old"]);

        // Neither other files nor one of its own make it the known directory, now or for the next agent.
        agent.apply("new", &idle(13));
        agent.apply("spare", &idle(11));
        agent.restart();
        assert_kept(&agent, &["web", "old"]);
        agent.remove("new");
        agent.cli(&["release", "old"]).ok().unwrap();
        assert!(agent.status("old").is_null() && !fs::exists("/run/netns/qlbaas-old").unwrap());

        agent.files = right;
        agent.restart();
        agent.wait_until_applied("web");
        assert_eq!((agent.only_haproxy("web"), host.client.get(VIP, "/").status), (pid, 200));
        agent.remove("web");
    });
}

#[test]
fn unmounting_the_volume_removes_nothing_and_a_new_version_does() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::new("");
        let (files, beneath) = (agent.files.display(), fs::File::open(&agent.files).unwrap());
        sh(&format!("cd {SCRATCH}; mkdir volume empty v2; mount -t tmpfs tmpfs volume; mount --bind volume {files}"));
        agent.launch();
        Web::of(&[1]).apply(&agent);
        agent.apply("spare", &idle(11));
        agent.apply("old", &idle(12));

        // What was there before the volume is no new version.
        fs::write(format!("/proc/self/fd/{}/spare.yaml", beneath.as_raw_fd()), idle(11)).unwrap();
        sh(&format!("umount --lazy {files}"));
        agent.wait_for_log(ELSEWHERE);
        assert_kept(&agent, &["web", "old"]);
        sh(&format!("cd {SCRATCH}; rm volume/old.yaml; mount --bind volume {files}"));
        agent.wait_for_status("old", "to be removed", Value::is_null);
        agent.wait_until_applied("web");

        let link = |target: &str| sh(&format!("cd {SCRATCH}; ln -s {SCRATCH}/{target} new; mv -T new {files}"));
        sh(&format!("umount --lazy {files}; rm -r {files}; cp {SCRATCH}/volume/web.yaml {SCRATCH}/v2"));
        link("empty");
        assert_kept(&agent, &["web", "spare"]);
        link("volume");
        agent.cli(&["resync"]).ok().unwrap();
        link("v2");
        agent.wait_for_status("spare", "to be removed", Value::is_null);
        agent.wait_until_applied("web");
        assert_eq!(host.client.get(VIP, "/").status, 200);
    });
}

#[test]
fn a_state_directory_refuses_another_mode() {
    isolated(|_| {
        let agent = Agent::start("interface_driver = linuxbridge\ntransport_url = rabbit://guest:guest@127.0.0.1:1/");
        agent.apply("web", &idle(10));
        agent.stop();
        // The second round is for a directory of a release that recorded no mode.
        for _ in 0..2 {
            for mode in [&["octavia"][..], &[], &["doctor", "octavia"]] {
                let mut command = Command::new(BINARY);
                let refused = run(command
                    .args(mode)
                    .arg("--config-file")
                    .arg(&agent.config)
                    .arg("--state-dir")
                    .arg(&agent.state));
                let said = format!("{}{}", refused.stdout, refused.stderr);
                assert!(refused.code == Some(1) && said.contains("holds the state of the standalone mode"), "{said}");
            }
            sh(&format!("rm -f {}/agent.json", agent.state.display()));
        }
        agent.launch();
        agent.wait_until_applied("web");
    });
}

#[test]
fn a_state_directory_that_is_moved_copied_or_lost_leaves_one_haproxy() {
    isolated(|host| {
        let _members = (start_members::<2>(host), host.tcp_member("echo", "192.0.2.21:9000"));
        let file = |member: u8| {
            let web = pool("web", "HTTP", &[&format!("192.0.2.2{member}:8000")], json!({}));
            let listeners = [listener("HTTP", 80, "web", json!({})), listener("TCP", 90, "raw", json!({}))];
            balancer(
                json!({"listeners": listeners, "pools": [web, pool("raw", "TCP", &["192.0.2.21:9000"], json!({}))]}),
            )
        };
        let mut agent = Agent::start("");
        agent.apply("web", &file(1));
        for (round, step) in ["mv OLD NEW", "cp -a OLD NEW", "rm -r OLD"].into_iter().enumerate() {
            let (old, member) = (agent.only_haproxy("web"), [2, 1][round % 2]);
            let mut held = host.client.connect(&vip(90)).unwrap();
            held.read_line().unwrap();
            agent.stop();
            let new = agent.state.with_extension(round.to_string());
            sh(&step.replace("OLD", agent.state.to_str().unwrap()).replace("NEW", new.to_str().unwrap()));
            agent.state = new;
            agent.write("web", &file(member));
            agent.launch();
            agent.wait_until_applied("web");

            assert_eq!(host.client.members_answering(VIP, 20), [format!("m{member}")], "{step}");
            assert_eq!(held.echo("still here").unwrap(), "still here", "{step}");
            drop(held);
            assert_ne!(agent.only_haproxy("web"), old, "{step}");
        }
    });
}

#[test]
fn a_namespace_that_the_state_directory_has_lost_is_named_and_can_be_released() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::start("");
        Web::of(&[1]).apply(&agent);
        let pid = agent.only_haproxy("web");
        agent.stop();
        sh(&format!("rm -r {} {}", agent.state.display(), agent.file("web").display()));
        agent.launch();
        assert_eq!(host.client.get(VIP, "/").status, 200);

        let doctor = || agent.cli(&["doctor", "standalone", "--config-file", agent.config.to_str().unwrap()]).stdout;
        assert!(doctor().contains("qlbaas-web"), "{}", doctor());
        assert_eq!(agent.cli(&["release", "we"]).code, Some(1));
        agent.cli(&["release", "web"]).ok().unwrap();
        wait_for("its haproxy to end", || !pids().any(|it| it == pid));
        assert!(!doctor().contains("qlbaas-web") && !sh("ip link").contains(": tap"));
    });
}

#[test]
fn a_state_directory_that_goes_under_a_running_agent_is_made_again() {
    isolated(|host| {
        let _members = start_members::<1>(host);
        let agent = Agent::start("");
        Web::of(&[1]).apply(&agent);
        let mut held = hold(host);
        fs::rename(&agent.state, agent.state.with_extension("gone")).unwrap();
        agent.wait_for_log("the state directory had gone");
        eventually("the agent to answer", || agent.cli(&["status"]).ok());
        assert_eq!(held.get("/", &[]).unwrap().status, 200);
        assert!(run(&mut agent.command()).stderr.contains("another agent is running"));
        wait_for("the record", || agent.directory("web").join("record.json").exists());
        assert!(agent.state.join("agent.json").exists());
    });
}

#[test]
fn resync_fails_while_a_file_is_not_served_for_its_name() {
    isolated(|_| {
        let agent = Agent::start("");
        agent.write("two words", &idle(10));
        let resync = agent.cli(&["resync"]);
        assert!(resync.code == Some(1) && resync.stderr.contains("two words.yaml"), "{resync:?}");
    });
}
