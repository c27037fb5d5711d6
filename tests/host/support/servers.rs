//! Web servers that others wrote.

use std::fs;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Machine, SCRATCH, wait_for};

/// It runs until it is dropped.
pub struct Server(Child);

impl Server {
    /// `http` is the inside of that block, and listens on `address` among others.
    pub fn nginx(machine: &Machine, address: &str, http: &str) -> Self {
        let home = home();
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = temporary.map(|kind| format!("{kind}_temp_path {home}/{kind};")).concat();
        let config = format!(
            "daemon off; master_process off; pid {home}/pid; worker_rlimit_nofile 20000;
             events {{ worker_connections 19000; }} http {{ access_log off; {temporary} {http} }}"
        );
        fs::write(format!("{home}/config"), config).unwrap();
        Self::start(machine, address, "nginx", &["-e", "stderr", "-c", &format!("{home}/config")])
    }

    /// `sites` is a Caddyfile without its global options.
    pub fn caddy(machine: &Machine, address: &str, sites: &str) -> Self {
        let file = format!("{}/Caddyfile", home());
        fs::write(&file, format!("{{\nadmin off\nauto_https off\n}}\n{sites}\n")).unwrap();
        Self::start(machine, address, "caddy", &["run", "--config", &file])
    }

    /// Gives the machine that address, and returns once the program listens on its port.
    pub fn start(machine: &Machine, address: &str, program: &str, arguments: &[&str]) -> Self {
        let address: std::net::SocketAddr = address.parse().unwrap();
        machine.add_address(&format!("{}/{}", address.ip(), if address.is_ipv4() { 24 } else { 64 }));
        let mut command = machine.command(program);
        command.args(arguments).envs(["HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, home())));
        let mut server = Self(command.stdin(Stdio::null()).spawn().unwrap());
        wait_for(&format!("{program} to listen"), || {
            assert_eq!(server.0.try_wait().unwrap(), None, "{program} has ended");
            let sockets = machine.sh(&format!("ss -Hlntup sport = {}", address.port()));
            sockets.contains(&format!("pid={},", server.0.id()))
        });
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn home() -> String {
    static HOMES: AtomicUsize = AtomicUsize::new(0);
    let home = format!("{SCRATCH}/server{}", HOMES.fetch_add(1, Ordering::Relaxed));
    fs::create_dir(&home).unwrap();
    home
}
