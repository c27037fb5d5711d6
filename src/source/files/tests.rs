//! From the bytes of a file to a model or to its problems.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Loader, SCHEMA, check, watch};
use crate::certs::pki::Pki;
use crate::model::{Action, Model};

const MINIMAL: &str = include_str!("../../../examples/minimal.yaml");
const SHOP: &str = include_str!("../../../examples/shop.yaml");
const SECURE: &str = include_str!("../../../examples/tls/secure.yaml");
const PAIR: &str = include_str!("../../../examples/pair.yaml");
const LOADER: Loader = Loader { ovs_use_veth: false, host: "LB2", unsupported: &|_| Vec::new() };

/// The problems come without the directory's name.
fn load_as(name: &str, bytes: impl AsRef<[u8]>) -> Result<Model, String> {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join(name), bytes).unwrap();
    let loaded = LOADER.load(&directory.path().join(name));
    loaded.map_err(|refused| refused.to_string().replace(&format!("{}/", directory.path().display()), ""))
}

fn load(bytes: impl AsRef<[u8]>) -> Result<Model, String> {
    load_as("web.yaml", bytes)
}

#[test]
fn files_as_people_save_them_read_the_same() {
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{SHOP}").encode_utf16().flat_map(unit).collect::<Vec<_>>();
    let variants = [
        format!("\u{feff}{SHOP}").into_bytes(),
        SHOP.replace('\n', "\r\n").into(),
        SHOP.trim_end().into(),
        SHOP.replace("The storefront, its API and its name servers", "").into(),
        format!("---\n{SHOP}...\n").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        SHOP.replace("HTTP", "http").replace("UDP-CONNECT", "Udp-Connect").replace("X-Forw", "x-forw").into(),
        SHOP.replace("vip_address", "VIP_Address").replace("protocol_port", "protocol-port").into(),
        SHOP.replace(": 8000", ": '8000'").replace(": true", ": \"True\"").replace("1450", "1450.0").into(),
        SHOP.replace("weight: 3", "weight: 3, backup: no, monitor_port: null").into(),
    ];
    let expected = load(SHOP).unwrap();
    for (index, variant) in variants.iter().enumerate() {
        assert_eq!(load(variant).as_ref(), Ok(&expected), "variant {index}");
    }
}

#[test]
fn json_anchors_and_another_order_give_the_same_model() {
    let json = r#"{"$schema": "s.json", "vip_address": "192.0.2.10", "description": "\ud83d\ude00",
        "vip_network": {"bridge": "br-lb", "cidr": "192.0.2.0/24", "mtu": null},
        "pools": [{"name": "web", "protocol": "HTTP", "lb_algorithm": "ROUND_ROBIN", "members": [
            {"address": "192.0.2.22", "protocol_port": 8000}, {"address": "192.0.2.21", "protocol_port": "8000"}]}],
        "listeners": [{"protocol": "HTTP", "protocol_port": 80, "default_pool": "web", "connection_limit": -1}]}"#;
    let merged = MINIMAL
        .replace("- {address: 192.0.2.21", "- &first {address: 192.0.2.21")
        .replace("{address: 192.0.2.22, protocol_port: 8000}", "{<<: *first, address: 192.0.2.22}");
    let expected = load(MINIMAL).unwrap();
    assert_eq!(load_as("web.JSON", json).as_ref(), Ok(&expected));
    assert_eq!(load(merged).as_ref(), Ok(&expected));
}

/// Devices, totals and persistence cookies are named after these, so an upgrade must not change them.
#[test]
fn ids_and_the_mac_address_are_stable() {
    let Model { load_balancer: model, instance } = load(MINIMAL).unwrap();
    let ids = [&instance.vip_port.id, &model.listeners[0].id, &model.pools[0].id, &model.pools[0].members[0].id];
    assert_eq!(ids.map(|id| &**id), ["3095aebd535eb07d", "http_80", "web", "web_192.0.2.21_8000"]);
    assert_eq!(instance.vip_port.mac.to_string(), "fa:31:46:58:43:d8");

    let renamed = load(MINIMAL.replace(": web", ": магазин №1")).unwrap().load_balancer;
    assert_eq!(renamed.pools[0].name.as_str(), "магазин №1");
    assert_eq!(renamed.listeners[0].default_pool.as_ref(), Some(&renamed.pools[0].id));
}

