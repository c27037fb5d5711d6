use super::*;

/// The configuration for 2.6, once each haproxy that supports the model has accepted its own without a warning.
fn accepted(lb: &LoadBalancer) -> String {
    let mut tried = 0;
    for haproxy in haproxies() {
        let renderer = renderer_for(&haproxy);
        if unsupported(lb, &renderer.capabilities).is_empty() {
            assert_eq!(renderer.try_on(&haproxy, lb).unwrap(), "", "{}", haproxy.display());
            tried += 1;
        }
    }
    assert!(tried >= 2);

    // Keys are new in each run, so files are numbered as they appear.
    let Rendered { config, files, .. } = render_at(lb, &site());
    let tables = files.iter().filter(|(name, _)| name.contains(".policies.") || name.contains(".cidrs."));
    let tables: String = tables.map(|(name, text)| format!("\n# {name}\n{}", str::from_utf8(text).unwrap())).collect();
    let mut names: Vec<_> = files.values().map(|it| fingerprint(it)).filter(|name| config.contains(name)).collect();
    names.sort_by_key(|name| config.find(name));
    names.iter().zip(1..).fold(config + &tables, |text, (name, number)| text.replace(name, &format!("file{number}")))
}

#[test]
fn minimal() {
    insta::assert_snapshot!(accepted(&example::web()));
}

#[test]
fn listeners() {
    let mut lb = example::web();
    lb.access_log = true;
    lb.vips.push(Address { cidr: "2001:db8::10/64".parse().unwrap(), gateway: None, host_routes: Vec::new() });
    lb.pools[0].protocol = PoolProtocol::ProxyV2;
    lb.pools[0].persistence = Some(Persistence::SourceIp { timeout: None, granularity: None });
    lb.pools.push(Pool { admin_state_up: false, ..pool("off", PoolProtocol::Http, 3) });
    lb.pools.push(pool("dns", PoolProtocol::Udp, 4));
    lb.listeners[0].insert_headers = InsertHeader::ALL[..3].iter().copied().collect();
    lb.listeners.extend([
        Listener {
            connection_limit: Some(100),
            allowed_cidrs: vec!["192.0.2.7/24".parse().unwrap(), "2001:db8::/32".parse().unwrap()],
            timeouts: Timeouts { client_data: 1000, member_connect: 2000, member_data: 3000, tcp_inspect: 4000 },
            ..listener("web", ListenerProtocol::Tcp, 22, "web")
        },
        listener("pool-is-off", ListenerProtocol::Http, 81, "off"),
        Listener { admin_state_up: false, ..listener("closed", ListenerProtocol::Http, 82, "web") },
        listener("dns", ListenerProtocol::Udp, 53, "dns"),
        Listener::new(id("metrics"), ListenerProtocol::Prometheus, port_number(9100)),
    ]);
    insta::assert_snapshot!(accepted(&lb));
}

#[test]
fn pools_and_monitors() {
    let mut lb = example::web();
    let web = &mut lb.pools[0];
    web.persistence = Some(Persistence::HttpCookie);
    web.monitor = monitor(Check::Http(http_check("/health check?é=%41")));
    web.members.extend([
        Member { backup: true, weight: 256, monitor_port: Some(port_number(81)), ..member(3) },
        Member { admin_state_up: false, weight: 0, ..member(4) },
        Member { address: "2001:db8::5".parse().unwrap(), monitor_address: "2001:db8::6".parse().ok(), ..member(5) },
    ]);
    let https = HttpCheck { method: HttpMethod::Head, version: HttpVersion::Http11, ..http_check("/") };
    lb.pools.extend([
        Pool {
            algorithm: Algorithm::LeastConnections,
            persistence: Some(Persistence::AppCookie("it's#$%".parse().unwrap())),
            monitor: monitor(Check::Https(https)),
            ..pool("app", PoolProtocol::Http, 6)
        },
        Pool {
            algorithm: Algorithm::SourceIp,
            monitor: monitor(Check::TlsHello),
            ..pool("hello", PoolProtocol::Https, 7)
        },
        Pool { monitor: monitor(Check::Ping), ..pool("pinged", PoolProtocol::Proxy, 8) },
    ]);
    insta::assert_snapshot!(accepted(&lb));
}

