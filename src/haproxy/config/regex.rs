//! Finds the mistakes for which PCRE2, haproxy's regular expression library, would refuse a pattern.
//!
//! Rust's parsers read another dialect. This one knows the common syntax and gives any other the benefit of the
//! doubt: it never refuses what PCRE2 accepts.

const MOST_REPEATS: u32 = 65_535;
const UNKNOWN_ESCAPES: &[u8] = b"FIJLMOTUYijlmquy";

type Mistake = &'static str;

pub fn check(pattern: &str) -> Result<(), Mistake> {
    // Verbs, comments, callouts and literal spans change how the rest is read, and so do the flags `x` and `n`.
    let flags = |group: &str| {
        group.chars().take_while(|c| c.is_ascii_alphabetic() || "^-".contains(*c)).any(|c| "xn".contains(c))
    };
    if ["(*", "(?#", "(?C", r"\Q", r"\E"].iter().any(|mark| pattern.contains(mark))
        || pattern.split("(?").skip(1).any(flags)
    {
        return Ok(());
    }
    // haproxy tells PCRE2 to capture only the groups that have a name.
    let groups: usize = ["(?<", "(?P<", "(?'"].iter().map(|start| pattern.matches(start).count()).sum();
    let mut rest = pattern.as_bytes();
    let mut depth = 0_usize;
    let mut repeatable = false;
    while let [first, tail @ ..] = rest {
        if let Some(tail) = quantifier(rest)? {
            if !repeatable {
                return Err("a quantifier has nothing to repeat");
            }
            rest = tail.strip_prefix(b"?").or(tail.strip_prefix(b"+")).unwrap_or(tail);
            repeatable = false;
            continue;
        }
        (rest, repeatable) = match (first, tail) {
            (b'\\', [digit @ b'1'..=b'9', after @ ..])
                if usize::from(digit - b'0') > groups && !after.first().is_some_and(u8::is_ascii_digit) =>
            {
                return Err("a back reference needs a named group, as in (?<x>a)\\k<x>");
            }
            (b'\\', _) => (escape(tail)?, true),
            (b'[', _) => (class(tail)?, true),
            (b'(', _) => {
                depth += 1;
                match tail {
                    [b'?', b':' | b'=' | b'!' | b'>' | b'|', inside @ ..] => (inside, false),
                    [b'?', inside @ ..] => (inside, true),
                    _ => (tail, false),
                }
            }
            (b')', _) => {
                depth = depth.checked_sub(1).ok_or("a ')' closes no group")?;
                (tail, true)
            }
            (b'|' | b'^' | b'$', _) => (tail, false),
            _ => (tail, true),
        };
    }
    if depth == 0 { Ok(()) } else { Err("a '(' is not closed") }
}

/// What follows the quantifier at the start of `text`, if there is one. A brace that starts none is a literal.
fn quantifier(text: &[u8]) -> Result<Option<&[u8]>, Mistake> {
    let (counts, tail) = match text {
        [b'*' | b'+' | b'?', tail @ ..] => return Ok(Some(tail)),
        [b'{', tail @ ..] => tail.split_at(tail.iter().take_while(|byte| b"0123456789,".contains(byte)).count()),
        _ => return Ok(None),
    };
    let counts = String::from_utf8_lossy(counts);
    let (least, most) = counts.split_once(',').filter(|(_, most)| !most.is_empty()).unwrap_or_else(|| {
        let only = counts.strip_suffix(',').unwrap_or(&counts);
        (only, only)
    });
    match (least.parse::<u32>(), most.parse::<u32>(), tail.strip_prefix(b"}")) {
        (Ok(least), Ok(most), Some(_)) if least > most => Err("the numbers of a quantifier are out of order"),
        (Ok(_), Ok(most), Some(_)) if most > MOST_REPEATS => Err("a quantifier is above 65535"),
        (Ok(_), Ok(_), Some(tail)) => Ok(Some(tail)),
        _ => Ok(None),
    }
}

/// Takes what follows a backslash, and gives what follows the escape.
fn escape(text: &[u8]) -> Result<&[u8], Mistake> {
    match text {
        [] | [b'c'] => Err("it ends in the middle of an escape"),
        [letter, ..] if UNKNOWN_ESCAPES.contains(letter) => Err("it has an escape that PCRE2 does not know"),
        [b'c', _, tail @ ..] => Ok(tail),
        [b'x' | b'o' | b'p' | b'P' | b'g' | b'k', b'{', tail @ ..] => {
            let end = tail.iter().position(|&byte| byte == b'}').ok_or("a '{' of an escape is not closed")?;
            Ok(&tail[end + 1..])
        }
        [_, tail @ ..] => Ok(tail),
    }
}

/// Takes what follows a `[`, and gives what follows the class.
fn class(text: &[u8]) -> Result<&[u8], Mistake> {
    let mut rest = text.strip_prefix(b"^").unwrap_or(text);
    let mut is_first = true;
    // After an escape, it is unknown where the next item starts.
    let mut is_plain = true;
    loop {
        rest = match rest {
            [] => return Err("a '[' is not closed"),
            [b']', tail @ ..] if !is_first => return Ok(tail),
            [b'\\', tail @ ..] => {
                is_plain = false;
                escape(tail)?
            }
            [b'[', b':', name @ ..] => {
                is_plain = false;
                let length = name.iter().take_while(|byte| byte.is_ascii_lowercase() || b"^<>".contains(byte)).count();
                name[length..].strip_prefix(b":]").unwrap_or(name)
            }
            [low, b'-', high, tail @ ..] if !b"]\\[".contains(high) => {
                if is_plain && low > high {
                    return Err("a range in a class is out of order");
                }
                tail
            }
            [_, tail @ ..] => tail,
        };
        is_first = false;
    }
}
