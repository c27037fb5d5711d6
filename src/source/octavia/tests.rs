//! The fixtures are shared with the provider's tests.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::applied::Applied;
use super::holdings::{Holdings, Order};
use super::sealing::{HostKey, Secrets};
use super::wire::{FORMAT, Heartbeat, Report, Snapshot, Totals};
use super::{APPLIED, translate};
use crate::haproxy::{self, capabilities::Capabilities};
use crate::model::{self, Counters, Draft, Id, Kind, OperatingStatus, Plug, Refusal};

fn id(text: &str) -> Id {
    text.parse().unwrap()
}

fn host_key(byte: u8) -> HostKey {
    HostKey(hpke::Deserializable::from_bytes(&[byte; 32]).unwrap())
}

fn snapshot(edit: impl FnOnce(&mut Value)) -> Snapshot {
    let mut snapshot = serde_json::from_str(include_str!("../../../tests/fixtures/octavia/snapshot.json")).unwrap();
    edit(&mut snapshot);
    serde_json::from_value(snapshot).unwrap()
}

fn draft(snapshot: &Snapshot) -> anyhow::Result<Draft> {
    let open = |sealed| host_key(1).open(sealed, &snapshot.id, snapshot.version).unwrap();
    let secrets = snapshot.sealed.as_ref().map_or_else(Secrets::default, open);
    translate::draft(snapshot, &secrets, &Plug::LinuxBridge { bridge: None }).map(|(draft, _)| draft)
}

fn refused(draft: &Draft) -> Vec<String> {
    draft.refusals.iter().map(|refusal| refusal.object.to_string()).collect()
}

#[test]
fn every_field_of_the_providers_snapshot_reaches_the_model() {
    let draft = draft(&snapshot(|_| {})).unwrap();
    assert_eq!(refused(&draft), ["member stray"]);
    assert_eq!(draft.model.faults(), []);
    let text = serde_json::to_string_pretty(&draft.model).unwrap();
    let shorten = |line: &'_ str| line.split_inclusive("-----BEGIN").next().unwrap().to_owned();
    insta::assert_snapshot!(text.lines().map(shorten).collect::<Vec<_>>().join("\n"));
}

#[test]
fn secrets_open_only_with_this_hosts_key_and_in_their_own_snapshot() {
    let sealed = snapshot(|_| {}).sealed.unwrap();
    let opens = |key, lb, version| host_key(key).open(&sealed, &id(lb), version).is_ok();
    assert!(opens(1, "lb", 42));
    assert!(!opens(2, "lb", 42) && !opens(1, "other", 42) && !opens(1, "lb", 43));
}

#[test]
fn a_missing_certificate_or_bad_text_refuses_only_its_object() {
    let draft = draft(&snapshot(|snapshot| {
        snapshot["sealed"] = Value::Null;
        snapshot["load_balancer"]["listeners"][0]["l7policies"][0]["rules"][0]["value"] = json!("a\nb");
    }))
    .unwrap();
    assert_eq!(refused(&draft), ["listener secure", "l7rule team", "pool web", "member stray"]);
    let served = model::effective(draft, None, |_| Vec::new()).unwrap().model.load_balancer;
    assert_eq!((&*served.listeners[0].id, &*served.pools[0].id), ("plain", "dns"));
}

#[test]
fn a_later_format_or_a_malformed_snapshot_is_refused_with_the_reason() {
    let reason = |edit: fn(&mut Value)| draft(&snapshot(edit)).unwrap_err().to_string();
    assert!(reason(|snapshot| snapshot["format"] = json!(4)).contains("upgrade the host"));
    assert!(reason(|snapshot| snapshot["format"] = json!(2)).contains("upgrade the provider"));
    assert!(reason(|snapshot| snapshot["instance"]["vip_port"]["mac"] = json!("x")).contains("vip_port.mac"));
}

