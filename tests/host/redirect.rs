//! `redirect_to_https`

use std::io::Write;

use serde_json::json;

use crate::support::*;

on_each_haproxy!(what_no_policy_takes_goes_to_the_same_place_over_https);

/// The status, then the place that it leads to or the member that answered.
fn answer(host: &Host, address: &str, head: &str) -> String {
    let mut connection = host.client.connect(address).unwrap();
    connection.0.get_mut().write_all(format!("{head}\r\n\r\n").as_bytes()).unwrap();
    let reply = Head::read(&mut connection.0).unwrap();
    format!("{} {}", reply.word(1), reply.header("location").or(reply.header("x-member")).unwrap_or_default())
}

fn what_no_policy_takes_goes_to_the_same_place_over_https(host: &Host, haproxy: &str) {
    let _certbot = host.http_member("certbot", "192.0.2.21:8000");
    let challenge = json!({"action": "REDIRECT_TO_POOL", "redirect_pool": "certbot", "rules": [
        {"type": "PATH", "compare_type": "STARTS_WITH", "value": "/.well-known/acme-challenge/"}]});
    let file = balancer(json!({
        "listeners": [
            {"protocol": "HTTP", "protocol_port": 80, "redirect_to_https": true, "redirect_https_port": 443},
            {"protocol": "HTTP", "protocol_port": 81, "redirect_to_https": true, "l7policies": [challenge]},
            listener("HTTPS", 8443, "tls", json!({})),
        ],
        "pools": [
            pool("certbot", "HTTP", &["192.0.2.21:8000"], json!({})),
            pool("tls", "HTTPS", &["192.0.2.21:8443"], json!({})),
        ],
    }));
    let agent = Agent::start(haproxy);
    assert_eq!(agent.apply("web", &file)["operating_status"], "ONLINE");

    for (port, https) in [(80, ""), (81, ":8443")] {
        for (head, expected) in [
            ("GET /a/b?c=%2F&d=http://e/ HTTP/1.1\r\nHost: shop.test", "301 https://shop.test@/a/b?c=%2F&d=http://e/"),
            ("HEAD / HTTP/1.1\r\nHost: shop.test:8080", "301 https://shop.test@/"),
            ("POST /pay HTTP/1.1\r\nHost: shop.test\r\nContent-Length: 0", "308 https://shop.test@/pay"),
            ("GET / HTTP/1.1\r\nHost: [2001:db8::10]:80", "301 https://[2001:db8::10]@/"),
            ("GET / HTTP/1.1\r\nHost: [2001:db8::10]", "301 https://[2001:db8::10]@/"),
            ("GET /a?b HTTP/1.0", "301 https://192.0.2.10@/a?b"),
            ("GET http://shop.test:81/a?b HTTP/1.0", "301 https://shop.test@/a?b"),
            ("GET //other.test/a;b HTTP/1.1\r\nHost: shop.test", "301 https://shop.test@//other.test/a;b"),
            ("OPTIONS * HTTP/1.1\r\nHost: shop.test", "308 https://shop.test@/"),
            ("GET / HTTP/1.1\r\nHost: shop.test@other.test", "400 "),
        ] {
            assert_eq!(answer(host, &vip(port), head), expected.replace('@', https), "{port} {head}");
        }
        assert_eq!(answer(host, &format!("{VIP6}:{port}"), "GET / HTTP/1.0"), format!("301 https://{VIP6}{https}/"));
    }

    let get = |path: &str| answer(host, &vip(81), &format!("GET {path} HTTP/1.1\r\nHost: shop.test"));
    assert_eq!(get("/.well-known/acme-challenge/token"), "200 certbot");
    assert_eq!(get("/.well-known/acme-challenge/a;b"), "200 certbot");
    assert_ne!(get("/.well-known/acme-challenge/../../admin"), "200 certbot");
}
