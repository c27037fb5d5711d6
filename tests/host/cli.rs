//! The commands, as an operator and a service manager use them.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

fn agent_command(arguments: &[&str]) -> Finished {
    run(Command::new(BINARY).args(arguments))
}

#[track_caller]
fn assert_fails(finished: Finished, text: &str) {
    assert!(finished.code == Some(1) && finished.stderr.contains(text), "{finished:?}");
}

/// Whether `actual` has everything that `expected` has.
fn includes(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (_, Value::Object(fields)) => {
            fields.iter().all(|(key, value)| actual.get(key).is_some_and(|it| includes(it, value)))
        }
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len() && actual.iter().zip(expected).all(|(a, b)| includes(a, b))
        }
        _ => actual == expected,
    }
}

#[test]
fn status_shows_what_is_served() {
    isolated(|host| {
        let _members = [host.http_member("a", "192.0.2.21:8000"), host.http_member("b", "192.0.2.22:8000")];
        let agent = Agent::start("");
        assert_eq!(agent.cli(&["status", "--json"]).stdout, "[]\n");
        agent.apply("web", &(http_balancer("192.0.2.10", &["192.0.2.21", "192.0.2.22"]) + "name: Shop\n"));
        let monitor = "    healthmonitor: {type: TCP, delay: 1, timeout: 1, max_retries: 1, max_retries_down: 1}\n";
        let hostile_name = "name: \"\\e[2J\\u009b\\u202e店\\nname\"\n";
        agent.apply("website", &(http_balancer("192.0.2.11", &["192.0.2.1"]) + monitor + hostile_name));
        host.client.members_answering("192.0.2.10:80", 4);

        let member = |address| json!({"address": address, "protocol_port": 8000, "operating_status": "NO_MONITOR"});
        let expected = json!({
            "id": "web", "vip_address": "192.0.2.10", "provisioning_status": "ACTIVE", "operating_status": "ONLINE",
            "error": null,
            "listeners": [{
                "protocol": "HTTP", "protocol_port": 80, "operating_status": "ONLINE",
                "stats": {"active_connections": 0, "total_connections": 4, "request_errors": 0},
            }],
            "pools": [{"name": "web", "operating_status": "ONLINE", "members": [member("192.0.2.21"), member("192.0.2.22")]}],
        });
        agent.wait_for_status("web", "to count the requests", |status| includes(status, &expected));
        for (target, id) in [("web", "web"), ("Shop", "web"), ("webs", "website")] {
            let one: Value = serde_json::from_str(&agent.cli(&["status", target, "--json"]).stdout).unwrap();
            assert_eq!(one["id"], id);
        }
        assert_fails(agent.cli(&["status", "we"]), "fits 2 load balancers: web, website");
        assert_fails(agent.cli(&["status", "other"]), "no load balancer here has the id or name \"other\"");

        let status =
            agent.wait_for_status("website", "to fail its check", |status| status["operating_status"] == "ERROR");
        assert_eq!(status["name"], "\x1b[2J\u{9b}\u{202e}店\nname");
        for (arguments, shown) in [
            (&["status"][..], r"\u{1b}[2J\u{9b}\u{202e}店\nname"),
            (&["status", "website"], "192.0.2.1:8000  ERROR  weight 1"),
            (&["status", "website"], "last check: "),
            (&["status", "--json"], r"\u001b[2J\u009b\u202e店\nname"),
        ] {
            let output = agent.cli(arguments).stdout;
            assert!(output.contains(shown) && !output.contains(['\x1b', '\u{9b}', '\u{202e}']), "{output}");
        }
        let on_terminal = |environment: &str| {
            let status = format!("{BINARY} status --state-dir {}", agent.state.display());
            sh(&format!("env -u NO_COLOR TERM=xterm {environment} script -qec '{status}' /dev/null"))
        };
        assert!(on_terminal("").contains("\x1b[32mACTIVE\x1b[0m"));
        assert!(!on_terminal("NO_COLOR=1").contains('\x1b'));

        let mut watch = Command::new(BINARY);
        watch.args(["status", "web", "--watch", "--state-dir"]).arg(&agent.state).stdout(Stdio::piped());
        let mut watch = watch.spawn().unwrap();
        let lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.take(30).any(|line| line.contains("connections 0/s")));
        watch.kill().unwrap();
        watch.wait().unwrap();
    });
}

