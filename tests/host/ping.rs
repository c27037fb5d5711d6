//! PING monitors, which the agent runs on haproxy's behalf.

use crate::support::*;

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
