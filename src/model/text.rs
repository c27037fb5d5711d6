//! Text from tenants, as types that say what it may contain.

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

/// A value that was refused. Its message quotes the value safely.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("\"{value}\" {problem}")]
pub struct Invalid {
    value: String,
    problem: String,
}

impl Invalid {
    pub fn new(value: &str, problem: impl Into<String>) -> Self {
        const SHOWN: usize = 80;
        let start: String = value.chars().take(SHOWN).collect();
        let cut = if start.len() < value.len() { "..." } else { "" };
        Self { value: format!("{}{cut}", Printable(&start)), problem: problem.into() }
    }
}

/// Displays any text on one line, with what could steer a terminal escaped.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            c if steers(c) => write!(f, "{}", c.escape_default()),
            c => f.write_char(c),
        })
    }
}

/// Control characters, line separators, and the marks that reorder what follows them.
pub fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A name that is only ever shown. Any text is accepted; `Display` makes it printable.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(transparent)]
#[display("{}", Printable(_0))]
pub struct Label(String);

impl Label {
    pub fn new(text: &str) -> Self {
        Self(text.to_owned())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Declares a non-empty string type with a length limit in bytes and a rule. Build one with `text.parse()`.
macro_rules! checked_text {
    ($(#[$meta:meta])* $name:ident, $limit:literal, $rule:expr, $problem:literal) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(derive_more::Deref, derive_more::Display)]
        #[deref(forward)]
        #[serde(try_from = "String")]
        pub struct $name(Box<str>);

        impl std::str::FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                let rule: fn(&str) -> bool = $rule;
                if text.is_empty() {
                    Err(Invalid::new(text, "is empty"))
                } else if text.len() > $limit {
                    Err(Invalid::new(text, concat!("is longer than ", $limit, " bytes")))
                } else if rule(text) {
                    Ok(Self(text.into()))
                } else {
                    Err(Invalid::new(text, $problem))
                }
            }
        }

        impl TryFrom<String> for $name {
            type Error = Invalid;

            fn try_from(text: String) -> Result<Self, Invalid> {
                text.parse()
            }
        }

    };
}

fn alphanumeric_or(extra: &str, text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c))
}

checked_text!(
    /// Safe as a file name, a namespace name and a name in haproxy or nftables. Unique within its kind in one load
    /// balancer.
    Id,
    200,
    |text| alphanumeric_or("-_.:", text) && !text.starts_with(['.', '-']),
    "may hold only ASCII letters, digits, '-', '_', '.' and ':', and may not start with '.' or '-'"
);

checked_text!(
    /// An HTTP token: the name of a header or a cookie. It can hold `#`, `$`, `%` and `'`, so it needs quoting.
    Token,
    255,
    |text| alphanumeric_or("!#$%&'*+-.^_`|~", text),
    "is not an HTTP token: use ASCII letters, digits and !#$%&'*+-.^_`|~"
);

checked_text!(
    /// Any printable text on one line: a URL, a header's value, a regular expression. It needs quoting.
    Line,
    2048,
    |text| !text.chars().any(steers),
    "holds a control character"
);

checked_text!(
    /// The path and query that a monitor asks for. It needs quoting, and may hold spaces and any script.
    UrlPath,
    2048,
    |text| text.starts_with('/') && !text.chars().any(steers),
    "must start with '/' and hold no control character"
);

checked_text!(
    HostName,
    255,
    |text| alphanumeric_or("-_.", text) && !text.starts_with(['.', '-']),
    "is not a host name: use ASCII letters, digits, '-', '_' and '.'"
);

checked_text!(
    /// An OpenSSL cipher list.
    Ciphers,
    2048,
    |text| alphanumeric_or("-_:+!@=.", text),
    "is not an OpenSSL cipher list: separate names with ':'"
);

checked_text!(
    /// The name of a network device or a bridge.
    DeviceName,
    15,
    |text| alphanumeric_or("-_.", text) && !text.starts_with(['.', '-']),
    "is not a device name: use ASCII letters, digits, '-', '_' and '.'"
);

impl Line {
    pub fn slash() -> Self {
        Self("/".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_cannot_leave_its_directory_or_pass_for_a_flag() {
        for bad in ["", "..", ".hidden", "-x", "a/b", "a b", "a\n", "é", &"a".repeat(201)] {
            assert!(bad.parse::<Id>().is_err(), "{bad:?}");
        }
        assert_eq!(&*"web-2001:db8::1_80".parse::<Id>().unwrap(), "web-2001:db8::1_80");
    }

    #[test]
    fn stored_text_is_checked_again() {
        assert!(serde_json::from_str::<Token>(r#""a b""#).is_err());
    }

    #[test]
    fn messages_and_labels_cannot_steer_a_terminal() {
        let refusal = "a\x1b[2J\n".parse::<Line>().unwrap_err();
        assert_eq!(refusal.to_string(), r#""a\u{1b}[2J\n" holds a control character"#);
        assert_eq!(Label::new("店\u{202e}\u{9b}").to_string(), r"店\u{202e}\u{9b}");
    }
}
