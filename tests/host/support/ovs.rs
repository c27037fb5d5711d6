//! A private Open vSwitch, with the userspace datapath so that it needs no kernel module.

use std::process::{Child, Command, Stdio};

use super::{eventually, sh, try_sh};

const DATABASE: &str = "/run/openvswitch/conf.db";

/// Its daemons end with the test.
pub struct OpenVswitch {
    pub database: Child,
    pub switch: Child,
}

impl OpenVswitch {
    pub fn start() -> Self {
        sh(&format!(
            "mkdir -p /run/openvswitch; ovsdb-tool create {DATABASE} /usr/share/openvswitch/vswitch.ovsschema"
        ));
        Self { database: start_database(), switch: start_switch() }
    }

    pub fn add_bridge(&self, name: &str) {
        sh(&format!("ovs-vsctl --timeout=60 add-br {name} -- set bridge {name} datapath_type=netdev"));
    }

    pub fn stop_database(&mut self) {
        end(&mut self.database);
    }

    pub fn resume_database(&mut self) {
        self.database = start_database();
    }

    pub fn restart_switch(&mut self) {
        end(&mut self.switch);
        self.switch = start_switch();
    }
}

fn start_database() -> Child {
    let server = daemon("ovsdb-server", &[DATABASE, "--remote=punix:/run/openvswitch/db.sock"]);
    eventually("ovsdb-server", || try_sh("ovs-vsctl --no-wait init").ok());
    server
}

fn start_switch() -> Child {
    daemon("ovs-vswitchd", &["--disable-system"])
}

fn daemon(program: &str, arguments: &[&str]) -> Child {
    Command::new(program).args(arguments).args(["-vsyslog:off", "-vconsole:err"]).stdin(Stdio::null()).spawn().unwrap()
}

fn end(daemon: &mut Child) {
    daemon.kill().unwrap();
    daemon.wait().unwrap();
}