#[test]
fn text_that_looks_like_a_number_or_is_unprintable_stays_as_it_was_written() {
    for name in ["1.10", "007", "0x1F", "1e999", "on", "No", "1_000", "99999999999999999999999999"] {
        assert_eq!(load(format!("name: {name}\n{MINIMAL}")).unwrap().load_balancer.name.as_str(), name);
    }
    assert_eq!(load(format!("name: !!int \"5\"\n{MINIMAL}")).unwrap().load_balancer.name.as_str(), "5");
    let name = "a\u{7f}\u{85}\u{2028}\u{feff}\u{ffff}😀 #: /";
    let json = serde_json::json!({"name": name, "vip_address": "192.0.2.10", "listeners": [],
        "vip_network": {"bridge": "br-lb", "cidr": "192.0.2.0/24"}});
    for text in [json.to_string(), format!("{json:#}").replace("  ", "\t").replace(":", "\n:").replace("#\n:", "#:")] {
        assert_eq!(load_as("web.json", text).unwrap().load_balancer.name.as_str(), name);
    }
}

/// A peer works these out for itself, so they must be the same in every release.
#[test]
fn a_host_finds_its_own_instance_and_its_peers() {
    let instance = load(PAIR).unwrap().instance;
    let addresses: Vec<_> = instance.ports().flat_map(|port| &port.addresses).map(|own| own.cidr.to_string()).collect();
    assert_eq!(addresses, ["192.0.2.15/24", "198.51.100.15/24"]);
    let [peer] = &instance.peers[..] else { panic!("{instance:?}") };
    let own = format!("{} {} {:?} {}", peer.host, peer.address, peer.second_address, instance.vip_port.mac);
    assert_eq!(own, "lb1 192.0.2.14 Some(fe80::f876:c0ff:fe00:20e) fa:76:c0:00:02:0f");
    let lines: Vec<_> = PAIR.lines().filter(|line| line.contains("{host:")).collect();
    let reordered = PAIR.replace(&lines.join("\n"), &[lines[1], lines[0]].join("\n"));
    assert_eq!(load(reordered).unwrap().instance, instance);
}

