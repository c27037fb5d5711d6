//! A rule guards what it appears to guard.

use std::fs;
use std::io::Write;

use serde_json::{Value, json};

use crate::layer7::{rule, told, under};
use crate::support::*;

const WEB: &str = "192.0.2.21:8000";
const API: &str = "192.0.2.22:8000";

on_each_haproxy!(
    no_spelling_of_a_barred_path_reaches_it_on_a_real_server,
    a_path_is_judged_in_every_reading_and_forwarded_as_sent,
    a_broad_policy_counts_as_the_default_pool_does,
    a_reject_ignores_letter_case_and_a_final_slash,
    a_file_server_gives_out_no_barred_file,
    an_allow_list_admits_the_escaped_slashes_that_it_can_vouch_for,
    the_first_of_many_policies_wins,
    a_host_is_judged_in_every_spelling,
    headers_and_cookies_are_judged_as_members_read_them,
    a_regular_expression_that_gives_up_lets_nothing_through,
    a_client_cannot_forge_the_load_balancers_headers,
    a_redirect_prefix_gives_one_slash_and_no_other_host,
    an_exporter_with_a_certificate_serves_only_known_clients,
    a_member_may_lead_to_another_listener_but_not_in_a_circle,
);

fn reject(rule: Value) -> Value {
    json!({"action": "REJECT", "rules": [rule]})
}

fn to_pool(pool: &str, rule: Value) -> Value {
    json!({"action": "REDIRECT_TO_POOL", "redirect_pool": pool, "rules": [rule]})
}

fn not(rule: Value) -> Value {
    merged(rule, json!({"invert": true}))
}

/// HTTP listeners from port 80 up, each with these further fields.
fn serve(host: &Host, haproxy: &str, listeners: &[Value]) -> (Agent, [Member; 2]) {
    let members = [host.http_member("web", WEB), host.http_member("api", API)];
    let listeners: Vec<_> =
        listeners.iter().zip(80..).map(|(more, port)| listener("HTTP", port, "web", more.clone())).collect();
    let pools = [pool("web", "HTTP", &[WEB], json!({})), pool("api", "HTTP", &[API], json!({}))];
    let agent = Agent::start(haproxy);
    agent.apply("lb", &balancer(json!({"listeners": listeners, "pools": pools})));
    (agent, members)
}

/// Over HTTP/2, with the path and the host as they are given. `None` if haproxy resets the stream.
fn get_h2(host: &Host, port: u16, path: &str, headers: &[&str]) -> Option<Reply> {
    const STREAM_ERROR: i32 = 92;
    let mut curl = host.client.command("curl");
    curl.args(["-sSi", "--http2-prior-knowledge", "--request-target", path, &format!("http://{}/", vip(port))]);
    let finished = run(curl.args(headers.iter().flat_map(|header| ["-H", header])));
    let output = (finished.code != Some(STREAM_ERROR)).then(|| finished.ok().expect(path))?;
    let (head, body) = output.split_once("\r\n\r\n").unwrap();
    let head = Head(head.to_owned());
    Some(Reply { status: head.word(1).parse().unwrap(), head, body: body.to_owned() })
}

