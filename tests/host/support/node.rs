//! Further hosts, each with an agent, for load balancers that have an instance on several.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::{Agent, Machine, eventually, sh, wait_for};

/// A host with its own devices and its own `/run/netns`. Each of its bridges is joined to the test's of the same name.
pub struct Node {
    pub name: &'static str,
    pub agent: Agent,
    pub machine: Machine,
}

impl Node {
    /// With `br-lb`, and `ini` as further configuration.
    pub fn start(name: &'static str, ini: &str) -> Self {
        let node = Self::new(name, ini);
        node.agent.launch();
        node
    }

    /// The same with an agent that does not run yet.
    pub fn new(name: &'static str, ini: &str) -> Self {
        let script =
            "mount -t tmpfs tmpfs /run/netns; mount -t sysfs sysfs /sys; ip link set lo up; exec sleep infinity";
        #[expect(clippy::zombie_processes, reason = "it holds the namespaces until the test's own end")]
        let holder = Command::new("unshare")
            .args(["--net", "--mount", "sh", "-ec", script])
            .stdin(Stdio::null())
            .spawn()
            .unwrap();
        let mut agent = Agent::new(&format!("host = {name}\n{ini}"));
        agent.beside = Some(holder.id());
        let command = || std::fs::read_to_string(format!("/proc/{}/comm", holder.id())).unwrap();
        wait_for("a new host", || command() == "sleep\n");
        let node = Self { name, agent, machine: Machine::at(format!("/proc/{}/ns/net", holder.id())) };
        node.join("br-lb");
        node
    }

    pub fn join(&self, bridge: &str) {
        let (cable, pid) = (self.cable(bridge), self.agent.beside.unwrap());
        sh(&format!("ip link add {cable} master {bridge} up type veth peer name up-{bridge} netns {pid}"));
        self.machine.run(|| super::add_bridge(bridge));
        self.machine.sh(&format!("ip link set up-{bridge} master {bridge} up"));
        wait_for("a host's uplink", || {
            self.machine.sh(&format!("ip -details link show up-{bridge}")).contains("state forwarding")
                && sh(&format!("ip -details link show {cable}")).contains("state forwarding")
        });
    }

    /// Gives it an Open vSwitch of its own, on whose `br-int` VLAN 7 is joined to `br-lb`.
    pub fn start_switch(&self) {
        let script = "mkdir -p /run/openvswitch; mount -t tmpfs tmpfs /run/openvswitch; cd /run/openvswitch
            ovsdb-tool create conf.db /usr/share/openvswitch/vswitch.ovsschema
            ovsdb-server $PWD/conf.db --remote=punix:$PWD/db.sock --detach -vsyslog:off
            ovs-vsctl --no-wait init; ovs-vswitchd --disable-system --detach -vsyslog:off
            ovs-vsctl --timeout=60 add-br br-int -- set bridge br-int datapath_type=netdev
            ovs-vsctl --timeout=60 add-port br-int uplink tag=7 -- set interface uplink type=internal
            ip link set uplink master br-lb up";
        sh(&format!("nsenter --target {} --net --mount sh -ec '{script}'", self.agent.beside.unwrap()));
    }

    fn cable(&self, bridge: &str) -> String {
        format!("{}-{bridge}", self.name)
    }

    /// Nothing on the host loses its carrier.
    pub fn cut(&self, bridge: &str) {
        sh(&format!("ip link set {} nomaster", self.cable(bridge)));
    }

    pub fn heal(&self, bridge: &str) {
        sh(&format!("ip link set {} master {bridge}", self.cable(bridge)));
    }

    /// The namespace of its instance of a load balancer.
    pub fn inside(&self, id: &str) -> Machine {
        Machine::at(format!("/proc/{}/root/run/netns/qlbaas-{id}", self.agent.beside.unwrap()))
    }

    /// By the kernel, and not by what the agent says.
    pub fn holds(&self, id: &str, vip: &str) -> bool {
        let namespace = format!("/proc/{}/root/run/netns/qlbaas-{id}", self.agent.beside.unwrap());
        super::try_sh(&format!("nsenter --net={namespace} ip -oneline address")).stdout.contains(&format!(" {vip}/"))
    }

    #[track_caller]
    pub fn wait_for_role(&self, id: &str, role: &str) -> Value {
        self.agent.wait_for_status(id, &format!("to be {role} on {}", self.name), |status| status["role"] == role)
    }

    #[track_caller]
    pub fn wait_for_warning(&self, id: &str, text: &str) -> Value {
        let warns = |status: &Value| status["warning"].as_str().is_some_and(|warning| warning.contains(text));
        self.agent.wait_for_status(id, &format!("to warn on {}: {text}", self.name), warns)
    }

    /// The priority that its keepalived has been given.
    pub fn priority(&self, id: &str) -> Option<u8> {
        let pid = *self.inside(id).processes("keepalived").first()?;
        let arguments = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let file =
            arguments.split('\0').find(|word| word.ends_with(".conf"))?.replace("keepalived.conf", "applied.conf");
        std::fs::read_to_string(file).ok()?.lines().find_map(|line| line.trim().strip_prefix("priority ")?.parse().ok())
    }
}

/// The `instances` of these hosts. That of `a` has the host part 11, and so on, in each subnet that `more` begins.
pub fn instances(hosts: &[&str], more: &[&str]) -> Value {
    let instance = |host: &&str| {
        let part = 11 + host.as_bytes()[0] - b'a';
        let more: Vec<_> = more.iter().map(|start| format!("{start}{part}")).collect();
        json!({"host": host, "address": format!("192.0.2.{part}"), "additional_addresses": more})
    };
    hosts.iter().map(instance).collect()
}

/// Waits until one node is active, the rest stand by, and all know it and find nothing wrong. Gives that node's place.
#[track_caller]
pub fn settled(id: &str, nodes: &[&Node]) -> usize {
    eventually(&format!("the instances of {id} to settle"), || {
        let statuses: Vec<_> = nodes.iter().map(|node| node.agent.status(id)).collect();
        let roles: Vec<_> = statuses.iter().map(|status| status["role"].as_str().unwrap_or_default()).collect();
        let standbys = roles.iter().filter(|role| **role == "standby").count();
        let is_well = |status: &Value| {
            let warning = status["warning"].as_str().filter(|it| *it != "this host is draining");
            status["error"].is_null() && warning.is_none() && status["peers"].as_array().map(Vec::len) == Some(standbys)
        };
        let priorities: Vec<_> = nodes.iter().map(|node| node.priority(id)).collect();
        // A status can be a moment old.
        let holds = |node: &&Node| node.holds(id, statuses[0]["vip_address"].as_str().unwrap_or_default());
        let active = roles
            .iter()
            .position(|role| *role == "active")
            .filter(|place| nodes.iter().map(holds).eq((0..nodes.len()).map(|it| it == *place)));
        let active = active.filter(|place| standbys + 1 == nodes.len() && priorities[*place] == Some(94));
        let names_active = |status: &&Value| status["peers"].to_string().contains("\"active\"");
        active
            .filter(|_| statuses.iter().all(is_well) && statuses.iter().filter(names_active).count() == standbys)
            .ok_or_else(|| {
                let brief = |it: &Value| ["role", "peers", "error", "warning"].map(|key| it[key].to_string()).join(" ");
                (priorities, statuses.iter().map(brief).collect::<Vec<_>>())
            })
    })
}
