//! Looking at a load balancer's haproxy behind the agent's back, and loading it.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::signal::Signal;

use super::{Agent, Machine, PATIENCE, SCRATCH, eventually, haproxy_pids, signal, wait_for};

/// The setting that selects a version that `scripts/fetch-haproxies` has extracted.
pub fn haproxy_version(version: &str) -> String {
    let path = format!("/var/cache/lbaas-agent-tests/haproxy-{version}");
    assert!(Path::new(&path).exists(), "{path} is missing: run scripts/fetch-haproxies");
    format!("[haproxy]\nbinary = {path}\n")
}

/// Makes an isolated test of `fn(host: &Host, haproxy: &str)` for each tested haproxy. `haproxy` is the setting that
/// selects it, for `Agent::start`.
macro_rules! on_each_haproxy {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::support::on_each_haproxy!(@ $test, haproxy_2_2, &$crate::support::haproxy_version("2.2"));
            $crate::support::on_each_haproxy!(@ $test, installed_haproxy, "[haproxy]\n");
            $crate::support::on_each_haproxy!(@ $test, haproxy_3_0, &$crate::support::haproxy_version("3.0"));
            $crate::support::on_each_haproxy!(@ $test, newest_haproxy, &$crate::support::haproxy_version("newest"));
        }
    )+};
    (@ $test:ident, $name:ident, $setting:expr) => {
        #[test]
        fn $name() {
            $crate::support::isolated(|host| super::$test(host, $setting));
        }
    };
}
pub(crate) use on_each_haproxy;

impl Agent {
    /// Waits until the load balancer has one process, which the pid file names, and returns it.
    #[track_caller]
    pub fn only_haproxy(&self, id: &str) -> i32 {
        eventually(&format!("{id} to have one haproxy"), || {
            let recorded = fs::read_to_string(self.directory(id).join("haproxy.pid")).unwrap_or_default();
            match haproxy_pids(id)[..] {
                [pid] if recorded.trim() == pid.to_string() => Ok(pid),
                ref pids => Err(format!("{pids:?} run, and the pid file has {recorded:?}")),
            }
        })
    }

    pub fn haproxy_config(&self, id: &str) -> String {
        fs::read_to_string(self.directory(id).join("haproxy.conf")).unwrap_or_default()
    }

    #[track_caller]
    pub fn ask_haproxy(&self, id: &str, command: &str) -> String {
        let mut socket = UnixStream::connect(self.directory(id).join("haproxy_stats.sock")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(format!("{command}\n").as_bytes()).unwrap();
        let mut reply = String::new();
        socket.read_to_string(&mut reply).unwrap();
        reply
    }

    /// One column of `show stat` for each server, by its name.
    pub fn server_column(&self, id: &str, column: &str) -> BTreeMap<String, String> {
        let csv = self.ask_haproxy(id, "show stat -1 4 -1");
        let mut rows = csv.lines().filter(|line| !line.is_empty()).map(|line| line.split(',').collect::<Vec<_>>());
        let place = rows.next().unwrap().iter().position(|name| *name == column).unwrap();
        rows.map(|row| (row[1].to_owned(), row[place].to_owned())).collect()
    }
}

/// Steady requests from `wrk`, paced so that they leave the machine to the agent.
pub struct Load {
    wrk: Child,
    /// Of its script, and with other extensions of the files through which the script is stopped.
    path: PathBuf,
}

/// wrk forgets the requests that are under way when it stops, so each connection first has to come to rest.
const SCRIPT: &str = "
local resting = 0
function delay()
    local stop = io.open('PATH.stop')
    if not stop then return math.random(0, 20) end
    stop:close()
    resting = resting + 1
    if resting == 16 then io.open('PATH.rested', 'w'):close() end
    return 3600000
end";

impl Load {
    pub fn start(client: &Machine, url: &str, keeps_alive: bool) -> Self {
        static LOADS: AtomicUsize = AtomicUsize::new(0);
        let script = format!("{SCRATCH}/load{}", LOADS.fetch_add(1, Ordering::Relaxed));
        fs::write(&script, SCRIPT.replace("PATH", &script)).unwrap();
        let mut command = client.command("wrk");
        command.args([
            "--threads",
            "1",
            "--connections",
            "16",
            "--duration",
            "1h",
            "--timeout",
            "60",
            "--script",
            &script,
        ]);
        if !keeps_alive {
            command.args(["--header", "Connection: close"]);
        }
        Self { wrk: command.arg(url).stdout(Stdio::piped()).spawn().unwrap(), path: script.into() }
    }

    /// Ends the load, of which no request may have failed or stalled.
    #[track_caller]
    pub fn assert_no_failure(self) {
        fs::write(self.path.with_extension("stop"), "").unwrap();
        wait_for("every request to be answered", || self.path.with_extension("rested").exists());
        signal(self.wrk.id().cast_signed(), Signal::SIGINT);
        let report = String::from_utf8(self.wrk.wait_with_output().unwrap().stdout).unwrap();
        println!("{report}");
        let requests =
            report.split_once(" requests in ").and_then(|(before, _)| before.rsplit(' ').next()?.parse().ok());
        assert!(requests > Some(0u64), "no request was answered");
        assert!(!report.contains("Socket errors") && !report.contains("Non-2xx"), "requests failed");
    }
}