#[test]
fn a_host_refuses_what_the_providers_api_refuses_and_no_more() {
    let table: Value = serde_json::from_str(include_str!("../../../tests/fixtures/octavia/limits.json")).unwrap();
    for case in table["cases"].as_array().unwrap() {
        let object = |kind: &str, children: Value| {
            let parts = [&table["usual"][kind], &case[kind], &children];
            Value::Object(
                parts.into_iter().filter_map(Value::as_object).flatten().map(|(k, v)| (k.clone(), v.clone())).collect(),
            )
        };
        let leaf = |kind| object(kind, Value::Null);
        let draft = draft(&snapshot(|snapshot| {
            let lb = &mut snapshot["load_balancer"];
            let policy = object("l7policy", json!({"rules": [leaf("l7rule")]}));
            lb["listeners"] = json!([object("listener", json!({"l7policies": [policy]}))]);
            lb["pools"] =
                json!([object("pool", json!({"members": [leaf("member")], "healthmonitor": leaf("healthmonitor")}))]);
            lb["flavor"] = leaf("flavor");
        }));
        let unsupported = |lb: &_| haproxy::config::unsupported(lb, &Capabilities::for_version(3, 0));
        let refusals =
            model::effective(draft.unwrap(), None, unsupported).map_or_else(|whole| vec![whole], |it| it.refusals);
        match (refusals.first(), case["refused"].as_str()) {
            (Some(refusal), Some(words)) => assert!(refusal.reason.contains(words), "{case}: {}", refusal.reason),
            (refusal, words) => assert!(refusal.is_none() && words.is_none(), "{case}: {refusal:?}"),
        }
    }
}

/// Makes the load balancer as large as an entry of `sizes` in `limits.json` says.
fn enlarge(snapshot: &mut Value, size: &Value) {
    let count = |name: &str, usual| size[name].as_u64().unwrap_or(usual);
    let many = |name, usual, make: &dyn Fn(u64) -> Value| Value::from_iter((0..count(name, usual)).map(make));
    let address = |cidr: String| json!({"cidr": cidr, "host_routes": []});
    let protocol = size["protocol"].as_str().unwrap_or("HTTP");
    snapshot["instance"]["member_ports"] = many(
        "networks",
        0,
        &|n| json!({"id": format!("port{n}"), "mac": "fa:16:3e:00:00:02", "addresses": [address(format!("10.{n}.0.2/24"))]}),
    );
    let lb = &mut snapshot["load_balancer"];
    lb["vips"] = many("vips", 1, &|n| address(format!("192.0.2.{}/24", n + 1)));
    lb["pools"] =
        many("pools", 1, &|n| json!({"id": format!("p{n}"), "protocol": protocol, "lb_algorithm": "ROUND_ROBIN"}));
    lb["pools"][0]["members"] =
        many("members", 1, &|n| json!({"id": format!("m{n}"), "address": "198.51.100.1", "protocol_port": n + 1}));
    lb["listeners"] = many("listeners", 1, &|n| {
        let timeout = if size["apart"] == true { n + 1 } else { 0 };
        json!({"id": format!("l{n}"), "protocol": protocol, "protocol_port": n + 1, "default_pool_id": "p0",
               "timeout_member_connect": timeout, "timeout_member_data": timeout})
    });
    let first = &mut lb["listeners"][0];
    first["allowed_cidrs"] = many("cidrs", 0, &|n| format!("2001:db8:{n:x}::/48").into());
    first["l7policies"] = many("policies", 0, &|n| {
        let rule = |n| json!({"id": format!("r{n}"), "type": "PATH", "compare_type": "EQUAL_TO", "value": "/"});
        let rules: Value = (n * 50..count("rules", 0).min(n * 50 + 50)).map(rule).collect();
        json!({"id": format!("policy{n}"), "action": "REJECT", "rules": rules})
    });
    for pool in lb["pools"].as_array_mut().unwrap().iter_mut().take(count("certificates", 1) as usize - 1) {
        (pool["tls_enabled"], pool["tls_container_ref"]) = (true.into(), "site".into());
    }
    if count("certificates", 0) > 0 {
        let first = &mut lb["listeners"][0];
        (first["protocol"], first["default_tls_container_ref"]) = ("TERMINATED_HTTPS".into(), "site".into());
    }
}