/// Policies, and for each outcome the requests that must have it: a target, then any headers, on a line each.
type Case<'a> = (Vec<Value>, &'a [(&'a str, &'a [&'a str])]);

/// Gives each case a listener, and tries both versions of HTTP.
fn check(host: &Host, haproxy: &str, cases: &[Case]) -> (Agent, [Member; 2]) {
    let listeners: Vec<_> = cases.iter().map(|(policies, _)| json!({"l7policies": policies})).collect();
    let running = serve(host, haproxy, &listeners);
    assert_outcomes(host, cases, 80);
    running
}

fn assert_outcomes(host: &Host, cases: &[Case], first_port: u16) {
    let mut wrong = Vec::new();
    for ((_, outcomes), port) in cases.iter().zip(first_port..) {
        for (expected, request) in outcomes.iter().flat_map(|(it, all)| all.iter().map(move |each| (*it, each))) {
            let lines: Vec<_> = request.lines().collect();
            let (target, headers) = (lines[0], &lines[1..]);
            let reply = host.client.try_get(&vip(port), target, headers).unwrap();
            let mut found = vec![told(&reply)];
            if target.starts_with('/') {
                assert!(reply.member().is_empty() || reply.request().word(1) == target, "{request}: {reply:?}");
            }
            if target.starts_with('/') && request.matches("Host: ").count() < 2 {
                found.push(get_h2(host, port, target, headers).map_or("400".to_owned(), |reply| told(&reply)));
            }
            if found.iter().any(|it| it != expected) {
                wrong.push(format!("port {port}: {request:.200?} gives {found:?}, not {expected}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn no_spelling_of_a_barred_path_reaches_it_on_a_real_server(host: &Host, haproxy: &str) {
    let sites = format!(
        "server {{ listen {WEB}; location = /admin/keys {{ return 200 secret; }} location / {{ return 404; }} }}"
    );
    let _servers = [
        Server::nginx(&host.servers, WEB, &sites),
        Server::caddy(&host.servers, API, ":8000 {\nbind 192.0.2.22\nrespond /admin/keys secret\nrespond 404\n}"),
    ];
    let guards = [
        rule("PATH", "EQUAL_TO", "/admin/keys"),
        rule("PATH", "STARTS_WITH", "/admin/"),
        rule("PATH", "ENDS_WITH", "/keys"),
        rule("PATH", "CONTAINS", "n/k"),
        rule("PATH", "REGEX", "^/admin/keys$"),
        rule("FILE_TYPE", "EQUAL_TO", "keys"),
        not(rule("PATH", "STARTS_WITH", "/public/")),
        not(rule("PATH", "REGEX", r"^/public/[\w%./]*$")),
    ];
    let guarded = |name| guards.iter().map(move |guard| (name, json!({"l7policies": [reject(guard.clone())]})));
    let listeners = guarded("nginx").chain(guarded("caddy")).zip(80..);
    let listeners: Vec<_> = listeners.map(|((pool, more), port)| listener("HTTP", port, pool, more)).collect();
    let pools = [pool("nginx", "HTTP", &[WEB], json!({})), pool("caddy", "HTTP", &[API], json!({}))];
    let agent = Agent::start(haproxy);
    agent.apply("lb", &balancer(json!({"listeners": listeners, "pools": pools})));

    let starts = ["/", "//", "/./", "/%2f", "/%2e/", "/public/../", "/public/%2E%2e/", "/public/..%2F", "/public//../"];
    let middles =
        ["admin/", "%61dmin/", "ADM%C4%B0N/", "ADMIN/", "admin//", "admin%2F", "admin/./", r"admin\", "admin;a/"];
    let ends = ["keys", "key%73", "keys?/public/", "keys#", "keys.", "keys%20", "keys/.", "keys/a/..", "keys%00"];
    let spellings = starts.iter().flat_map(|a| middles.iter().flat_map(move |b| ends.map(|c| format!("{a}{b}{c}"))));
    let spellings: Vec<_> = spellings.chain(["http://a/admin/keys".to_owned()]).collect();
    for (server, first_port) in [(WEB, 80), (API, 80 + guards.len() as u16)] {
        let is_served = |address: &str, path: &str| {
            host.client.try_get(address, path, &["Host: a"]).is_ok_and(|reply| reply.body == "secret")
        };
        let same: Vec<_> = spellings.iter().filter(|path| is_served(server, path)).collect();
        println!("{server} takes {} of {} spellings for the same path", same.len(), spellings.len());
        assert!(same.len() > 100, "{same:?}");
        for (guard, port) in guards.iter().zip(first_port..) {
            let through: Vec<_> = same.iter().filter(|path| is_served(&vip(port), path)).collect();
            assert!(through.is_empty(), "{guard} lets {through:?} through to {server}");
            assert_eq!(host.client.get(&vip(port), "/public/a//b%2Fc").status, 404, "{guard}");
        }
    }
}

fn a_path_is_judged_in_every_reading_and_forwarded_as_sent(host: &Host, haproxy: &str) {
    let path = |comparison, value| rule("PATH", comparison, value);
    let login = json!({"action": "REDIRECT_TO_URL", "redirect_url": "/login"});
    let long = format!("/a/{}", "%2F".repeat(4000));
    #[rustfmt::skip]
    let cases: &[Case] = &[
        (vec![reject(path("STARTS_WITH", "/admin"))], &[
            ("403", &["//admin", "/%61dmin", "/a/../admin", "/a/b/c/../../../admin", "/admin/../a", "/Admin",
                      "/;a/admin",
                      r"/\admin", "/%5cadmin", "//host/admin", "http://a/admin\nHost: a"]),
            ("400", &["/a/..;/admin", r"/a\..\admin", "/a/%2e%2e/admin", "/a%2Fb/../admin", "/../admin", "/%u0061dmin",
                      "/a%", "/a%00", "/a#b", "admin", "*/admin", "http://a?/b\nHost: a?"]),
            ("web", &["/a//b", "/a%2Fb", "/a/./b", "/a/../b", "/a;b=c", "/a%20b+c", "/%2561dmin", "/.well-known/a",
                      "/a.",
                      "/a?b=/../admin%", "/a%0Ab", "/caf%E9", "/a...b", "http://a\nHost: a", &long]),
        ]),
        (vec![reject(not(path("STARTS_WITH", "/public/")))], &[
            ("403", &["/public/../admin", "/admin/../public/a", "/PUBLIC/a", "//public/admin", "/public%2Fa"]),
            ("web", &["/public/a", "/%70ublic/a", "/public//a%2Fb;c", "/public/a/../b"]),
        ]),
        (vec![to_pool("api", path("STARTS_WITH", "/api/")), to_pool("api", rule("FILE_TYPE", "EQUAL_TO", ".jsp")),
              to_pool("web", path("STARTS_WITH", "/"))], &[
            ("api", &["/%61pi/a", "//api/a", "/api/a%2Fb", "/api/a/../b", "/;a/api/a", "/a.jsp;jsessionid=1",
                      "/a.js%70"]),
            ("400", &["/api/../admin", "/admin/../api/a", "/admin;.jsp", "//admin/api/a"]),
            ("web", &["/API/a", "//a//b"]),
        ]),
        (vec![under("/admin", login)], &[("302 /login", &["//admin", "/%61dmin", "/a/../admin", "/;a/admin"])]),
        (vec![reject(rule("FILE_TYPE", "STARTS_WITH", "php"))], &[
            ("403", &["/a.%70hp5", "/a%2Ephp", "/a.PHP", "/a.php.", "/a.php;.png"]),
            ("web", &["/php", "/a.php/b", "/a.png?.php"]),
        ]),
        (vec![to_pool("api", path("EQUAL_TO", "/café")), to_pool("api", path("EQUAL_TO", "/%7Ea%20%e9")),
              to_pool("api", path("STARTS_WITH", "/a%2Fb")), to_pool("api", path("REGEX", "^/b%20%C3%A9$")),
              to_pool("api", path("REGEX", "^/c/[^/]+/d$")), to_pool("api", path("CONTAINS", ";v=2"))], &[
            ("api", &["/caf%c3%A9", "/~a%20%E9", "/a%2fb", "/a/b", "/%62%20%c3%a9", "/c/a%2Fb/d", "/d;v=2"]),
            ("400", &["/c/%0a/d"]),
        ]),
        (vec![reject(path("CONTAINS", "%2F")), reject(path("REGEX", "%2[eE]")), reject(path("REGEX",
              "^/b/[a-z%0-9]+$")),
              reject(path("REGEX", "^/c/[A-Z]"))], &[
            ("403", &["/a%2fb", "/a%2Eb", "//%62/c%20d", "/c/D"]),
            ("web", &["/a/b.c", "/c/d"]),
        ]),
        (vec![reject(rule("HEADER X-A", "EQUAL_TO", "b"))], &[("web", &["/a%", "/../%2e%2e/a%00"])]),
    ];
    let (agent, _members) = check(host, haproxy, cases);

    let allowing =
        json!({"protocol": "HTTP", "protocol_port": 80, "l7policies": [to_pool("api", path("STARTS_WITH", "/api/"))]});
    agent.apply("lb", &balancer(json!({"listeners": [allowing], "pools": [pool("api", "HTTP", &[API], json!({}))]})));
    let outcomes = || ["/api//a", "//api/admin", "/b"].map(|path| told(&host.client.get(&vip(80), path)));
    wait_for_eq("what passes without a default pool", outcomes, ["api", "400", "503"]);
}

fn a_broad_policy_counts_as_the_default_pool_does(host: &Host, haproxy: &str) {
    let path = |comparison, value| rule("PATH", comparison, value);
    let issues = path("REGEX", "^/api/v4/projects/[^/]+/issues");
    let narrow = [issues.clone(), rule("FILE_TYPE", "EQUAL_TO", "jsp"), path("STARTS_WITH", "/v2/")];
    let before = |broad: &[Value]| {
        let broad = broad.iter().map(|it| to_pool("web", it.clone()));
        narrow.iter().map(|it| to_pool("api", it.clone())).chain(broad).collect::<Vec<_>>()
    };
    let escaped = "/api/v4/projects/a%2Fb/issues\nHost: a";
    #[rustfmt::skip]
    let anywhere: &[(&str, &[&str])] = &[
        ("api", &[escaped, "/x.jsp;jsessionid=1\nHost: a", "//v2/a\nHost: a"]),
        ("web", &["/a//b;c\nHost: a"]),
        ("400", &["/admin;.jsp\nHost: a", "/v2/../admin\nHost: a", "//admin/v2/a\nHost: a"]),
    ];
    #[rustfmt::skip]
    let cases: &[Case] = &[
        (before(&[path("STARTS_WITH", "/")]), anywhere),
        (before(&[path("REGEX", "^/.*$")]), anywhere),
        (before(&[rule("HOST_NAME", "EQUAL_TO", "a")]), anywhere),
        (before(&[path("STARTS_WITH", "/api/")]), &[
            ("api", &[escaped, "/api/x.jsp;jsessionid=1"]), ("400", &["/api/a;.jsp"]),
        ]),
    ];
    let (agent, _members) = check(host, haproxy, cases);

    // The same, where the broad policy's pool is not the default pool, and where there is none.
    let pools = [("web", WEB), ("api", API), ("other", WEB)].map(|(name, at)| pool(name, "HTTP", &[at], json!({})));
    for (default_pool, first_port) in [(json!("other"), 90), (Value::Null, 100)] {
        let listeners = cases.iter().zip(first_port..).map(|((policies, _), port)| {
            json!({"protocol": "HTTP", "protocol_port": port, "default_pool": default_pool, "l7policies": policies})
        });
        agent.apply("lb", &balancer(json!({"listeners": listeners.collect::<Vec<_>>(), "pools": pools})));
        assert_outcomes(host, cases, first_port);
        assert_eq!(host.client.get(&vip(first_port + 3), "//v2/api/a").status, 400, "two pools could have it");
    }
}

fn a_reject_ignores_letter_case_and_a_final_slash(host: &Host, haproxy: &str) {
    let path = |comparison, value| reject(rule("PATH", comparison, value));
    #[rustfmt::skip]
    let cases: &[Case] = &[
        (vec![path("EQUAL_TO", "/secret.txt"), path("EQUAL_TO", "/dir/"), path("REGEX", r"^/a\.key$"),
              reject(rule("FILE_TYPE", "EQUAL_TO", "sql")), reject(rule("FILE_TYPE", "STARTS_WITH", "php"))], &[
            ("403", &["/secret.txt%2F", "/secret.txt/", "/secret.txt//", "/db.sql%2f", "/db.sql%2f.%2f", "/dir",
                      "/A.key%2f", "/a.php5/"]),
            ("web", &["/", "/secret.txt/a", "/mysql/", "/dir/a"]),
        ]),
        (vec![path("STARTS_WITH", "/admin/"), path("EQUAL_TO", "/keys"), path("STARTS_WITH", "/café"),
              path("EQUAL_TO", "/Äİ"), path("REGEX", "^/men%C3%BC"), path("REGEX", r"^/private\P{L}")], &[
            ("403", &["/adm%C4%B0n/", "/%E2%84%AAey%C5%BF", "/CAF%C3%89", "//CAF%C3%89", "/%C3%A4i", "/%C3%84%C4%B0",
                      "/MEN%c3%bc", "/MEN%c3%9c", "/PR%C4%B0VATE/"]),
            ("web", &["/cafe", "/menu", "/%C4%B0stanbul", "/privateer"]),
        ]),
        (vec![path("REGEX", "^/(?!public/$)")], &[("web", &["/public/"]), ("403", &["/public"])]),
    ];
    check(host, haproxy, cases);
}

fn a_file_server_gives_out_no_barred_file(host: &Host, haproxy: &str) {
    let agent = Agent::start(haproxy);
    let root = std::path::Path::new(SCRATCH).join("site");
    fs::create_dir_all(root.join("public/private")).unwrap();
    for file in ["secret.txt", "db.sql", "public/a", "public/private/a"] {
        fs::write(root.join(file), file).unwrap();
    }
    let arguments = ["-m", "http.server", "-b", "192.0.2.21", "-d", root.to_str().unwrap(), "8000"];
    let _server = Server::start(&host.servers, WEB, "python3", &arguments);
    let guards = [
        (rule("PATH", "EQUAL_TO", "/secret.txt"), "/secret.txt%2F"),
        (rule("FILE_TYPE", "EQUAL_TO", "sql"), "/db.sql%2f"),
        (rule("PATH", "REGEX", r"\.sql$"), "/db.sql%2f.%2f"),
        (not(rule("PATH", "REGEX", "^/public/[^/]+$")), "/public/private%2Fa"),
    ];
    let policies = guards.iter().map(|(guard, _)| json!({"l7policies": [reject(guard.clone())]}));
    let listeners: Vec<_> = policies.zip(80..).map(|(more, port)| listener("HTTP", port, "web", more)).collect();
    agent.apply("lb", &balancer(json!({"listeners": listeners, "pools": [pool("web", "HTTP", &[WEB], json!({}))]})));
    for ((guard, path), port) in guards.iter().zip(80..) {
        let status = |address: &str, path| host.client.get(address, path).status;
        let found = [status(WEB, *path), status(&vip(port), *path), status(&vip(port), "/public/a")];
        assert_eq!(found, [200, 403, 200], "{path} and {guard}");
    }
}

fn an_allow_list_admits_the_escaped_slashes_that_it_can_vouch_for(host: &Host, haproxy: &str) {
    let unless = |pattern| vec![reject(not(rule("PATH", "REGEX", pattern)))];
    let named: &[&str] = &["/projects/a%2Fb/issues", "/projects/a%2fb/issues"];
    let outcomes: &[(&str, &[&str])] = &[
        ("web", named),
        ("403", &["/projects%2Fa/b/issues", "/projects/a%2Fb/keys", "/projects/a/b%2Fissues"]),
        ("400", &["/projects/..%2Fadmin/issues", "/projects/a%01b/issues"]),
    ];
    let cases: &[Case] = &[
        (unless("^/projects/.+/issues$"), outcomes),
        (unless(r"^/projects/[-\w/]+/issues$"), outcomes),
        (unless(r"^/projects/[\w%/]+/issues$"), outcomes),
        (unless(r"^/projects/\w+(%2[fF]\w+)?/issues$"), outcomes),
        (unless(r"^/\w+%2F\w+$"), &[("web", &["/a%2Fb"]), ("403", &["/a/b", "/a%2Fb%2Fc"])]),
        (unless("^/projects/[^/]+/issues$"), &[("403", &["/projects/a%2Fkeys/issues", "/projects/a/issues/"])]),
    ];
    check(host, haproxy, cases);
}

fn the_first_of_many_policies_wins(host: &Host, haproxy: &str) {
    let act = |number: usize, rules: Value| {
        let policy = [to_pool("api", Value::Null), reject(Value::Null), to_pool("web", Value::Null)];
        let mut policy = policy[number % 3].clone();
        policy["rules"] = rules;
        policy
    };
    let each = |rules: &dyn Fn(usize) -> Value| (0..200).rev().map(|it| act(it, rules(it))).collect::<Vec<_>>();
    let path = |comparison, value: &str| rule("PATH", comparison, value);
    let name = |value: &str| rule("HOST_NAME", "EQUAL_TO", value);
    let in_order = |rules: &[(usize, Value)]| rules.iter().map(|(it, rule)| act(*it, json!([rule]))).collect();
    let numbered: &[(&str, &[&str])] = &[
        ("api", &["/0", "/3/", "/12/", "/198/", "/120/a%2Fb", "//99/"]),
        ("403", &["/1/", "/19/", "/199/", "/%31/"]),
        ("web", &["/2/", "/11/", "/197/", "/a"]),
    ];
    let long = "a".repeat(7000);
    let [matched, unknown] = ["/b", "/c"].map(|end| format!("/{long}{end}"));
    #[rustfmt::skip]
    let cases: &[Case] = &[
        (each(&|it| json!([path("STARTS_WITH", &format!("/{it}"))])), numbered),
        (each(&|it| json!([path("REGEX", &format!("^/{it}(/.*)?"))])), numbered),
        (each(&|it| json!([path("REGEX", &format!(r"/{it}\b"))])), numbered),
        (each(&|it| json!([name(&format!("h{}", it / 10)), path("EQUAL_TO", &format!("/{}", it % 10))])), &[
            ("api", &["/3\nHost: h0", "/8\nHost: H19"]), ("403", &["/9\nHost: h19"]), ("web", &["/3\nHost: h20"]),
        ]),
        // The last policy of each is like the first, and must not get ahead of the one between.
        (in_order(&[(0, path("STARTS_WITH", "/a")), (1, path("STARTS_WITH", "/k")), (0, path("STARTS_WITH", "/K"))]),
         &[("403", &["/K"])]),
        (in_order(&[(0, path("REGEX", "^/a")), (1, path("REGEX", "^/b[(]|/c")), (0, path("REGEX", "^/c"))]),
         &[("403", &["/c"])]),
        (in_order(&[(0, path("REGEX", "^/a")), (1, path("REGEX", "^/bc?d")), (0, path("REGEX", "^/bd"))]),
         &[("403", &["/bd"])]),
        (in_order(&[(0, name("a")), (1, name("B.")), (0, name("b"))]), &[("403", &["/\nHost: b"])]),
        (in_order(&[(1, path("REGEX", "^/a+/b")), (1, path("REGEX", "^/(?:a|b|cd?)*/z"))]),
         &[("403", &[&matched, "/A/B"]), ("400", &[&unknown])]),
    ];
    check(host, haproxy, cases);
}

fn a_host_is_judged_in_every_spelling(host: &Host, haproxy: &str) {
    let name = |comparison, value| rule("HOST_NAME", comparison, value);
    #[rustfmt::skip]
    let cases: &[Case] = &[
        (vec![reject(name("EQUAL_TO", "admin.example"))], &[
            ("403", &["/\nHost: ADMIN.example.", "/\nHost: admin.example.:81", "/\nHost: admin.example:"]),
            ("400", &["/\nHost: admin.example:x", "/\nHost: admin.example..", "/\nHost: %61dmin.example",
                      "/\nHost: a,admin.example", "/\nHost: a\nHost: admin.example", "http://admin.example/\nHost: a"]),
            ("web", &["/\nHost: a_b.example", "/\nHost: [2001:db8::10]:80", "/"]),
        ]),
        (vec![reject(not(name("ENDS_WITH", ".example.")))], &[
            ("web", &["/\nHost: a.example", "/\nHost: a.example.:81"]),
            ("403", &["/\nHost: a.example.org"]),
            ("400", &["/\nHost: admin:.example", "/\nHost: admin,a.example"]),
        ]),
        (vec![to_pool("api", name("EQUAL_TO", "Bücher.example")), to_pool("api", name("EQUAL_TO", "a.example:82")),
              to_pool("api", name("EQUAL_TO", "b.example:8")), to_pool("api", name("REGEX", r"^c\.example$")),
              to_pool("api", rule("HEADER Host", "EQUAL_TO", "d.example"))], &[
            ("api", &["/\nHost: xn--bcher-kva.example", "/\nHost: a.example", "/\nHost: b.example.:08",
                      "/\nHost: C.example.:1",
                      "/\nHost: D.example."]),
            ("web", &["/\nHost: b.example"]),
        ]),
        (vec![reject(name("REGEX", r"^admin\.example\.$")), reject(name("EQUAL_TO", "[2001:db8::10]")),
              reject(name("EQUAL_TO", "[2001:0db8::0:11]:8"))], &[
            ("403", &["/\nHost: admin.example", "/\nHost: admin.example.", "/\nHost: [2001:db8:0::10]",
                      "/\nHost: [2001:DB8::0.0.0.16]:80", "/\nHost: [2001:db8::11]:8"]),
            ("web", &["/\nHost: [2001:db8::11]", "/\nHost: admin.exampl"]),
        ]),
    ];
    let (_agent, [web, _api]) = check(host, haproxy, cases);

    let mut connection = host.client.connect(&vip(80)).unwrap();
    connection.0.get_mut().write_all(b"GET http://admin.example/ HTTP/1.0\r\n\r\n").unwrap();
    assert_eq!(Head::read(&mut connection.0).unwrap().word(1), "403");
    for (authority, header) in [("admin.example", "a"), ("a", "admin.example")] {
        let sent = host.client.sh(&format!("nghttp -v -H ':authority: {authority}' -H 'host: {header}' http://{VIP}/"));
        assert!(sent.contains("send HEADERS"), "{sent}");
        assert!(web.take_requests().iter().all(|request| !request.0.contains("admin.example")), "{sent}");
    }
}

fn headers_and_cookies_are_judged_as_members_read_them(host: &Host, haproxy: &str) {
    let escapes = format!("/\nCookie: role=\"{}\\141\"", r"a\\".repeat(4000));
    let padded = format!("/\nCookie: role={}%61dmin", "%".repeat(12_000));
    #[rustfmt::skip]
    let cases: &[Case] = &[
        (vec![reject(rule("HEADER X-Role", "EQUAL_TO", "admin"))], &[
            ("403", &["/\nX-Role: admin\nX-Role: user", "/\nX-Role: user\nx-role: admin"]),
            ("400", &["/\nX_Role: admin"]),
            ("web", &["/\nX-Role: user\nX-Role: guest", "/\nX_Role_B: admin"]),
        ]),
        (vec![reject(not(rule("HEADER X-Role", "STARTS_WITH", "user.")))], &[
            ("403", &["/", "/\nX-Role: admin\nX-Role: user.a", "/\nX-Role: user.a\nX-Role: users\nX-Role: user.a"]),
            ("web", &["/\nX-Role: user.a", "/\nX-Role: user.a\nX-Role: user.b", "/\nX-Role: user.a (b, c)"]),
            ("403", &["/\nX-Role: a, user.a"]),
        ]),
        (vec![reject(not(rule("HEADER X-Role", "EQUAL_TO", "user")))], &[
            ("403", &["/\nX-Role: admin,user", "/\nX-Role: user, admin"]), ("web", &["/\nX-Role: user, user"]),
        ]),
        (vec![reject(not(rule("HEADER Accept-Encoding", "EQUAL_TO", "gzip")))], &[
            ("web", &["/\nAccept-Encoding: br, gzip"]), ("403", &["/\nAccept-Encoding: br"]),
        ]),
        (vec![reject(rule("COOKIE role", "EQUAL_TO", "admin")), reject(rule("COOKIE ROLE", "EQUAL_TO", "a"))], &[
            ("400", &["/\nCookie: Role=admin", "/\nCookie: role=\"\\141dmin\"", "/\nCookie: a=b role=admin",
                      &escapes]),
            ("403", &["/\nCookie: role=a; role=%61dmin; role=b", "/\nCookie: role=a; role=\"admin\"; role=b"]),
            ("web", &["/\nCookie: ROLE=b; role=\"a\\054\\\"b\"; c=\"\\141\"; myRole=admin"]),
        ]),
        (vec![reject(rule("COOKIE role", "EQUAL_TO", "admin"))], &[
            ("403", &["/\nCookie: role=user; role=admin", "/\nCookie: role=admin\nCookie: role=user",
                      "/\nCookie: role=\"admin\"", "/\nCookie: role=%61dmin; role=%", "/\nCookie: a=\"; role=admin",
                      "/\nCookie: a={\"b\":1,\"c\":\"d=e\"}; role=admin ; f=g",
                      "/\nCookie: a=\"; role=admin\nCookie: b=c"]),
            ("web", &["/\nCookie: a=\"admin\"; myrole=%61dmin; role=user%", "/\nX-Cookie: role=admin\nCookie: role=%"]),
        ]),
        (vec![reject(rule("COOKIE role", "ENDS_WITH", "%admin"))], &[("403", &[&padded])]),
        (vec![reject(not(rule("COOKIE role", "REGEX", "^(user|guest)$")))], &[
            ("403", &["/", "/\nCookie: role=user; role=admin", "/\nCookie: role=admin; role=user",
                      "/\nCookie: role=user,admin",
                      "/\nCookie: role=user; a=\"; role=admin"]),
            ("400", &["/\nCookie: ROLE=admin; role=user"]),
            ("web", &["/\nCookie: role=user", "/\nCookie: role=user; a=%20; role=guest"]),
        ]),
    ];
    check(host, haproxy, cases);
}

fn a_regular_expression_that_gives_up_lets_nothing_through(host: &Host, haproxy: &str) {
    // Each repetition of the group takes some of the matcher's stack.
    let deep = "(?:a|b|cd?)*z$";
    let (long, backtracking) = ("a".repeat(7000), format!("/{}!bz", "a".repeat(60)));
    let [path, file, name, header, cookie] =
        ["/", "/a.", "/\nHost: ", "/\nX-A: z0\nX-A: ", "/\nCookie: c=z0; c="].map(|start| format!("{start}{long}z"));
    let [harmless, elsewhere] = [format!("/{long}"), format!("/b{long}z")];
    let anchored = format!("^/{deep}");
    let in_one_place =
        json!({"action": "REJECT", "rules": [rule("PATH", "REGEX", &anchored), rule("PATH", "STARTS_WITH", "/a")]});
    let redirect =
        json!({"action": "REDIRECT_TO_URL", "redirect_url": "/", "rules": [rule("PATH", "REGEX", &anchored)]});
    let ordinary = [r".*\.php$", r"\.(gif|png)$", "^/[a-z]+/admin", "(?i)select.+from", "(*UTF)é", r"(?x) z # \Q"];
    #[rustfmt::skip]
    let cases: &[Case] = &[
        (vec![reject(rule("PATH", "REGEX", &anchored))], &[("400", &[&path]), ("403", &["/abz"]), ("web", &["/ab"])]),
        (vec![reject(rule("PATH", "REGEX", "^/(?:(a+)+$|.*z)"))], &[("400", &[&backtracking])]),
        (vec![reject(rule("FILE_TYPE", "REGEX", &format!(r"\.{deep}")))], &[("400", &[&file])]),
        (vec![reject(rule("HOST_NAME", "REGEX", &format!("^{deep}")))], &[("400", &[&name])]),
        (vec![reject(rule("HEADER X-A", "REGEX", &format!("^{deep}")))], &[("400", &[&header]), ("web", &["/"])]),
        (vec![reject(rule("COOKIE c", "REGEX", &format!("^{deep}")))], &[("400", &[&cookie]), ("web", &["/"])]),
        (vec![to_pool("api", not(rule("PATH", "REGEX", &anchored)))], &[("400", &[&path]), ("api", &["/ab"])]),
        (vec![redirect], &[("400", &[&path])]),
        (vec![to_pool("api", rule("PATH", "ENDS_WITH", "a")), in_one_place], &[
            ("api", &[&harmless]), ("web", &[&elsewhere]),
        ]),
        (ordinary.map(|pattern| reject(rule("PATH", "REGEX", pattern))).into(), &[
            ("web", &[&harmless]), ("403", &[&path]),
        ]),
    ];
    let _running = check(host, haproxy, cases);

    // No length lies between the last that is matched and the first that is refused.
    let status = |length: usize| host.client.get(&vip(80), &format!("/{}z", &long[..length])).status;
    let limit = Vec::from_iter(0..long.len()).partition_point(|&length| status(length) == 403);
    assert!((limit..limit + 20).all(|length| status(length) == 400), "near {limit}");
}

fn a_client_cannot_forge_the_load_balancers_headers(host: &Host, haproxy: &str) {
    let trusting = [
        to_pool("api", rule("HEADER X-SSL-Client-CN", "EQUAL_TO", "forged")),
        reject(rule("HEADER X-Forwarded-Proto", "EQUAL_TO", "http")),
        reject(rule("PATH", "EQUAL_TO", "/admin")),
    ];
    let inserted = json!({"X-Forwarded-For": true, "X-Forwarded-Proto": true});
    let _running = serve(host, haproxy, &[json!({}), json!({"insert_headers": inserted, "l7policies": trusting})]);
    let forged =
        ["X-SSL-Client-CN: forged", "x-ssl-client-cn: forged", "X_SSL_Client_Verify: forged", "X-SSLeay: kept"];
    for port in [80, 81] {
        let over_h2 = get_h2(host, port, "/", &forged).unwrap();
        assert!(over_h2.member() == "web" && over_h2.body.contains("x-ssleay: kept\r"), "{over_h2:?}");
        assert!(!over_h2.body.contains("forged\r"), "{over_h2:?}");
        let reply = host.client.try_get(&vip(port), "/", &forged).unwrap();
        assert!(reply.member() == "web" && reply.body.contains("kept") && !reply.body.contains("forged"), "{reply:?}");
        for rare in ["X-SSL-Cert: forged", "X-SSL_Client.DN: forged"] {
            let reply = host.client.try_get(&vip(port), "/", &[rare]).unwrap();
            let expected = if haproxy.contains("haproxy-2.2") { "400" } else { "web" };
            assert!(told(&reply) == expected && !reply.body.contains("forged"), "{reply:?}");
        }
    }
    for path in ["/", "/a//b"] {
        let headers = ["X_Forwarded_Proto: forged", "X_Forwarded_For: forged", "X-Forwarded-For: 203.0.113.1"];
        let seen = host.client.try_get(&vip(81), path, &headers).unwrap().request();
        assert_eq!(seen.header("x-forwarded-proto"), Some("http"), "{seen:?}");
        assert!(!seen.0.contains("forged") && seen.0.matches("x-forwarded-for").count() == 2, "{seen:?}");
    }
}

fn a_redirect_prefix_gives_one_slash_and_no_other_host(host: &Host, haproxy: &str) {
    let to = |prefix| vec![under("/", json!({"action": "REDIRECT_PREFIX", "redirect_prefix": prefix}))];
    #[rustfmt::skip]
    let cases: &[Case] = &[
        (to("https://a.example/"), &[
            ("302 https://a.example/cart?b", &["/cart?b"]), ("302 https://a.example/", &["/"]),
        ]),
        (to("/shop//"), &[("302 /shop/cart", &["/cart"])]),
        (to("/"), &[
            ("302 /b.example/c?d", &["/b.example/c?d", "//b.example/c?d", r"/\/b.example/c?d"]),
            ("302 /", &["/"]),
        ]),
    ];
    check(host, haproxy, cases);
}

pub fn exporter_pki() -> Pki {
    let pki = Pki::new();
    ["site", "scraper"].into_iter().for_each(|name| pki.issue(name));
    pki.create("stranger", "-subj /CN=stranger");
    pki
}

/// From port 9100.
pub fn assert_only_known_clients_get_metrics(host: &Host, pki: &Pki) {
    let gets_metrics = |scheme: &str, client: Option<&str>| {
        let mut curl = host.client.command("curl");
        curl.args(["-s", "--resolve", &format!("site:9100:{VIP}"), &format!("{scheme}://site:9100/metrics")]);
        curl.arg("--cacert").arg(pki.path("ca.crt"));
        run(curl.args(client.iter().flat_map(|file| ["--cert".into(), pki.path(file)]))).stdout.contains("haproxy_")
    };
    assert!(gets_metrics("https", Some("scraper.pem")));
    assert!(
        !gets_metrics("https", Some("stranger.pem")) && !gets_metrics("https", None) && !gets_metrics("http", None)
    );
}

fn an_exporter_with_a_certificate_serves_only_known_clients(host: &Host, haproxy: &str) {
    let (agent, pki, _member) = (Agent::start(haproxy), exporter_pki(), host.http_member("web", WEB));
    for file in ["site.pem", "ca.crt"] {
        fs::write(agent.files.join(file), pki.read(file)).unwrap();
    }
    let clients = |mode| json!({"client_authentication": mode, "client_ca_tls_container_ref": "ca.crt"});
    let site = json!({"default_tls_container_ref": "site.pem"});
    let exporter = merged(clients("MANDATORY"), json!({"protocol": "PROMETHEUS", "protocol_port": 9100}));
    let reason = agent.refuse("lb", &balancer(json!({"listeners": [exporter]})));
    assert!(reason.contains("client_authentication: has no effect without default_tls_container_ref"), "{reason}");

    let verified = json!({"l7policies": [reject(not(rule("SSL_VERIFY_RESULT", "EQUAL_TO", "0")))]});
    let web = listener("TERMINATED_HTTPS", 443, "web", merged(clients("OPTIONAL"), verified));
    let listeners = [exporter, web].map(|listener| merged(listener, site.clone()));
    agent.apply("lb", &balancer(json!({"listeners": listeners, "pools": [pool("web", "HTTP", &[WEB], json!({}))]})));
    assert_only_known_clients_get_metrics(host, &pki);

    let status =
        |more: &str| host.client.sh(&format!("curl -sk -o /dev/null -w '%{{http_code}}' {more} https://{VIP}/"));
    assert_eq!([status(""), status(&format!("--cert {}", pki.path("scraper.pem").display()))], ["403", "200"]);
}

fn a_member_may_lead_to_another_listener_but_not_in_a_circle(host: &Host, haproxy: &str) {
    let (agent, _member) = (Agent::start(haproxy), host.http_member("web", WEB));
    let file = |inner: &str, chosen: &str, udp: &str| {
        let policies = json!({"l7policies": [to_pool("chosen", rule("PATH", "EQUAL_TO", "/a"))]});
        balancer(json!({
            "listeners": [listener("TCP", 80, "outer", json!({})), listener("HTTP", 81, "inner", policies),
                          listener("UDP", 53, "udp", json!({}))],
            "pools": [pool("outer", "TCP", &[&vip(81)], json!({})), pool("inner", "HTTP", &[inner], json!({})),
                      pool("chosen", "HTTP", &[chosen], json!({})), pool("udp", "UDP", &[udp], json!({}))],
        }))
    };
    agent.apply("lb", &file(WEB, WEB, WEB));
    for back in [vip(81), vip(80), format!("{VIP6}:81"), format!("[::ffff:{VIP}]:81")] {
        for circle in [file(&back, WEB, WEB), file(WEB, &back, WEB)] {
            let reason = agent.refuse("lb", &circle);
            assert!(reason.contains("traffic would loop"), "{reason}");
        }
    }
    assert!(agent.refuse("lb", &file(WEB, WEB, &vip(53))).contains("forwards a datagram only once"));
    assert_eq!(host.client.members_answering(&vip(80), 2), ["web"]);
}
