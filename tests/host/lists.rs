//! Changes to policies, CIDRs and certificates that the running haproxy takes.

use std::fs;
use std::io::Write;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::layer7::{rule, told, under};
use crate::support::*;
use crate::tls::Lab;

on_each_haproxy!(
    plain_policies_change_live_and_judge_as_any_others_do,
    no_request_sees_half_of_a_change_to_policies,
    the_host_or_the_path_is_judged_only_while_a_rule_looks_at_it,
    allowed_cidrs_change_live_and_hold_for_open_connections,
    certificates_change_live_and_clients_are_still_verified,
);

const WEB: &str = "192.0.2.21:8000";
const API: &str = "192.0.2.22:8000";

fn members(host: &Host) -> [Member; 2] {
    [host.http_member("web", WEB), host.http_member("api", API)]
}

/// HTTP listeners from port 80 up, each with these further fields.
fn file(listeners: &[Value]) -> String {
    let listeners: Vec<_> =
        listeners.iter().zip(80..).map(|(more, port)| listener("HTTP", port, "web", more.clone())).collect();
    let pools = [pool("web", "HTTP", &[WEB], json!({})), pool("api", "HTTP", &[API], json!({}))];
    balancer(json!({"listeners": listeners, "pools": pools, "tuning": {"threads": 2}}))
}

#[track_caller]
fn apply_live(agent: &Agent, id: &str, text: &str) {
    let change = &agent.apply(id, text)["last_change"];
    assert_eq!(change["method"], "live", "{change}");
}

fn to_pool(pool: &str) -> Value {
    json!({"action": "REDIRECT_TO_POOL", "redirect_pool": pool})
}

fn on_host(name: &str, policy: Value) -> Value {
    merged(policy, json!({"rules": [rule("HOST_NAME", "EQUAL_TO", name)]}))
}

fn random_policy(random: &mut fastrand::Rng) -> Value {
    let code = random.choice([301, 302, 303, 307, 308]);
    let action = random.choice([
        to_pool("api"),
        to_pool("api"),
        to_pool("web"),
        json!({"action": "REJECT"}),
        json!({"action": "REDIRECT_TO_URL", "redirect_url": "https://c.example/é%20%[src]#'\"", "redirect_http_code": code}),
        json!({"action": "REDIRECT_PREFIX", "redirect_prefix": "https://d.example/", "redirect_http_code": code}),
    ]);
    let host = rule("HOST_NAME", "EQUAL_TO", random.choice(["a", "A.", "ab"]).unwrap());
    let comparison = random.choice(["EQUAL_TO", "STARTS_WITH"]).unwrap();
    let path = rule("PATH", comparison, random.choice(["/", "/a", "/a/", "/a/b", "/B", "/a!"]).unwrap());
    let rules = random.choice([vec![&host], vec![&path], vec![&path], vec![&host, &path]]);
    merged(action.unwrap(), json!({"rules": rules}))
}

