//! Checks of what load balancers are plugged into, and of the kernel's networking.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sched::{CloneFlags, unshare};

use super::{Diagnosis, OfflineHost, Report, counted, firewall, instances};
use crate::model::{Model, Plug};
use crate::net::{Host, Switch, tcp};
use crate::settings::{InterfaceDriver, Network};
use crate::source::files;

/// A gateway, some members and some clients on its own network.
const NEIGHBOURS_PER_BALANCER: u64 = 16;

pub fn namespaces() -> Diagnosis {
    let probe = || {
        if let Err(errno) = unshare(CloneFlags::CLONE_NEWNET) {
            let remedy = "run as root, on a kernel with CONFIG_NET_NS and with room in user.max_net_namespaces";
            return Diagnosis::failure(format!("cannot make a network namespace: {}", errno.desc()), remedy);
        }
        if let Err(cause) = tcp::Table::open().and_then(|table| table.list(tcp::Kind::Listening)) {
            return Diagnosis::failure(format!("{cause:#}"), "use a kernel with CONFIG_INET_DIAG, or load tcp_diag");
        }
        match fs::File::options().write(true).open("/proc/sys/net/ipv4/ip_forward") {
            Ok(_) => Diagnosis::ok("a network namespace can be made and set up"),
            Err(cause) => Diagnosis::failure(
                format!("cannot set a namespace's sysctls: {cause}"),
                "make /proc/sys/net writable, which a container may need to be told",
            ),
        }
    };
    // The namespace ends with the thread.
    std::thread::spawn(probe).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub fn nft() -> Diagnosis {
    let cause = match Command::new("nft").args(["--json", "list", "tables"]).stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => return Diagnosis::ok("UDP can be forwarded"),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(cause) => cause.to_string(),
    };
    Diagnosis::warning(format!("UDP listeners will fail, as `nft` does: {cause}"), "install nftables, and run as root")
}

/// One table for each family serves all namespaces, and the kernel drops packets once it is full.
pub fn neighbours(balancers: usize) -> Diagnosis {
    let mut limits = Vec::new();
    for (family, table) in [("ipv4", "arp_cache"), ("ipv6", "ndisc_cache")] {
        let limit = fs::read_to_string(format!("/proc/sys/net/{family}/neigh/default/gc_thresh3"));
        let Some(limit) = limit.ok().and_then(|text| text.trim().parse::<u64>().ok()) else { continue };
        let statistics = fs::read_to_string(format!("/proc/net/stat/{table}")).unwrap_or_default();
        let first_figure = statistics.lines().nth(1).and_then(|line| line.split_whitespace().next());
        let used = first_figure.and_then(|entries| u64::from_str_radix(entries, 16).ok()).unwrap_or(0);
        let wanted = (2 * used).max(NEIGHBOURS_PER_BALANCER * (balancers as u64 + 1));
        if limit < wanted {
            let (cause, enough) =
                (format!("the {family} table holds {used} of at most {limit}"), (2 * wanted).next_power_of_two());
            let sysctl = format!("net.{family}.neigh.default.gc_thresh");
            return Diagnosis::warning(
                format!("{cause}, which is tight for {}", counted(balancers, "load balancer")),
                format!("sysctl -w {sysctl}2={} {sysctl}3={enough}, and keep that in /etc/sysctl.d", enough / 2),
            );
        }
        limits.push(format!("{used} of {limit} for {family}"));
    }
    Diagnosis::ok(if limits.is_empty() {
        "not checked: only the machine's first namespace shows the limit".to_owned()
    } else {
        limits.join(", ")
    })
}

pub async fn interface_driver(settings: &Network) -> Diagnosis {
    match settings.interface_driver {
        None => Diagnosis::failure(
            "interface_driver is not set",
            "set it to linuxbridge or openvswitch, as the L2 agent is",
        ),
        Some(InterfaceDriver::LinuxBridge) => Diagnosis::ok("linuxbridge, whose bridges the L2 agent makes"),
        Some(InterfaceDriver::OpenVswitch) => switch(settings, &settings.ovs_integration_bridge).await,
    }
}

/// Standalone files, and each bridge that they name.
pub async fn check_files(report: &mut Report, host: &OfflineHost, directory: &Path) {
    let checked = host.with_loader(|loader| files::check(loader, directory));
    for refused in checked.iter().filter_map(|file| file.as_ref().err()) {
        report.add("files", Diagnosis::failure(refused, "correct it, and check with `lbaas-agent validate`"));
    }
    if checked.iter().all(Result::is_ok) {
        report.add("files", Diagnosis::ok(counted(checked.len(), "load balancer")));
    }
    instances::check(report, &host.settings, Some(&checked.iter().flatten().collect::<Vec<_>>()));
    let ports = checked.iter().flatten().flat_map(|model| model.instance.ports());
    let bridges = ports.filter_map(|port| match &port.plug {
        Plug::LinuxBridge { bridge } => Some((bridge.as_deref()?, false)),
        Plug::OpenVswitch { bridge, .. } => Some((bridge, true)),
    });
    for (bridge, is_switch) in BTreeSet::from_iter(bridges) {
        let diagnosis = if is_switch { switch(&host.settings.network, bridge).await } else { linux_bridge(bridge) };
        report.add("network", diagnosis);
    }
    // Whatever keeps the ports from being looked at is another check's finding.
    if let Ok(net) = Host::new(&host.settings.network) {
        for model in checked.iter().flatten() {
            for blockage in net.blocked_ports(model).await.unwrap_or_default() {
                let (cause, remedy) = blockage.split_once("; ").unwrap_or((&blockage, "look at the bridge's ports"));
                report.add("network", Diagnosis::failure(format!("{}: {cause}", model.load_balancer.id), remedy));
            }
        }
    }
    let mut uses = BTreeSet::new();
    for port in checked.iter().flatten().flat_map(Model::ports_with_vips) {
        if let Plug::LinuxBridge { bridge: Some(bridge) } = &port.plug {
            let used = |is_ipv6| firewall::Use { bridge: bridge.to_string(), is_ipv6, is_certain: true };
            uses.extend(port.addresses.iter().map(|own| used(own.cidr.is_ipv6())));
        }
    }
    firewall::check(report, &uses);
}

fn linux_bridge(name: &str) -> Diagnosis {
    let device = Path::new("/sys/class/net").join(name);
    if device.join("bridge").is_dir() {
        // Only a device that is up tells of its carrier.
        match fs::read(device.join("carrier")) {
            Ok(_) => Diagnosis::ok(format!("bridge {name}")),
            Err(_) => Diagnosis::failure(format!("the bridge {name} is down"), format!("ip link set {name} up")),
        }
    } else {
        Diagnosis::failure(
            format!("there is no Linux bridge {name}"),
            format!("ip link add {name} up type bridge, and give it an uplink"),
        )
    }
}

async fn switch(settings: &Network, bridge: &str) -> Diagnosis {
    match Switch::new(settings.ovsdb_connection.clone(), settings.ovsdb_timeout).has_bridge(bridge).await {
        Ok(true) => Diagnosis::ok(format!("Open vSwitch bridge {bridge}")),
        Ok(false) => Diagnosis::failure(
            format!("Open vSwitch has no bridge {bridge}"),
            format!("start the L2 agent that makes it, or run `ovs-vsctl add-br {bridge}`"),
        ),
        Err(cause) => Diagnosis::failure(cause, "start Open vSwitch, or set [ovs] ovsdb_connection"),
    }
}