#[test]
fn instances_that_could_not_work_are_refused_on_every_host() {
    let many: String = (20..28).map(|n| format!("\n  - {{host: h{n}, address: 192.0.2.{n}}}")).collect();
    for (from, to, expected) in [
        ("host: lb1", "host: LB2", "instances[1].host: another instance is on this host"),
        ("host: lb1", "host: 'lb 1'", "instances[0].host: \"lb 1\" is not a host name"),
        ("192.0.2.14", "192.0.2.13", "instances[0].address: 192.0.2.13 is already a VIP"),
        ("192.0.2.14", "192.0.2.15", "instances[1].address: 192.0.2.15 is already"),
        ("192.0.2.0/24}", "192.0.2.0/24, gateway_ip: 192.0.2.14}", "instances[0].address: 192.0.2.14 is already"),
        ("192.0.2.14", "192.0.3.14", "instances[0].address: 192.0.3.14 is not in 192.0.2.0/24"),
        ("[198.51.100.14]", "[]", "instances[0]: it has no address on the member network 198.51.100.0/24"),
        ("100.14]", "100.14, 192.0.2.16]", "additional_addresses[1]: 192.0.2.16 is in no subnet"),
        ("100.14]", "100.14, '2001:db8::14']", "instances[1]: its addresses are in other subnets"),
        ("100.0/24}", "100.0/24, address: 198.51.100.9}", "member_networks[0].address: instances cannot share it"),
        ("2.0/24}", "2.0/24, mac_address: '02:00:00:00:00:01'}", "vip_network.mac_address: instances cannot"),
        ("198.51.100.32", "'2001:db8::32'", "instances: no own address reaches the member 2001:db8::32"),
        ("instances:", &format!("instances:{many}"), "instances: there may be at most 8"),
    ] {
        let refusal = load(PAIR.replace(from, to)).unwrap_err();
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn a_position_is_a_place_among_the_policies() {
    let rules = "rules: [{type: PATH, compare_type: EQUAL_TO, value: /}]";
    let policy = |(name, position)| {
        format!("{{action: REDIRECT_TO_URL, redirect_url: '/{name}', position: {position}, {rules}}}")
    };
    let policies = [("a", "99"), ("b", "null"), ("c", "null"), ("d", "2"), ("e", "1")].map(policy).join(", ");
    let model = load(MINIMAL.replace("default_pool: web", &format!("l7policies: [{policies}]"))).unwrap();
    let urls = model.load_balancer.listeners[0].policies.iter().map(|policy| match &policy.action {
        Action::RedirectToUrl { url, code: 302 } => url.to_string(),
        other => panic!("{other:?}"),
    });
    assert_eq!(urls.collect::<String>(), "/e/d/b/c/a");
}

#[test]
fn each_fault_has_its_place_cause_and_remedy() {
    let member = "{address: 192.0.2.22, protocol_port: 8000}";
    let (listener, pool) = ("default_pool: web", "lb_algorithm: ROUND_ROBIN");
    let cases = [
        ("lb_algorithm", "lb_algoritm"),
        ("protocol_port: 80\n", "port: 80\n"),
        ("    protocol_port: 80\n", ""),
        ("protocol_port: 80\n", "protocol_port: 80\n    protocol_port: 81\n"),
        ("protocol_port: 80\n", "protocol_port: 70000\n"),
        ("protocol_port: 80\n", "protocol_port: [80\n"),
        ("  - protocol: HTTP", "  - protocol: SCTP"),
        ("vip_address: 192.0.2.10", "vip_address: 198.51.100.10"),
        ("vip_address: 192.0.2.10", "vip_address: \"\\e[2J\""),
        ("bridge: br-lb", "bridge: br-lb\n  vlan: 5"),
        ("listeners:", "tuning: {threads: 0}\nlisteners:"),
        ("listeners:", "---\nlisteners:"),
        (listener, "default_pool: wbe"),
        (listener, "default_pool:"),
        (listener, "default_pool: {name: web, protocol: HTTP, lb_algorithm: ROUND_ROBIN}"),
        (listener, "default_pool: [web, api]"),
        (listener, "name: {shop}"),
        (listener, "name: {en: shop}"),
        (listener, "l7policies: [{action: REJECT}]"),
        (listener, "l7policies: [{action: REJECT, rules: [{type: [PATH], compare_type: REGEX, value: [a-z]}]}]"),
        (listener, "l7policies: [{action: REJECT, rules: [{type: PATH, compare_type: EQUAL_TO, value: [/a, /b]}]}]"),
        (
            listener,
            "l7policies: [{action: REDIRECT_PREFIX, redirect_prefix: 'https://', rules: [{type: PATH, compare_type: REGEX, value: x}]}]",
        ),
        (member, "{address: 192.0.2.10, protocol_port: 80}"),
        (listener, "default_pool: !include pool"),
        (listener, "allowed_cidrs: 10.0.0.0/8"),
        (listener, "tls_versions: [TLSv1.3]"),
        (
            listener,
            "l7policies: [{action: REJECT, redirect_url: /x, rules: [{type: HEADER, compare_type: REGEX, value: x}]}]",
        ),
        ("HTTP\n    protocol_port: 80", "TERMINATED_HTTPS\n    protocol_port: 80"),
        (
            "HTTP\n    protocol_port: 80",
            "TERMINATED_HTTPS\n    protocol_port: 80\n    default_tls_container_ref: no.pem",
        ),
        (
            "HTTP\n    protocol_port: 80",
            "TERMINATED_HTTPS\n    protocol_port: 80\n    default_tls_container_ref: web.yaml",
        ),
        (pool, "lb_algorithm: SOURCE_IP\n    session_persistence: {type: APP_COOKIE, cookie_name: a b}"),
        (
            pool,
            "lb_algorithm: SOURCE_IP\n    healthmonitor: {type: TCP, delay: 1, timeout: 1, max_retries: 0, url_path: /}",
        ),
        (member, "{address: 192.0.2.21, protocol_port: 8000}"),
        (member, "{address: 192.0.2.22, protocol_port: 8000, weight: 300}"),
        (member, "{address: www, protocol_port: http, wieght: 2, backup: maybe}"),
    ];
    let report = cases.map(|(old, new)| format!("{new:?}\n{}\n", load(MINIMAL.replacen(old, new, 1)).unwrap_err()));
    insta::assert_snapshot!(report.join("\n"));
}

#[test]
fn a_body_of_octavias_api_is_told_what_a_file_has_instead() {
    let body = r#"{"loadbalancer": {
        "name": "shop", "project_id": "e3cd678b", "provider": "amphora", "flavor_id": "a7ae5d5a",
        "vip_subnet_id": "d4af86e1", "vip_address": "192.0.2.10", "colour": "red",
        "listeners": [
            {"protocol": "HTTP", "protocol_port": 80, "default_pool": {"name": "web", "protocol": "HTTP",
                "lb_algorithm": "ROUND_ROBIN", "members": [{"address": "192.0.2.21", "protocol_port": 80}]}},
            {"protocol": "HTTP", "protocol_port": 81, "default_pool_id": "c8cec227", "l7policies": [
                {"action": "REDIRECT_TO_POOL", "redirect_pool": {"name": "api"}}]}],
        "pools": [{"name": "api", "protocol": "HTTP", "lb_algorithm": "ROUND_ROBIN", "listener_id": "023f2e34",
            "members": [{"id": "7d19ad6c", "address": "192.0.2.22", "protocol_port": 80, "subnet_id": "bbb35f84"}]}]}}"#;
    insta::assert_snapshot!(load_as("web.json", body).unwrap_err());
}

