//! The standalone source follows its directory, and loses nothing to what happens there.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::*;

const VIP: &str = "192.0.2.10:80";

fn web(members: &[&str]) -> String {
    http_balancer("192.0.2.10", members)
}

/// A load balancer with no haproxy, which is quick to make.
pub fn idle(host_number: u8) -> String {
    format!("vip_address: 192.0.2.{host_number}\nvip_network: {{bridge: br-lb, cidr: 192.0.2.0/24}}\nlisteners: []\n")
}

fn members(host: &Host) -> [Member; 2] {
    [host.http_member("a", "192.0.2.21:8000"), host.http_member("b", "192.0.2.22:8000")]
}

fn has_namespace(id: &str) -> bool {
    Path::new(&format!("/run/netns/qlbaas-{id}")).exists()
}

#[track_caller]
fn wait_for_error(agent: &Agent, id: &str, text: &str) {
    agent.wait_for_status(id, text, |status| status["error"].as_str().is_some_and(|error| error.contains(text)));
}

#[test]
fn a_bad_file_leaves_the_last_good_version_serving() {
    isolated(|host| {
        let _members = members(host);
        let agent = Agent::start("");
        let good = web(&["192.0.2.21"]);
        agent.apply("web", &good);
        let pids = haproxy_pids("web");

        assert!(
            agent
                .refuse("web", "")
                .ends_with("web.yaml: the file is empty; describe a load balancer in it, or delete the file")
        );
        assert!(agent.refuse("web", &good[..good.len() - 5]).contains("invalid YAML"));
        let misspelt = web(&["192.0.2.22"]).replace("lb_algorithm", "lb_algoritm");
        assert!(
            agent
                .refuse("web", &misspelt)
                .ends_with("web.yaml:8:5: pools[0].lb_algoritm: unknown field; did you mean lb_algorithm?")
        );
        agent.restart();
        wait_for_error(&agent, "web", "lb_algoritm");
        agent.wait_for_status("web", "to be online", |status| status["operating_status"] == "ONLINE");
        assert_eq!(host.client.members_answering(VIP, 2), ["a"]);
        assert_eq!(haproxy_pids("web"), pids);

        // As after a reboot, only the state directory is left.
        agent.stop();
        signal(pids[0], Signal::SIGKILL);
        sh("ip netns delete qlbaas-web");
        wait_for("the port to go", || !sh("ip -o link show").contains(": tap"));
        agent.launch();
        agent.wait_for_status("web", "to serve again", |status| status["operating_status"] == "ONLINE");
        assert_eq!(host.client.members_answering(VIP, 2), ["a"]);

        // What has been written so far is valid, and would take the listener away.
        let next = web(&["192.0.2.22"]);
        let (start, rest) = next.split_at(next.find("listeners").unwrap());
        let mut file = File::create(agent.file("web")).unwrap();
        file.write_all(start.as_bytes()).unwrap();
        wait_for_error(&agent, "web", "web.yaml is still being written");
        assert_eq!(host.client.members_answering(VIP, 2), ["a"]);
        file.write_all(rest.as_bytes()).unwrap();
        drop(file);
        agent.wait_until_applied("web");
        assert_eq!(host.client.members_answering(VIP, 2), ["b"]);
    });
}

#[test]
fn only_a_deleted_file_deletes() {
    isolated(|host| {
        let _members = members(host);
        let agent = Agent::start("");
        agent.apply("web", &web(&["192.0.2.21"]));
        agent.apply("other", &idle(11));
        let pids = haproxy_pids("web");

        // A file that goes later is removed while the editor has yet to write the new one.
        fs::rename(agent.file("web"), agent.files.join("web.yaml~")).unwrap();
        agent.remove("other");
        assert!(!has_namespace("other"));
        fs::write(agent.file("web"), web(&["192.0.2.22"])).unwrap();
        agent.wait_until_applied("web");
        assert_eq!(host.client.members_answering(VIP, 2), ["b"]);

        let aside = agent.files.with_extension("aside");
        fs::rename(&agent.files, &aside).unwrap();
        wait_for_error(&agent, "web", "cannot read the directory");
        fs::write(&agent.files, "no directory").unwrap();
        agent.restart();
        wait_for_error(&agent, "web", "Not a directory");
        assert_eq!(host.client.members_answering(VIP, 2), ["b"]);
        fs::remove_file(&agent.files).unwrap();
        fs::rename(&aside, &agent.files).unwrap();
        agent.wait_until_applied("web");
        assert_eq!(haproxy_pids("web"), pids);

        agent.stop();
        fs::remove_file(agent.file("web")).unwrap();
        agent.launch();
        agent.wait_for_status("web", "to be removed", Value::is_null);
        assert!(!has_namespace("web") && !agent.directory("web").exists());
    });
}

