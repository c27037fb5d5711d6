//! Layer 7 policies and rules.

use serde::{Deserialize, Serialize};

use super::fault::Judge;
use super::{Id, Label, Line, Token, keywords};

pub const REDIRECT_CODES: [u16; 5] = [301, 302, 303, 307, 308];

/// Matches when all its enabled rules do. With no enabled rule it matches nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub id: Id,
    pub name: Label,
    pub admin_state_up: bool,
    pub action: Action,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Reject,
    RedirectToPool(Id),
    RedirectToUrl { url: Line, code: u16 },
    RedirectPrefix { prefix: Line, code: u16 },
}

keywords!(RuleType {
    HostName = "HOST_NAME",
    Path = "PATH",
    FileType = "FILE_TYPE",
    Header = "HEADER",
    Cookie = "COOKIE",
    SslConnHasCert = "SSL_CONN_HAS_CERT",
    SslVerifyResult = "SSL_VERIFY_RESULT",
    SslDnField = "SSL_DN_FIELD",
});

keywords!(Comparison {
    EqualTo = "EQUAL_TO",
    StartsWith = "STARTS_WITH",
    EndsWith = "ENDS_WITH",
    Contains = "CONTAINS",
    Regex = "REGEX",
});

/// `check` holds the combinations of type, comparison, key and value that are allowed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub id: Id,
    pub admin_state_up: bool,
    pub kind: RuleType,
    pub comparison: Comparison,
    pub key: Option<Token>,
    pub value: Line,
    pub invert: bool,
}

impl Action {
    pub fn pool(&self) -> Option<&Id> {
        if let Self::RedirectToPool(pool) = self { Some(pool) } else { None }
    }
}

impl RuleType {
    pub fn takes_key(self) -> bool {
        matches!(self, Self::Header | Self::Cookie | Self::SslDnField)
    }
}

impl Rule {
    pub fn is_on_host(&self) -> bool {
        let names_host = self.key.as_deref().is_some_and(|key| key.eq_ignore_ascii_case("host"));
        self.kind == RuleType::HostName || self.kind == RuleType::Header && names_host
    }

    pub(super) fn check(&self, judge: &mut Judge) {
        use RuleType::*;
        let kind = self.kind;
        let takes_key = kind.takes_key();
        judge.require(self.key.is_some() || !takes_key, "key", format_args!("a {kind} rule needs a key"));
        judge.require(self.key.is_none() || takes_key, "key", format_args!("a {kind} rule takes no key"));
        let is_equality = self.comparison == Comparison::EqualTo;
        match kind {
            SslConnHasCert => {
                judge.require(
                    self.value.eq_ignore_ascii_case("true"),
                    "value",
                    "must be True; use invert for the opposite",
                );
                judge.require(is_equality, "compare_type", "must be EQUAL_TO");
            }
            SslVerifyResult => {
                let is_number = self.value.bytes().all(|byte| byte.is_ascii_digit()) && self.value.len() <= 9;
                judge.require(is_number, "value", "must be OpenSSL's result as a number; 0 is success");
                judge.require(is_equality, "compare_type", "must be EQUAL_TO");
            }
            _ => {}
        }
    }
}
