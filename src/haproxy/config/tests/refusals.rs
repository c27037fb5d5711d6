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
        "(*UTF)é+",
        r"(?-n)(a)\1",
        "(?J)(?<x>a)|(?<x>b)",
    ];
    assert_eq!(refused(&with_patterns(good), renderer.capabilities), [""; 0]);
    renderer.try_on(haproxy, &with_patterns(good)).unwrap();

    let bad = [
        "*.jpg", "(a", "a)", "[a", "[]", "[z-a]", r"a\", r"\y", r"\u0041", "a**", "a|+", "(?:?)", "^*", "$+", "a{2,1}",
        "a{70000}", "{2}", r"(a)\1", r"\p{L", "(?=a", "a{2}{3}",
    ];
    // The last two compile, and then fail in the just-in-time compiler.
    let rare = ["(?u)x", "(?<=a+)b", r"\p{Nope}", "[[:nope:]]", "(?x)(", "(a|b){65535}", r"(*UTF)\C", "(?(?C1)(?=a)b)"];
    for pattern in bad.into_iter().chain(rare) {
        let lb = with_patterns([pattern]);
        let found = refused(&lb, renderer.capabilities);
        assert!(found.len() == 1 && found[0].starts_with("l7rule rule value: "), "{pattern}: {found:?}");
        assert!(renderer.try_on(haproxy, &lb).is_err(), "haproxy accepts {pattern}");
    }
}

#[test]
fn a_regular_expression_is_refused_if_giving_up_on_it_could_not_be_seen() {
    for pattern in [r"\((?R)*\)", "a(*COMMIT)b", "(*NO_JIT)a", "(*NOTEMPTY)a*"] {
        let found = refused(&with_patterns([pattern]), Capabilities::for_version(2, 6));
        assert!(found.len() == 1 && found[0].contains("would go unseen"), "{pattern}: {found:?}");
    }
}

#[test]
fn a_host_in_another_script_is_refused_where_it_could_not_match() {
    use Comparison::*;
    for (comparison, value, advice) in [
        (Regex, r"^bücher\.example$", Some(r"^xn--bcher-kva\.example$")),
        (StartsWith, "büch", Some("xn--bch-hoa")),
        (Contains, "bücher.", Some("xn--bcher-kva.")),
        (StartsWith, "bücher.", None),
        (Contains, ".bücher.", None),
        (EndsWith, "bücher.example", None),
    ] {
        for (kind, key) in [(RuleType::HostName, None), (RuleType::Header, Some("Host"))] {
            let mut lb = example::web();
            lb.listeners[0].policies = vec![policy(Action::Reject, vec![rule(kind, key, comparison, value)])];
            let found = refused(&lb, Capabilities::for_version(2, 6));
            assert_eq!(found.first().and_then(|it| it.rsplit(' ').next()), advice, "{found:?}");
        }
    }
}

#[test]
fn only_a_pattern_that_could_reach_a_limit_is_watched() {
    let is_watched = |pattern| render(&with_patterns([pattern])).contains("gave_up");
    for simple in [r"^/v1/[^/]+/a$", r"\.(gif|png)$", r"^/a\+\+/.*"] {
        assert!(!is_watched(simple), "{simple}");
    }
    for costly in ["^/(a|b)*c", "^/.*a.*b", "a+b", r"^(?<x>a\g<x>?)", "^a?a?a?a?a?a?a?aaaaaaa", r"^(a|b)\E*"] {
        assert!(is_watched(costly), "{costly}");
    }
}

#[test]
fn policies_that_act_alike_share_rules() {
    // The table has twelve rules, whatever is in it.
    for (comparison, start, rules) in [(Comparison::StartsWith, "", 12), (Comparison::Regex, "^", 12 + 42)] {
        let mut lb = example::web();
        let actions = [Action::Reject, Action::RedirectToPool(lb.pools[0].id.clone())];
        let numbered = |(number, action): (usize, &Action)| {
            policy(action.clone(), vec![rule(RuleType::Path, None, comparison, &format!("{start}/{number}/"))])
        };
        lb.listeners[0].policies = (0..2000).zip(actions.iter().cycle()).map(numbered).collect();
        let config = render(&lb);
        let for_a_plain_path = config.split("allow if !odd_path").next().unwrap();
        assert_eq!(for_a_plain_path.matches(" if !decided ").count(), rules);
    }
}

/// Without `libpcre2-dev`, the build would quietly use a copy that is not haproxy's.
#[test]
fn the_systems_libraries_are_the_judges() {
    let mapped = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(mapped.contains("/libpcre2-8.so") && mapped.contains("/libssl.so"), "{mapped}");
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
        (&[], "HIGH:!HIGH", Some("tls_ciphers: names no cipher")),
        (&[], "AES128-SHA+SHA384", Some("tls_ciphers: names no cipher")),
        (&[], "NULL-SHA:AECDH-AES128-SHA:PSK:SRP:DSS", Some("tls_ciphers: names no cipher")),
        (&[], "HIGH:!", Some("tls_ciphers: OpenSSL cannot read \"!\"")),
        (&[], "HIGH:@SECLEVEL=9", Some("tls_ciphers: OpenSSL cannot read \"@SECLEVEL=9\"")),
        (&[Tls10], "HIGH:!SHA1", Some("tls_ciphers: has no cipher that TLSv1 can use")),
        (&[Tls10], "DEFAULT:!aNULL", None),
        (&[], "HIGH:@FASTEST", Some("tls_ciphers: OpenSSL cannot read \"@FASTEST\"")),
        (&[Tls11, Tls12], "ECDHE+AESGCM", Some("tls_ciphers: has no cipher that TLSv1.1 can use")),
        (&[Tls12], "TLS_AES_128_GCM_SHA256", Some("tls_ciphers: has no cipher that TLSv1.2 can use")),
    ];
    for (versions, ciphers, expected) in cases {
        let options = TlsOptions { versions: versions.to_vec(), ciphers: ciphers.parse().ok(), alpn: Vec::new() };
        let mut lb = example::web();
        terminate(&mut lb.listeners[0], shop.clone(), options.clone());
        lb.pools[0].tls = Some(Box::new(Reencryption { options, ..Reencryption::default() }));
        match (expected, &refused(&lb, renderer.capabilities)[..]) {
            (None, []) => assert_eq!(renderer.try_on(haproxy, &lb).unwrap(), ""),
            (Some(expected), [listener, pool]) => {
                assert!(listener.starts_with(&format!("listener http {expected}")), "{listener}");
                assert!(pool.starts_with(&format!("pool web {expected}")), "{pool}");
            }
            (_, found) => panic!("{versions:?} {ciphers}: {found:?}"),
        }
    }
}

