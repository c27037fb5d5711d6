//! The agent under test, in standalone mode.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use serde_json::Value;

use super::{Finished, Machine, SCRATCH, eventually, run, wait_for};

pub const BINARY: &str = env!("CARGO_BIN_EXE_lbaas-agent");

/// A file for an HTTP load balancer on port 80 of `br-lb`, with members on port 8000. It ends inside the pool, so
/// text that is indented by four spaces adds to the pool, and text that is not indented adds to the load balancer.
pub fn http_balancer(vip: &str, members: &[&str]) -> String {
    let cidr = if vip.contains(':') { "2001:db8::/64" } else { "192.0.2.0/24" };
    let members: Vec<_> =
        members.iter().map(|address| format!("{{address: '{address}', protocol_port: 8000}}")).collect();
    format!(
        "vip_address: '{vip}'
vip_network: {{bridge: br-lb, cidr: '{cidr}'}}
listeners:
  - {{protocol: HTTP, protocol_port: 80, default_pool: web}}
pools:
  - name: web
    protocol: HTTP
    lb_algorithm: ROUND_ROBIN
    members: [{}]
",
        members.join(", ")
    )
}

/// Its log is printed if the test fails. Dropping it kills the agent and leaves its haproxies.
pub struct Agent {
    /// The directory of load balancer files.
    pub files: PathBuf,
    pub state: PathBuf,
    pub config: PathBuf,
    /// A process whose network and mounts it shares, if it is on another host than the test's.
    pub beside: Option<u32>,
    log: PathBuf,
    process: Mutex<Option<Child>>,
}

impl Agent {
    /// Starts an agent that polls five times a second, with `ini` as further configuration.
    pub fn start(ini: &str) -> Self {
        let agent = Self::new(ini);
        agent.launch();
        agent
    }

    /// An agent with its directories that does not run yet.
    pub fn new(ini: &str) -> Self {
        static AGENTS: AtomicUsize = AtomicUsize::new(0);
        let home = PathBuf::from(format!("{SCRATCH}/agent{}", AGENTS.fetch_add(1, Ordering::Relaxed)));
        let [files, state, config, log] = ["files", "state", "agent.conf", "log"].map(|name| home.join(name));
        fs::create_dir_all(&files).unwrap();
        let agent = Self { files, state, config, beside: None, log, process: Mutex::default() };
        agent.configure(ini);
        agent
    }

    /// Replaces the further configuration, from the next start.
    pub fn configure(&self, ini: &str) {
        // On a busy machine a slow haproxy must not be taken for a hung one.
        let ours = "[haproxy]\nanswer_timeout = 60\n[DEFAULT]\nperiodic_interval = 0.2";
        fs::write(&self.config, format!("{ours}\n{ini}\n")).unwrap();
    }

    /// The command that `launch` runs.
    pub fn command(&self) -> Command {
        let mut command = Command::new(if self.beside.is_some() { "nsenter" } else { BINARY });
        self.beside.inspect(|pid| _ = command.args(["--target", &pid.to_string(), "--net", "--mount", BINARY]));
        command.arg("standalone").arg(&self.files).arg("--state-dir").arg(&self.state);
        command.arg("--config-file").arg(&self.config);
        command
    }

    /// Starts the agent and waits until it answers `status`.
    pub fn launch(&self) {
        self.spawn(self.command());
        eventually("the agent to answer", || {
            assert_eq!(self.exit_status(), None, "the agent has ended");
            self.cli(&["status", "--json"]).ok()
        });
    }

    /// Starts `command` as the agent, and does not wait.
    pub fn spawn(&self, mut command: Command) {
        let log = File::options().create(true).append(true).open(&self.log).unwrap();
        *self.process.lock() = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    pub fn pid(&self) -> i32 {
        self.process.lock().as_ref().expect("a started agent").id().cast_signed()
    }

    /// None while it runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.process.lock().as_mut().expect("a started agent").try_wait().unwrap()
    }

    /// Asks the agent to stop, which it must do cleanly.
    pub fn stop(&self) {
        let status = self.end(Signal::SIGTERM);
        assert!(status.success(), "the agent ended with {status}");
    }

    pub fn kill(&self) {
        self.end(Signal::SIGKILL);
    }

    fn end(&self, with: Signal) -> ExitStatus {
        signal(self.pid(), with);
        eventually("the agent to end", || self.exit_status().ok_or("it runs"))
    }

    pub fn while_paused<T>(&self, work: impl FnOnce() -> T) -> T {
        signal(self.pid(), Signal::SIGSTOP);
        let outcome = work();
        signal(self.pid(), Signal::SIGCONT);
        outcome
    }

    pub fn restart(&self) {
        self.stop();
        self.launch();
    }

