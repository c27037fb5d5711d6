//! How a pool chooses a member, and how it speaks to it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::support::*;

const A: &str = "192.0.2.21:8000";
const B: &str = "[2001:db8::22]:8000";
const C: &str = "192.0.2.23:8000";

#[test]
fn algorithms_and_weights_share_out_the_traffic() {
    isolated(|host| {
        let _web = [host.http_member("a", A), host.http_member("b", B), host.http_member("c", C)];
        let echoes = ["192.0.2.21:7000", "192.0.2.23:7000"];
        let _echoes = [host.tcp_member("a", echoes[0]), host.tcp_member("c", echoes[1])];
        let weighted = [(A, 3), (B, 1), (C, 0)].map(|(endpoint, weight)| member(endpoint, json!({"weight": weight})));
        let agent = Agent::start("");
        let file = balancer(json!({
            "listeners": [
                listener("HTTP", 1, "weighted", json!({})),
                listener("TCP", 2, "least", json!({})),
                listener("HTTP", 3, "address", json!({})),
                listener("HTTP", 4, "port", json!({})),
            ],
            "pools": [
                pool("weighted", "HTTP", &[], json!({"members": weighted})),
                pool("least", "TCP", &echoes, json!({"lb_algorithm": "LEAST_CONNECTIONS"})),
                pool("address", "HTTP", &[A, B], json!({"lb_algorithm": "SOURCE_IP"})),
                pool("port", "HTTP", &[A, B], json!({"lb_algorithm": "SOURCE_IP_PORT"})),
            ],
        }));
        agent.apply("lb", &file);

        let mut shares = BTreeMap::new();
        for _ in 0..40 {
            *shares.entry(host.client.get(&vip(1), "/").member().to_owned()).or_insert(0) += 1;
        }
        assert_eq!(shares, [("a".to_owned(), 30), ("b".to_owned(), 10)].into());
        let statuses = ["ONLINE", "NO_MONITOR", "DRAINING", "NO_MONITOR"];
        wait_for_eq("weight 0 to show", || pool_status(&agent.status("lb"), "weighted"), statuses);

        // Round robin would come back to the busy member at every other connection.
        let mut held = host.client.connect(&vip(2)).unwrap();
        let busy = held.read_line().unwrap();
        for total in 2..5 {
            assert_ne!(host.client.connect(&vip(2)).unwrap().read_line().unwrap(), busy);
            agent.wait_for_status("lb", "to see that connection end", |status| {
                let stats = &listener_status(status, 2)["stats"];
                stats["total_connections"] == total && stats["active_connections"] == 1
            });
        }

        assert_eq!(host.client.members_answering(&vip(3), 10).len(), 1);
        let mut reached = BTreeSet::new();
        for last in 101..=130 {
            // A machine speaks from the source address of its route.
            host.client.sh(&format!(
                "ip address add 192.0.2.{last}/24 dev eth0; ip route replace {VIP} dev eth0 src 192.0.2.{last}"
            ));
            reached.insert(host.client.get(&vip(3), "/").member().to_owned());
            if reached.len() == 2 {
                break;
            }
        }
        assert_eq!(reached.len(), 2, "other addresses reach the other member");

        let mut reached = BTreeSet::new();
        wait_for("other ports to reach the other member", || {
            let mut connection = host.client.connect(&vip(4)).unwrap();
            let members = [(); 3].map(|()| connection.get("/", &[]).unwrap().member().to_owned());
            assert_eq!(BTreeSet::from(members.clone()).len(), 1, "one port keeps its member");
            reached.extend(members);
            reached.len() == 2
        });
    });
}

#[test]
fn each_kind_of_persistence_keeps_a_client_with_its_member() {
    isolated(|host| {
        let _web = [host.http_member("a", A), host.http_member("b", B)];
        let apps = ["192.0.2.21:8001", "192.0.2.21:8002"];
        let _apps = apps.map(|address| {
            Member::custom(&host.servers, address, move |mut stream| {
                Head::read(&mut BufReader::new(&stream))?;
                write!(stream, "HTTP/1.0 200 OK\r\nX-Member: {address}\r\nSet-Cookie: it's#$%=of-{address}\r\n\r\n")
            })
        });
        let persistence = |kind| json!({"session_persistence": {"type": kind}});
        let agent = Agent::start("");
        let file = balancer(json!({
            "listeners": [
                listener("HTTP", 1, "address", json!({})),
                listener("HTTP", 2, "address", json!({"timeout_member_data": 60_000})),
                listener("HTTP", 3, "inserted", json!({})),
                listener("HTTP", 4, "app", json!({})),
            ],
            "pools": [
                pool("address", "HTTP", &[A, B], persistence("SOURCE_IP")),
                pool("inserted", "HTTP", &[A, B], persistence("HTTP_COOKIE")),
                pool("app", "HTTP", &apps, json!({"session_persistence": {"type": "APP_COOKIE", "cookie_name": "it's#$%"}})),
            ],
        }));
        agent.apply("lb", &file);

        let over_ipv4 = host.client.members_answering(&vip(1), 4);
        let over_ipv6 = host.client.members_answering(&format!("{VIP6}:1"), 4);
        assert!(over_ipv4.len() == 1 && over_ipv6.len() == 1 && over_ipv4 != over_ipv6, "{over_ipv4:?} {over_ipv6:?}");
        assert_eq!(host.client.members_answering(&format!("{VIP6}:2"), 4), over_ipv6, "through another listener");

        for (port, name) in [(3, "SRV="), (4, "it's#$%=")] {
            let firsts = [(); 2].map(|()| host.client.get(&vip(port), "/"));
            assert_ne!(firsts[0].member(), firsts[1].member());
            for first in firsts {
                let cookie = first.head.header("set-cookie").unwrap().split(';').next().unwrap();
                assert!(cookie.starts_with(name), "{cookie}");
                for _ in 0..3 {
                    let again = host.client.try_get(&vip(port), "/", &[&format!("Cookie: {cookie}")]).unwrap();
                    assert_eq!(again.member(), first.member());
                }
            }
        }
    });
}