#[test]
fn one_run_names_every_missing_field() {
    let file = "
zone: a
member_networks: [{}]
listeners:
  - {protocol: TERMINATED_HTTPS, client_authentication: MANDATORY, name: a, name: b}
  - protocol: HTTP
    l7policies: [{action: REDIRECT_TO_URL}, {action: REDIRECT_TO_POOL, redirect_pol: a, rules: [{type: HEADER}]}]
pools:
  - {session_persistence: {type: APP_COOKIE}, healthmonitor: {}, members: [{}, {}]}
";
    insta::assert_snapshot!(load(file).unwrap_err());
    let endless = load(format!("{MINIMAL}{}", "      - {}\n".repeat(1000))).unwrap_err();
    assert!(endless.lines().count() == 101 && endless.contains("only the first 100 faults"), "{endless}");
}

#[test]
fn a_duration_has_units_or_is_in_those_of_its_field() {
    let file = |timeout: &str, delay: &str| {
        let monitor = format!("    healthmonitor: {{type: TCP, delay: {delay}, timeout: 1, max_retries: 1}}\n");
        load(MINIMAL.replace("default_pool: web", &format!("timeout_client_data: {timeout}")) + &monitor)
    };
    let expected = file("5400000", "90").unwrap();
    for (timeout, delay) in [("1h30m", "90s"), ("1.5h", "1m 30s"), ("'90 min'", "90000ms")] {
        assert_eq!(file(timeout, delay).as_ref(), Ok(&expected), "{timeout} {delay}");
    }
    for (timeout, delay, expected) in [
        ("1s", "500ms", "delay: found \"500ms\"; write a duration that comes to whole seconds"),
        ("1y", "1", "write a whole number of milliseconds, or a duration such as"),
        ("-1s", "1", "found \"-1s\""),
        ("25d", "1", "about 24 days"),
        ("5000d", "1", "5000d is too large"),
    ] {
        let refusal = file(timeout, delay).unwrap_err();
        assert!(refusal.contains(expected), "{refusal}");
    }
    let delay = &SCHEMA.as_value()["$defs"]["Monitor"]["properties"]["delay"];
    assert_eq!(delay["type"], serde_json::json!(["integer", "string"]));
}