#[test]
fn source_ip_port() {
    let mut lb = example::web();
    lb.pools[0].algorithm = Algorithm::SourceIpPort;
    insta::assert_snapshot!(accepted(&lb));
}

#[test]
fn policies() {
    use {Comparison::*, RuleType::*};
    let mut lb = example::web();
    lb.pools.push(pool("api", PoolProtocol::Http, 3));
    let disabled = Rule { admin_state_up: false, ..rule(Path, None, EqualTo, "/unseen") };
    lb.listeners[0].policies = vec![
        policy(
            Action::RedirectToPool(id("api")),
            vec![rule(Header, Some("X-It's"), Regex, r"^\d+ #$"), disabled.clone()],
        ),
        policy(
            Action::Reject,
            vec![rule(Path, None, StartsWith, "/admin"), Rule { invert: true, ..rule(HostName, None, EqualTo, "-i") }],
        ),
        policy(Action::Reject, vec![disabled]),
        policy(
            Action::RedirectToUrl { url: "https://shop.example/a%20b#top".parse().unwrap(), code: 303 },
            vec![
                rule(FileType, None, EqualTo, "php"),
                rule(FileType, None, Contains, "h"),
                rule(Cookie, Some("tier"), EndsWith, "\"$HOME\""),
            ],
        ),
        policy(
            Action::RedirectPrefix { prefix: "https://shop.example".parse().unwrap(), code: 308 },
            vec![
                rule(SslConnHasCert, None, EqualTo, "True"),
                rule(SslVerifyResult, None, EqualTo, "0"),
                rule(SslDnField, Some("CN"), Contains, "a b"),
            ],
        ),
        policy(Action::Reject, vec![rule(Path, None, EqualTo, "/api/Secret")]),
        policy(Action::RedirectToPool(id("api")), vec![rule(Path, None, StartsWith, "/api/")]),
        policy(Action::RedirectToPool(id("web")), vec![rule(Path, None, StartsWith, "/api/shadowed")]),
        policy(
            Action::RedirectToUrl { url: "https://shop.example/".parse().unwrap(), code: 301 },
            vec![rule(HostName, None, EqualTo, "Old.example."), rule(Path, None, EqualTo, "/")],
        ),
    ];
    insta::assert_snapshot!(accepted(&lb));
}

#[test]
fn tls() {
    let pki = Pki::new();
    let (shop, admin, client) = (identity(&pki, "shop"), identity(&pki, "admin"), identity(&pki, "client"));
    pki.revoke("admin");
    let crl_pem = Some(certs::revocations(&pki.read("ca.crl")).unwrap());
    let trust = Trust::new(certs::authorities(&pki.read("ca.crt")).unwrap(), crl_pem);
    let options = TlsOptions {
        versions: vec![TlsVersion::Tls13, TlsVersion::Tls12],
        ciphers: "TLS_AES_128_GCM_SHA256:ECDHE+AESGCM:!aNULL".parse().ok(),
        alpn: vec![Alpn::Http2, Alpn::Http11],
    };

    let mut lb = example::web();
    lb.listeners[0].insert_headers = InsertHeader::ALL.iter().copied().collect();
    let termination = terminate(&mut lb.listeners[0], shop.clone(), options.clone());
    termination.sni = vec![admin, shop.clone()];
    termination.client_authentication = Some(ClientAuthentication { required: true, trust: trust.clone() });
    termination.hsts = Some(Hsts { max_age: 600, include_subdomains: true, preload: true });
    lb.pools[0].tls = Some(Box::new(Reencryption { options, trust: Some(trust), client: Some(client) }));
    lb.pools[0].monitor = monitor(Check::Https(http_check("/")));

    let old = TlsOptions { versions: vec![TlsVersion::Tls10, TlsVersion::Tls11], ..TlsOptions::default() };
    lb.listeners.push(listener("old", ListenerProtocol::Http, 8443, "proxied"));
    terminate(&mut lb.listeners[1], shop, old);
    lb.pools.push(Pool {
        tls: Some(Box::default()),
        monitor: monitor(Check::TlsHello),
        ..pool("proxied", PoolProtocol::ProxyV2, 3)
    });
    insta::assert_snapshot!(accepted(&lb));
}
