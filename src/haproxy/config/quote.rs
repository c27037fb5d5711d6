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
    word(&token_argument(token))
}

/// The same, for a sample that still needs `word`.
pub fn token_argument(token: &str) -> String {
    token.replace('\'', r"\'")
}

/// One word, whatever bytes it holds but NUL.
pub fn bytes(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) if !text.chars().any(crate::model::steers) => word(text),
        _ => bytes.iter().map(|byte| format!(r"\x{byte:02x}")).collect(),
    }
}

/// The converter that replaces what a pattern matches. The sample that it goes into still needs `word`.
///
/// haproxy does not check that the result fits its buffer, so repeated replacements must not lengthen the text.
pub fn regsub(pattern: &str, replacement: &str, flags: &str) -> String {
    let argument = |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
    let flags = if flags.is_empty() { String::new() } else { format!(",{flags}") };
    format!("regsub({},{}{flags})", argument(pattern), argument(replacement))
}
