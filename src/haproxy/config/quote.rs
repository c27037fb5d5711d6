//! haproxy's three layers of syntax, each with its own special characters.

/// One word of a configuration line, whatever printable text it holds.
pub fn word(text: &str) -> String {
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./:".contains(&byte)) {
        return text.to_owned();
    }
    // Nothing is special between single quotes, not even a backslash, so a quote has to step outside them.
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// A word where haproxy expects a log format, in which `%` would fetch a value.
pub fn literal_format(text: &str) -> String {
    word(&text.replace('%', "%%"))
}

/// An HTTP token between a sample fetch's parentheses, which are unquoted a second time.
pub fn fetch_argument(token: &str) -> String {
    word(&token.replace('\'', r"\'"))
}
