//! The fields that a file lacks although its other fields call for them.
//!
//! Conversion finds these too, but only in what it reaches. This looks at the bare document, so that one run names all.

use crate::model::RuleType;
use crate::source::spec::document::{Node, Value, spells};
use crate::source::spec::{MAX_PROBLEMS, Problem, Route, is_wrapper};

/// Adds to `problems` those that it does not have yet.
pub fn add_missing_fields(document: &Node, problems: &mut Vec<Problem>) {
    let mut top = Object { node: document, at: Route::default() };
    if top.fields().iter().any(|(key, value)| is_wrapper(key, value)) {
        top = top.field("loadbalancer").unwrap_or(top);
    }
    let mut need = |object: &Object, name: &str, remedy: &str| {
        if problems.len() < MAX_PROBLEMS && object.lacks(name) && !problems.iter().any(|it| object.explains(it, name)) {
            problems.push(Problem::new(format!("{name} is missing"), remedy).in_field(&object.at));
        }
    };
    for network in top.field("vip_network").into_iter().chain(top.items("member_networks")) {
        if network.lacks("ovs_bridge") {
            need(&network, "bridge", "add it, or ovs_bridge");
        }
    }
    if top.items("instances").is_empty() {
        for network in top.items("member_networks") {
            need(&network, "address", "give the load balancer a free address on this network");
        }
    }
    for listener in top.items("listeners") {
        if listener.says("protocol", "TERMINATED_HTTPS") {
            need(&listener, "default_tls_container_ref", "name the certificate's file");
        }
        if ["OPTIONAL", "MANDATORY"].iter().any(|mode| listener.says("client_authentication", mode)) {
            need(&listener, "client_ca_tls_container_ref", "name the clients' CA file");
        }
        for policy in listener.items("l7policies") {
            for (action, name, remedy) in [
                ("REDIRECT_TO_POOL", "redirect_pool", "add a pool's name"),
                ("REDIRECT_TO_URL", "redirect_url", "add a URL such as https://www.example.com"),
                ("REDIRECT_PREFIX", "redirect_prefix", "add a URL such as https://www.example.com"),
            ] {
                if policy.says("action", action) {
                    need(&policy, name, remedy);
                }
            }
            need(&policy, "rules", "add one; PATH STARTS_WITH / matches every path");
            for rule in policy.items("rules") {
                if RuleType::ALL.iter().any(|kind| kind.takes_key() && rule.says("type", kind.as_str())) {
                    need(&rule, "key", "name the header, cookie or DN field");
                }
            }
        }
    }
    for persistence in top.items("pools").iter().filter_map(|pool| pool.field("session_persistence")) {
        if persistence.says("type", "APP_COOKIE") {
            need(&persistence, "cookie_name", "name the application's cookie");
        }
    }
}

struct Object<'a> {
    node: &'a Node,
    at: Route,
}

impl<'a> Object<'a> {
    fn fields(&self) -> &'a [(Node, Node)] {
        if let Value::Mapping(fields) = &self.node.value { fields } else { &[] }
    }

    fn field(&self, name: &str) -> Option<Self> {
        let is_named = |key: &Node| matches!(&key.value, Value::Scalar(text) if spells(text, name));
        let (_, node) = self.fields().iter().find(|(key, _)| is_named(key))?;
        (!matches!(node.value, Value::Null)).then(|| Self { node, at: self.at.field(name) })
    }

    fn items(&self, name: &str) -> Vec<Self> {
        let Some(Self { node: Node { value: Value::List(items), .. }, at }) = self.field(name) else {
            return Vec::new();
        };
        items.iter().enumerate().map(|(index, node)| Self { node, at: at.item(index) }).collect()
    }

    fn says(&self, name: &str, word: &str) -> bool {
        self.field(name).is_some_and(|it| matches!(&it.node.value, Value::Scalar(text) if spells(text, word)))
    }

    fn lacks(&self, name: &str) -> bool {
        matches!(self.node.value, Value::Mapping(_)) && self.field(name).is_none()
    }

    /// Whether the problem is about this object or one of its fields, and speaks of the field `name`.
    fn explains(&self, Problem { route, cause, remedy, .. }: &Problem, name: &str) -> bool {
        let is_here = route.0.starts_with(&self.at.0) && route.0.len() <= self.at.0.len() + 1;
        let mut words = [cause, remedy].into_iter().flat_map(|text| text.split([' ', '?', ',']));
        is_here && (*route == self.at.field(name) || words.any(|word| word == name))
    }
}
