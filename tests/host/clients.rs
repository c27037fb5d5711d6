//! Ordinary clients work.

use std::io::Write;
use std::net::Shutdown;

use serde_json::json;

use crate::support::*;

on_each_haproxy!(
    each_cookie_pool_keeps_a_browser_with_its_member,
    an_offer_to_change_transport_is_declined,
    a_client_that_closes_its_half_is_answered_and_a_server_may_speak_first,
);

fn each_cookie_pool_keeps_a_browser_with_its_member(host: &Host, haproxy: &str) {
    let endpoints = ["192.0.2.21:8000", "192.0.2.22:8000", "192.0.2.21:8001", "192.0.2.22:8001"];
    let _members = endpoints.map(|endpoint| host.http_member(endpoint, endpoint));
    let agent = Agent::start(haproxy);
    let file = |api_persistence| {
        let rule = json!({"type": "PATH", "compare_type": "STARTS_WITH", "value": "/api"});
        let policy = json!({"action": "REDIRECT_TO_POOL", "redirect_pool": "api", "rules": [rule]});
        let pools = [
            pool("web", "HTTP", &endpoints[..2], json!({"session_persistence": {"type": "HTTP_COOKIE"}})),
            pool("api", "HTTP", &endpoints[2..], api_persistence),
        ];
        balancer(json!({"listeners": [listener("HTTP", 80, "web", json!({"l7policies": [policy]}))], "pools": pools}))
    };
    let visit = |browser: &str, path: &str| {
        let jar = format!("{SCRATCH}/{browser}");
        let head = host.client.sh(&format!("curl -s -o /dev/null -D - -b {jar} -c {jar} http://{VIP}{path}"));
        Head(head).header("x-member").unwrap().to_owned()
    };
    agent.apply("lb", &file(json!({})));
    assert!(host.client.get(&vip(80), "/").head.header("set-cookie").unwrap().starts_with("SRV="));
    let early = visit("early", "/");

    agent.apply("lb", &file(json!({"session_persistence": {"type": "HTTP_COOKIE"}})));
    let round = |browser| [visit(browser, "/"), visit(browser, "/api")];
    let (first, late) = (round("early"), round("late"));
    assert_eq!(first[0], early);
    for _ in 0..3 {
        assert_eq!(round("early"), first);
    }
    assert_eq!([round("late"), round("late")], [late.clone(), late.clone()]);

    agent.apply("lb", &file(json!({})));
    assert_eq!([visit("late", "/"), visit("late", "/")], [&*late[0]; 2]);

    // A cookie of the former name gives way to one of the present name.
    let cookie =
        || host.client.get(&vip(80), "/").head.header("set-cookie").unwrap().split(';').next().unwrap().to_owned();
    let (present, other) = (cookie(), cookie());
    let former = other.replace("SRV", &format!("SRV_{}", hex::encode(&openssl::sha::sha256(b"web")[..6])));
    let with = |cookies: &str| host.client.try_get(&vip(80), "/", &[&format!("Cookie: {cookies}")]).unwrap();
    assert_ne!(with(&former).member(), with(&present).member());
    assert_eq!(with(&format!("{former}; {present}")).member(), with(&present).member());
}

fn an_offer_to_change_transport_is_declined(host: &Host, haproxy: &str) {
    let pki = Pki::new();
    pki.issue("member");
    let site = format!(
        "server {{ listen 8000; listen 8443 ssl http2; ssl_certificate {0}; ssl_certificate_key {0};
                   return 200 \"$server_protocol $http_upgrade\"; }}",
        pki.path("member.pem").display()
    );
    let _nginx = Server::nginx(&host.servers, "192.0.2.21:8443", &site);
    let agent = Agent::start(haproxy);
    let rules = [json!({"type": "PATH", "compare_type": "STARTS_WITH", "value": "/"})];
    let policies = [json!({"action": "REDIRECT_TO_POOL", "redirect_pool": "secure", "rules": rules})];
    let listeners = [
        listener("HTTP", 80, "secure", json!({})),
        listener("HTTP", 81, "plain", json!({})),
        listener("HTTP", 82, "plain", json!({"l7policies": policies, "timeout_member_data": 9000})),
    ];
    let secure = json!({
        "tls_enabled": true,
        "session_persistence": {"type": "SOURCE_IP"},
        "healthmonitor": {"type": "HTTPS", "delay": 600, "timeout": 5, "max_retries": 3},
    });
    let pools =
        [pool("secure", "HTTP", &["192.0.2.21:8443"], secure), pool("plain", "HTTP", &["192.0.2.21:8000"], json!({}))];
    agent.apply("lb", &balancer(json!({"listeners": listeners, "pools": pools})));
    agent.wait_for_status("lb", "the first checks", |status| status["operating_status"] == "ONLINE");

    let ask = |port, options| host.client.sh(&format!("curl --silent --fail {options} http://{}/", vip(port)));
    for offer in ["--http2", "-H 'Connection: Upgrade' -H 'Upgrade: TLS/1.2'"] {
        assert_eq!([ask(80, offer), ask(81, offer)], ["HTTP/2.0 ", "HTTP/1.1 "], "{offer}");
    }
    let websocket = "-H 'Connection: Upgrade' -H 'Upgrade: websocket' -H 'Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA=='";
    assert_eq!(ask(81, websocket), "HTTP/1.1 websocket");
    assert_eq!(ask(80, websocket), "HTTP/1.1 websocket");

    // Neither kind of request may get the other's connection, from the same client or from another.
    for port in [80, 82, 80, 82, 80, 82] {
        let url = format!("--silent --fail --write-out ';' http://{}/", vip(port));
        let answers = host.client.sh(&format!("curl {url} --next {websocket} {url}"));
        assert_eq!(answers, "HTTP/2.0 ;HTTP/1.1 websocket;", "{port}");
    }
}

fn a_client_that_closes_its_half_is_answered_and_a_server_may_speak_first(host: &Host, haproxy: &str) {
    let _members = [host.http_member("web", "192.0.2.21:8000"), host.tcp_member("greeter", "192.0.2.21:8001")];
    let agent = Agent::start(haproxy);
    let listeners = [
        listener("HTTP", 80, "web", json!({})),
        listener("TCP", 25, "mail", json!({"timeout_tcp_inspect": 3_600_000})),
    ];
    let pools =
        [pool("web", "HTTP", &["192.0.2.21:8000"], json!({})), pool("mail", "TCP", &["192.0.2.21:8001"], json!({}))];
    agent.apply("lb", &balancer(json!({"listeners": listeners, "pools": pools})));

    assert_eq!(host.client.connect(&vip(25)).unwrap().read_line().unwrap(), "greeter");
    for _ in 0..10 {
        let mut client = host.client.connect(&vip(80)).unwrap();
        client.0.get_mut().write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        client.0.get_ref().shutdown(Shutdown::Write).unwrap();
        assert_eq!(Head::read(&mut client.0).unwrap().word(1), "200");
    }
}