#[test]
fn a_redirect_or_a_closing_that_could_not_work_is_refused_by_name() {
    let (listener, pool) = ("default_pool: web", "lb_algorithm: ROUND_ROBIN");
    let https = |ports: &[u16]| -> String {
        let others = ports.iter().map(|port| format!("\n  - {{protocol: HTTPS, protocol_port: {port}}}"));
        others.fold("redirect_to_https: true".to_owned(), |all, one| all + &one)
    };
    for (ports, expected) in [(&[][..], 443), (&[8443], 8443), (&[8443, 443], 443)] {
        let model = load(MINIMAL.replace(listener, &https(ports))).unwrap();
        assert_eq!(model.load_balancer.listeners[0].https_redirect.map(u16::from), Some(expected));
    }
    let beside = |old: &str, more: &str| MINIMAL.replace(old, &format!("{old}\n    {more}"));
    let redirect = |more: &str| MINIMAL.replace(listener, &format!("redirect_to_https: true\n    {more}"));
    let sticky = "close_on_failback: true\n    session_persistence: {type: SOURCE_IP}";
    for (file, expected) in [
        (beside(listener, "redirect_to_https: true"), "default_pool: would get no request"),
        (beside(listener, "redirect_https_port: 443"), "redirect_https_port: has no effect"),
        (MINIMAL.replace(listener, &https(&[8443, 9443])), "add redirect_https_port"),
        (redirect("redirect_https_port: 80"), "speaks plain HTTP"),
        (redirect("insert_headers: {X-Forwarded-For: true}"), "insert_headers: has no effect"),
        (redirect("").replacen("protocol: HTTP", "protocol: TCP", 1), "redirect_to_https: only an HTTP listener"),
        (beside(pool, "close_on_failure: true"), "close_on_failure: has no effect without healthmonitor"),
        (beside(pool, "close_on_failure: false").replace("HTTP", "UDP"), "close_on_failure: UDP flows"),
        (beside(pool, "close_on_failback: true"), "close_on_failback: has no effect without a member with backup"),
        (beside(pool, sticky).replace("8000}", "8000, backup: true}"), "close_on_failback: session_persistence"),
    ] {
        let refusal = load(file).unwrap_err();
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn json_faults_have_their_line_and_column() {
    let refusal = |text: &str| load_as("web.json", text).unwrap_err();
    assert!(refusal("{\"name\": \"é\",\n \"pools\": [7]}").contains("web.json:2:12: pools[0]: found \"7\""));
    assert!(refusal("{\"name\": 1,\n  \"name\": 2}").contains("\nweb.json:2:3: \"name\" is given twice"));
    assert!(refusal("{\n\"name\": \"a\",\n\"pools\": [").starts_with("web.json:3:10: invalid JSON: EOF"));
}

#[test]
fn what_is_empty_cut_short_or_past_a_limit_is_refused() {
    let laughs: String = (1..30).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    let long_alias = format!("a: &a {}\nb: [{}]", "x".repeat(10_000), "*a,".repeat(1000));
    let indented: String = (0..40).map(|depth| format!("{}a:\n", " ".repeat(depth))).collect();
    let cases: [(&str, Vec<u8>, &str); 13] = [
        ("web.yaml", MINIMAL.replace("bridge: ", "bridge:\u{a0}").into(), "line 4 has a no-break space"),
        ("web.yaml", "".into(), "the file is empty"),
        ("web.yaml", "---\n# nothing\n".into(), "the file is empty"),
        ("web.json", "\u{feff} \n".into(), "the file is empty"),
        ("web.yaml", MINIMAL.split_inclusive("members:").next().unwrap().into(), "members: the value is missing"),
        ("web.yaml", format!("{MINIMAL}\0\0\0").into(), "NUL byte"),
        ("web.yaml", b"name: caf\xe9".into(), "web.yaml:1:10: the file is not UTF-8"),
        ("web.yaml", vec![b' '; 5 << 20], "larger than 4 MiB"),
        ("web.yaml", format!("a0: &a0 x\n{laughs}").into(), "with aliases expanded"),
        ("web.yaml", long_alias.into(), "with aliases expanded"),
        ("web.yaml", "a: &a [*a]".into(), "inside the value that it names"),
        ("web.yaml", indented.into(), "nested more than 32 deep"),
        ("web.json", ("[".repeat(10_000) + &"]".repeat(10_000)).into(), "nested more than 32 deep"),
    ];
    for (name, bytes, expected) in cases {
        let refusal = load_as(name, bytes).unwrap_err();
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn having_none_must_be_asked_for() {
    let upto = |end: &str| MINIMAL.split_once(end).unwrap().0;
    for (start, field, none) in [
        (upto("listeners:"), "listeners", "listeners: []"),
        (upto("    members:"), "    members", "members: []"),
        (upto("    default_pool:"), "    default_pool", "default_pool: null"),
    ] {
        assert!(load(start).unwrap_err().contains(&format!("write {none} for none")), "{field}");
        assert!(load(format!("{start}{field}:\n")).unwrap_err().contains("the value is missing"), "{field}");
        load(format!("{start}{}{none}\n", field.trim_end_matches(|c| c != ' '))).unwrap();
    }
    for nothing in ["", "null", "~"] {
        assert!(load(format!("{}listeners: {nothing}\n", upto("listeners:"))).unwrap_err().contains("listeners: []"));
    }
    for whole in ["{protocol: TCP, protocol_port: 80}", "protocol: PROMETHEUS\n    protocol_port: 80"] {
        load(format!("{}listeners:\n  - {whole}\n", upto("listeners:"))).unwrap();
    }
}

#[test]
fn a_last_field_with_no_value_is_not_taken_for_one_that_is_left_out() {
    let start = MINIMAL.split_once("    default_pool:").unwrap().0;
    let of_listener = ["allowed_cidrs:", "allowed_cidrs:\n      -", "l7policies:", "client_authentication:"];
    let of_pool = ["healthmonitor:", "session_persistence:", "tls_enabled:", "admin_state_up:"];
    let files = of_listener.map(|field| format!("{start}    default_pool: null\n    {field}"));
    for file in files.into_iter().chain(of_pool.map(|field| format!("{MINIMAL}    {field}"))) {
        let place = format!("web.yaml:{}:", file.lines().count());
        assert!(load(&file).unwrap_err().starts_with(&place), "{file}");
    }
}

/// What is left is then a whole file with fewer members or listeners, which somebody could have meant.
#[test]
fn an_example_that_is_cut_after_a_line_is_refused_unless_an_item_of_a_list_ends_there() {
    let pki = Pki::new();
    pki.issue("site");
    let names = [("shop.crt", "site.crt"), ("shop.key", "site.key"), ("admin.p12", "site.pem"), ("ca.crt", "site.crt")];
    let secure = names.iter().fold(SECURE.to_owned(), |text, (name, own)| {
        text.replace(&format!("certs/{name}"), pki.path(own).to_str().unwrap())
    });
    let accepted_cuts = |text: &str| -> Vec<String> {
        let whole = load(text).unwrap();
        let cuts = text.match_indices('\n').map(|(end, _)| &text[..=end]);
        let accepted = cuts.filter(|cut| load(cut).is_ok_and(|model| model != whole));
        accepted.map(|cut| cut.lines().last().unwrap().trim().to_owned()).collect()
    };
    assert_eq!(accepted_cuts(MINIMAL), ["- {address: 192.0.2.21, protocol_port: 8000}"]);
    assert_eq!(accepted_cuts(SHOP), [""; 0]);
    assert_eq!(accepted_cuts(&secure), ["- {type: PATH, compare_type: STARTS_WITH, value: /}"]);
}

#[test]
fn the_files_of_a_directory_are_checked_against_each_other() {
    let directory = tempfile::tempdir().unwrap();
    for name in ["a.yaml", "b.yml", "c.json", "c.yaml", "d e.yaml", ".f.yaml", "g.yaml~", "#h.yaml#", "README"] {
        fs::write(directory.path().join(name), MINIMAL).unwrap();
    }
    fs::create_dir(directory.path().join("subdirectory.yaml")).unwrap();
    nix::unistd::mkfifo(&directory.path().join("pipe.yaml"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let verdicts = check(&LOADER, directory.path());
    let expected = [
        "accepted a",
        "b.yml: 192.0.2.10 on br-lb belongs to the load balancer a",
        "c.yaml has the same id",
        "d e.yaml: the file's name is its id",
        "pipe.yaml: cannot read the file: it is not a regular file",
    ];
    assert_eq!((verdicts.len(), verdicts.iter().flatten().count()), (expected.len(), 1), "{verdicts:?}");
    for (verdict, expected) in verdicts.into_iter().zip(expected) {
        let said =
            verdict.map_or_else(|refused| refused.to_string(), |model| format!("accepted {}", model.load_balancer.id));
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn a_trail_has_each_link_and_ends_at_the_file_or_at_what_is_missing() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().canonicalize().unwrap();
    fs::create_dir_all(root.join("live")).unwrap();
    fs::create_dir_all(root.join("v1")).unwrap();
    for (link, target) in [("live/web.yaml", "../data/web.yaml"), ("data", "v1"), ("loop", "loop")] {
        std::os::unix::fs::symlink(target, root.join(link)).unwrap();
    }
    let trail = |path: &str| -> Vec<_> {
        let entries = watch::trail(&root.join(path)).into_iter().map(|(directory, name)| directory.join(name));
        entries.map(|path| path.strip_prefix(&root).unwrap().to_owned()).collect()
    };
    assert_eq!(trail("live/web.yaml"), ["live/web.yaml", "data", "v1/web.yaml"].map(Path::new));
    assert_eq!(trail("live/certs/a.pem"), [Path::new("live/certs")]);
    assert_eq!(trail("loop").len(), 40);
}

#[test]
fn the_schema_has_the_fields_and_words_that_the_parser_takes() {
    let schema = SCHEMA.as_value();
    assert_eq!(schema["required"], serde_json::json!(["vip_address", "vip_network", "listeners"]));
    assert_eq!(schema["$defs"]["Pool"]["required"], serde_json::json!(["name", "protocol", "lb_algorithm", "members"]));
    let listener = &schema["$defs"]["Listener"];
    assert_eq!(listener["additionalProperties"], false);
    assert_eq!(listener["properties"]["protocol"]["enum"][3], "TERMINATED_HTTPS");
    assert_eq!(listener["properties"]["insert_headers"]["properties"]["X-Forwarded-For"]["type"], "boolean");
    assert!(listener["properties"]["tags"].is_object());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_is_accepted_or_explained_on_printable_lines(
        start in 0..SHOP.len(),
        length in 0..200_usize,
        insert in "[-:&*!<>|{}\\[\\],'\"\\n\\r\\t\\x1b a0é]{0,4}",
    ) {
        let damaged = format!("{}{insert}{}", &SHOP[..start], &SHOP[SHOP.len().min(start + length)..]);
        if let Err(refusal) = load(damaged) {
            prop_assert!(refusal.starts_with("web.yaml"), "{refusal}");
            prop_assert!(refusal.lines().all(|line| line.starts_with("web.yaml") && !line.contains(char::is_control)));
        }
    }
}
