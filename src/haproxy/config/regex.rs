//! Compiles a pattern as haproxy does, with the same library, and derives other patterns from it.

use std::ptr::null_mut;

use pcre2_sys::{
    PCRE2_ANCHORED, PCRE2_CASELESS, PCRE2_ERROR_JIT_BADOPTION, PCRE2_INFO_ALLOPTIONS, PCRE2_INFO_FIRSTCODETYPE,
    PCRE2_JIT_COMPLETE, PCRE2_NO_AUTO_CAPTURE, pcre2_code_free_8, pcre2_compile_8, pcre2_get_error_message_8,
    pcre2_jit_compile_8, pcre2_pattern_info_8,
};

/// With any of these, `sure_to_match` would not be. With the last, haproxy never finds a match.
const UNWATCHABLE: [&str; 7] = ["(?R)", "(?0)", r"\g<0>", r"\g'0'", "(*COMMIT", "(*NOTEMPTY", "(*NO_JIT)"];

/// The error quotes nothing of the pattern but fixed words.
pub fn check(pattern: &str, ignores_case: bool) -> Result<(), String> {
    compile(pattern, ignores_case).map_err(|mistake| format!("is not a regular expression: {mistake}"))?;
    match UNWATCHABLE.iter().find(|construct| pattern.contains(**construct)) {
        Some(construct) => Err(format!("uses {construct}, with which a failure of the matcher would go unseen")),
        None => Ok(()),
    }
}

/// A pattern that does the same work and then matches anyway, unless the matcher gives up at one of its limits.
/// haproxy takes giving up for "no match", so this is the only way to tell the two apart.
pub fn sure_to_match(pattern: &str) -> String {
    // Trying `.*a` from every place, where PCRE2 would try only the first, would take quadratic time.
    let is_tried_once = compile(pattern, false).is_ok_and(|compiled| compiled.is_tried_once);
    prefixed(if is_tried_once { r"(?!\A)|\z|" } else { r"\z|" }, pattern)
}

/// Whether the matcher could reach a limit. Watching for that costs more than the match, so simple patterns go without:
/// those with a few choices and at most one repetition, of a single character, that is tried from one place.
pub fn may_give_up(pattern: &str) -> bool {
    let syntax = syntax(pattern).replace("(?:", "(").replace("(?i)", "");
    let is_intricate = ["(?", "(*", ")*", ")+", "){", r"\g", r"\Q", r"\E", r"\c", r"\X", r"\R"];
    let repetitions = syntax.matches(['*', '+', '{']).count();
    is_intricate.iter().any(|construct| syntax.contains(construct))
        || syntax.matches(['(', '|', '?']).count() > 6
        || repetitions > usize::from(compile(pattern, false).is_ok_and(|compiled| compiled.is_tried_once))
}

/// Whether a pattern that matches a text also matches whatever starts with that text.
pub fn is_open_ended(pattern: &str) -> bool {
    let syntax = syntax(pattern).replace(".*$", "").replace("(?:", "(").replace("(?i)", "");
    !["$", "(?", "(*", r"\z", r"\Z", r"\b", r"\B"].iter().any(|construct| syntax.contains(construct))
}

/// The ASCII text with which every match starts. It is empty if in doubt.
pub fn start(pattern: &str) -> String {
    let Some(atoms) = atoms(pattern.strip_prefix('^').unwrap_or(pattern)) else { return String::new() };
    let mut depth = 0;
    for atom in &atoms {
        match *atom {
            "(" => depth += 1,
            ")" => depth -= 1,
            "|" if depth == 0 => return String::new(),
            _ => {}
        }
    }
    let letter = |atom: &&str| match *atom.as_bytes() {
        [byte] if byte.is_ascii_alphanumeric() || b"/-_~".contains(&byte) => Some(char::from(byte)),
        [b'\\', byte] if byte.is_ascii_punctuation() => Some(char::from(byte)),
        _ => None,
    };
    let mut start: String = atoms.iter().map_while(letter).collect();
    if matches!(atoms.get(start.len()), Some(&("?" | "*" | "{"))) {
        start.pop();
    }
    start
}