    /// Replaces the file of a load balancer in one step, and does not wait.
    pub fn write(&self, id: &str, text: &str) {
        let hidden = self.files.join(format!(".{id}.new"));
        fs::write(&hidden, text).unwrap();
        fs::rename(hidden, self.file(id)).unwrap();
    }

    pub fn file(&self, id: &str) -> PathBuf {
        self.files.join(format!("{id}.yaml"))
    }

    /// Writes a file that must be accepted, waits until it is served, and returns its status.
    #[track_caller]
    pub fn apply(&self, id: &str, text: &str) -> Value {
        self.write(id, text);
        self.wait_until_applied(id)
    }

    /// Waits until the file as it is now is served.
    #[track_caller]
    pub fn wait_until_applied(&self, id: &str) -> Value {
        self.wait_for_verdict(id, "to be applied", |status| {
            status["provisioning_status"] == "ACTIVE" && status["error"].is_null()
        })
    }

    /// Writes a file that must be refused, and returns the reason.
    #[track_caller]
    pub fn refuse(&self, id: &str, text: &str) -> String {
        self.write(id, text);
        let status = self.wait_for_verdict(id, "to be refused", |status| status["error"].is_string());
        status["error"].as_str().unwrap().to_owned()
    }

    /// Writes a file that this host cannot serve, and waits for an error that holds `text`.
    #[track_caller]
    pub fn expect_error(&self, id: &str, file: &str, text: &str) {
        self.write(id, file);
        self.wait_for_verdict(id, text, |status| status["error"].as_str().is_some_and(|error| error.contains(text)));
    }

    #[track_caller]
    fn wait_for_verdict(&self, id: &str, what: &str, is_expected: impl Fn(&Value) -> bool) -> Value {
        let digest = openssl::sha::sha256(&fs::read(self.file(id)).unwrap());
        let digest: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        self.wait_for_status(id, what, |status| status["file_sha256"] == digest && is_expected(status))
    }

    /// Removes a file and waits until its load balancer is gone.
    #[track_caller]
    pub fn remove(&self, id: &str) {
        fs::remove_file(self.file(id)).unwrap();
        self.wait_for_status(id, "to be removed", Value::is_null);
    }

    /// Runs a subcommand against this agent.
    pub fn cli(&self, arguments: &[&str]) -> Finished {
        run(Command::new(BINARY).args(arguments).arg("--state-dir").arg(&self.state))
    }

    /// What `status --json` says of one load balancer, or null.
    #[track_caller]
    pub fn status(&self, id: &str) -> Value {
        let all: Vec<Value> = serde_json::from_str(&self.cli(&["status", "--json"]).ok().unwrap()).unwrap();
        all.into_iter().find(|status| status["id"] == id).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_status(&self, id: &str, what: &str, is_expected: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("{id} {what}"), || {
            let status = self.status(id);
            if is_expected(&status) { Ok(status) } else { Err(status.to_string()) }
        })
    }

    /// The sorted names of the members that have failed their checks.
    #[track_caller]
    pub fn members_down(&self, id: &str) -> Vec<String> {
        let status = self.status(id);
        let members = status["pools"].as_array().unwrap().iter().flat_map(|pool| pool["members"].as_array().unwrap());
        let down = members.filter(|member| member["operating_status"] == "ERROR");
        let mut names: Vec<String> = down.map(|member| member["name"].as_str().unwrap().to_owned()).collect();
        names.sort();
        names
    }

    #[track_caller]
    pub fn wait_for_members_down(&self, id: &str, names: &[&str]) {
        super::wait_for_eq("the members that are down", || self.members_down(id), names);
    }

    /// The directory of one load balancer's state.
    pub fn directory(&self, id: &str) -> PathBuf {
        self.state.join("v2").join(id)
    }

    /// How many members passed haproxy's last check, as against merely not having failed one yet.
    pub fn passed_checks(&self, id: &str) -> usize {
        let mut socket =
            std::os::unix::net::UnixStream::connect(self.directory(id).join("haproxy_stats.sock")).unwrap();
        std::io::Write::write_all(&mut socket, b"show stat\n").unwrap();
        std::io::read_to_string(socket).unwrap().split(',').filter(|field| field.ends_with("OK")).count()
    }

    /// All that this agent has logged, across restarts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_for(&format!("{text:?} in the log"), || self.log().contains(text));
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.lock().take() {
            let _ = process.kill();
            let _ = process.wait();
        }
        if std::thread::panicking() {
            eprintln!("---- {}\n{}", self.log.display(), self.log());
        }
    }
}

/// The live haproxy processes in a load balancer's namespace, draining ones included, oldest first.
pub fn haproxy_pids(id: &str) -> Vec<i32> {
    Machine::existing(&format!("qlbaas-{id}")).processes("haproxy")
}

/// Every process of the test.
pub fn pids() -> impl Iterator<Item = i32> {
    fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub fn signal(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}
