//! Tenant text is one word of the configuration, whatever it holds.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::*;

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "'", "\"", "\\", " ", "#", "$", "${PATH}", "%", "%[src]", "%{+Q}", "-", "--", "-f", "-i", "\\n", "\\x00", "\\'", "{", "}",
    "(", ")", "[", "]", ",", ";", "!", "|", "||", "if", "unless", "or", "code", "hdr", "{{ x }}", "{%", "é", "店", "a", "*", "`",
];

#[derive(Clone, Debug)]
struct Texts {
    line: String,
    token: String,
}

impl Texts {
    /// With only the characters left that decide which tests a rule needs.
    fn tamed(&self) -> Texts {
        let tame = |c: char| if "%;é店".contains(c) || c.is_ascii_uppercase() { c } else { 'z' };
        let token = self.token.bytes().map(|byte| if b"-_".contains(&byte) { "-".into() } else { hex::encode([byte]) });
        Texts { line: self.line.chars().map(tame).collect(), token: token.collect() }
    }
}

fn texts() -> impl Strategy<Value = Texts> {
    let line = prop::collection::vec(select(PIECES), 1..6).prop_map(|pieces| pieces.concat());
    (line, "[-a!#$%&'*+.^_`|~]{1,6}").prop_map(|(line, token)| Texts { line, token })
}

type Case = (Texts, RuleType, Comparison, u8);

fn cases() -> impl Strategy<Value = Vec<Case>> {
    use RuleType::*;
    let kinds = select(&[HostName, Path, FileType, Header, Cookie, SslDnField][..]);
    prop::collection::vec((texts(), kinds, select(Comparison::ALL), 0..4_u8), 20)
}

/// A policy and a pool for each case, with its text in every field that takes any.
fn model(cases: &[Case]) -> LoadBalancer {
    let mut lb = example::web();
    for ((Texts { line, token }, kind, comparison, action), number) in cases.iter().zip(3..) {
        let name = format!("pool{number}");
        lb.name = Label::new(&format!("{line}\nlisten gained"));
        lb.pools.push(Pool {
            name: lb.name.clone(),
            persistence: Some(Persistence::AppCookie(token.parse().unwrap())),
            monitor: monitor(Check::Http(http_check(&format!("/{line}")))),
            ..pool(&name, PoolProtocol::Http, number)
        });
        let action = match action {
            0 => Action::Reject,
            1 => Action::RedirectToPool(id(&name)),
            2 => Action::RedirectToUrl { url: line.parse().unwrap(), code: 302 },
            _ => Action::RedirectPrefix { prefix: format!("/a{line}").parse().unwrap(), code: 301 },
        };
        let escaped = |c: char| if c.is_ascii_punctuation() { format!("\\{c}") } else { c.into() };
        let mut value =
            if *comparison == Comparison::Regex { line.chars().map(escaped).collect() } else { line.clone() };
        if *kind == RuleType::HostName && !matches!(comparison, Comparison::EqualTo | Comparison::EndsWith) {
            value = value.replace(['é', '店'], "z");
        }
        let key = matches!(kind, RuleType::Header | RuleType::Cookie | RuleType::SslDnField).then_some(token.as_str());
        lb.listeners[0].policies.push(policy(action, vec![rule(*kind, key, *comparison, &value)]));
    }
    lb
}

/// Splits a line as haproxy does, for the syntax that we write.
fn words(line: &str) -> Vec<String> {
    let (mut words, mut word, mut quoted) = (Vec::new(), None::<String>, false);
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            '\'' => quoted = !quoted,
            '\\' if !quoted => word.get_or_insert_default().extend(characters.next()),
            '"' if !quoted => panic!("haproxy expands variables after a double quote: {line}"),
            '#' if !quoted => break,
            ' ' if !quoted => words.extend(word.take()),
            other => word.get_or_insert_default().push(other),
        }
    }
    assert!(!quoted, "{line}");
    words.extend(word);
    words
}

/// Each line's directive and its number of words.
fn outline(config: &str) -> Vec<(Option<String>, usize)> {
    config.lines().map(words).map(|words| (words.first().cloned(), words.len())).collect()
}

#[test]
fn hostile_text_gains_no_directive_and_haproxy_accepts_it() {
    let haproxies = haproxies().map(|haproxy| (renderer_for(&haproxy), haproxy));
    let config = Config {
        cases: 12,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        max_shrink_iters: 64,
        ..Config::default()
    };
    proptest!(config, |(cases in cases())| {
        let tame = |(texts, kind, comparison, action): &Case| (texts.tamed(), *kind, *comparison, *action);
        let lb = model(&cases);
        // Whether a policy is plain enough for the table depends on its text.
        let render = |lb: &LoadBalancer| render_at(lb, &Site { has_lists: false, ..site() }).config;
        let rendered = render(&lb);
        for table in render_at(&lb, &site()).files.into_values() {
            for line in String::from_utf8(table).unwrap().lines().skip(1) {
                let words: Vec<_> = line.split(' ').collect();
                prop_assert!(words.len() == 2 && words[1].split('|').count() == 7, "{line}");
                prop_assert!(line.starts_with("a:") && !line.contains([';', '\\', '<']), "{line}");
            }
        }
        prop_assert_eq!(outline(&rendered), outline(&render(&model(&cases.iter().map(tame).collect::<Vec<_>>()))));

        let values = |line| words(line).into_iter().skip_while(|word| word != "--").skip(1);
        let all_values: Vec<String> = rendered.lines().flat_map(values).collect();
        for policy in &lb.listeners[0].policies {
            let Rule { kind, comparison, value, .. } = &policy.rules[0];
            let is_name = *kind == RuleType::HostName && *comparison != Comparison::Regex;
            let value = if is_name { spelling::host_text(value, *comparison, 80) } else { value.to_string() };
            prop_assert!(all_values.contains(&value), "{value}");
        }
        for (renderer, haproxy) in &haproxies {
            prop_assert_eq!(unsupported(&lb, &renderer.capabilities), []);
            prop_assert_eq!(renderer.try_on(haproxy, &lb).map_err(|error| error.to_string()), Ok(String::new()));
        }
    });
}