/// The ciphers for TLS 1.2 and older that OpenSSL 1.1.1 and 3 can use with an RSA or an ECDSA certificate.
const CIPHERS: &str = "\
    AES128-CCM AES128-CCM8 AES128-GCM-SHA256 AES128-SHA AES128-SHA256 AES256-CCM AES256-CCM8 AES256-GCM-SHA384 \
    AES256-SHA AES256-SHA256 ARIA128-GCM-SHA256 ARIA256-GCM-SHA384 CAMELLIA128-SHA CAMELLIA128-SHA256 \
    CAMELLIA256-SHA CAMELLIA256-SHA256 DHE-RSA-AES128-CCM DHE-RSA-AES128-CCM8 DHE-RSA-AES128-GCM-SHA256 \
    DHE-RSA-AES128-SHA DHE-RSA-AES128-SHA256 DHE-RSA-AES256-CCM DHE-RSA-AES256-CCM8 DHE-RSA-AES256-GCM-SHA384 \
    DHE-RSA-AES256-SHA DHE-RSA-AES256-SHA256 DHE-RSA-ARIA128-GCM-SHA256 DHE-RSA-ARIA256-GCM-SHA384 \
    DHE-RSA-CAMELLIA128-SHA DHE-RSA-CAMELLIA128-SHA256 DHE-RSA-CAMELLIA256-SHA DHE-RSA-CAMELLIA256-SHA256 \
    DHE-RSA-CHACHA20-POLY1305 ECDHE-ARIA128-GCM-SHA256 ECDHE-ARIA256-GCM-SHA384 ECDHE-ECDSA-AES128-CCM \
    ECDHE-ECDSA-AES128-CCM8 ECDHE-ECDSA-AES128-GCM-SHA256 ECDHE-ECDSA-AES128-SHA ECDHE-ECDSA-AES128-SHA256 \
    ECDHE-ECDSA-AES256-CCM ECDHE-ECDSA-AES256-CCM8 ECDHE-ECDSA-AES256-GCM-SHA384 ECDHE-ECDSA-AES256-SHA \
    ECDHE-ECDSA-AES256-SHA384 ECDHE-ECDSA-ARIA128-GCM-SHA256 ECDHE-ECDSA-ARIA256-GCM-SHA384 \
    ECDHE-ECDSA-CAMELLIA128-SHA256 ECDHE-ECDSA-CAMELLIA256-SHA384 ECDHE-ECDSA-CHACHA20-POLY1305 \
    ECDHE-RSA-AES128-GCM-SHA256 ECDHE-RSA-AES128-SHA ECDHE-RSA-AES128-SHA256 ECDHE-RSA-AES256-GCM-SHA384 \
    ECDHE-RSA-AES256-SHA ECDHE-RSA-AES256-SHA384 ECDHE-RSA-CAMELLIA128-SHA256 ECDHE-RSA-CAMELLIA256-SHA384 \
    ECDHE-RSA-CHACHA20-POLY1305";

/// A hardened OpenSSL leaves some of them out, and its haproxy then refuses those.
#[test]
fn a_cipher_is_accepted_if_this_hosts_openssl_has_it_and_for_the_versions_that_can_use_it() {
    let known = String::from_utf8(Pki::new().openssl("ciphers ALL:@SECLEVEL=0")).unwrap();
    for cipher in CIPHERS.split(' ') {
        let is_accepted = |version| {
            let options = TlsOptions { versions: vec![version], ciphers: cipher.parse().ok(), alpn: Vec::new() };
            ciphers::fault(&options).is_none()
        };
        let is_known = known.trim().split(':').any(|name| name == cipher);
        assert_eq!(is_accepted(TlsVersion::Tls12), is_known, "{cipher}");
        assert_eq!(is_accepted(TlsVersion::Tls10), is_known && cipher.ends_with("-SHA"), "{cipher}");
    }
}

#[test]
fn every_listed_cipher_is_known_to_openssl_1_1_and_3() {
    for openssl in ["openssl-bullseye", "openssl-trixie"] {
        let output =
            std::process::Command::new(fetched(openssl)).args(["ciphers", "ALL:@SECLEVEL=0"]).output().unwrap();
        assert!(output.status.success(), "{openssl}: {}", String::from_utf8_lossy(&output.stderr));
        let known = String::from_utf8(output.stdout).unwrap();
        for cipher in CIPHERS.split(' ') {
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