/// The reference has one more rule in each policy, which always holds but keeps the policy out of the table.
fn plain_policies_change_live_and_judge_as_any_others_do(host: &Host, haproxy: &str) {
    const TARGETS: [&str; 15] = [
        "/", "/a", "/A", "/a/", "/a/b", "/a/bc", "/B/", "/a%7C", "/a!", "/b.php", "//a", "/a%2Fb", "/a;x/b", "/x/../a",
        "*",
    ];
    let (_members, agent, mut random) = (members(host), Agent::start(haproxy), fastrand::Rng::with_seed(16));
    let always = merged(rule("HEADER Absent", "EQUAL_TO", "a"), json!({"invert": true}));
    let unlisted = |policy: &Value| {
        let rules = [policy["rules"].as_array().unwrap().clone(), vec![always.clone()]].concat();
        merged(policy.clone(), json!({"rules": rules}))
    };
    let scripts = merged(to_pool("api"), json!({"rules": [rule("FILE_TYPE", "EQUAL_TO", "php")]}));
    let domain =
        json!({"action": "REJECT", "rules": [rule("HOST_NAME", "ENDS_WITH", "b"), rule("PATH", "CONTAINS", "c")]});
    // With only plain policies of one kind, a listener takes a shortcut.
    let mut lists = [vec![vec![scripts, domain]; 4], vec![vec![on_host("a", to_pool("api"))]; 6]].concat();
    let files = |lists: &[Vec<Value>]| file(&Vec::from_iter(lists.iter().map(|it| json!({"l7policies": it}))));
    agent.apply("lb", &files(&lists));
    let pid = agent.only_haproxy("lb");

    for round in 0..4 {
        for list in &mut lists {
            let plain = (0..list.len()).filter(|&place| !list[place].to_string().contains("php"));
            let plain: Vec<_> = plain.filter(|&place| !list[place].to_string().contains("CONTAINS")).collect();
            random.choice(plain).map(|place| list.remove(place));
            for _ in 0..=round {
                list.insert(random.usize(..=list.len()), random_policy(&mut random));
            }
        }
        apply_live(&agent, "lb", &files(&lists));
        let reference: Vec<Vec<_>> = lists.iter().map(|list| list.iter().map(unlisted).collect()).collect();
        let elsewhere = files(&reference).replace(VIP, "192.0.2.11").replace("db8::10", "db8::11");
        agent.apply("reference", &elsewhere);
        for (list, port) in lists.iter().zip(80..) {
            for (target, name) in
                TARGETS.iter().flat_map(|it| ["Host: a", "Host: AB:80", "Host: c"].map(|name| (it, name)))
            {
                let [found, expected] = [VIP, "192.0.2.11"]
                    .map(|vip| told(&host.client.try_get(&format!("{vip}:{port}"), target, &[name]).unwrap()));
                assert_eq!(found, expected, "{target} with {name} under {}", json!(list));
            }
        }
    }
    assert_eq!(agent.only_haproxy("lb"), pid);
}

fn no_request_sees_half_of_a_change_to_policies(host: &Host, haproxy: &str) {
    let (_members, agent) = (members(host), Agent::start(haproxy));
    let reject = || json!({"action": "REJECT"});
    // Each lets the load through, by another policy. Any mixture of the two could reject it.
    let by_host = [on_host(VIP, to_pool("api")), under("/a", reject())];
    let by_path = [under("/a", to_pool("web")), on_host(VIP, reject())];
    let filler = (0..150).flat_map(|n| [on_host(&format!("h{n}"), reject()), under(&format!("/p{n}"), reject())]);
    let filler: Vec<_> = filler.collect();
    let with = |first: &[Value], skipped| file(&[json!({"l7policies": ([first, &filler[skipped..]].concat())})]);
    agent.apply("lb", &with(&by_host, 0));
    let load = Load::start(&host.client, &format!("http://{VIP}/a"), true);
    for round in 1..=6 {
        let (first, member) = if round % 2 == 0 { (&by_host, "api") } else { (&by_path, "web") };
        apply_live(&agent, "lb", &with(first, round));
        assert_eq!(host.client.get(&vip(80), "/a").member(), member);
    }
    load.assert_no_failure();

    // What is on disk is what ran.
    signal(agent.only_haproxy("lb"), Signal::SIGKILL);
    let outcome = |name| host.client.try_get(&vip(80), "/", &[name]).map(|reply| told(&reply)).unwrap_or_default();
    wait_for_eq("the policies", || ["Host: h2", "Host: h3"].map(outcome), ["web", "403"]);
}

fn the_host_or_the_path_is_judged_only_while_a_rule_looks_at_it(host: &Host, haproxy: &str) {
    let (_members, agent) = (members(host), Agent::start(haproxy));
    let (by_host, by_path) = (on_host("a", to_pool("api")), under("/b", json!({"action": "REJECT"})));
    let requests = [("/%zz%00", "Host: a"), ("/b", "Host: c"), ("/", "Host: a!b")];
    let outcomes = || requests.map(|(path, name)| told(&host.client.try_get(&vip(80), path, &[name]).unwrap()));
    let with =
        |policies: &Value| file(&[json!({"l7policies": policies, "insert_headers": {"X-Forwarded-Port": true}})]);
    agent.apply("lb", &with(&json!([by_host])));
    assert_eq!(outcomes(), ["api", "web", "400"]);
    for (policies, expected) in [
        (json!([by_host, by_path]), ["400", "403", "400"]),
        (json!([by_path]), ["400", "403", "web"]),
        (json!([under("/b", to_pool("api"))]), ["400", "api", "web"]),
        (json!([by_host]), ["api", "web", "400"]),
    ] {
        apply_live(&agent, "lb", &with(&policies));
        assert_eq!(outcomes(), expected, "{policies}");
        assert_eq!(host.client.get(&vip(80), "/").request().header("x-forwarded-port"), Some("80"));
    }
}

