//! Policies as ACLs and actions. `templates/policies.j2` makes the first match win.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::attachments::Attachments;
use super::batches::{self, Batch};
use super::names::{self, Route, Routes};
use super::quote;
use super::readings::{self, Reading};
use super::rules::{Needs, Tests};
use super::table::{self, Choice, Plain, Table, TableView};
use crate::model::{Action, Listener, Policy};

/// Octavia's limit. A policy's rules go on one line, and haproxy reads 64 words of a line.
pub const MOST_RULES: usize = 50;

#[derive(Serialize)]
pub struct Layer7View<'a> {
    policies: Vec<PolicyView<'a>>,
    table: Option<TableView>,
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
    /// A name and a test each. Tests that share a name are alternatives.
    acls: Vec<String>,
    /// A variable each, and the condition on which it is set.
    flags: Vec<(String, String)>,
    condition: String,
    /// When the policy might match, but a regular expression could not be run to its end.
    doubt: Option<String>,
    action: String,
    pool_number: u64,
    /// Only on the first policy that leads there.
    route: Option<Route<'a>>,
    /// It is broad enough to count as the default pool does.
    is_fallback: bool,
}

impl<'a> Layer7View<'a> {
    /// Without `files` there is no table, and every policy is in a batch.
    pub fn new(listener: &'a Listener, routes: &Routes<'a>, files: Option<&mut Attachments>) -> Self {
        let (mut policies, mut needs, mut redirects_to_own_path) = (Vec::new(), Needs::default(), false);
        let (mut table, port) = (Table::default(), listener.port.get());
        // Readings agree if they lead to the same pool, and so note the same number.
        let mut numbers: BTreeMap<_, _> = listener.default_pool.iter().map(|pool| (pool, 0)).collect();
        let mut routed = BTreeSet::from([0]);
        // As in Octavia, a policy is passed over when it has no enabled rule or its pool is disabled.
        let is_in_force = |policy: &&Policy| {
            let has_route = policy.action.pool().is_none_or(|pool| routes.contains_key(&(&listener.id, pool)));
            policy.admin_state_up && has_route && policy.rules.iter().any(|rule| rule.admin_state_up)
        };
        let mut plain = |policy| files.as_ref().and_then(|_| Plain::new(policy, port, &mut needs));
        for mut batch in batches::gather(listener.policies.iter().filter(is_in_force).map(|it| (it, plain(it)))) {
            let choice = batch.action.pool().and_then(|pool| {
                let number = *numbers.entry(pool).or_insert_with(|| names::pool_number(pool));
                Some(Choice { number, route: *routes.get(&(&listener.id, pool))?, is_fallback: batch.is_broad() })
            });
            if let Some(plain) = batch.plain.take() {
                table.push(plain, choice, policies.len());
                continue;
            }
            let redirect =
                |kind, target, code| format!("redirect {kind} {} code {code}", quote::literal_format(target));
            let pool_number = choice.as_ref().map_or(0, |choice| choice.number);
            let action = match batch.action {
                Action::Reject => "deny".to_owned(),
                Action::RedirectToUrl { url, code } => redirect("location", url, code),
                // The path brings its own slash.
                Action::RedirectPrefix { prefix, code } => match prefix.trim_end_matches('/') {
                    "" => {
                        redirects_to_own_path = true;
                        format!("redirect location /%[var(req.below_root)] code {code}")
                    }
                    prefix => redirect("prefix", prefix, code),
                },
                Action::RedirectToPool(_) => format!("set-var(txn.policy) int({pool_number})"),
            };
            let is_fallback = choice.as_ref().is_some_and(|choice| choice.is_fallback);
            let route = choice.filter(|_| routed.insert(pool_number)).map(|choice| choice.route);
            let conditions = conditions(listener, &batch, policies.len() + 1, &mut needs);
            policies.push(PolicyView { action, pool_number, route, is_fallback, ..conditions });
        }
        let files = files.filter(|_| needs.host || needs.path);
        let https_redirect = listener.https_redirect.map(u16::from);
        needs.host |= https_redirect.is_some();
        let table = files.map(|files| table.view(port, &mut needs, files));
        if table.is_some() {
            policies.iter_mut().zip(1..).for_each(|(policy, number)| policy.yield_to_table(number));
        }
        Layer7View {
            policies,
            table,
            header_aliases: needs.header_aliases(),
            cookie_aliases: needs.cookie_aliases(),
            readings: if needs.path { readings::all(needs.parameters) } else { Vec::new() },
            needs,
            redirects_to_own_path,
            https_redirect,
        }
    }
}

impl PolicyView<'_> {
    /// Has it apply only if no earlier policy in the table matches.
    fn yield_to_table(&mut self, number: usize) {
        let name = format!("policy{number}.is_first");
        self.acls.push(format!("{name} var(req.route),field(1,|) -m int ge {}", table::place_after(number)));
        for condition in self.doubt.iter_mut().chain([&mut self.condition]) {
            *condition += &format!(" {name}");
        }
    }
}

/// All of a batch's view but its action.
fn conditions<'a>(listener: &Listener, batch: &Batch, number: usize, needs: &mut Needs) -> PolicyView<'a> {
    let mut view = PolicyView::default();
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
