//! Policies and rules.

use super::converter::{Converter, Origin};
use super::object;
use super::problem::Route;
use super::values::{Parsed, Word};
use crate::model::{self, Id, Label, Line, keywords};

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
        pub action: Word<Action>,
        /// Its place among the listener's policies, from 1. By default, the order written.
        pub position: Option<std::num::NonZeroU32>,
        /// A pool's name, for REDIRECT_TO_POOL.
        pub redirect_pool: Option<String>,
        /// For REDIRECT_TO_URL.
        pub redirect_url: Option<Parsed<model::Line>>,
        /// For REDIRECT_PREFIX.
        pub redirect_prefix: Option<Parsed<model::Line>>,
        /// 301, 302, 303, 307 or 308; 302 by default.
        pub redirect_http_code: Option<u16>,
        #[serde(default)]
        pub rules: Vec<Rule>,
    }
}

object! {
    pub struct Rule {
        #[serde(rename = "type")]
        pub kind: Word<model::RuleType>,
        pub compare_type: Word<model::Comparison>,
        /// The name of the header, cookie or DN field.
        #[schemars(with = "Option<Parsed<model::Token>>")]
        pub key: Option<String>,
        pub value: Parsed<model::Line>,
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
        let key = match spec
            .key
            .as_deref()
            .filter(|_| spec.kind.0.takes_key() || self.origin == Origin::File)
            .map(str::parse)
        {
            Some(Err(invalid)) => return self.refuse(&at.field("key"), format!("{invalid}"), ""),
            parsed => parsed.and_then(Result::ok),
        };
        Some(model::Rule {
            id: id.clone(),
            admin_state_up: spec.admin_state_up,
            kind: spec.kind.0,
            comparison: spec.compare_type.0,
            key,
            value: spec.value.0.clone(),
            invert: spec.invert,
        })
    }

    fn action(&mut self, at: &Route, spec: &Policy) -> Option<model::Action> {
        use Action::{RedirectPrefix, RedirectToPool, RedirectToUrl, Reject};
        let action = spec.action.0;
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

    fn url(&mut self, at: &Route, field: &str, url: &Option<Parsed<Line>>) -> Option<Line> {
        match url {
            Some(url) => Some(url.0.clone()),
            None => self.refuse(at, format!("{field} is missing"), "add a URL such as https://www.example.com"),
        }
    }
}
