//! A clean Debian system with a real systemd, booted on the test's network or as a machine of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Finished, Machine, SCRATCH, eventually, pids, run, sh, try_sh};

const IMAGE: &str = "/var/cache/lbaas-agent-tests/debian";

pub struct Container {
    /// Its files. Changes are kept in memory.
    pub root: PathBuf,
    nspawn: Child,
    init: i32,
    cgroups: Vec<String>,
}

impl Container {
    /// A new system on the test's own network.
    pub fn boot() -> Self {
        Self::start(Self::install("system"), &Machine::at("/proc/1/ns/net".to_owned()))
    }

    /// The files of a new system with that host name.
    pub fn install(name: &str) -> PathBuf {
        assert!(
            Path::new(&format!("{IMAGE}.packages")).exists(),
            "run scripts/fetch-systemd-root, as `make test` does"
        );
        sh(&format!(
            "mkdir {SCRATCH}/{name}; cd {SCRATCH}/{name}; mkdir root changes work
             mount -t overlay -o lowerdir={IMAGE},upperdir=changes,workdir=work overlay root
             echo {name} >root/etc/hostname
             printf '127.0.0.1 localhost\\n127.0.1.1 {name}\\n' >root/etc/hosts
             rm -f root/etc/resolv.conf
             # A timer could take apt's lock at any moment.
             rm -r root/etc/systemd/system/timers.target.wants"
        ));
        Path::new(SCRATCH).join(name).join("root")
    }

    /// Boots those files with that machine's devices. Dropping it is a loss of power.
    pub fn start(root: PathBuf, machine: &Machine) -> Self {
        let cgroups = new_cgroups();
        let join: String = cgroups.iter().map(|cgroup| format!("echo $$ >'{cgroup}/cgroup.procs'\n")).collect();
        let nspawn = machine
            .command("sh")
            .args(["-ec", &format!("{join} exec systemd-nspawn --network-namespace-path=/proc/$$/ns/net \"$@\""), "sh"])
            .args(["--quiet", "--register=no", "--keep-unit", "--link-journal=no", "--resolv-conf=off"])
            .args([
                "--console=pipe",
                "--capability=CAP_NET_ADMIN",
                "--system-call-filter=pidfd_getfd",
                "--boot",
                "--directory",
            ])
            .arg(&root)
            .arg(format!("--machine={}", root.parent().unwrap().file_name().unwrap().display()))
            .arg("systemd.show_status=false")
            .env("SYSTEMD_NSPAWN_API_VFS_WRITABLE", "network")
            .stdin(Stdio::null())
            .spawn()
            .unwrap();
        let mut container = Self { root, nspawn, init: 0, cgroups };

        container.init = eventually("systemd to start", || {
            assert_eq!(container.nspawn.try_wait().unwrap(), None, "systemd-nspawn has ended");
            let is_systemd = |pid: &i32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"systemd\n");
            container.children().into_iter().find(is_systemd).ok_or("no such child of nspawn")
        });
        eventually("the boot to finish", || container.try_sh("systemctl is-active multi-user.target").ok());
        // With the first version of cgroups, nspawn lets no container limit memory, even within its own group.
        container.sh("if [ -d /sys/fs/cgroup/memory ]; then
                 mount -o remount,bind,rw /sys/fs/cgroup/memory; systemctl daemon-reexec
             fi");
        container
    }

    fn children(&self) -> Vec<i32> {
        let parent = format!("\nPPid:\t{}\n", self.nspawn.id());
        let is_child =
            |pid: &i32| fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|it| it.contains(&parent));
        pids().filter(is_child).collect()
    }

    /// A script that will run as root, in root's home.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.init.to_string(), "--mount", "--net", "--uts", "--ipc", "--pid", "--cgroup"]);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("DEBIAN_FRONTEND", "noninteractive");
        command.args(["sh", "-ec", &format!("cd /root\n{script}")]);
        command
    }

    pub fn try_sh(&self, script: &str) -> Finished {
        run(&mut self.shell(script))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).ok().expect(script).trim_end().to_owned()
    }

    /// The value of a unit's property.
    #[track_caller]
    pub fn property(&self, unit: &str, name: &str) -> String {
        self.sh(&format!("systemctl show --value --property={name} {unit}"))
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the journal\n{}", self.try_sh("journalctl --lines=60").stdout);
        }
        // The death of its init ends the container, and then nspawn.
        for child in self.children() {
            let _ = kill(Pid::from_raw(child), Signal::SIGKILL);
        }
        let _ = self.nspawn.wait();
        for cgroup in &self.cgroups {
            try_sh(&format!("find '{cgroup}' -depth -type d -delete"));
        }
    }
}

/// Makes a group below our own in each hierarchy that systemd manages. No namespace makes these private, and nspawn
/// would otherwise take over the group that it finds itself in.
fn new_cgroups() -> Vec<String> {
    let name = format!("lbaas-test-{}", uuid::Uuid::new_v4().simple());
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    let group_of = |hierarchy: &str| own.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(hierarchy));
    [
        ("name=systemd:", "/sys/fs/cgroup/systemd"),
        ("memory:", "/sys/fs/cgroup/memory"),
        (":", "/sys/fs/cgroup/unified"),
        (":", "/sys/fs/cgroup"),
    ]
    .into_iter()
    .filter_map(|(hierarchy, mount)| Some(format!("{mount}{}", group_of(hierarchy)?)))
    .filter(|parent| Path::new(parent).join("cgroup.procs").exists())
    .map(|parent| format!("{parent}/{name}"))
    .inspect(|cgroup| fs::create_dir(cgroup).unwrap())
    .collect()
}