#[test]
fn a_host_takes_as_much_as_the_providers_api_and_refuses_one_more() {
    let table: Value = serde_json::from_str(include_str!("../../../tests/fixtures/octavia/limits.json")).unwrap();
    let refusals = |size: &Value| {
        let draft = draft(&snapshot(|snapshot| enlarge(snapshot, size))).unwrap();
        let unsupported = |lb: &_| haproxy::config::unsupported(lb, &Capabilities::for_version(3, 4));
        model::effective(draft, None, unsupported).map_or_else(|whole| vec![whole], |it| it.refusals)
    };
    for mut size in table["sizes"].as_array().unwrap().clone() {
        assert_eq!(refusals(&size), [], "{size}");
        let grow = size["grow"].as_str().unwrap().to_owned();
        size[&grow] = (size[&grow].as_u64().unwrap() + 1).into();
        let refused = refusals(&size);
        assert!(refused.len() == 1 && refused[0].reason.contains(size["refused"].as_str().unwrap()), "{refused:?}");
    }
}

#[test]
fn a_secret_is_not_copied_for_any_number_of_objects() {
    let snapshot = snapshot(|it| enlarge(it, &json!({"pools": 100, "certificates": 101})));
    let mut secrets = host_key(1).open(snapshot.sealed.as_ref().unwrap(), &snapshot.id, snapshot.version).unwrap();
    let site = secrets.identities.get_mut("site").unwrap();
    site.push_str(&"\n".repeat((1 << 20) - site.len()));
    let refusals = translate::draft(&snapshot, &secrets, &Plug::LinuxBridge { bridge: None }).unwrap().0.refusals;
    assert_eq!(refusals.len(), 101 - 64);
    assert!(refusals.iter().all(|refusal| refusal.reason.contains("bytes of certificates")));
}

#[test]
fn what_octavias_database_spells_its_own_way_is_understood() {
    let draft = draft(&snapshot(|snapshot| {
        let lb = &mut snapshot["load_balancer"];
        lb["listeners"][0]["default_tls_container_ref"] = json!("");
        lb["listeners"][0]["insert_headers"]["X-Forwarded-Port"] = json!("yes");
        lb["listeners"][0]["insert_headers"]["X-Forwarded-Proto"] = Value::Null;
        let route = |destination, nexthop| json!({"destination": destination, "nexthop": nexthop});
        lb["vips"][0]["host_routes"] = json!([route("::/0", "192.0.2.1"), route("10.0.0.0/8", "192.0.2.10")]);
        lb["listeners"][1]["connection_limit"] = json!(0);
        lb["listeners"][1]["added_by_a_later_release"] = json!({"a": 1});
        lb["pools"][0]["healthmonitor"]["http_version"] = json!(f64::from(1.1_f32));
        lb["pools"][1]["session_persistence"]["cookie_name"] = json!("");
    }));
    let mut expected = self::draft(&snapshot(|_| {})).unwrap();
    expected.model.load_balancer.listeners[0].tls.as_mut().unwrap().sni.clear();
    assert_eq!(draft.map(|draft| (draft.model, draft.refusals)).unwrap(), (expected.model, expected.refusals));
}

#[test]
fn heartbeats_and_reports_are_what_the_provider_reads() {
    let key = &host_key(1).public();
    let heartbeat = Heartbeat {
        host: "a",
        clock: 7,
        key,
        format: FORMAT,
        version: "1.2.3",
        zone: "nova",
        capacity: Some(500),
        is_draining: false,
        is_stopping: true,
        term: 9,
        fault: Some("no carrier"),
    };
    let report = Report {
        mark: "mark".to_owned(),
        is_removed: false,
        operating: [(id("one"), OperatingStatus::NoMonitor)].into(),
        refusals: [(id("stray"), "no port".to_owned())].into(),
        stand_ins: [(id("stray"), "{}".to_owned())].into(),
        leftover_ports: vec![id("on-back")],
        ..stored().report("a", &id("lb"), None)
    };
    let fixture: Value = serde_json::from_str(include_str!("../../../tests/fixtures/octavia/from-host.json")).unwrap();
    assert_eq!(json!({ "heartbeat": heartbeat, "report": report }), fixture);
}

fn stored() -> Applied {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/state/format-1").join(APPLIED);
    crate::store::load(&path).unwrap().unwrap()
}