/// The pattern's classes, escapes and other characters. `None` if it has syntax that could hide or fake any of them.
pub fn atoms(pattern: &str) -> Option<Vec<&str>> {
    let syntax = syntax(pattern).replace("(?:", "(");
    if ["(?", "(*", "[:", "[]", "[^]", r"\Q", r"\E", r"\c"].iter().any(|construct| syntax.contains(construct)) {
        return None;
    }
    let (mut atoms, mut from, mut in_class, mut is_escaped) = (Vec::new(), 0, false, false);
    for (at, character) in pattern.char_indices() {
        if !is_escaped && matches!(character, '[' | ']') {
            in_class = character == '[';
        }
        is_escaped = !is_escaped && character == '\\';
        if !in_class && !is_escaped {
            let to = at + character.len_utf8();
            atoms.push(&pattern[from..to]);
            from = to;
        }
    }
    Some(atoms)
}

/// The pattern with `_` for each escaped punctuation mark, so that the marks that are left have a meaning.
pub fn syntax(pattern: &str) -> String {
    let (mut characters, mut syntax) = (pattern.chars().peekable(), String::new());
    while let Some(character) = characters.next() {
        let is_escape = character == '\\' && characters.next_if(char::is_ascii_punctuation).is_some();
        syntax.push(if is_escape { '_' } else { character });
    }
    syntax
}

/// For a converter, where plain groups capture, with the meaning that it has in an ACL.
pub fn without_captures(pattern: &str) -> String {
    prefixed("(?n)", pattern)
}

/// Matches just this text.
pub fn literal(text: &str) -> String {
    text.chars().map(|c| if c.is_ascii_punctuation() { format!("\\{c}") } else { c.into() }).collect()
}

/// Settings such as `(*UTF)` have to stay in front.
fn prefixed(prefix: &str, pattern: &str) -> String {
    let mut rest = pattern;
    loop {
        let joined = format!("{}{prefix}{rest}", &pattern[..pattern.len() - rest.len()]);
        match rest.strip_prefix("(*").and_then(|setting| setting.split_once(')')) {
            Some((_, after)) if compile(&joined, false).is_err() => rest = after,
            _ => return joined,
        }
    }
}

struct Compiled {
    /// It can match only from the start of a line.
    is_tried_once: bool,
}

/// The error is one of PCRE2's fixed messages.
fn compile(pattern: &str, ignores_case: bool) -> Result<Compiled, String> {
    const AT_LINE_START: u32 = 2;
    // The safe `pcre2` crate cannot set the first of these, which decides whether a back reference is valid.
    let options = PCRE2_NO_AUTO_CAPTURE | if ignores_case { PCRE2_CASELESS } else { 0 };
    let (mut error, mut offset, mut message) = (0, 0, [0; 256]);
    let (mut all_options, mut start) = (0_u32, 0_u32);
    // SAFETY: each pointer goes with its buffer's length, and both facts that are asked for have 32 bits. The compiled
    // code is used only if there is any, and freed once.
    unsafe {
        let code = pcre2_compile_8(pattern.as_ptr(), pattern.len(), options, &mut error, &mut offset, null_mut());
        if code.is_null() {
            let length = pcre2_get_error_message_8(error, message.as_mut_ptr(), message.len());
            return Err(String::from_utf8_lossy(&message[..length.max(0) as usize]).into_owned());
        }
        pcre2_pattern_info_8(code, PCRE2_INFO_ALLOPTIONS, (&raw mut all_options).cast());
        pcre2_pattern_info_8(code, PCRE2_INFO_FIRSTCODETYPE, (&raw mut start).cast());
        let jit = pcre2_jit_compile_8(code, PCRE2_JIT_COMPLETE);
        pcre2_code_free_8(code);
        // The second is the answer of a library that was built without the compiler.
        match jit {
            0 | PCRE2_ERROR_JIT_BADOPTION => {
                Ok(Compiled { is_tried_once: all_options & PCRE2_ANCHORED != 0 || start == AT_LINE_START })
            }
            _ => Err("PCRE2's just-in-time compiler cannot take it".to_owned()),
        }
    }
}
