//! The private host that a test runs on.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Command, Stdio};

use super::{Machine, Member, sh};

/// A directory for a test's files. It vanishes with the test.
pub const SCRATCH: &str = "/run/test";

const INSIDE: &str = "LBAAS_TEST_IS_ISOLATED";
const PASSED: &str = "the isolated test ran to its end";

/// The first process of the new namespaces. It stays a shell, which reaps the orphans that daemons become.
const INIT: &str = r#"
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/netns /run/test /run/sys
mount -t sysfs sysfs /run/sys
mount --rbind /sys/fs/cgroup /run/sys/fs/cgroup
mount -n --move /run/sys /sys
ip link set lo up
"$@"
exit
"#;

/// Runs the calling test again in new network, mount and pid namespaces, and calls `test` there. Every process,
/// device and mount that it makes, and everything under /run, ends with it.
pub fn isolated(test: impl FnOnce(&Host)) {
    if std::env::var_os(INSIDE).is_some() {
        test(&Host::new());
        println!("\n{PASSED}");
        return;
    }
    assert!(nix::unistd::geteuid().is_root(), "this test needs root, to make namespaces: run `sudo make test`");

    let (output, writer) = std::io::pipe().unwrap();
    let mut child = Command::new("setpriv")
        .args(["--pdeathsig", "KILL", "unshare", "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"])
        .args(["sh", "-ec", INIT, "init"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--include-ignored"])
        .env(INSIDE, "1")
        .env_remove("NOTIFY_SOCKET")
        .envs(["no_proxy", "NO_PROXY"].map(|name| (name, "*")))
        .stdin(Stdio::null())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .spawn()
        .expect("setpriv and unshare, from util-linux");
    let mut has_passed = false;
    for line in BufReader::new(output).split(b'\n').map(Result::unwrap) {
        has_passed |= line == PASSED.as_bytes();
        println!("{}", String::from_utf8_lossy(&line));
    }
    assert!(child.wait().unwrap().success() && has_passed, "the test failed in its namespaces; its output is above");
}

/// The test's own namespace is the host. Its bridge `br-lb` has 192.0.2.1/24 and 2001:db8::1/64.
pub struct Host {
    /// 192.0.2.100 and 2001:db8::100.
    pub client: Machine,
    /// Has the address of every member that the methods below start.
    pub servers: Machine,
}

impl Host {
    fn new() -> Self {
        add_bridge("br-lb");
        sh("ip address add 192.0.2.1/24 dev br-lb; ip address add 2001:db8::1/64 dev br-lb nodad");
        Self {
            client: Machine::new("client", "br-lb", &["192.0.2.100/24", "2001:db8::100/64"]),
            servers: Machine::new("servers", "br-lb", &[]),
        }
    }

    pub fn http_member(&self, name: &str, address: &str) -> Member {
        Member::http(self.servers_with(address), name, address)
    }

    pub fn tcp_member(&self, name: &str, address: &str) -> Member {
        Member::tcp(self.servers_with(address), name, address)
    }

    pub fn udp_member(&self, name: &str, address: &str) -> Member {
        Member::udp(self.servers_with(address), name, address)
    }

    fn servers_with(&self, address: &str) -> &Machine {
        let ip = address.parse::<SocketAddr>().unwrap().ip();
        self.servers.add_address(&format!("{ip}/{}", if ip.is_ipv4() { 24 } else { 64 }));
        &self.servers
    }
}

/// Adds a network to the host, for `Machine::new` to join.
pub fn add_bridge(name: &str) {
    // A bridge without a MAC of its own changes it as ports come and go, and snooping can hide a new IPv6 neighbour.
    let [a, b, c, d] = fastrand::u32(..).to_be_bytes();
    let mac = format!("02:00:{a:02x}:{b:02x}:{c:02x}:{d:02x}");
    sh(&format!("ip link add {name} address {mac} up type bridge mcast_snooping 0"));
}
