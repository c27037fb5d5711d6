//! TLS towards clients and towards members, judged by curl and OpenSSL.

use std::fs;
use std::io::{BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;

pub const WEB: &str = "192.0.2.21:8000";

pub struct Lab<'a> {
    pub host: &'a Host,
    pub pki: Pki,
    pub agent: Agent,
    _member: Member,
}

impl Lab<'_> {
    /// Has a certificate for `shop.example` and the intermediate `middle`, both from `ca`, and a plain member.
    pub fn new(host: &Host, agent: Agent) -> Lab<'_> {
        let pki = Pki::new();
        pki.issue("shop.example");
        pki.authority("middle", "ca");
        Lab { host, pki, agent, _member: host.http_member("web", WEB) }
    }

    pub fn listener(&self, port: u16, pool: &str, more: Value) -> Value {
        let certificate = json!({"default_tls_container_ref": self.pki.path("shop.example.pem")});
        listener("TERMINATED_HTTPS", port, pool, merged(certificate, more))
    }

    pub fn file(&self, listeners: &[Value]) -> String {
        balancer(json!({"listeners": listeners, "pools": [pool("web", "HTTP", &[WEB], json!({}))]}))
    }

    /// The reply with its head, or `None` if there was none. Only `ca` is trusted.
    fn curl(&self, port: u16, path: &str, options: &str) -> Option<String> {
        let mut curl = self.host.client.command("curl");
        curl.current_dir(self.pki.path("")).args(["-si", "--cacert", "ca.crt", "--resolve"]);
        curl.arg(format!("shop.example:{port}:{VIP}")).arg(format!("https://shop.example:{port}{path}"));
        run(curl.args(options.split_whitespace())).ok().ok()
    }

    pub fn status(&self, port: u16, path: &str, options: &str) -> Option<u16> {
        self.curl(port, path, options)?.split(' ').nth(1)?.parse().ok()
    }

    /// One line of OpenSSL's summary, or `None` if the handshake failed.
    fn handshake(&self, port: u16, options: &str, line: &str) -> Option<String> {
        let mut openssl = self.host.client.command("openssl");
        openssl.args(["s_client", "-brief", "-connect", &vip(port)]).args(options.split_whitespace());
        run(&mut openssl).stderr.lines().find_map(|found| Some(found.strip_prefix(line)?.replace([' ', ':'], "")))
    }

    pub fn certificate_for(&self, port: u16, name: &str) -> String {
        let subject = self.handshake(port, &format!("-servername {name}"), "Peer certificate").unwrap();
        subject.rsplit('=').next().unwrap().to_owned()
    }
}

