//! The commands and examples that the README and docs/standalone.md show do what they say.
//!
//! In docs/standalone.md, a `yaml` block whose first line is `# PATH` is saved as that file. Each `$ ` line of a
//! `console` block is run, and must print the lines below it, give or take spacing and figures.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::support::*;

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
const STATE: &str = "/var/lib/lbaas-agent";

/// The language and text of each fenced block.
fn blocks(page: &str) -> Vec<(String, String)> {
    let text = fs::read_to_string(Path::new(PROJECT).join(page)).unwrap();
    let fenced = text.split("\n```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    fenced.map(|(language, text)| (language.to_owned(), format!("{text}\n"))).collect()
}

fn shell(script: &str) -> Command {
    let directory = Path::new(BINARY).parent().unwrap().display();
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("exec 2>&1; {script}")]).current_dir(SCRATCH);
    command.env("PATH", format!("{directory}:{}", std::env::var("PATH").unwrap()));
    command
}

fn without_figures(text: &str) -> Vec<&str> {
    let is_figure = |word: &&str| {
        let word = word.trim_matches(['(', ',']);
        word.parse::<f64>().is_ok() || ["B", "KiB", "second", "seconds", "minutes"].contains(&word)
    };
    text.split_whitespace().filter(|word| !is_figure(word)).collect()
}

/// Returns what it started in the background.
fn replay(session: &str) -> Vec<Child> {
    let mut started = Vec::new();
    for step in format!("\n{session}").split("\n$ ").skip(1) {
        let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
        if let Some(server) = command.strip_suffix('&') {
            started.push(shell(&format!("exec {server}")).stdout(Stdio::inherit()).spawn().unwrap());
        } else if shown.is_empty() {
            run(&mut shell(command)).ok().expect(command);
        } else {
            // A reader is slower than the servers started above; a test has to wait for them.
            eventually(command, || {
                let printed = run(&mut shell(command)).stdout;
                if without_figures(&printed) == without_figures(shown) { Ok(()) } else { Err(printed) }
            });
        }
    }
    started
}

/// The pages give no `--state-dir`, so the test has a private one in the usual place.
fn with_usual_state_directory(test: impl FnOnce(&Host)) {
    isolated(|host| {
        sh(&format!("mkdir -p {STATE}; mount -t tmpfs -o mode=755 tmpfs {STATE}"));
        test(host);
    });
}

#[test]
fn the_readme_can_be_followed() {
    with_usual_state_directory(|host| {
        let _members = [host.http_member("a", "192.0.2.21:8000"), host.http_member("b", "192.0.2.22:8000")];
        let makefile = fs::read_to_string(Path::new(PROJECT).join("Makefile")).unwrap();
        fs::create_dir(format!("{SCRATCH}/lbs")).unwrap();
        let mut servers = Vec::new();
        for (language, text) in blocks("README.md") {
            if language == "yaml" {
                fs::write(format!("{SCRATCH}/lbs/web.yaml"), &text).unwrap();
            }
            for line in text.lines().map(|line| line.split_once(" #").map_or(line, |(command, _)| command).trim()) {
                match line.split_once(' ') {
                    Some(("make", target)) => assert!(makefile.contains(&format!("\n{target}:")), "{line}"),
                    Some(("lbaas-agent", _)) if line.ends_with('&') => servers.extend(replay(&format!("$ {line}"))),
                    Some(("lbaas-agent", _)) => drop(eventually(line, || run(&mut shell(line)).ok())),
                    _ => {}
                }
            }
        }
        sh(&format!("{BINARY} resync --state-dir {STATE}"));
        assert_eq!(host.client.members_answering("192.0.2.10:80", 4), ["a", "b"]);
    });
}

#[test]
fn the_demo_ends_with_a_takeover_and_its_gap() {
    let printed = run(Command::new(format!("{PROJECT}/scripts/demo")).arg(BINARY)).ok().unwrap();
    let gap = printed.trim_end().strip_suffix(" ms.").and_then(|rest| rest.rsplit(' ').next()?.parse::<u32>().ok());
    assert!(gap.is_some() && printed.contains("west took over"), "{printed}");
}

#[test]
fn the_standalone_page_can_be_followed() {
    with_usual_state_directory(|_| {
        // The page makes its own.
        sh("ip link delete br-lb");
        let mut servers = Vec::new();
        for (language, text) in blocks("docs/standalone.md") {
            match language.as_str() {
                "console" => servers.extend(replay(&text)),
                "yaml" => {
                    let name = text.lines().next().and_then(|line| line.strip_prefix("# ")).expect("a file's name");
                    fs::write(Path::new(SCRATCH).join(name), &text).unwrap();
                }
                other => panic!("a {other} block would go untested"),
            }
        }
        assert!(servers.iter_mut().all(|server| server.try_wait().unwrap().is_none()));
        assert!(!servers.is_empty());
    });
}

#[test]
fn the_examples_are_served() {
    isolated(|host| {
        add_bridge("br-app");
        let application = Machine::new("application", "br-app", &["198.51.100.31/24"]);
        let _members = [
            host.http_member("web", "192.0.2.21:8000"),
            host.http_member("web", "192.0.2.22:8000"),
            Member::http(&application, "api", "198.51.100.31:8000"),
        ];
        let agent = Agent::new("host = lb2");
        let files = agent.files.display();
        sh(&format!("cd {files}; cp {PROJECT}/examples/*.yaml {PROJECT}/examples/tls/* .; sh make-certificates"));
        agent.launch();
        for id in ["minimal", "shop", "secure", "pair"] {
            agent.wait_until_applied(id);
        }
        assert_eq!(host.client.get("192.0.2.10:80", "/").member(), "web");
        assert_eq!(host.client.get("192.0.2.11:80", "/admin").status, 403);
        assert_eq!(host.client.try_get("[2001:db8::11]:80", "/", &["X-Api-Version: 2"]).unwrap().member(), "api");
        assert_eq!(
            host.client.get("192.0.2.12:80", "/cart").head.header("location"),
            Some("https://shop.example/cart")
        );
        for name in ["shop.example", "admin.example"] {
            let verify = format!("-verify_return_error -verify_hostname {name} -CAfile {files}/certs/ca.crt");
            host.client.sh(&format!("openssl s_client -connect 192.0.2.12:443 -servername {name} {verify} </dev/null"));
        }
    });
}

#[test]
fn every_field_of_the_schema_is_on_the_standalone_page() {
    let page = fs::read_to_string(Path::new(PROJECT).join("docs/standalone.md")).unwrap();
    let schema: Value = serde_json::from_str(&run(Command::new(BINARY).arg("schema")).stdout).unwrap();
    let objects = schema["$defs"].as_object().unwrap().values().chain([&schema]);
    let fields = objects.flat_map(|object| object["properties"].as_object().unwrap().keys());
    let missing: Vec<_> = fields.filter(|field| *field != "$schema" && !page.contains(&format!("`{field}`"))).collect();
    assert!(missing.is_empty(), "{missing:?}");
}