#[test]
fn status_finds_a_vip_and_shows_policies() {
    isolated(|_| {
        let agent = Agent::start("");
        let rule =
            json!({"type": "HEADER", "key": "X-Env", "compare_type": "EQUAL_TO", "value": "a b", "invert": true});
        let policies = json!([
            {"name": "old", "action": "REDIRECT_TO_URL", "redirect_url": "/new", "rules": [rule]},
            {"action": "REDIRECT_TO_POOL", "redirect_pool": "app", "rules": [rule], "admin_state_up": false},
        ]);
        let listener =
            json!({"protocol": "HTTP", "protocol_port": 80, "redirect_to_https": true, "l7policies": policies});
        let file = json!({"listeners": [listener], "pools": [pool("app", "HTTP", &[], json!({}))]});
        let status = agent.apply("web", &balancer(file));
        let expected = json!({"redirect_https_port": 443, "l7policies": [
            {"action": "REDIRECT_TO_URL", "redirect_url": "/new", "redirect_http_code": 302, "rules": [rule]},
            {"action": "REDIRECT_TO_POOL", "redirect_pool": "app", "operating_status": "OFFLINE"},
        ]});
        assert!(includes(&status["listeners"][0], &expected), "{status}");
        for address in [VIP, VIP6, "2001:DB8:0::10"] {
            let tree = agent.cli(&["status", address]).ok().unwrap();
            for line in [
                "policy 1 \"old\"  ONLINE  REDIRECT_TO_URL  /new  302",
                r#"if HEADER X-Env not EQUAL_TO "a b""#,
                "policy 2  OFFLINE  REDIRECT_TO_POOL  pool app",
                "other requests: redirect to HTTPS on port 443",
            ] {
                assert!(tree.contains(line), "{tree}");
            }
        }
        assert_fails(agent.cli(&["status", "192.0.2.1"]), "no load balancer here has the VIP");
        assert_fails(agent.cli(&["release", VIP]), "give the whole id, web");
    });
}

#[test]
fn monitoring_can_go_by_the_exit_code_of_status() {
    isolated(|_| {
        let agent = Agent::new("");
        let check = |target: &[&str], code, line: &str| {
            let finished = agent.cli(&[&["status", "--check"], target].concat());
            assert!(finished.code == Some(code) && finished.stdout.starts_with(line), "{finished:?}");
        };
        check(&[], 3, "UNKNOWN: no agent is running");
        agent.launch();
        agent.apply("web", &http_balancer("192.0.2.10", &["192.0.2.21"]));
        check(&[], 0, "OK: 1 load balancer\nSTATE");
        check(&["wbe"], 3, "UNKNOWN: no load balancer");
        check(&["--bogus"], 3, "");
        agent.while_paused(|| check(&[], 3, "UNKNOWN: the agent does not answer"));
        agent.refuse("web", "pools: 5");
        check(&[], 1, "WARNING: web\n");
        agent.refuse("never", "pools: 5");
        agent.apply("empty", &http_balancer("192.0.2.11", &[]));
        check(&[], 2, "CRITICAL: empty, never\n");
        check(&["web", "--json"], 1, "{");
        agent.cli(&["status"]).ok().unwrap();
    });
}

#[test]
fn plan_reads_the_certificates_of_a_draft_where_the_agent_would() {
    isolated(|_| {
        let agent = Agent::start("");
        let issue = |path: &str| {
            sh(&format!(
                "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=shop.test \
                 -addext subjectAltName=DNS:shop.test -days 90 -keyout {path}.key -out {path}; cat {path}.key >>{path}"
            ))
        };
        let file = |certificate: &str| {
            let tls = format!("protocol: TERMINATED_HTTPS, default_tls_container_ref: {certificate}, protocol_port");
            http_balancer("192.0.2.10", &["192.0.2.21"]).replace("protocol: HTTP, protocol_port", &tls)
        };
        let plan = |certificate: &str| {
            fs::write(format!("{SCRATCH}/web.yaml"), file(certificate)).unwrap();
            agent.cli(&["plan", &format!("{SCRATCH}/web.yaml")])
        };
        issue(&format!("{}/site.pem", agent.files.display()));
        agent.apply("web", &file("site.pem"));
        assert_eq!(plan("site.pem").ok().unwrap(), "web: no change\n");

        assert_fails(plan("new.pem"), "files/new.pem: No such file");
        issue(&format!("{SCRATCH}/new.pem"));
        let planned = plan("new.pem");
        assert!(planned.stdout.contains("TLS") && planned.stderr.contains("files/new.pem is missing"), "{planned:?}");
    });
}

