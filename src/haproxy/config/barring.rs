//! What a `REJECT` of a path also stops: the path in another letter case, and with a final slash.

use std::collections::BTreeSet;

use super::quote::regsub;
use super::regex;
use crate::model::{Comparison, Rule, RuleType};

/// Letters that some members take for ASCII ones when they ignore case: dotted and dotless i, Kelvin, and long s.
const LOOKALIKES: [(&str, char); 3] = [("\u{130}\u{131}", 'i'), ("\u{212a}", 'k'), ("\u{17f}", 's')];

/// The sample for `txn.folded_path`, which has no ASCII capitals and no lookalikes.
pub fn folded_path() -> String {
    let replace = |(letters, plain): (&str, char)| {
        regsub(&letters.chars().map(String::from).collect::<Vec<_>>().join("|"), &plain.to_string(), "g")
    };
    format!("var(txn.path),lower,{}", LOOKALIKES.map(replace).join(","))
}

/// A text as `folded_sample` has it.
pub fn folded(text: &str) -> String {
    let plain = |letter| LOOKALIKES.iter().find(|(letters, _)| letters.contains(letter)).map(|(_, plain)| *plain);
    text.chars().map(|letter| plain(letter).unwrap_or(letter)).flat_map(char::to_lowercase).collect()
}

/// The folded path, in which the letters of this value are small too. haproxy knows the case of ASCII only.
pub fn folded_sample(value: &str) -> String {
    let letters: BTreeSet<char> = folded(value).chars().filter(|letter| !letter.is_ascii()).collect();
    let lower = |small: char| {
        let (capital, small) = (small.to_uppercase().to_string(), small.to_string());
        let is_pair = capital != small && capital.chars().count() == 1 && capital.len() >= small.len();
        is_pair.then(|| format!(",{}", regsub(&capital, &small, "g")))
    };
    format!("var(txn.folded_path){}", letters.into_iter().filter_map(lower).collect::<String>())
}

/// The text with a final slash, or without the one that it has, if the rule tests the end of the path.
pub fn twin(rule: &Rule, text: &[u8]) -> Option<Vec<u8>> {
    match (rule.kind, rule.comparison, text) {
        (RuleType::Path, Comparison::EqualTo, [rest @ .., b'/']) if !rest.is_empty() => Some(rest.into()),
        (_, Comparison::StartsWith | Comparison::Contains, _) | (_, _, [.., b'/']) => None,
        // The type `sh` says nothing about `/english/`.
        (RuleType::FileType, _, _) if !text.contains(&b'.') => Some([b".", text, b"/"].concat()),
        _ => Some([text, b"/"].concat()),
    }
}

/// Whether a pattern names the end of a path. One that says what a path is not, as `^/(?!public/$)`, means its slash.
pub fn minds_the_end(pattern: &str) -> bool {
    let syntax = regex::syntax(pattern);
    let has = |any: &[&str]| any.iter().any(|it| syntax.contains(it));
    has(&["$", r"\z", r"\Z"]) && !has(&["(?!", "(?<!", "[^/]$"])
}

pub fn without_final_slash(sample: &str) -> String {
    format!("{sample},{}", regsub(r"(?<=[^/])/\z", "", ""))
}