fn allowed_cidrs_change_live_and_hold_for_open_connections(host: &Host, haproxy: &str) {
    let (_members, agent) = (members(host), Agent::start(haproxy));
    let others = || (0..300).map(|n| format!("10.{}.{}.0/24", n / 256, n % 256));
    let allowing = |own: &[&str]| {
        let cidrs: Vec<_> = own.iter().map(|&it| it.to_owned()).chain(others()).collect();
        file(&[json!({"allowed_cidrs": cidrs})])
    };
    let admitted = || [vip(80), format!("{VIP6}:80")].map(|address| host.client.try_get(&address, "/", &[]).is_ok());
    agent.apply("lb", &file(&[json!({})]));
    let (pid, mut held) = (agent.only_haproxy("lb"), host.client.connect(&vip(80)).unwrap());

    apply_live(&agent, "lb", &allowing(&["192.0.2.0/24"]));
    assert_eq!((admitted(), held.get("/", &[]).unwrap().status), ([true, false], 200));
    agent.restart();
    apply_live(&agent, "lb", &allowing(&["2001:db8::/64"]));
    assert_eq!(admitted(), [false, true]);
    assert!(held.get("/", &[]).is_err(), "a client that is no longer allowed was answered");
    assert_eq!(agent.only_haproxy("lb"), pid);

    // Any doubt about what runs means a reload: a list that was edited on disk, or in the process.
    let list = || fs::read_dir(agent.directory("lb").join("lists")).unwrap().next().unwrap().unwrap();
    agent.while_paused(|| fs::write(list().path(), "192.0.2.0/24\n").unwrap());
    assert_eq!(agent.apply("lb", &allowing(&["192.0.2.0/24"]))["last_change"]["method"], "reload");
    wait_for_eq("the old process to end", || haproxy_pids("lb").len(), 1);
    agent.ask_haproxy("lb", &format!("del acl lists/{} ::ffff:192.0.2.0/120", list().file_name().display()));
    assert_eq!(agent.apply("lb", &allowing(&[]))["last_change"]["method"], "reload");
    assert_eq!(admitted(), [false, false]);

    // Neither family's networks admit the other's clients.
    apply_live(&agent, "lb", &allowing(&["::/0"]));
    assert_eq!(admitted(), [false, true]);
    let sixtofour = Machine::new("sixtofour", "br-lb", &["2002:a00:1::1/16"]);
    let tunnelled = |cidr: &str| {
        let text = allowing(&[cidr]).replace("2001:db8::10", "2002::10").replace("2001:db8::/64", "2002::/16");
        agent.apply("lb", &text);
        sixtofour.try_get("[2002::10]:80", "/", &[]).is_ok()
    };
    assert_eq!(["2002:a00:1::/48", "0.0.0.0/0"].map(tunnelled), [true, false]);

    agent.apply("lb", &allowing(&[]));
    apply_live(&agent, "lb", &file(&[json!({})]));
    assert_eq!(admitted(), [true, true]);
}

