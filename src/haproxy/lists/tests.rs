use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::haproxy::config::{Renderer, Site};
use crate::model::example::{self, id};
use crate::model::{Action, Comparison, Label, Policy, Rule, RuleType};

const HOSTS: &[&str] = &["a", "ab", "b"];
const PATHS: &[&str] = &["/", "/a", "/a/", "/a/b", "/b"];

fn policy(action: Action, tests: &[(RuleType, Comparison, &str)]) -> Policy {
    let rule = |&(kind, comparison, value): &(_, _, &str)| {
        let value = value.parse().unwrap();
        Rule { id: id("rule"), admin_state_up: true, kind, comparison, key: None, value, invert: false }
    };
    let rules = tests.iter().map(rule).collect();
    Policy { id: id("policy"), name: Label::default(), admin_state_up: true, action, rules }
}

fn to(target: usize) -> Action {
    Action::RedirectToUrl { url: format!("/{target}").parse().unwrap(), code: 302 }
}

fn table(policies: &[Policy]) -> String {
    let settings = crate::settings::Settings::parse("").unwrap().haproxy;
    let renderer = Renderer::new(&settings, Capabilities::for_version(2, 6)).unwrap();
    let mut lb = example::web();
    lb.listeners[0].policies = policies.into();
    let mut files = renderer.render(&lb, &Site::imaginary("/state".into())).unwrap().files;
    String::from_utf8(files.pop_first().unwrap().1).unwrap()
}

fn policies() -> impl Strategy<Value = Vec<Policy>> {
    let comparison = select(&[Comparison::EqualTo, Comparison::StartsWith][..]);
    let one = (0..4_usize, select(HOSTS), comparison, select(PATHS), select(vec![0..1, 1..2, 0..2]));
    let one = one.prop_map(|(action, host, comparison, path, rules)| {
        let tests = [(RuleType::HostName, Comparison::EqualTo, host), (RuleType::Path, comparison, path)];
        policy(if action == 0 { Action::Reject } else { to(action) }, &tests[rules])
    });
    prop::collection::vec(one, 1..6)
}

/// The action and the target for each request, found as `lookup.j2` does.
fn verdicts(map: &BTreeMap<String, String>) -> Vec<String> {
    let verdict = |host: &str, path: &str| {
        let minded = |subject, text| if map["side"].contains(subject) { text } else { "" };
        let (host, path) = (minded("host", host), minded("path", path));
        let samples = [("", '|'), (host, '|'), ("", '!'), (host, '!')];
        let entries = (0..).zip(samples).filter(|(part, _)| map["side"].contains(&format!("|{part}")));
        let entries = entries.map(|(_, (host, separator))| {
            let sample = format!("{}:{host}{separator}{path}|", &map["side"][..1]);
            map.iter().rfind(|(key, _)| sample.starts_with(*key)).unwrap().1
        });
        let fields: Vec<_> = entries.min().unwrap().split('|').collect();
        format!("{} {}", fields[1], fields[3])
    };
    HOSTS.iter().flat_map(|host| PATHS.iter().map(move |path| verdict(host, path))).collect()
}

#[test]
fn after_each_edit_every_request_has_its_old_or_its_new_verdict() {
    let config = Config { cases: 200, rng_seed: RngSeed::Fixed(16), failure_persistence: None, ..Config::default() };
    let parse = |table: &str| {
        BTreeMap::from_iter(table.lines().flat_map(|it| it.split_once(' ')).map(|(a, b)| (a.to_owned(), b.to_owned())))
    };
    proptest!(config, |(old in policies(), new in policies())| {
        let (old, new) = (table(&old), table(&new));
        let (mut map, last) = (parse(&old), parse(&new));
        let allowed: Vec<[String; 2]> = verdicts(&map).into_iter().zip(verdicts(&last)).map(Into::into).collect();
        for edit in patterns::of_policies(&old, &new).unwrap() {
            match edit {
                Edit::AddEntry(key, entry) => prop_assert!(map.insert(key, entry).is_none()),
                Edit::SetEntry(key, entry) => prop_assert!(map.insert(key, entry).is_some()),
                Edit::DeleteEntry(key) => prop_assert!(map.remove(&key).is_some()),
                other => prop_assert_eq!(other, Edit::AwaitThreads),
            }
            prop_assert!(verdicts(&map).iter().zip(&allowed).all(|(now, allowed)| allowed.contains(now)));
        }
        prop_assert_eq!(map, last);
    });
}

#[test]
fn a_policy_in_front_of_thousands_like_it_is_one_edit() {
    let on_host = |n| policy(to(n), &[(RuleType::HostName, Comparison::EqualTo, &format!("host{n}"))]);
    let all: Vec<_> = (0..2000).map(on_host).collect();
    let edits = patterns::of_policies(&table(&all[1..]), &table(&all)).unwrap();
    assert!(matches!(&edits[..], [Edit::AddEntry(key, _)] if key == "a:host0|"), "{edits:?}");
}

#[test]
fn cidrs_come_before_others_go_and_too_many_take_a_reload() {
    let edits = patterns::of_cidrs("10.0.0.0/8\n::/0\n", "10.0.0.0/9\n::/0\n");
    assert_eq!(edits, Ok(vec![Edit::AddCidr("10.0.0.0/9".into()), Edit::DeleteCidr("10.0.0.0/8".into())]));
    let many: String = (0..10_000).map(|n| format!("2001:db8::{n:x}/128\n")).collect();
    assert_eq!(patterns::of_cidrs(&many, "::/0"), Err("too many allowed_cidrs changed or moved at once".into()));
}

#[test]
fn only_the_file_of_one_list_may_differ_between_two_lines() {
    let bind = "bind :443 ssl crt-list lists/443.certificates.1 ca-file a.ca";
    let open = "acl allowed_cidrs.client src -u 2000100080 0.0.0.0/0 ::/0";
    let tenants = "acl policy1.rule1 var(txn.path) -m sub -- lists/80.cidrs.1 /a";
    let explains = |old, new: &str| Differences::default().explain(old, new);
    assert!(explains(bind, &bind.replace("es.1", "es.2")));
    assert!(explains(open, "acl allowed_cidrs.client src -f lists/80.cidrs.1"));
    assert!(!explains(open, "acl allowed_cidrs.client src -f lists/81.cidrs.1"));
    assert!(!explains(bind, &bind.replace("es.1", "es.2").replace("a.ca", "b.ca")));
    assert!(!explains(tenants, &tenants.replace("cidrs.1", "cidrs.2")));
}

#[test]
fn a_name_has_its_new_certificate_before_it_loses_the_old() {
    let read = |path: &str| Some(if path.contains("large") { "a".repeat(20_000) } else { "secret".to_owned() });
    let edits = certificates::plan("d z\na x\nb y\n", "d z\nb y\nc x\n", &read).unwrap();
    let shown = Vec::from_iter(edits.iter().map(|edit| format!("{edit:?}")));
    let kinds = Vec::from_iter(shown.iter().flat_map(|edit| edit.split('(').next()));
    assert_eq!(kinds, ["NewStore", "FillStore", "CommitStore", "AddLine", "DeleteLine", "DeleteStore"]);
    assert!(!shown.concat().contains("secret"));
    assert!(certificates::plan("d z\n", "large !*\n", &read).unwrap_err().contains("too large"));
}
