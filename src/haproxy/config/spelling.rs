//! A rule's value in the spelling in which `readings` gives the request's path or host.

use std::net::Ipv6Addr;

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

/// The pattern with `ESCAPED_SLASH` in each class that takes any number of slashes, as `[\w/]+` does.
pub fn with_escaped_slashes(pattern: &str) -> Option<String> {
    let takes_slashes = |class: &str| class.starts_with('[') && !class.starts_with("[^") && class.contains('/');
    rewritten(pattern, |atoms| match atoms {
        // As a range, it cannot start another with a hyphen after it.
        [class, "*" | "+" | "{", ..] if takes_slashes(class) => Some((format!(r"[\x01-\x01{}", &class[1..]), 1)),
        _ => None,
    })
}

/// The pattern with a slash for each `%2F`.
pub fn with_decoded_slashes(pattern: &str) -> Option<String> {
    rewritten(pattern, |atoms| matches!(atoms, ["%", "2", "f" | "F" | "[fF]" | "[Ff]", ..]).then(|| ("/".into(), 3)))
}

/// `replace` gives a text, and the number of leading atoms that it stands for. `None` if nothing changes.
fn rewritten(pattern: &str, replace: impl Fn(&[&str]) -> Option<(String, usize)>) -> Option<String> {
    let atoms = regex::atoms(pattern)?;
    let (mut rest, mut result) = (&atoms[..], String::new());
    while let Some(first) = rest.first() {
        let (text, length) = replace(rest).unwrap_or_else(|| (first.to_string(), 1));
        result += &text;
        rest = &rest[length..];
    }
    (result != pattern && regex::check(&result, false).is_ok()).then_some(result)
}

/// Whether a pattern has a capital letter of its own, as against one in `\S`, `\P{L}`, `%C3` or `(?P<name>`.
pub fn has_capitals(pattern: &str) -> bool {
    let text = percent_decode_str(&regex::syntax(pattern).replace(r"\x", "%")).decode_utf8_lossy().replace("(?P", "");
    let own = |piece: &str| {
        let property = piece.strip_prefix(['p', 'P']).filter(|name| !name.starts_with("{Lu"));
        let name = property.map_or(0, |name| name.find('}').filter(|_| name.starts_with('{')).unwrap_or(0) + 1);
        piece.chars().skip(1 + name).any(char::is_uppercase)
    };
    format!("_{text}").split('\\').any(own)
}

/// Why a rule on the host could not match what it names. Clients send each label of another script as a whole in its
/// `xn--` form, of which a part of the label is no part.
pub fn host_fault(value: &str, comparison: Comparison) -> Option<String> {
    let is_whole = |label: Option<&str>| label.is_none_or(str::is_ascii);
    let can_match = match comparison {
        Comparison::Regex => value.is_ascii(),
        Comparison::StartsWith => is_whole(value.rsplit('.').next()),
        Comparison::Contains => is_whole(value.rsplit('.').next()) && is_whole(value.split('.').next()),
        Comparison::EqualTo | Comparison::EndsWith => true,
    };
    let pieces = value.split_inclusive(|it: char| it.is_ascii_punctuation() && it != '-');
    let ascii = pieces.map(|piece| {
        let word = piece.trim_end_matches(|it: char| it.is_ascii_punctuation());
        ascii_label(word) + &piece[word.len()..]
    });
    let ascii: String = ascii.collect();
    (!can_match)
        .then(|| format!("cannot match, as clients send such a name in its xn-- form; write that, as in {ascii}"))
}

fn ascii_label(label: &str) -> String {
    match (!label.is_ascii()).then(|| url::Host::parse(label)) {
        Some(Ok(url::Host::Domain(ascii))) => ascii,
        _ => label.to_owned(),
    }
}

/// In ASCII, and without a final dot. The listener's own port says nothing, since every request has come to it.
pub fn host_text(value: &str, comparison: Comparison, own_port: u16) -> String {
    let is_port = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let (mut name, mut port) = match value.rsplit_once(':') {
        Some((name, port)) if is_port(port) => (name, Some(port)),
        _ => (value, None),
    };
    if matches!(comparison, Comparison::EqualTo | Comparison::EndsWith) && name.len() > 1 {
        name = name.strip_suffix('.').unwrap_or(name);
        port = port.filter(|port| port.parse() != Ok(own_port));
    }
    let name = match name.strip_prefix('[').and_then(|it| it.strip_suffix(']')).map(str::parse::<Ipv6Addr>) {
        Some(Ok(address)) => format!("[{address}]"),
        _ => name.split('.').map(ascii_label).collect::<Vec<_>>().join("."),
    };
    port.map_or(name.clone(), |port| format!("{name}:{port}"))
}