#[test]
fn the_proxy_protocols_tell_members_who_the_client_is() {
    isolated(|host| {
        start_mirror(&host.servers, &[(8000, "accept-proxy".to_owned())]);
        let _signature = Member::custom(&host.servers, "192.0.2.30:7000", |mut stream: TcpStream| {
            let mut start = [0; 10];
            stream.read_exact(&mut start)?;
            writeln!(stream, "{}", start.escape_ascii())?;
            std::io::copy(&mut stream, &mut std::io::sink()).map(drop)
        });
        let agent = Agent::start("");
        let file = balancer(json!({
            "listeners": [
                listener("HTTP", 11, "one", json!({"insert_headers": {"X-Forwarded-For": true}})),
                listener("TCP", 12, "one", json!({})),
                listener("HTTP", 21, "two", json!({})),
                listener("TCP", 22, "two", json!({})),
                listener("TCP", 1, "raw-one", json!({})),
                listener("TCP", 2, "raw-two", json!({})),
            ],
            "pools": [
                pool("one", "PROXY", &["192.0.2.30:8000"], json!({})),
                pool("two", "PROXYV2", &["192.0.2.30:8000"], json!({})),
                pool("raw-one", "PROXY", &["192.0.2.30:7000"], json!({})),
                pool("raw-two", "PROXYV2", &["192.0.2.30:7000"], json!({})),
            ],
        }));
        agent.apply("lb", &file);
        for port in [11, 12, 21, 22] {
            for (address, client) in [(VIP, "192.0.2.100"), (VIP6, "2001:db8::100")] {
                let report = host.client.get(&format!("{address}:{port}"), "/").body;
                assert!(report.starts_with(&format!("client={client} ")), "port {port}: {report}");
            }
        }
        let starts = [1, 2].map(|port| host.client.connect(&vip(port)).unwrap().read_line().unwrap());
        assert_eq!(starts, ["PROXY TCP4", r"\r\n\r\n\x00\r\nQUI"]);
    });
}

#[test]
fn backups_share_the_traffic_only_while_every_other_member_is_down() {
    isolated(|host| {
        let [a, _b, _c] = [("a", A), ("b", B), ("c", C)].map(|(name, address)| host.http_member(name, address));
        let members = [(A, false), (B, true), (C, true)].map(|(at, backup)| member(at, json!({"backup": backup})));
        let agent = Agent::start("");
        let file = balancer(json!({
            "listeners": [listener("HTTP", 80, "web", json!({}))],
            "pools": [pool("web", "HTTP", &[], json!({"members": members, "healthmonitor": monitor("HTTP", json!({}))}))],
        }));
        agent.apply("lb", &file);
        let answering = || {
            let replies = (0..4).map(|_| host.client.get(&vip(80), "/").member().to_owned());
            Vec::from_iter(replies.collect::<BTreeSet<_>>())
        };
        wait_for_eq("those answering", answering, ["a"]);
        a.set_healthy(false);
        wait_for_eq("those answering", answering, ["b", "c"]);
        a.set_healthy(true);
        wait_for_eq("those answering", answering, ["a"]);
    });
}

#[test]
fn connections_to_members_are_reused_while_many_clients_are_connected() {
    isolated(|host| {
        let _web = host.http_member("a", A);
        let agent = Agent::start("");
        let file = balancer(json!({
            "tuning": {"max_connections": 400},
            "listeners": [listener("HTTP", 80, "web", json!({}))],
            "pools": [pool("web", "HTTP", &[A], json!({}))],
        }));
        agent.apply("lb", &file);

        // These hold 30% of haproxy's descriptors. By itself it gives up reuse at 20%.
        let _crowd: Vec<_> = (0..250).map(|_| host.client.connect(&vip(80)).unwrap()).collect();
        let mut client = host.client.connect(&vip(80)).unwrap();
        let peers: BTreeSet<_> =
            (0..20).map(|_| client.get("/", &[]).unwrap().head.header("x-peer").unwrap().to_owned()).collect();
        // haproxy may purge an idle connection at any time.
        assert!(peers.len() < 10, "20 requests came over {} connections", peers.len());
    });
}
