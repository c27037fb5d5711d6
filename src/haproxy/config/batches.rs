//! Gathers policies that one haproxy rule can test. haproxy runs every rule for every request, whereas one more value
//! in an ACL costs next to nothing.

use super::rules::VALUES_PER_LINE;
use super::table::Plain;
use super::{regex, spelling};
use crate::model::{Action, Comparison, Policy, Rule, RuleType};

/// So many values fit on one line, and a request runs only the patterns of those batches whose starts it has.
const MOST_POLICIES: usize = VALUES_PER_LINE;

/// Policies with one action, which differ only in the value of one rule.
pub struct Batch<'a> {
    pub action: &'a Action,
    /// The one policy of such a batch is looked up in the table, and has no rule of its own.
    pub plain: Option<Plain>,
    members: Vec<Member<'a>>,
    /// Where the rule that differs is, once that is known.
    varying: Option<usize>,
}

struct Member<'a> {
    rules: Vec<&'a Rule>,
    /// In lower case, how every path starts that it matches.
    start: String,
    /// The only host that it matches.
    host: Option<String>,
}

/// A policy moves ahead only of those that act alike or match other requests, so the first match still wins.
pub fn gather<'a>(policies: impl Iterator<Item = (&'a Policy, Option<Plain>)>) -> Vec<Batch<'a>> {
    let mut batches: Vec<Batch> = Vec::new();
    for (policy, plain) in policies {
        let (member, action) = (Member::new(policy), &policy.action);
        let may_pass = |batch: &Batch| batch.action == action || batch.members.iter().all(|it| it.excludes(&member));
        let mut within_reach = batches.iter_mut().rev().take_while(|batch| plain.is_none() && may_pass(batch));
        match within_reach.find_map(|batch| Some((batch.room_for(action, &member)?, batch))) {
            Some((varying, batch)) => {
                batch.varying = Some(varying);
                batch.members.push(member);
            }
            None => batches.push(Batch { action, plain, members: vec![member], varying: None }),
        }
    }
    batches
}

impl<'a> Batch<'a> {
    /// Matches when one rule of each list does. Only rules that are not inverted share a list.
    pub fn rules(&self) -> impl Iterator<Item = Vec<&'a Rule>> {
        (0..self.members[0].rules.len()).map(|place| {
            let members = if self.varying == Some(place) { &self.members[..] } else { &self.members[..1] };
            members.iter().map(|member| member.rules[place]).collect()
        })
    }

    /// The place of the rule in which a policy that may join differs.
    fn room_for(&self, action: &Action, member: &Member) -> Option<usize> {
        let own = &self.members[0].rules;
        let is_full = self.plain.is_some() || self.members.len() == MOST_POLICIES;
        if is_full || self.action != action || own.len() != member.rules.len() {
            return None;
        }
        let pairs = || own.iter().zip(&member.rules);
        let varying = self.varying.or_else(|| pairs().position(|(a, b)| a.value != b.value))?;
        let fits = pairs().enumerate().all(|(place, (a, b))| {
            (a.kind, a.comparison, &a.key, a.invert) == (b.kind, b.comparison, &b.key, b.invert)
                && match place == varying {
                    true => !a.invert && ignores_the_end(a) == ignores_the_end(b),
                    // A batch can tell of only one rule whether the matcher's giving up matters.
                    false => a.value == b.value && !(a.comparison == Comparison::Regex && regex::may_give_up(&a.value)),
                }
        });
        fits.then_some(varying)
    }

    /// Whether it takes every path with a certain start, as the default pool takes those with any.
    pub fn is_broad(&self) -> bool {
        self.members[0].rules.iter().all(|rule| ignores_the_end(rule))
    }
}

impl<'a> Member<'a> {
    fn new(policy: &'a Policy) -> Self {
        let rules: Vec<_> = policy.rules.iter().filter(|rule| rule.admin_state_up).collect();
        // A value with an escape or a port may be compared with another spelling of the request.
        let plain = || rules.iter().filter(|rule| !rule.invert && !rule.value.contains('%'));
        let start = plain().filter(|rule| rule.kind == RuleType::Path).find_map(|rule| match rule.comparison {
            Comparison::EqualTo | Comparison::StartsWith => {
                Some(rule.value.chars().take_while(char::is_ascii).collect())
            }
            Comparison::Regex => rule.value.starts_with('^').then(|| regex::start(&rule.value)),
            Comparison::EndsWith | Comparison::Contains => None,
        });
        let host = plain()
            .find(|rule| rule.is_on_host() && rule.comparison == Comparison::EqualTo && !rule.value.contains(':'))
            .map(|rule| spelling::host_text(&rule.value, rule.comparison, 0).to_ascii_lowercase());
        Member { start: start.unwrap_or_default().to_ascii_lowercase(), host, rules }
    }

    /// Whether no request can match both.
    fn excludes(&self, other: &Member) -> bool {
        !self.start.starts_with(&other.start) && !other.start.starts_with(&self.start)
            || matches!((&self.host, &other.host), (Some(a), Some(b)) if a != b)
    }
}

/// Whether a rule that matches the start of a path matches it however it goes on.
fn ignores_the_end(rule: &Rule) -> bool {
    match (rule.kind, rule.comparison) {
        (RuleType::Path, Comparison::StartsWith | Comparison::Contains) => !rule.invert,
        (RuleType::Path, Comparison::Regex) => {
            !rule.invert && !rule.value.contains('%') && regex::is_open_ended(&rule.value)
        }
        (kind, _) => !matches!(kind, RuleType::Path | RuleType::FileType),
    }
}