#[test]
fn files_that_clash_leave_the_first_in_service() {
    isolated(|host| {
        let _members = members(host);
        let agent = Agent::start("");
        agent.apply("web", &web(&["192.0.2.21"]));

        fs::write(agent.files.join("web.yml"), web(&["192.0.2.22"])).unwrap();
        wait_for_error(&agent, "web", "web.yml has the same id");
        fs::remove_file(agent.files.join("web.yml")).unwrap();
        agent.wait_until_applied("web");

        let refusal = agent.refuse("another", &web(&["192.0.2.22"]));
        assert!(refusal.contains("192.0.2.10 on br-lb belongs to the load balancer web"), "{refusal}");
        agent.restart();
        wait_for_error(&agent, "another", "belongs to the load balancer web");
        assert!(!has_namespace("another"));
        assert_eq!(host.client.members_answering(VIP, 2), ["a"]);

        agent.remove("web");
        agent.wait_until_applied("another");
        host.client.sh("ip neighbour flush all");
        assert_eq!(host.client.members_answering(VIP, 2), ["b"]);

        fs::write(agent.files.join("two words.yaml"), idle(12)).unwrap();
        agent.wait_for_log("two words.yaml: the file's name is its id");

        assert!(agent.refuse("early", &idle(13).replace("br-lb", "br-late")).contains("br-late"));
        add_bridge("br-late");
        agent.wait_until_applied("early");
    });
}

#[test]
fn links_and_certificates_are_followed() {
    isolated(|host| {
        let _members = members(host);
        let agent = Agent::start("");
        let files = agent.files.display();

        // The way that Kubernetes and deployment tools publish a new version.
        for (version, member) in [("v1", "192.0.2.21"), ("v2", "192.0.2.22")] {
            fs::create_dir(agent.files.join(version)).unwrap();
            fs::write(agent.files.join(version).join("web.yaml"), web(&[member])).unwrap();
        }
        symlink("v1", agent.files.join("..data")).unwrap();
        symlink("..data/web.yaml", agent.file("web")).unwrap();
        agent.wait_until_applied("web");
        assert_eq!(host.client.members_answering(VIP, 2), ["a"]);
        sh(&format!("cd {files}; ln -s v2 ..new; mv -T ..new ..data"));
        agent.wait_until_applied("web");
        assert_eq!(host.client.members_answering(VIP, 2), ["b"]);
        fs::write(agent.files.join("v2/web.yaml"), web(&["192.0.2.21"])).unwrap();
        agent.wait_until_applied("web");

        let issue = |name: &str| {
            sh(&format!(
                "cd {SCRATCH}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
                 -keyout key -out crt; mkdir -p {files}/certs; cat crt key > {files}/certs/site.pem"
            ))
        };
        let wait_until_offered = |name: &str| {
            agent.wait_for_status("secure", name, |status| {
                status["error"].is_null() && status["listeners"][0]["certificates"][0]["subject"] == name
            });
            let subject = "openssl s_client -connect 192.0.2.11:443 </dev/null | openssl x509 -noout -subject";
            wait_for(name, || host.client.try_sh(subject).stdout.trim_end().ends_with(name));
        };
        let listener = "{protocol: TERMINATED_HTTPS, protocol_port: 443, default_tls_container_ref: certs/site.pem}";
        assert!(agent.refuse("secure", &idle(11).replace("[]", &format!("[{listener}]"))).contains("certs/site.pem"));
        issue("first");
        wait_until_offered("first");
        fs::write(agent.files.join("certs/site.pem"), "no certificate").unwrap();
        wait_for_error(&agent, "secure", "listeners[0].default_tls_container_ref");
        assert_eq!(haproxy_pids("secure").len(), 1);
        issue("second");
        wait_until_offered("second");
        let tree = agent.cli(&["status", "secure"]).ok().unwrap();
        assert!(tree.contains("certificate second  expires 2"), "{tree}");
    });
}

#[test]
fn changes_whose_events_the_kernel_dropped_are_found() {
    isolated(|_| {
        let agent = Agent::start("");
        agent.apply("old", &idle(10));
        let queue: usize =
            fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();

        signal(agent.pid(), Signal::SIGSTOP);
        wait_for("the agent to stop", || sh(&format!("cat /proc/{}/stat", agent.pid())).contains(") T "));
        // The kernel merges an event with the one before it if they are the same.
        let mut noise = ["noise1", "noise2"].map(|name| File::create(agent.files.join(name)).unwrap());
        (0..=queue).for_each(|index| noise[index % 2].write_all(b".").unwrap());
        fs::remove_file(agent.file("old")).unwrap();
        agent.write("new", &idle(11));
        signal(agent.pid(), Signal::SIGCONT);

        agent.wait_until_applied("new");
        agent.wait_for_status("old", "to be removed", Value::is_null);
    });
}

#[test]
fn a_change_that_raises_no_event_is_found_within_the_resync_interval() {
    isolated(|_| {
        let agent = Agent::start("resync_interval = 1");
        agent.apply("web", &idle(10));
        // Like another machine's write to a network file system, this is not seen in the directory.
        let elsewhere = format!("{SCRATCH}/link");
        fs::hard_link(agent.file("web"), &elsewhere).unwrap();
        fs::write(elsewhere, idle(11)).unwrap();
        assert_eq!(agent.wait_until_applied("web")["vip_address"], "192.0.2.11");
    });
}
