//! Policies as ACLs and actions. `templates/policies.j2` makes the first match win.

use std::collections::BTreeMap;

use serde::Serialize;

use super::batches::{self, Batch};
use super::names::{Route, Routes};
use super::quote;
use super::readings::{self, Reading};
use super::rules::{Needs, Tests};
use crate::model::{Action, Listener, Policy};

/// Octavia's limit. A policy's rules go on one line, and haproxy reads 64 words of a line.
pub const MOST_RULES: usize = 50;

#[derive(Serialize)]
pub struct Layer7View<'a> {
    policies: Vec<PolicyView<'a>>,
    needs: Needs,
    header_aliases: Vec<String>,
    cookie_aliases: Vec<String>,
    /// Of the path. Empty if no rule looks at it.
    readings: Vec<Reading>,
    /// A redirect has no host of its own, and must not get one from the path.
    redirects_to_own_path: bool,
    /// The port for requests that no policy matches.
    https_redirect: Option<u16>,
}

/// A batch of policies.
#[derive(Default, Serialize)]
struct PolicyView<'a> {
    number: usize,
    /// A name and a test each. Tests that share a name are alternatives.
    acls: Vec<String>,
    /// A variable each, and the condition on which it is set.
    flags: Vec<(String, String)>,
    condition: String,
    /// When the policy might match, but a regular expression could not be run to its end.
    doubt: Option<String>,
    action: String,
    /// Only on the first policy that leads there.
    route: Option<Route<'a>>,
    /// The number of its pool, if it is broad enough to count as the default pool does.
    fallback: Option<usize>,
}

impl<'a> Layer7View<'a> {
    pub fn new(listener: &'a Listener, routes: &Routes<'a>) -> Self {
        let (mut policies, mut needs, mut redirects_to_own_path) = (Vec::new(), Needs::default(), false);
        // Policies that share a pool note the same number, so that readings agree if they lead to the same pool.
        let mut numbers: BTreeMap<_, _> = listener.default_pool.iter().map(|pool| (pool, 0)).collect();
        let enabled = listener.policies.iter().filter(|policy| policy.admin_state_up);
        // As in Octavia, a policy is passed over when it has no enabled rule or its pool is disabled.
        let has_rules = |policy: &Policy| policy.rules.iter().any(|rule| rule.admin_state_up);
        for batch in batches::gather(enabled.zip(1..).filter(|(policy, _)| has_rules(policy))) {
            let number = batch.number;
            let redirect =
                |kind, target, code| format!("redirect {kind} {} code {code}", quote::literal_format(target));
            let mut fallback = None;
            let (action, route) = match batch.action {
                Action::Reject => ("deny".to_owned(), None),
                Action::RedirectToUrl { url, code } => (redirect("location", url, code), None),
                // The path brings its own slash.
                Action::RedirectPrefix { prefix, code } => match prefix.trim_end_matches('/') {
                    "" => {
                        redirects_to_own_path = true;
                        (format!("redirect location /%[var(req.below_root)] code {code}"), None)
                    }
                    prefix => (redirect("prefix", prefix, code), None),
                },
                Action::RedirectToPool(pool) => {
                    let Some(&route) = routes.get(&(&listener.id, pool)) else { continue };
                    let noted = *numbers.entry(pool).or_insert(number);
                    fallback = batch.is_broad().then_some(noted);
                    (format!("set-var(txn.policy) int({noted})"), (noted == number).then_some(route))
                }
            };
            policies.push(PolicyView { action, route, fallback, ..conditions(listener, &batch, &mut needs) });
        }
        let readings = if needs.path { readings::all(needs.parameters) } else { Vec::new() };
        let (header_aliases, cookie_aliases) = (needs.header_aliases(), needs.cookie_aliases());
        let https_redirect = listener.https_redirect.map(u16::from);
        needs.host |= https_redirect.is_some();
        Layer7View { policies, header_aliases, cookie_aliases, needs, readings, redirects_to_own_path, https_redirect }
    }
}

/// All of a batch's view but its action.
fn conditions<'a>(listener: &Listener, batch: &Batch, needs: &mut Needs) -> PolicyView<'a> {
    let number = batch.number;
    let mut view = PolicyView { number, ..PolicyView::default() };
    let gave_up_name = format!("policy{number}.gave_up");
    let (mut sure, mut unsure, mut doubt) = (Vec::new(), Vec::new(), Vec::new());
    // A start is one more word on the line.
    let has_room = batch.rules().count() <= MOST_RULES / 2;
    for (rules, position) in batch.rules().zip(1..) {
        let name = format!("policy{number}.rule{position}");
        let tests = rules.iter().map(|rule| needs.tests(rule, *batch.action == Action::Reject, listener.port.get()));
        let Tests { matches, starts, gave_up, dissents, is_repeated } = tests.reduce(Tests::or).unwrap_or_default();
        let mut declare =
            |name: &str, tests: &[String]| view.acls.extend(tests.iter().map(|it| format!("{name} {it}")));
        declare(&name, &matches.lines());
        declare(&gave_up_name, &gave_up);
        if rules.len() > 1 {
            // If one pattern matches, it makes no difference what another would have done.
            doubt.push(format!("!{name}"));
        }
        if let Some(starts) = starts.filter(|_| !rules[0].invert && has_room) {
            let start = format!("{name}.start");
            declare(&start, &starts.lines());
            sure.push(start);
        }
        let term = if !rules[0].invert {
            name
        } else if dissents.is_empty() {
            format!("!{name}")
        } else {
            let (dissent, inverse) = (format!("{name}.dissent"), format!("{name}.inverse"));
            declare(&dissent, &dissents);
            declare(&inverse, &[format!("var(req.{name}) -m found")]);
            let counts = is_repeated.map(|condition| condition + " ").unwrap_or_default();
            view.flags.push((format!("req.{name}"), format!("!{name} || {counts}{dissent}")));
            inverse
        };
        if gave_up.is_empty() { &mut sure } else { &mut unsure }.push(term);
    }
    let doubt = [&sure[..], &[gave_up_name], &doubt].concat();
    view.doubt = (!unsure.is_empty()).then(|| doubt.join(" "));
    view.condition = [sure, unsure].concat().join(" ");
    view
}