#[test]
fn plan_foretells_a_change_and_makes_none() {
    isolated(|_| {
        let agent = Agent::start("");
        let draft = format!("{SCRATCH}/web.yaml");
        let plan = |text: &str| {
            fs::write(&draft, text).unwrap();
            agent.cli(&["plan", &draft])
        };
        let one = http_balancer("192.0.2.10", &["192.0.2.21"]);
        let two = http_balancer("192.0.2.10", &["192.0.2.21", "192.0.2.22"]);
        assert!(plan(&one).stdout.starts_with("web: haproxy starts"));
        assert!(agent.status("web").is_null() && !agent.directory("web").exists());
        agent.apply("web", &one);
        assert_eq!(plan(&one).stdout, "web: no change\n");

        for (text, verdict, method) in [
            (two.clone(), "web: a live change, with no reload\n  add member 192.0.2.22:8000\n", "live"),
            (two.replace("ROUND_ROBIN", "SOURCE_IP"), "web: a reload (", "reload"),
        ] {
            let planned = plan(&text).stdout;
            assert!(planned.starts_with(verdict), "{planned}");
            assert_eq!(agent.apply("web", &text)["last_change"]["method"], method);
        }
        assert!(agent.cli(&["status", "web"]).stdout.contains(" ms, by a reload ("));
        assert_fails(plan("vip_address: 1"), "web.yaml:1:1: vip_address: \"1\" is not an IP address");
        agent
            .apply("other", "vip_address: 192.0.2.11\nvip_network: {bridge: br-lb, cidr: 192.0.2.0/24}\nlisteners: []");
        assert_fails(plan(&one.replace("2.10", "2.11")), "belongs to the load balancer other");
    });
}

#[test]
fn the_agent_runs_as_a_service() {
    isolated(|_| {
        let mut agent = Agent::new("periodic_interval = 3600");
        agent.state.push("longer-than-the-address-of-a-socket-".repeat(3));
        assert_fails(agent.cli(&["status"]), "no agent is running on");
        assert_fails(agent.cli(&["standalone", "/run/test/absent"]), "cannot read the directory /run/test/absent");

        agent.write("web", &http_balancer("192.0.2.10", &["192.0.2.21"]));
        let manager = UnixDatagram::bind(format!("{SCRATCH}/notify")).unwrap();
        manager.set_read_timeout(Some(PATIENCE)).unwrap();
        // A manager that stops listening would block the agent once the socket's short queue is full.
        let (sender, heard) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let mut message = [0; 256];
            while let Ok(length) = manager.recv(&mut message) {
                let _ = sender.send(String::from_utf8_lossy(&message[..length]).trim_end().to_owned());
            }
        });
        let mut service = Command::new("sh");
        service
            .args(["-c", "ulimit -Sn 64; WATCHDOG_PID=$$ exec \"$@\"", "sh", BINARY])
            .args(agent.command().get_args());
        service.env("NOTIFY_SOCKET", format!("{SCRATCH}/notify")).env("WATCHDOG_USEC", "600000");
        agent.spawn(service);
        let mut awaited = vec!["READY=1", "STATUS=Serving 1 load balancer", "WATCHDOG=1"];
        wait_for("the notifications", || {
            heard.try_iter().for_each(|message| awaited.retain(|wanted| *wanted != message));
            awaited.is_empty()
        });
        let limits = fs::read_to_string(format!("/proc/{}/limits", agent.pid())).unwrap();
        let open_files: Vec<_> =
            limits.lines().find(|line| line.contains("open files")).unwrap().split_whitespace().collect();
        assert_eq!(open_files[3], open_files[4]);
        assert_eq!(fs::metadata(agent.state.join("control.sock")).unwrap().permissions().mode() & 0o777, 0o600);

        assert_fails(run(&mut agent.command()), "another agent is running on");

        let has_address = || sh("ip -n qlbaas-web address").contains("192.0.2.10");
        for arguments in [&["resync"][..], &["resync", "web"]] {
            sh("ip -n qlbaas-web address flush to 192.0.2.10");
            assert!(agent.cli(arguments).ok().unwrap().contains("ACTIVE"));
            assert!(has_address());
        }
        sh("ip -n qlbaas-web address flush to 192.0.2.10");
        signal(agent.pid(), Signal::SIGHUP);
        wait_for("a pass after SIGHUP", has_address);
        agent.cli(&["resync"]).ok().unwrap();

        assert_fails(agent.cli(&["release", "web"]), "web still has a file");
        fs::rename(&agent.files, agent.files.with_extension("aside")).unwrap();
        agent.wait_for_status("web", "to miss its directory", |status| status["file_sha256"].is_null());
        assert_fails(agent.cli(&["release", "w"]), "give the whole id, web");
        assert_eq!(agent.cli(&["release", "web"]).stdout, "Removed web from this host.\n");
        assert!(!sh("ip netns").contains("qlbaas-web"));

        agent.stop();
        assert!(heard.iter().any(|message| message == "STOPPING=1"));
        assert_fails(agent.cli(&["status"]), "no agent is running on");
    });
}

