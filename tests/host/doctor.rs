//! Each thing that `doctor` checks is broken, and must be named with a remedy.

use std::fs;
use std::process::Command;

use crate::support::*;

/// Runs `doctor` after the words of `launcher`, with these settings, and expects one finding.
#[track_caller]
fn expect(launcher: &str, arguments: &str, ini: &str, verdict: &str, check: &str, detail: &str) {
    fs::write(format!("{SCRATCH}/doctor.conf"), format!("[DEFAULT]\nstate_path = {SCRATCH}/state\n{ini}")).unwrap();
    let done = try_sh(&format!("cd {SCRATCH}; {launcher} {BINARY} doctor {arguments} --config-file doctor.conf"));
    let findings = done.stdout.replace("\n  ", "  ");
    let finding =
        findings.lines().find(|line| line.starts_with(&format!("{verdict:6}{check} ")) && line.contains(detail));
    let finding =
        finding.unwrap_or_else(|| panic!("no {verdict} {check} with {detail:?} in:\n{}{}", done.stdout, done.stderr));
    assert_eq!(finding.contains("remedy: "), verdict != "ok", "{finding}");
    assert_eq!(done.code, Some(findings.contains("FAIL  ").into()), "{done:?}");
    assert!(!findings.contains("hunter"), "{findings}");
}

#[test]
fn a_sound_host_passes_and_each_fault_of_the_host_is_named() {
    isolated(|_| {
        sh(&format!("cd {SCRATCH}; mkdir files bad templates"));
        fs::write(format!("{SCRATCH}/files/web.yaml"), http_balancer("192.0.2.10", &[])).unwrap();
        let sound = sh(&format!(
            "cd {SCRATCH}; printf '[haproxy]\\nmax_connections = 100' >small.conf
             {BINARY} doctor standalone files --config-file small.conf --state-dir state"
        ));
        assert!(sound.contains("bridge br-lb") && sound.ends_with("ready, with 0 warnings.\n"), "{sound}");
        assert_eq!(sh(&format!("ls {SCRATCH}")), "bad\nfiles\nsmall.conf\ntemplates\n");

        let with_settings = |ini, verdict, check, detail| expect("", "standalone", ini, verdict, check, detail);
        with_settings("debug = maybe", "FAIL", "settings", "doctor.conf:3: [DEFAULT] debug");
        with_settings("periodic_intreval = 1", "WARN", "settings", "did you mean [DEFAULT] periodic_interval?");
        with_settings("[haproxy]\njinja_config_template = x", "WARN", "settings", "template_dir");
        with_settings("[haproxy]\nbinary = /run/absent", "FAIL", "haproxy", "/run/absent");
        with_settings("[haproxy]\nuser_group = absent", "FAIL", "haproxy", "no group absent");
        let old = "[haproxy]\nbinary = /var/cache/lbaas-agent-tests/haproxy-2.2";
        with_settings(old, "WARN", "haproxy", "2.2 lacks adding and removing members without a reload");
        fs::write(format!("{SCRATCH}/templates/global.j2"), "no-such-keyword\n").unwrap();
        with_settings("[haproxy]\ntemplate_dir = templates", "FAIL", "templates", "no-such-keyword");

        let under = |launcher, verdict, check, detail| expect(launcher, "standalone", "", verdict, check, detail);
        under("setpriv --bounding-set -net_raw --inh-caps -net_raw", "FAIL", "privileges", "missing CAP_NET_RAW");
        under("setpriv --bounding-set -sys_admin --inh-caps -sys_admin", "FAIL", "namespaces", "not permitted");
        under("setarch --uname-2.6", "FAIL", "kernel", "Linux 2.6");
        under("PATH=/run/absent", "WARN", "nft", "UDP listeners will fail");
        under("prlimit --nofile=1024", "WARN", "descriptors", "1024 caps listeners");
        under("prlimit --nofile=64", "FAIL", "descriptors", "too low for the agent");

        sh(&format!("cd {SCRATCH}; mkdir state; mount -t tmpfs -o size=1m tmpfs state"));
        under("", "FAIL", "state", "MiB free");
        sh(&format!("mount -o remount,ro {SCRATCH}/state"));
        under("", "FAIL", "state", "read-only");

        // The real limit is the whole machine's, so a file in this test's own mounts stands in for it.
        sh("cd /proc/sys/net/ipv4; mount -t tmpfs tmpfs neigh; mkdir neigh/default; echo 8 >neigh/default/gc_thresh3");
        under("", "WARN", "neighbours", "net.ipv4.neigh.default.gc_thresh3=");

        sh("mount --bind -o ro /proc/sys /proc/sys");
        under("", "FAIL", "namespaces", "Read-only");

        let script = format!("{SCRATCH}/neutron-lbaasv2-agent");
        fs::write(&script, format!("import signal\nopen('{SCRATCH}/started', 'w')\nsignal.pause()")).unwrap();
        let mut python = Command::new("/usr/bin/python3").arg(script).spawn().unwrap();
        wait_for("Python to start", || fs::exists(format!("{SCRATCH}/started")).unwrap());
        under("", "FAIL", "python agent", &format!("process {}", python.id()));
        python.kill().unwrap();
        python.wait().unwrap();

        fs::write(format!("{SCRATCH}/bad/web.yaml"), "vip_adress: 192.0.2.10").unwrap();
        expect("", "standalone bad", "", "FAIL", "files", "vip_adress");
        sh("ip link del br-lb");
        expect("", "standalone files", "", "FAIL", "network", "no Linux bridge br-lb");
    });
}

