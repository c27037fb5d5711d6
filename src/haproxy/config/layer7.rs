//! Policies and rules as ACLs and actions. `templates/policies.j2` makes the first match win.

use serde::Serialize;

use super::names::Routes;
use super::quote;
use crate::model::{Action, Comparison, Listener, Policy, Rule, RuleType};

/// Octavia's limit. A policy's rules go on one line, and haproxy reads 64 words of a line.
pub const MOST_RULES: usize = 50;

#[derive(Serialize)]
pub struct PolicyView<'a> {
    number: usize,
    /// A name and a test each. Tests that share a name are alternatives.
    acls: Vec<String>,
    condition: String,
    action: String,
    backend: Option<&'a str>,
}

pub fn policies<'a>(listener: &'a Listener, routes: &Routes<'a>) -> Vec<PolicyView<'a>> {
    let enabled = listener.policies.iter().filter(|policy| policy.admin_state_up);
    enabled.zip(1..).filter_map(|(policy, number)| view(listener, policy, number, routes)).collect()
}

/// As in Octavia, a policy is passed over when it has no enabled rule or its pool is disabled.
fn view<'a>(listener: &'a Listener, policy: &'a Policy, number: usize, routes: &Routes<'a>) -> Option<PolicyView<'a>> {
    let redirect = |kind, target, code| format!("redirect {kind} {} code {code}", quote::literal_format(target));
    let (action, backend) = match &policy.action {
        Action::Reject => ("deny".to_owned(), None),
        Action::RedirectToUrl { url, code } => (redirect("location", url, code), None),
        Action::RedirectPrefix { prefix, code } => (redirect("prefix", prefix, code), None),
        Action::RedirectToPool(pool) => {
            (format!("set-var(txn.policy) int({number})"), Some(*routes.get(&(&listener.id, pool))?))
        }
    };
    let mut acls = Vec::new();
    let mut terms = Vec::new();
    for (rule, position) in policy.rules.iter().filter(|rule| rule.admin_state_up).zip(1..) {
        let name = format!("policy{number}.rule{position}");
        acls.extend(tests(rule).iter().map(|test| format!("{name} {test}")));
        terms.push(if rule.invert { format!("!{name}") } else { name });
    }
    (!terms.is_empty()).then(|| PolicyView { number, acls, condition: terms.join(" "), action, backend })
}

/// The rule matches when any of these does.
fn tests(rule: &Rule) -> Vec<String> {
    let method = match (rule.comparison, rule.kind) {
        // A file's type is the end of its path.
        (Comparison::EqualTo, RuleType::FileType) | (Comparison::EndsWith, _) => "end",
        (Comparison::EqualTo, _) => "str",
        (Comparison::StartsWith, _) => "beg",
        (Comparison::Contains, _) => "sub",
        (Comparison::Regex, _) => "reg",
    };
    // After `--`, a value that starts with a hyphen is not a flag.
    let compare = |fetch: &str| format!("{fetch} -m {method} -- {}", quote::word(&rule.value));
    let keyed =
        |fetch| compare(&format!("{fetch}({})", quote::fetch_argument(rule.key.as_deref().unwrap_or_default())));
    match rule.kind {
        // Otherwise a client could step around a rule by adding the port to the name.
        RuleType::HostName => vec![compare("req.hdr(host) -i"), compare("'req.hdr(host),regsub(:[0-9]*$,)' -i")],
        RuleType::FileType if matches!(rule.comparison, Comparison::StartsWith | Comparison::Contains) => {
            vec![compare("'path,regsub(^.*/[^/.]*$,),field(-1,.)'")]
        }
        RuleType::Path | RuleType::FileType => vec![compare("path")],
        // The first sees each item of a list, and the second a whole value that has a comma in it.
        RuleType::Header => vec![keyed("req.hdr"), keyed("req.fhdr")],
        RuleType::Cookie => vec![keyed("req.cook")],
        RuleType::SslConnHasCert => vec!["ssl_c_used".to_owned()],
        RuleType::SslVerifyResult => vec![format!("ssl_c_verify -m int eq {}", quote::word(&rule.value))],
        RuleType::SslDnField => vec![keyed("ssl_c_s_dn")],
    }
}