#[test]
fn a_listener_offers_exactly_its_current_certificates_and_renewal_drops_nothing() {
    isolated(|host| {
        let lab = Lab::new(host, Agent::start(""));
        let Lab { pki, agent, .. } = &lab;
        let replace = |name: &str, bytes: Vec<u8>| {
            fs::write(pki.path("new"), bytes).unwrap();
            fs::rename(pki.path("new"), pki.path(name)).unwrap();
        };
        pki.create(
            "chained",
            "-CA middle.crt -CAkey middle.key -subj /O=nameless -addext subjectAltName=DNS:shop.example",
        );
        replace("shuffled.pem", pki.read("middle.crt chained.key chained.crt"));
        pki.issue("admin.example");
        pki.openssl("pkcs12 -export -in admin.example.pem -passout pass:sesame -out admin.p12");
        replace("passphrase", b"sesame\n".to_vec());
        let admin = json!({"certificate": pki.path("admin.p12"), "passphrase_file": pki.path("passphrase")});
        let chained = lab.listener(444, "web", json!({"default_tls_container_ref": pki.path("shuffled.pem")}));
        agent.apply(
            "lb",
            &lab.file(&[lab.listener(443, "web", json!({"sni_container_refs": [admin]})), chained.clone()]),
        );

        assert_eq!([443, 444].map(|port| lab.status(port, "/", "")), [Some(200); 2]);
        assert_eq!(lab.certificate_for(443, "admin.example"), "admin.example");
        assert_eq!(lab.certificate_for(443, "unknown.example"), "shop.example");
        assert_eq!(lab.certificate_for(444, "admin.example"), "nameless");

        let mut client = host.client.command("openssl");
        client.args(["s_client", "-quiet", "-connect", &vip(443)]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut client = client.stderr(Stdio::null()).spawn().unwrap();
        let (mut requests, mut replies) = (client.stdin.take().unwrap(), BufReader::new(client.stdout.take().unwrap()));
        let mut status_on_open_connection = || {
            requests.write_all(b"GET / HTTP/1.1\r\nHost: shop.example\r\n\r\n").unwrap();
            let head = Head::read(&mut replies).unwrap();
            replies.read_exact(&mut vec![0; head.content_length().unwrap() as usize]).unwrap();
            head.word(1).to_owned()
        };
        assert_eq!(status_on_open_connection(), "200");
        pki.issue("renewed.example");
        replace("shop.example.pem", pki.read("renewed.example.pem"));
        wait_for_eq("the certificate", || lab.certificate_for(443, "shop.example"), "renewed.example");
        assert_eq!(status_on_open_connection(), "200");
        client.kill().and_then(|()| client.wait()).unwrap();

        agent.apply("lb", &lab.file(&[lab.listener(443, "web", json!({})), chained]));
        wait_for_eq("the certificate", || lab.certificate_for(443, "admin.example"), "renewed.example");

        replace("shop.example.pem", pki.read("shop.example.crt admin.example.key"));
        agent.wait_for_status("lb", "to refuse the key", |status| {
            status["error"].to_string().contains("does not match")
        });
        assert_eq!(lab.certificate_for(443, "shop.example"), "renewed.example");

        agent.stop();
        let holders = sh(&format!("grep -rlD skip 'PRIVATE KEY' {}", agent.state.display()));
        for path in holders.lines() {
            let file = fs::metadata(path).unwrap();
            assert_eq!((file.uid(), file.mode() & 0o077), (0, 0), "{path}");
        }
        assert!(!agent.log().contains("PRIVATE KEY") && !agent.log().contains("sesame"));
    });
}

#[test]
fn versions_ciphers_alpn_and_hsts_are_as_asked() {
    isolated(|host| {
        let lab = Lab::new(host, Agent::start(""));
        let rejecting =
            json!([{"action": "REJECT", "rules": [{"type": "PATH", "compare_type": "EQUAL_TO", "value": "/no"}]}]);
        let hsts = json!({"hsts_max_age": 600, "hsts_include_subdomains": true, "hsts_preload": true, "l7policies": rejecting});
        let listeners = [
            lab.listener(1, "web", hsts),
            lab.listener(2, "web", json!({"tls_versions": ["TLSv1", "TLSv1.1"], "tls_ciphers": "HIGH:!aNULL"})),
            lab.listener(3, "web", json!({"tls_versions": ["TLSv1.3"], "alpn_protocols": ["h2", "http/1.1"]})),
            lab.listener(4, "web", json!({"tls_versions": ["TLSv1.2"], "alpn_protocols": ["http/1.1"]})),
            lab.listener(5, "web", json!({"tls_ciphers": "ECDHE-ECDSA-CHACHA20-POLY1305:TLS_AES_128_GCM_SHA256"})),
        ];
        lab.agent.apply("lb", &lab.file(&listeners));

        for (port, expected) in [(1, "1_2 1_3"), (2, "1 1_1"), (3, "1_3"), (4, "1_2")] {
            let works = |version: &&str| {
                lab.handshake(port, &format!("-tls{version} -cipher DEFAULT:@SECLEVEL=0"), "Protocol version").is_some()
            };
            assert_eq!(["1", "1_1", "1_2", "1_3"].into_iter().filter(works).collect::<Vec<_>>().join(" "), expected);
        }
        let cipher = |options| lab.handshake(5, options, "Ciphersuite");
        assert_eq!(cipher("-tls1_2").unwrap(), "ECDHE-ECDSA-CHACHA20-POLY1305");
        assert_eq!(cipher("-tls1_3").unwrap(), "TLS_AES_128_GCM_SHA256");
        assert_eq!(cipher("-tls1_2 -cipher ECDHE-ECDSA-AES128-GCM-SHA256"), None);

        let [with_h2, without] = [3, 4].map(|port| lab.curl(port, "/", "--http2").unwrap());
        assert!(with_h2.starts_with("HTTP/2 200") && without.starts_with("HTTP/1.1 200"), "{with_h2}{without}");
        assert!(!without.contains("strict-transport-security"));
        for path in ["/", "/no"] {
            let reply = Head(lab.curl(1, path, "").unwrap());
            assert_eq!(reply.header("strict-transport-security"), Some("max-age=600; includeSubDomains; preload;"));
        }

        let reason = lab.agent.refuse("lb", &lab.file(&[lab.listener(1, "web", json!({"tls_versions": ["SSLv3"]}))]));
        assert!(reason.contains("SSLv3 is not supported"), "{reason}");
    });
}

#[test]
fn clients_are_authenticated_and_described_to_rules_and_members() {
    isolated(|host| {
        let lab = Lab::new(host, Agent::start(""));
        let pki = &lab.pki;
        ["alice", "bob", "revoked"].into_iter().for_each(|name| pki.issue(name));
        pki.revoke("revoked");
        pki.create("stranger", "-subj /CN=alice");
        let headers = ["Verify", "Has-Cert", "DN", "CN", "SHA1", "Not-Before", "Not-After"]
            .map(|it| format!("X-SSL-Client-{it}"));
        let headers = [&headers[..], &["X-SSL-Issuer".to_owned(), "X-Forwarded-Proto".to_owned()]].concat();
        let rejecting = |path, rule| {
            let rules = [json!({"type": "PATH", "value": path}), rule]
                .map(|it| merged(it, json!({"compare_type": "EQUAL_TO"})));
            json!({"action": "REJECT", "rules": rules})
        };
        let authenticating = |mode| {
            json!({
                "client_authentication": mode,
                "client_ca_tls_container_ref": pki.path("ca.crt"),
                "client_crl_container_ref": pki.path("ca.crl"),
                "insert_headers": headers.iter().map(|name| (name.clone(), json!(true))).collect::<Value>(),
                "l7policies": [
                    rejecting("/members", json!({"type": "SSL_CONN_HAS_CERT", "value": "True", "invert": true})),
                    rejecting("/not-bob", json!({"type": "SSL_DN_FIELD", "key": "CN", "value": "bob"})),
                    rejecting("/result-0", json!({"type": "SSL_VERIFY_RESULT", "value": "0"})),
                    rejecting("/result-10", json!({"type": "SSL_VERIFY_RESULT", "value": "10"})),
                ],
            })
        };
        let listeners =
            [lab.listener(1, "web", authenticating("MANDATORY")), lab.listener(2, "web", authenticating("OPTIONAL"))];
        lab.agent.apply("lb", &lab.file(&listeners));

        for (port, client, path, expected) in [
            (1, "", "/", None),
            (1, "stranger", "/", None),
            (1, "revoked", "/", None),
            (1, "alice", "/not-bob", Some(200)),
            (1, "bob", "/not-bob", Some(403)),
            (1, "alice", "/result-0", Some(403)),
            (1, "alice", "/result-10", Some(200)),
            (2, "", "/", Some(200)),
            (2, "", "/members", Some(403)),
            (2, "alice", "/members", Some(200)),
            (2, "revoked", "/", None),
        ] {
            let options = if client.is_empty() { String::new() } else { format!("--cert {client}.pem") };
            assert_eq!(lab.status(port, path, &options), expected, "{client:?} asks port {port} for {path}");
        }

        let seen_by_member = |options| {
            let request = Head(lab.curl(2, "/", options).unwrap().split_once("\r\n\r\n").unwrap().1.to_owned());
            headers.iter().map(|name| request.header(name).unwrap().to_owned()).collect::<Vec<_>>()
        };
        let fact = |option: &str| {
            let printed = pki.openssl(&format!("x509 -in alice.crt -noout -dateopt iso_8601 {option}"));
            String::from_utf8(printed).unwrap().split_once('=').unwrap().1.replace([':', '-', ' ', '\n'], "")
        };
        let [sha1, from, until] = ["-sha1 -fingerprint", "-startdate", "-enddate"].map(fact);
        let alice = ["0", "1", "/O=Shop/CN=alice", "alice", &sha1, &from[2..], &until[2..], "/CN=ca", "https"];
        assert_eq!(seen_by_member("--cert alice.pem"), alice);
        let claiming = seen_by_member("-H X-SSL-Client-CN:alice -H X-SSL-Client-Has-Cert:1");
        assert_eq!([&claiming[1], &claiming[3]], ["0", ""]);
    });
}

#[test]
fn members_are_reached_over_tls_and_verified() {
    isolated(|host| {
        let lab = Lab::new(host, Agent::start(""));
        let pki = &lab.pki;
        ["balancer", "revoked"].into_iter().for_each(|name| pki.issue(name));
        pki.revoke("revoked");
        pki.create("stranger", "-subj /CN=shop.example");
        let serving = |name, more: &str| format!("ssl crt {} {more}", pki.path(name).display());
        start_mirror(
            &host.servers,
            &[
                (1, serving("shop.example.pem", "alpn h2,http/1.1")),
                (2, serving("stranger.pem", "")),
                (3, serving("revoked.pem", "")),
                (4, serving("shop.example.pem", &format!("verify required ca-file {}", pki.path("ca.crt").display()))),
                (5, serving("shop.example.pem", "ssl-min-ver TLSv1.0 ciphers DEFAULT:@SECLEVEL=0")),
            ],
        );
        let trusting = json!({"ca_tls_container_ref": pki.path("ca.crt")});
        let with_crl = merged(trusting.clone(), json!({"crl_container_ref": pki.path("ca.crl")}));
        let checked_h2 = json!({"alpn_protocols": ["h2"], "healthmonitor": monitor("HTTPS", json!({}))});
        let cases = [
            (1, with_crl.clone(), Some("version=TLSv1.3")),
            (2, json!({}), Some("version=TLSv1.3")),
            (2, trusting.clone(), None),
            (3, trusting.clone(), Some("version=TLSv1.3")),
            (3, with_crl, None),
            (4, json!({"tls_container_ref": pki.path("balancer.pem")}), Some("certificate=balancer")),
            (4, json!({"tls_versions": ["TLSv1.2"]}), None),
            (1, checked_h2, Some("alpn=h2")),
            (
                1,
                json!({"tls_versions": ["TLSv1.2"], "tls_ciphers": "ECDHE-ECDSA-AES128-SHA"}),
                Some("cipher=ECDHE-ECDSA-AES128-SHA "),
            ),
            (5, json!({"tls_versions": ["TLSv1"], "tls_ciphers": "ECDHE-ECDSA-AES256-SHA"}), Some("version=TLSv1 ")),
        ];
        let mut listeners = vec![lab.listener(443, "p1", json!({}))];
        let mut pools = Vec::new();
        for ((member_port, options, _), port) in cases.iter().zip(1..) {
            let (name, member) = (format!("p{port}"), format!("192.0.2.30:{member_port}"));
            listeners.push(listener("HTTP", port, &name, json!({})));
            pools.push(pool(&name, "HTTP", &[&member], merged(json!({"tls_enabled": true}), options.clone())));
        }
        lab.agent.apply("lb", &balancer(json!({"listeners": listeners, "pools": pools})));

        wait_for_eq("the checks passed over HTTP/2", || lab.agent.passed_checks("lb"), 1);

        // haproxy tries a member that fails four times, a second apart, so all cases are asked at once.
        std::thread::scope(|scope| {
            for ((_, options, expected), port) in cases.iter().zip(1..) {
                scope.spawn(move || {
                    eventually(&format!("{expected:?} with {options}"), || {
                        let reply = host.client.get(&vip(port), "/");
                        let is_expected = expected.map_or(reply.status == 503, |fact| reply.body.contains(fact));
                        if is_expected { Ok(()) } else { Err(reply) }
                    })
                });
            }
        });
        let reply = lab.curl(443, "/", "").unwrap();
        assert!(reply.contains("sni=shop.example "), "{reply}");
    });
}