fn certificates_change_live_and_clients_are_still_verified(host: &Host, haproxy: &str) {
    let lab = Lab::new(host, Agent::start(haproxy));
    let Lab { pki, agent, .. } = &lab;
    let issue = |name: &str, names: &str, key: &str| {
        pki.create(name, &format!("-CA ca.crt -CAkey ca.key -subj /CN={name} -addext subjectAltName={names} {key}"));
    };
    issue("old", "DNS:shop.example", "");
    issue("new", "DNS:shop.example,DNS:www.example", "-newkey rsa:2048");
    issue("wild", "DNS:*.example", "");
    issue("blog", "DNS:blog.example", "-newkey rsa:2048");
    issue("blog2", "DNS:blog.example", "");
    ["alice", "bob"].into_iter().for_each(|name| pki.issue(name));
    pki.revoke("bob");
    // The version of HTTP in which it was answered, or 0.
    let protocol = |name: &str, options: &str| {
        let mut curl = host.client.command("curl");
        curl.current_dir(pki.path("")).args(["-sko", "/dev/null", "-w", "%{http_version}", "--connect-to"]);
        run(curl.args([format!("::{VIP}:"), format!("https://{name}/")]).args(options.split(' '))).stdout
    };
    let file = |names: &[&str]| {
        let paths: Vec<_> = names.iter().map(|name| pki.path(&format!("{name}.pem"))).collect();
        let strict = json!({
            "default_tls_container_ref": paths[0], "sni_container_refs": paths[1..],
            "client_authentication": "MANDATORY", "client_ca_tls_container_ref": pki.path("ca.crt"),
            "client_crl_container_ref": pki.path("ca.crl"), "tls_versions": ["TLSv1.3"],
        });
        lab.file(&[
            lab.listener(443, "web", strict),
            lab.listener(444, "web", json!({"default_tls_container_ref": pki.path("old.pem")})),
        ])
    };
    agent.apply("lb", &file(&["old"]));
    let method = if haproxy.contains("2.2") { "reload" } else { "live" };

    let steps: [(&[&str], _); 6] = [
        (&["old", "blog"], ["old", "blog", "old", "old"]),
        (&["new", "blog", "wild"], ["new", "blog", "wild", "new"]),
        (&["new", "blog2", "wild"], ["new", "blog2", "wild", "new"]),
        (&["wild", "new"], ["new", "wild", "wild", "wild"]),
        (&["old", "blog", "wild"], ["old", "blog", "wild", "old"]),
        (&["new"], ["new"; 4]),
    ];
    for (step, (names, expected)) in steps.into_iter().enumerate() {
        if step == 3 {
            agent.restart();
        }
        let change = &agent.apply("lb", &file(names))["last_change"];
        assert_eq!(change["method"], method, "{change}");
        let asked = ["shop.example", "blog.example", "a.example", "elsewhere"];
        assert_eq!(
            asked.map(|name| lab.certificate_for(443, &format!("{name} -cert {}", pki.path("alice.pem").display()))),
            expected
        );
        for name in asked.into_iter().chain([VIP]) {
            let clients = ["--cert alice.pem", "--cert bob.pem", "--http2", "--cert alice.pem --tls-max 1.2"];
            assert_eq!(clients.map(|it| protocol(name, it)), ["2", "0", "0", "0"], "{name} under {names:?}");
        }
        assert_eq!(lab.certificate_for(444, "shop.example"), "old");
    }
    let stores = agent.ask_haproxy("lb", "show ssl cert");
    assert_eq!(stores.matches(".pem").count(), 2, "keys that are no longer used stay in memory: {stores}");
    assert_eq!(fs::read_dir(agent.directory("lb").join("tls")).unwrap().count(), 4);
}

#[test]
fn an_operators_templates_neither_shut_out_allowed_clients_nor_let_a_rejected_path_in() {
    isolated(|host| {
        fs::create_dir(format!("{SCRATCH}/templates")).unwrap();
        fs::write(format!("{SCRATCH}/templates/frontend.j2"), "tcp-request connection expect-proxy layer4").unwrap();
        fs::write(format!("{SCRATCH}/templates/global.j2"), "tune.vars.reqres-max-size 256").unwrap();
        let (_members, agent) =
            (members(host), Agent::start(&format!("[haproxy]\ntemplate_dir = {SCRATCH}/templates")));
        let answer = |cidr| {
            agent.apply(
                "lb",
                &file(&[json!({"allowed_cidrs": [cidr], "l7policies": [under("/", json!({"action": "REJECT"}))]})]),
            );
            let mut connection = host.client.connect(&vip(80))?;
            connection.0.get_mut().write_all(format!("PROXY TCP4 203.0.113.5 {VIP} 1234 80\r\n").as_bytes())?;
            connection.get("/", &[])
        };
        assert_eq!(
            ["192.0.2.0/24", "203.0.113.0/24"].map(|cidr| answer(cidr).ok().map(|it| it.status)),
            [Some(403), None]
        );
    });
}
