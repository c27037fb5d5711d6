//! PING monitors, which the agent runs on haproxy's behalf.

use crate::support::*;
use crate::udp_defaults::during;

#[test]
fn a_member_is_out_for_as_long_as_it_ignores_echo_requests() {
    isolated(|host| {
        let _members = [host.http_member("a", "192.0.2.21:8000"), host.http_member("b", "[2001:db8::22]:8000")];
        let ignore_echoes = |ipv4: u8, ipv6: u8| {
            host.servers.sh(&format!(
                "echo {ipv4} > /proc/sys/net/ipv4/icmp_echo_ignore_all
                 echo {ipv6} > /proc/sys/net/ipv6/icmp/echo_ignore_all"
            ))
        };
        let answering = || host.client.members_answering("192.0.2.10:80", 4);
        let file = "
vip_address: 192.0.2.10
vip_network: {bridge: br-lb, cidr: 192.0.2.0/24}
additional_vips: [{ip_address: '2001:db8::10', cidr: '2001:db8::/64'}]
listeners: [{protocol: HTTP, protocol_port: 80, default_pool: web}]
pools:
  - name: web
    protocol: HTTP
    lb_algorithm: ROUND_ROBIN
    healthmonitor: {type: PING, delay: 1, timeout: 1, max_retries: 1, max_retries_down: 2}
    members:
      - {name: a, address: 192.0.2.21, protocol_port: 8000}
      - {name: b, address: '2001:db8::22', protocol_port: 8000}
      - {name: last, address: 192.0.2.23, protocol_port: 8000, backup: true, monitor_address: 192.0.2.1}
";
        // With a backup that always answers, no request fails while one member falls and the other rises.
        let _last = host.http_member("last", "192.0.2.23:8000");
        let agent = Agent::start("");

        // Its port stays open, so only a real ping can tell.
        ignore_echoes(1, 0);
        agent.apply("web", file);
        agent.wait_for_members_down("web", &["a"]);
        wait_for_eq("the members that answer", answering, ["b"]);

        ignore_echoes(0, 1);
        agent.wait_for_members_down("web", &["b"]);
        wait_for_eq("the members that answer", answering, ["a"]);

        agent.apply("web", &file.replace("type: PING", "type: PING, admin_state_up: false"));
        assert_eq!(answering(), ["a", "b"]);
    });
}

fn a_member_joins_only_once_it_has_answered_an_echo(host: &Host, haproxy: &str) {
    let _members =
        [("a", 21), ("b", 22), ("c", 23)].map(|(name, n)| host.http_member(name, &format!("192.0.2.{n}:8000")));
    host.servers.sh("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }'
                     nft add rule ip t c ip daddr 192.0.2.22 icmp type echo-request drop");
    let agent = Agent::start(haproxy);
    let monitor = "    healthmonitor: {type: PING, delay: 3600, timeout: 600, max_retries: 10}\n";
    let apply = |members: &[&str]| agent.apply("web", &(http_balancer("192.0.2.10", members) + monitor));
    let answering = || host.client.members_answering("192.0.2.10:80", 4);
    apply(&["192.0.2.21"]);
    agent.wait_for_status("web", "to pass", |status| status["pools"][0]["members"][0]["operating_status"] == "ONLINE");
    wait_for_eq("the answer", || host.client.get("192.0.2.10:80", "/").status, 200);

    let request = || assert!(["a", "c"].contains(&host.client.get("192.0.2.10:80", "/").member()));
    during(request, || {
        let status = apply(&["192.0.2.21", "192.0.2.22"]);
        assert_eq!(status["pools"][0]["members"][1]["operating_status"], "OFFLINE");
        assert_eq!(answering(), ["a"]);
        apply(&["192.0.2.22", "192.0.2.23"]);
        assert_eq!(answering(), ["c"]);
    });
}
on_each_haproxy!(a_member_joins_only_once_it_has_answered_an_echo);