#[test]
fn what_is_inherited_never_falls_and_a_refused_object_is_remembered_as_it_was_served() {
    let mut applied = stored();
    let mut after = |total_connections| {
        applied.inherit(&Totals::from([(id("secure"), Counters { total_connections, ..Default::default() })]));
        applied.inherited[&id("secure")].total_connections
    };
    assert_eq!([after(0), after(9), after(8)], [7, 9, 9]);

    let fields = |all: &[(&str, &str)]| all.iter().map(|(object, text)| (id(object), (*text).to_owned())).collect();
    let refusals = ["bad", "new"].map(|object| Refusal::new(Kind::Rule.of(&id(object)), "no"));
    applied.accept(fields(&[("good", "1"), ("bad", "1"), ("gone", "1")]), &[]);
    applied.accept(fields(&[("good", "2"), ("bad", "2"), ("new", "2")]), &refusals);
    assert_eq!(applied.accepted, fields(&[("good", "2"), ("bad", "1")]));
}

fn in_contact() -> Holdings {
    let mut holdings = Holdings::default();
    assert!(holdings.renew(holdings.clock.now()));
    holdings
}

#[tokio::test(start_paused = true)]
async fn an_older_order_is_refused_also_after_a_restart_or_a_removal() {
    let (mut holdings, lb) = (in_contact(), id("lb"));
    holdings.all.insert(lb.clone(), stored().into());
    assert!(!holdings.order(&lb, 41, Order::Restore));
    assert!(holdings.order(&lb, 50, Order::Remove { version: 50 }));
    let order = holdings.due(&lb).unwrap();
    assert!(!holdings.keep(&lb, true));
    holdings.finish(&lb, &order, Applied::default());
    holdings.forget_old_removals();
    assert!(!holdings.order(&lb, 49, Order::Restore) && !holdings.is_confirmed(&lb));
}

#[tokio::test(start_paused = true)]
async fn after_a_break_in_contact_nothing_is_plugged_until_the_provider_confirms_it() {
    let (mut holdings, lb) = (in_contact(), id("lb"));
    let before = holdings.clock.now();
    holdings.order(&lb, 1, Order::Restore);
    assert!(holdings.is_confirmed(&lb));

    tokio::time::advance(Duration::from_secs(4)).await;
    assert!(!holdings.renew(before) && !holdings.renew(holdings.clock.now() + 1));
    assert!(holdings.renew(holdings.clock.now()));
    assert!(!holdings.is_confirmed(&lb) && holdings.due(&lb).is_none());

    assert!(holdings.keep(&lb, false));
    assert!(holdings.is_confirmed(&lb) && holdings.due(&lb).is_some());
}

#[tokio::test(start_paused = true)]
async fn yielding_stays_due_without_contact_until_it_is_done_or_the_provider_says_otherwise() {
    let (mut holdings, lb) = (in_contact(), id("lb"));
    holdings.order(&lb, 1, Order::Restore);
    assert!(!holdings.yield_to_successor(&lb));

    tokio::time::advance(Duration::from_secs(4)).await;
    assert!(holdings.yield_to_successor(&lb));
    for _ in 0..2 {
        assert!(matches!(holdings.due(&lb).as_deref(), Some(Order::Yield)));
    }
    assert!(holdings.renew(holdings.clock.now()) && holdings.keep(&lb, true));
    assert!(matches!(holdings.due(&lb).as_deref(), Some(Order::Restore)));
}

#[test]
fn a_slow_pass_is_overtaken_by_another_snapshot_but_not_by_a_repeat() {
    for (digest, trust, is_overtaken) in [("same", None, false), ("other", None, true), ("same", Some("new"), true)] {
        let apply = |digest: &str, trust: Option<&str>| {
            let trust = trust.map(|pem| ("authority".to_owned(), pem.to_owned())).into_iter().collect();
            Order::Apply(Box::new(snapshot(|it| it["digest"] = digest.into())), Secrets { trust, ..Secrets::default() })
        };
        let (mut holdings, lb) = (Holdings::default(), id("lb"));
        holdings.renew(holdings.clock.now());
        holdings.order(&lb, 1, apply("same", None));
        let slow = holdings.due(&lb).unwrap();
        holdings.order(&lb, 2, apply(digest, trust));
        holdings.finish(&lb, &slow, Applied::default());
        assert_eq!(holdings.due(&lb).is_some(), is_overtaken, "{digest} {trust:?}");
    }
}
