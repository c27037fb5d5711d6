//! `unsupported` against haproxy's own verdicts.

use super::*;

fn refused(lb: &LoadBalancer, capabilities: Capabilities) -> Vec<String> {
    unsupported(lb, &capabilities).iter().map(|fault| format!("{} {fault}", fault.object)).collect()
}

fn with_patterns<'a>(patterns: impl IntoIterator<Item = &'a str>) -> LoadBalancer {
    let mut lb = example::web();
    let rejecting = |pattern| policy(Action::Reject, vec![rule(RuleType::Path, None, Comparison::Regex, pattern)]);
    lb.listeners[0].policies = patterns.into_iter().map(rejecting).collect();
    lb
}

#[test]
fn a_regular_expression_is_refused_only_if_haproxy_would_refuse_it() {
    let haproxy = Path::new("haproxy");
    let renderer = renderer_for(haproxy);
    let good = [
        r"^/(?!admin)(?<=/)(?P<x>a|b)\1",
        "a{",
        "a{,}",
        "{",
        "[]a]",
        "[^]-]",
        r"[\w-]",
        r"[\x41-\x5a]",
        "[[:alpha:]]+",
        "a*+b??",
        r"\Q(\E",
        "(?i)a",
        "(?x) a # (",
        "(?<name>a)",
        r"\p{L}{2,}",
        "[a-a]",
        r"\c(",
        "é+",
    ];
    assert_eq!(refused(&with_patterns(good), renderer.options.capabilities), [""; 0]);
    renderer.try_on(haproxy, &with_patterns(good)).unwrap();

    let bad = [
        "*.jpg", "(a", "a)", "[a", "[]", "[z-a]", r"a\", r"\y", r"\u0041", "a**", "a|+", "(?:?)", "^*", "$+", "a{2,1}",
        "a{70000}", "{2}", r"(a)\1", r"\p{L", "(?=a", "a{2}{3}",
    ];
    for pattern in bad {
        let lb = with_patterns([pattern]);
        let found = refused(&lb, renderer.options.capabilities);
        assert!(found.len() == 1 && found[0].starts_with("l7rule rule value: "), "{pattern}: {found:?}");
        assert!(renderer.try_on(haproxy, &lb).is_err(), "haproxy accepts {pattern}");
    }
}

#[test]
fn tls_options_that_cannot_work_are_refused_by_name() {
    use TlsVersion::*;
    let pki = Pki::new();
    let shop = identity(&pki, "shop");
    let haproxy = Path::new("haproxy");
    let renderer = renderer_for(haproxy);
    let cases: &[(&[TlsVersion], &str, Option<&str>)] = &[
        (&[], "HIGH:!aNULL:-MD5:+SHA:@STRENGTH", None),
        (&[], "DES-CBC3-SHA:ECDHE-ECDSA-AES128-GCM-SHA256", None),
        (&[], "TLS_AES_128_GCM_SHA256:NO-SUCH-CIPHER", None),
        (&[Tls10, Tls11, Tls12], "ECDHE-ECDSA-AES128-SHA", None),
        (&[Ssl3, Tls10], "", Some("tls_versions: SSLv3 is not supported")),
        (&[Tls10, Tls12], "", Some("tls_versions: OpenSSL offers a range of versions, so TLSv1.1 cannot")),
        (&[], "NO-SUCH-CIPHER:!HIGH", Some("tls_ciphers: names no cipher")),
        (&[], "HIGH:@FASTEST", Some("tls_ciphers: OpenSSL cannot read \"@FASTEST\"")),
        (&[Tls11, Tls12], "ECDHE+AESGCM", Some("tls_ciphers: has no cipher that TLSv1.1 can use")),
        (&[Tls12], "TLS_AES_128_GCM_SHA256", Some("tls_ciphers: has no cipher that TLSv1.2 can use")),
    ];
    for (versions, ciphers, expected) in cases {
        let options = TlsOptions { versions: versions.to_vec(), ciphers: ciphers.parse().ok(), alpn: Vec::new() };
        let mut lb = example::web();
        terminate(&mut lb.listeners[0], shop.clone(), options.clone());
        lb.pools[0].tls = Some(Box::new(Reencryption { options, ..Reencryption::default() }));
        match (expected, &refused(&lb, renderer.options.capabilities)[..]) {
            (None, []) => assert_eq!(renderer.try_on(haproxy, &lb).unwrap(), ""),
            (Some(expected), [listener, pool]) => {
                assert!(listener.starts_with(&format!("listener http {expected}")), "{listener}");
                assert!(pool.starts_with(&format!("pool web {expected}")), "{pool}");
            }
            (_, found) => panic!("{versions:?} {ciphers}: {found:?}"),
        }
    }
}

/// The host's own OpenSSL is no reference: a hardened one leaves ciphers out.
#[test]
fn every_listed_cipher_is_known_to_openssl_1_1_and_3() {
    for openssl in ["openssl-bullseye", "openssl-trixie"] {
        let output =
            std::process::Command::new(fetched(openssl)).args(["ciphers", "ALL:@SECLEVEL=0"]).output().unwrap();
        assert!(output.status.success(), "{openssl}: {}", String::from_utf8_lossy(&output.stderr));
        let known = String::from_utf8(output.stdout).unwrap();
        for cipher in ciphers::CIPHERS.split(' ') {
            assert!(known.trim().split(':').any(|name| name == cipher), "{openssl} has no {cipher}");
        }
    }
}

#[test]
fn what_this_haproxy_lacks_spoils_only_the_object_that_needs_it() {
    let mut lb = example::web();
    lb.listeners.push(Listener::new(id("metrics"), ListenerProtocol::Prometheus, port_number(9100)));
    lb.pools[0].algorithm = Algorithm::SourceIpPort;
    lb.pools.push(Pool { algorithm: Algorithm::SourceIpPort, ..pool("dns", PoolProtocol::Udp, 3) });
    lb.pools.push(Pool { tls: Some(Box::default()), ..pool("secure", PoolProtocol::Http, 4) });
    assert_eq!(refused(&lb, Capabilities::for_version(2, 6)), [""; 0]);
    assert_eq!(
        refused(&lb, Capabilities { tls: false, prometheus: false, ..Capabilities::for_version(2, 2) }),
        [
            "listener metrics protocol: PROMETHEUS needs a haproxy built with its exporter, and this host's is not",
            "pool web lb_algorithm: SOURCE_IP_PORT needs haproxy 2.6, and this host has 2.2",
            "pool secure tls_enabled: this host's haproxy was built without TLS",
        ]
    );
}
