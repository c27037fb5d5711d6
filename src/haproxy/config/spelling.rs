//! A rule's value in the spelling in which `readings` gives the request's path or host.

use percent_encoding::percent_decode_str;

use super::readings::ESCAPED_SLASH;
use super::regex;
use crate::model::Comparison;

/// The texts that stand for a path's value among decoded paths. `None` if the value is about escapes as such, as
/// `%2e%2e` is: decoded, it would match every path that has a dot or a slash.
pub fn path_texts(value: &str) -> Option<Vec<Vec<u8>>> {
    let decode = |text: &str| percent_decode_str(text).collect::<Vec<u8>>();
    let decoded = decode(value);
    let is_only_punctuation = decoded.iter().all(|byte| b"./%".contains(byte));
    if value.contains('%') && is_only_punctuation || decoded.contains(&0) {
        return None;
    }
    let mut texts = vec![decoded, decode(&value.replace("%2F", ESCAPED_SLASH).replace("%2f", ESCAPED_SLASH))];
    texts.dedup();
    Some(texts)
}

/// The pattern for decoded paths, with the bytes in place of their escapes. `None` if it is about escapes as such, as
/// `%2f` and `[a-z%]` are.
pub fn path_pattern(pattern: &str) -> Option<String> {
    let mut pieces = pattern.split('%');
    let mut decoded = pieces.next()?.to_owned();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        let byte = hex::decode(digits).ok()?.pop().filter(|byte| !b"./\0".contains(byte))?;
        let is_quoted = decoded.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1;
        decoded += &format!("{}x{byte:02x}{rest}", if is_quoted { "" } else { r"\" });
    }
    // Between `\Q` and `\E`, and after `(*UTF)`, `\x` does not stand for a byte.
    let keeps_its_meaning =
        || !pattern.contains(r"\Q") && !pattern.contains("(*") && regex::check(&decoded, false).is_ok();
    (decoded == pattern || keeps_its_meaning()).then_some(decoded)
}

/// Whether a pattern has a capital letter of its own, as against one in `\S`.
pub fn has_capitals(pattern: &str) -> bool {
    pattern.split('\\').enumerate().any(|(place, piece)| {
        piece.chars().skip(usize::from(place > 0)).any(|character| character.is_ascii_uppercase())
    })
}

/// In ASCII, and without a final dot. The listener's own port says nothing, since every request has come to it.
pub fn host_text(value: &str, comparison: Comparison, own_port: u16) -> String {
    let label = |label: &str| match url::Host::parse(label) {
        Ok(url::Host::Domain(ascii)) if !label.is_ascii() => ascii,
        _ => label.to_owned(),
    };
    let is_port = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let (mut name, mut port) = match value.rsplit_once(':') {
        Some((name, port)) if is_port(port) => (name, Some(port)),
        _ => (value, None),
    };
    if matches!(comparison, Comparison::EqualTo | Comparison::EndsWith) && name.len() > 1 {
        name = name.strip_suffix('.').unwrap_or(name);
        port = port.filter(|port| port.parse() != Ok(own_port));
    }
    let name = name.split('.').map(label).collect::<Vec<_>>().join(".");
    port.map_or(name.clone(), |port| format!("{name}:{port}"))
}
