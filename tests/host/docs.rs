//! The commands and examples that the manual shows do what they say, and its links lead somewhere.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::support::*;

pub const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

fn read(page: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(PROJECT).join(page)).unwrap()
}

/// A fenced block of a page.
#[derive(Clone, Debug)]
pub struct Block {
    language: String,
    pub text: String,
}

/// The blocks from a heading to the next `##` one, or with no heading those of the whole page.
pub fn blocks(page: &str, heading: &str) -> Vec<Block> {
    let text = read(page);
    let section = match heading {
        "" => &text,
        _ => text.split_once(&format!("\n{heading}\n")).expect(heading).1.split("\n## ").next().unwrap(),
    };
    let fenced = section.split("\n```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    fenced.map(|(language, text)| Block { language: language.to_owned(), text: format!("{text}\n") }).collect()
}

impl Block {
    /// For a reader whose names or addresses differ from the page's.
    pub fn with(&self, shown: &str, own: &str) -> Self {
        assert!(self.text.contains(shown), "{self:?}");
        Self { language: self.language.clone(), text: self.text.replace(shown, own) }
    }

    /// Does what a reader would, and returns what that started in the background.
    ///
    /// A `sh` block is run once, and must succeed. Each `$ ` line of a `console` block is run, and must print the lines
    /// below it, give or take spacing and figures. Any other block is a file, whose first line is `# PATH` or
    /// `# At the end of PATH`.
    pub fn follow(&self, shell: impl Fn(&str) -> Command) -> Vec<Child> {
        let script = match self.language.as_str() {
            "console" => return replay(&self.text, |script| shell(&format!("exec 2>&1; {script}"))),
            "sh" => self.text.clone(),
            _ => {
                let place = self.text.lines().next().and_then(|line| line.strip_prefix("# ")).expect("a file's name");
                let place = place.strip_prefix("At the end of ").map_or(place.to_owned(), |path| format!(">{path}"));
                format!("cat >{place} <<'END'\n{}END", self.text)
            }
        };
        run(&mut shell(&script)).ok().expect(&script);
        Vec::new()
    }
}

/// A script for the test's host, with the agent on its PATH.
pub fn shell(script: &str) -> Command {
    let directory = Path::new(BINARY).parent().unwrap().display();
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(SCRATCH);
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

fn replay(session: &str, shell: impl Fn(&str) -> Command) -> Vec<Child> {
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

/// The pages name the usual places for files and state, so the test has private copies of those.
pub fn with_usual_directories(test: impl FnOnce(&Host)) {
    isolated(|host| {
        sh(&format!(
            "for place in /etc /var/lib /var/log; do
                 own={SCRATCH}/usual$place; mkdir -p $own/changes $own/work
                 mount -t overlay -o lowerdir=$place,upperdir=$own/changes,workdir=$own/work overlay $place
             done
             for place in /etc/lbaas-agent /var/lib/lbaas-agent /etc/letsencrypt; do
                 mkdir -p $place; mount -t tmpfs -o mode=755 tmpfs $place
             done"
        ));
        test(host);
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
    with_usual_directories(|_| {
        // The page makes its own.
        sh("ip link delete br-lb");
        let mut servers: Vec<_> = blocks("docs/standalone.md", "").iter().flat_map(|it| it.follow(shell)).collect();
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
    let page = read("docs/standalone.md");
    let schema: Value = serde_json::from_str(&run(Command::new(BINARY).arg("schema")).stdout).unwrap();
    let objects = schema["$defs"].as_object().unwrap().values().chain([&schema]);
    let fields = objects.flat_map(|object| object["properties"].as_object().unwrap().keys());
    let missing: Vec<_> = fields.filter(|field| *field != "$schema" && !page.contains(&format!("`{field}`"))).collect();
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn every_make_target_that_the_manual_shows_exists() {
    let (makefile, mut shown) = (read("Makefile"), BTreeSet::new());
    for text in pages().iter().map(read) {
        let blocks = text.split("\n```").skip(1).step_by(2).flat_map(|block| block.split("\nmake ").skip(1));
        let targets = text.split("`make ").skip(1).chain(blocks).filter_map(|rest| rest.split([' ', '`', '\n']).next());
        shown.extend(targets.map(str::to_owned));
    }
    assert!(["deb", "demo", "test"].iter().all(|target| shown.contains(*target)), "{shown:?}");
    let rules = makefile.lines().filter(|line| !line.starts_with(['.', '#', '\t'])).filter_map(|it| it.split_once(':'));
    let targets: BTreeSet<_> = rules.flat_map(|(targets, _)| targets.split(' ')).map(str::to_owned).collect();
    assert!(shown.is_subset(&targets), "{:?}", shown.difference(&targets));
}

fn pages() -> Vec<PathBuf> {
    let docs = fs::read_dir(format!("{PROJECT}/docs")).unwrap().map(|entry| entry.unwrap().path());
    let top = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(|name| Path::new(PROJECT).join(name));
    docs.filter(|path| path.extension().is_some_and(|it| it == "md")).chain(top).collect()
}

/// A page without its fenced blocks.
fn prose(page: &Path) -> String {
    read(page).split("\n```").step_by(2).collect()
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &Path) -> BTreeSet<String> {
    let mut anchors = BTreeSet::new();
    for heading in prose(page).lines().filter(|line| line.starts_with('#')) {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        let anchor = words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "");
        let mut numbered = [anchor.clone()].into_iter().chain((1..).map(|repeat| format!("{anchor}-{repeat}")));
        anchors.insert(numbered.find(|it| !anchors.contains(it)).unwrap());
    }
    anchors
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let (mut broken, mut reached) = (Vec::new(), BTreeSet::new());
    for page in pages() {
        let text = prose(&page);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').map_or((link, None), |(file, anchor)| (file, Some(anchor)));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || anchor.is_some_and(|anchor| !anchors(&target).contains(anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            } else if page.ends_with("README.md") {
                reached.insert(target);
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    let unlisted: Vec<_> =
        pages().into_iter().filter(|it| !it.ends_with("README.md") && !reached.contains(it)).collect();
    assert!(unlisted.is_empty(), "the README does not lead to {unlisted:?}");
}