#[test]
fn each_fault_of_the_switch_the_broker_and_the_server_is_named() {
    isolated(|_| {
        let url = "transport_url = rabbit://guest:hunter2@127.0.0.1:5672/";
        expect("", "neutron", url, "FAIL", "network", "interface_driver is not set");
        expect("", "octavia", url, "FAIL", "broker", "127.0.0.1:5672");
        expect("", "neutron", "transport_url = kafka://guest:hunter2@127.0.0.1/", "FAIL", "broker", "transport_url");
        let switch =
            format!("{url}\ninterface_driver = openvswitch\n[ovs]\novsdb_connection = unix:/run/openvswitch/db.sock");
        expect("", "neutron", &switch, "FAIL", "network", "/run/openvswitch/db.sock");
        let open_vswitch = OpenVswitch::start();
        expect("", "neutron", &switch, "FAIL", "network", "has no bridge br-int");
        open_vswitch.add_bridge("br-int");
        expect("", "neutron", &switch, "ok", "network", "br-int");

        let _broker = Broker::start(Broker::ACCOUNT);
        expect("", "neutron", url, "FAIL", "broker", "check the user, password and vhost");
        let url = &format!("host = here\ntransport_url = rabbit://{}/{}", Broker::host("127.0.0.1"), Broker::VHOST);
        expect("", "neutron", url, "FAIL", "server", "no queue for n-lbaasv2-plugin");
        expect("", "lbaas-v1", url, "FAIL", "server", "no queue for n-lbaas-plugin");
        let _plugin = Plugin::start();
        expect("", "neutron", url, "ok", "server", "0 load balancers");
        fs::create_dir_all(format!("{SCRATCH}/state/lbaas/v2/web")).unwrap();
        expect("", "neutron", url, "FAIL", "server", "nothing for the host here, which holds 1 load balancer");
    });
}

#[test]
fn a_firewall_that_drops_bridged_traffic_is_named_and_its_remedy_works() {
    isolated(|host| {
        let agent = Agent::start("");
        agent.apply("web", &balancer(serde_json::json!({"listeners": []})));
        let arguments = format!("standalone {}", agent.files.display());
        let firewall = |verdict, detail| expect("", &arguments, "", verdict, "firewall", detail);
        // With no listener, a connection that gets through is refused.
        let gets_through = |vip: &str, patience| {
            let address = format!("{vip}:80").parse().unwrap();
            let attempt = host.client.run(|| std::net::TcpStream::connect_timeout(&address, patience));
            attempt.unwrap_err().kind() == std::io::ErrorKind::ConnectionRefused
        };
        let as_docker = |program| {
            format!(
                "{program} -P FORWARD DROP; {program} -N DOCKER-USER; {program} -A DOCKER-USER -j RETURN
                 {program} -A FORWARD -j DOCKER-USER; {program} -A FORWARD -i docker0 ! -o docker0 -j ACCEPT
                 {program} -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"
            )
        };
        let chain = |family, body| {
            format!("nft 'table {family} t {{ chain c {{ type filter hook forward priority 0; {body}; }}; }}'")
        };
        sh("cd /proc/sys/net/bridge; echo 1 | tee bridge-nf-call-iptables bridge-nf-call-ip6tables");

        for (setup, vip, culprit) in [
            (
                as_docker("iptables-legacy"),
                VIP,
                "FORWARD chain of iptables-legacy drops the IPv4 traffic that crosses br-lb",
            ),
            (as_docker("iptables-nft"), VIP, "FORWARD chain of iptables-nft"),
            (as_docker("ip6tables-nft"), VIP6, "FORWARD chain of ip6tables-nft drops the IPv6"),
            (
                chain("inet", "ct state established,related accept; iifname { eth8, eth9 } accept; drop"),
                VIP,
                "inet t c",
            ),
            (chain("bridge", "policy drop"), VIP, "chain bridge t c"),
        ] {
            sh(&setup);
            assert!(!gets_through(vip, std::time::Duration::from_millis(100)), "{setup}");
            firewall("FAIL", culprit);
            let report = try_sh(&format!("{BINARY} doctor {arguments}")).stdout;
            sh(report.split_once("remedy: run `").unwrap().1.split('`').next().unwrap());
            assert!(gets_through(vip, PATIENCE), "{report}");
            firewall("ok", "let through");
        }

        sh("iptables-nft -R FORWARD 1 -p tcp --dport 80 -j ACCEPT");
        firewall("WARN", "but for what its rules single out");
        expect("", "standalone", "", "WARN", "firewall", "crosses br-lb");
        sh("echo 0 > /proc/sys/net/bridge/bridge-nf-call-iptables");
        firewall("ok", "let through");
        sh("ip link set br-lb type bridge nf_call_iptables 1");
        firewall("WARN", "iptables-nft");
    });
}
