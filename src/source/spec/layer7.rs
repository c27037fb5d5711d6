//! Policies and rules.

use super::converter::{Converter, Origin};
use super::object;
use super::problem::{Problem, Route};
use crate::model::{self, Id, Invalid, Label, Line, keywords};

keywords!(Action {
    Reject = "REJECT",
    RedirectToPool = "REDIRECT_TO_POOL",
    RedirectToUrl = "REDIRECT_TO_URL",
    RedirectPrefix = "REDIRECT_PREFIX",
});

object! {
    /// Matches a request when all its rules do.
    pub struct Policy {
        #[serde(default)]
        pub name: String,
        pub action: Action,
        /// Its place among the listener's policies, from 1. By default, the order written.
        pub position: Option<std::num::NonZeroU32>,
        /// A pool's name, for REDIRECT_TO_POOL.
        pub redirect_pool: Option<String>,
        /// For REDIRECT_TO_URL.
        pub redirect_url: Option<model::Line>,
        /// For REDIRECT_PREFIX.
        pub redirect_prefix: Option<model::Line>,
        /// 301, 302, 303, 307 or 308; 302 by default.
        pub redirect_http_code: Option<u16>,
        /// At least one.
        #[serde(default)]
        pub rules: Vec<Rule>,
    }
}

object! {
    pub struct Rule {
        #[serde(rename = "type")]
        pub kind: model::RuleType,
        pub compare_type: model::Comparison,
        /// The name of the header, cookie or DN field.
        #[schemars(extend("type" = ["string", "number", "boolean", "null"]))]
        pub key: Option<String>,
        pub value: model::Line,
        #[serde(default)]
        pub invert: bool,
        #[serde(default, rename = "name")]
        _name: String,
    }
}

impl Converter<'_> {
    /// Without its rules.
    pub fn policy(&mut self, at: &Route, id: &Id, spec: &Policy) -> Option<model::Policy> {
        let (name, action) = (Label::new(&spec.name), self.action(at, spec)?);
        Some(model::Policy { id: id.clone(), name, admin_state_up: spec.admin_state_up, action, rules: Vec::new() })
    }

    pub fn rule(&mut self, at: &Route, id: &Id, spec: &Rule) -> Option<model::Rule> {
        let key = spec.key.as_deref().filter(|_| spec.kind.takes_key() || self.origin == Origin::File);
        let key = key
            .map(str::parse)
            .transpose()
            .map_err(|bad: Invalid| self.note(&at.field("key"), Problem::new(bad.to_string(), "")));
        Some(model::Rule {
            id: id.clone(),
            admin_state_up: spec.admin_state_up,
            kind: spec.kind,
            comparison: spec.compare_type,
            key: key.ok()?,
            value: spec.value.clone(),
            invert: spec.invert,
        })
    }

    fn action(&mut self, at: &Route, spec: &Policy) -> Option<model::Action> {
        use Action::{RedirectPrefix, RedirectToPool, RedirectToUrl, Reject};
        let action = spec.action;
        for (field, given, takers) in [
            ("redirect_pool", spec.redirect_pool.is_some(), &[RedirectToPool][..]),
            ("redirect_url", spec.redirect_url.is_some(), &[RedirectToUrl]),
            ("redirect_prefix", spec.redirect_prefix.is_some(), &[RedirectPrefix]),
            ("redirect_http_code", spec.redirect_http_code.is_some(), &[RedirectToUrl, RedirectPrefix]),
        ] {
            self.refuse_given(at, &format!("action {}", takers[0]), &[(field, given && !takers.contains(&action))]);
        }
        let code = spec.redirect_http_code.unwrap_or(302);
        Some(match action {
            Reject => model::Action::Reject,
            RedirectToPool => match &spec.redirect_pool {
                Some(name) => model::Action::RedirectToPool(self.pool_named(&at.field("redirect_pool"), name)?),
                None => return self.refuse(at, "redirect_pool is missing", "add a pool's name"),
            },
            RedirectToUrl => {
                model::Action::RedirectToUrl { url: self.url(at, "redirect_url", &spec.redirect_url)?, code }
            }
            RedirectPrefix => {
                model::Action::RedirectPrefix { prefix: self.url(at, "redirect_prefix", &spec.redirect_prefix)?, code }
            }
        })
    }

    fn url(&mut self, at: &Route, field: &str, url: &Option<Line>) -> Option<Line> {
        url.clone()
            .or_else(|| self.refuse(at, format!("{field} is missing"), "add a URL such as https://www.example.com"))
    }
}
