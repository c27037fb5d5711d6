//! A network namespace that stands for another machine.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use super::{Finished, pids, sh, try_sh, wait_for};

#[derive(Clone)]
pub struct Machine {
    /// Of its namespace.
    path: String,
}

impl Machine {
    /// A new machine whose `eth0` is on `bridge`. Its name, of at most 12 characters, is that of its namespace.
    pub fn new(name: &str, bridge: &str, cidrs: &[&str]) -> Self {
        sh(&format!("ip netns add {name}"));
        let machine = Self::existing(name);
        machine.run(|| fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0").unwrap());
        sh(&format!("ip link add to-{name} master {bridge} up type veth peer name eth0 netns {name}"));
        machine.sh("ip link set lo up; ip link set eth0 up");
        cidrs.iter().for_each(|cidr| machine.add_address(cidr));
        // The kernel may put off noticing a carrier for a second, and drops frames until it has.
        wait_for("a new machine's link", || {
            machine.sh("ip link show eth0").contains("state UP")
                && sh(&format!("ip -details link show to-{name}")).contains("state forwarding")
        });
        machine
    }

    /// A namespace that is already there, such as `qlbaas-web`.
    pub fn existing(name: &str) -> Self {
        Self::at(format!("/run/netns/{name}"))
    }

    pub fn at(path: String) -> Self {
        Self { path }
    }

    /// Its live processes whose names start so, oldest first.
    pub fn processes(&self, name: &str) -> Vec<i32> {
        let inode = |path: &str| fs::metadata(path).ok().map(|metadata| metadata.ino());
        let Some(namespace) = inode(&self.path) else { return Vec::new() };
        let mut pids: Vec<i32> = pids()
            .filter(|pid| inode(&format!("/proc/{pid}/ns/net")) == Some(namespace))
            .filter(|pid| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|comm| comm.starts_with(name)))
            .collect();
        pids.sort_unstable();
        pids
    }

    pub fn add_address(&self, cidr: &str) {
        self.sh(&format!("ip address replace {cidr} dev eth0 {}", if cidr.contains(':') { "nodad" } else { "" }));
    }

    /// Calls `work` on a thread inside the machine. Its sockets, threads and processes belong to the machine.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(&self.path).expect(&self.path);
        let inside = || {
            #[expect(clippy::disallowed_methods, reason = "this thread ends without returning to the host")]
            nix::sched::setns(namespace, nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// A command that will run inside the machine.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.path)).arg(program);
        command
    }

    pub fn sh(&self, script: &str) -> String {
        self.run(|| sh(script))
    }

    pub fn try_sh(&self, script: &str) -> Finished {
        self.run(|| try_sh(script))
    }
}
