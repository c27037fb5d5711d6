//! Finds the objects that make haproxy reject a load balancer, by bisection. It needs no earlier version.

use std::collections::BTreeSet;

use super::effective::{forget_pools, parents_first};
use super::*;

/// `complaint` says why a load balancer is rejected, if it is. Starting from an empty one, objects are added in groups,
/// and a group that is rejected is halved. One culprit among `n` objects takes about `2 log n` calls.
pub fn culprits<E>(
    lb: &LoadBalancer,
    mut complaint: impl FnMut(&LoadBalancer) -> Result<Option<String>, E>,
) -> Result<Vec<Refusal>, E> {
    let objects = parents_first(lb);
    let mut absent: BTreeSet<ObjectRef> = objects.iter().cloned().collect();
    if let Some(reason) = complaint(&without(lb, &absent))? {
        return Ok(vec![Refusal::new(Kind::LoadBalancer.of(&lb.id), reason)]);
    }
    let (mut groups, mut found) = (vec![&objects[..]], Vec::new());
    while let Some(group) = groups.pop() {
        group.iter().for_each(|object| _ = absent.remove(object));
        let Some(reason) = complaint(&without(lb, &absent))? else { continue };
        absent.extend(group.iter().cloned());
        match group.split_at(group.len() / 2) {
            ([], alone) => found.extend(alone.iter().map(|object| Refusal::new(object.clone(), &reason))),
            (first, second) => groups.extend([second, first]),
        }
    }
    Ok(found)
}

fn without(lb: &LoadBalancer, absent: &BTreeSet<ObjectRef>) -> LoadBalancer {
    let is_absent = |kind: Kind, id: &Id| absent.contains(&kind.of(id));
    let mut lb = lb.clone();
    lb.pools.retain(|pool| !is_absent(Kind::Pool, &pool.id));
    for pool in &mut lb.pools {
        pool.monitor.take_if(|monitor| is_absent(Kind::Monitor, &monitor.id));
    }
    lb.listeners.retain(|listener| !is_absent(Kind::Listener, &listener.id));
    for listener in &mut lb.listeners {
        listener.policies.retain(|policy| !is_absent(Kind::Policy, &policy.id));
        // A policy with no rule is not rendered, and its first rule would be blamed for it. So a rule is made harmless.
        let rules = listener.policies.iter_mut().flat_map(|policy| &mut policy.rules);
        for rule in rules.filter(|rule| is_absent(Kind::Rule, &rule.id)) {
            (rule.kind, rule.comparison, rule.key) = (RuleType::Path, Comparison::EqualTo, None);
            rule.value = Line::slash();
        }
    }
    forget_pools(&mut lb, absent);
    lb
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example::{self, id};

    /// Policies `p0` to `p199`, each with one rule whose id and value are `r0` to `r199`.
    fn with_policies() -> LoadBalancer {
        let policy = |n| {
            let (kind, comparison, value) = (RuleType::Path, Comparison::Regex, format!("r{n}").parse().unwrap());
            let rule = Rule {
                id: id(&format!("r{n}")),
                admin_state_up: true,
                kind,
                comparison,
                key: None,
                value,
                invert: false,
            };
            let action = Action::RedirectToUrl { url: format!("url{n}").parse().unwrap(), code: 302 };
            Policy { id: id(&format!("p{n}")), name: Label::default(), admin_state_up: true, action, rules: vec![rule] }
        };
        let mut lb = example::web();
        lb.listeners[0].policies = (0..200).map(policy).collect();
        lb.pools[0].monitor = Some(example::tcp_monitor());
        lb
    }

    #[test]
    fn each_culprit_is_found_with_its_own_reason_in_few_tries() {
        let cases: [(&[&str], &[&str]); 5] = [
            (&[], &[]),
            (&["r77"], &["l7rule r77: r77"]),
            (
                &["url5", "r150", "monitor"],
                &["healthmonitor monitor: monitor", "l7policy p5: url5", "l7rule r150: r150"],
            ),
            (&["m2", "r3"], &["pool web: m2", "l7rule r3: r3"]),
            (&["lb"], &["loadbalancer lb: lb"]),
        ];
        for (bad_values, expected) in cases {
            let mut tries = 0;
            let found = culprits(&with_policies(), |lb| {
                tries += 1;
                let text = serde_json::to_string(lb)?.replace("\"id\":\"r", "");
                let bad = bad_values.iter().find(|value| text.contains(&format!(":\"{value}\"")));
                serde_json::Result::Ok(bad.map(ToString::to_string))
            });
            let found: Vec<_> = found.unwrap().iter().map(|it| format!("{}: {}", it.object, it.reason)).collect();
            assert_eq!(found, expected);
            assert!(tries <= 2 + 20 * expected.len(), "{tries} tries for {bad_values:?}");
        }
    }
}
