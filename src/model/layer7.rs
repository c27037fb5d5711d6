//! Layer 7 policies and rules.

use serde::{Deserialize, Serialize};

use super::{Id, Label, Line, Token, keywords};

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

/// `faults` holds the combinations of type, comparison, key and value that are allowed.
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