#[test]
fn the_neutron_mode_takes_the_flags_of_the_python_agent() {
    isolated(|_| {
        let agent = Agent::new("interface_driver = linuxbridge\ntransport_url = rabbit://127.0.0.1:5672/");
        let alias = format!("{SCRATCH}/neutron-lbaasv2-agent");
        std::os::unix::fs::symlink(BINARY, &alias).unwrap();
        let mut command = Command::new(alias);
        command.arg(format!("--config-file={}", agent.config.display())).arg("--config-dir").arg(&agent.files);
        command.args(["--log-dir", SCRATCH, "--logfile", "neutron.log", "--verbose", "--nouse-syslog", "--use-json"]);
        command.args(["--watch-log-file", "--nodebug", "--state_path", "/run/test/neutron"]);
        agent.spawn(command);

        let ask = |command: &[&str]| agent_command(&[command, &["--state-dir", "/run/test/neutron/lbaas"]].concat());
        assert_eq!(eventually("the agent to answer", || ask(&["status", "--json"]).ok()), "[]\n");
        let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/minimal.yaml");
        assert_fails(ask(&["plan", example]), "plan is for the standalone mode");
        agent.stop();
        let log = fs::read_to_string(format!("{SCRATCH}/neutron.log")).unwrap();
        assert!(log.starts_with('{') && log.contains("stopping"), "{log}");
    });
}

#[test]
fn files_are_checked_and_rendered_without_root() {
    isolated(|_| {
        // The checkout may be closed to other users.
        let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");
        sh(&format!("cd {SCRATCH}; cp -r {examples} .; cp {BINARY} .; chmod -R a+rX .; echo 'pools: 5' > bad.yaml"));
        let as_nobody = |arguments: &str| {
            try_sh(&format!(
                "cd {SCRATCH}; setpriv --reuid 65534 --regid 65534 --clear-groups ./lbaas-agent {arguments}"
            ))
        };
        assert_eq!(as_nobody("validate examples").stdout, "No faults in 3 files.\n");
        let refused = as_nobody("validate examples bad.yaml absent.yaml");
        assert!(refused.stderr.contains("bad.yaml:1:1: pools: found \"5\"; write a list"), "{refused:?}");
        assert_fails(refused, "refused 2 of 5 files");
        assert_fails(as_nobody("render bad.yaml"), "bad.yaml:1:1");
        let rendered = as_nobody("render examples/minimal.yaml").ok().unwrap();
        assert!(rendered.contains("192.0.2.22:8000"), "{rendered}");
        fs::write(format!("{SCRATCH}/haproxy.conf"), rendered).unwrap();
        sh(&format!("haproxy -c -f {SCRATCH}/haproxy.conf"));

        let schema: Value = serde_json::from_str(&as_nobody("schema").stdout).unwrap();
        assert!(schema["properties"]["vip_address"].is_object());
        assert!(as_nobody("manual").stdout.contains(".SH STANDALONE"));
        assert!(as_nobody("completions bash").stdout.contains("--state-dir"));
        assert_fails(agent_command(&[]), "give --config-file");
    });
}

#[test]
fn resync_waits_for_a_file_that_has_only_just_been_saved() {
    isolated(|_| {
        let agent = Agent::start("");
        // Each id is the start of the one before.
        for length in (1..=8).rev() {
            let id = "w".repeat(length);
            agent.write(&id, &http_balancer(&format!("192.0.2.1{length}"), &[]));
            agent.cli(&["resync", &id]).ok().unwrap();
            assert_eq!(agent.status(&id)["provisioning_status"], "ACTIVE");
        }
    });
}
