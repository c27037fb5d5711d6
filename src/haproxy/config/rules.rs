//! What one rule tests, and what has to be taken from a request for that.

use std::collections::{BTreeMap, BTreeSet};

use percent_encoding::percent_decode_str;
use serde::Serialize;

use super::quote::{self, regsub};
use super::{barring, regex, spelling};
use crate::model::{Comparison, Rule, RuleType};

/// haproxy reads 64 words of a line.
pub const VALUES_PER_LINE: usize = 48;

/// Headers in which ordinary clients list things that all hold at once, so that no item overrules another.
const LISTS: [&str; 9] = [
    "accept",
    "accept-charset",
    "accept-encoding",
    "accept-language",
    "cache-control",
    "connection",
    "te",
    "upgrade",
    "via",
];

/// What a listener's rules look at. `templates/request.j2` prepares that and no more.
#[derive(Default, Serialize)]
pub struct Needs {
    pub path: bool,
    escaped_path: bool,
    split_path: bool,
    /// Its sample.
    pub folded_path: Option<String>,
    path_on_one_line: bool,
    pub parameters: bool,
    pub host: bool,
    port: bool,
    verify_result: bool,
    /// By name.
    cookies: BTreeMap<String, Cookie>,
    /// The names of headers, in lower case.
    #[serde(skip)]
    headers: BTreeSet<String>,
}

/// haproxy ends a cookie at a comma and not at a quoted `;`. Members split at each `;`, and take the first or the last
/// cookie of a name.
#[derive(Serialize)]
struct Cookie {
    variable: String,
    presence: String,
    first: String,
    last: String,
}

/// The parts of a rule's condition. The tests of each are alternatives.
#[derive(Default)]
pub struct Tests {
    pub matches: Alternatives,
    /// Plain text that a pattern cannot match without. Looking for it costs far less.
    pub starts: Option<Alternatives>,
    /// The matcher reached a limit, so `matches` means nothing.
    pub gave_up: Vec<String>,
    /// For an inverted rule: one of several values does not match, and a member may take that one.
    pub dissents: Vec<String>,
    /// A condition without which `dissents` does not count.
    pub is_repeated: Option<String>,
}

/// Tests, each with the values that it accepts.
#[derive(Default)]
pub struct Alternatives(Vec<(String, Vec<String>)>);

/// A rule that a tree of prefixes can answer: the path or the host is, or starts with, one of some texts.
pub struct Literal {
    pub subject: Subject,
    pub is_whole: bool,
    pub texts: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Host,
    Path,
    FoldedPath,
}

/// Samples to compare with a value.
struct Comparing {
    samples: Vec<String>,
    comparison: Comparison,
    /// Any of them will do.
    texts: Vec<Vec<u8>>,
    ignores_case: bool,
}

impl Needs {
    /// `rejects` says that the rule's policy does, and `port` is its listener's.
    pub fn tests(&mut self, rule: &Rule, rejects: bool, port: u16) -> Tests {
        let key = rule.key.as_deref().unwrap_or_default();
        let keyed = |fetch: &str| format!("{fetch}({})", quote::token_argument(key));
        let only = |test: String| Tests { matches: Alternatives(vec![(test, Vec::new())]), ..Tests::default() };
        match rule.kind {
            RuleType::Path | RuleType::FileType if rejects && rule.invert => self.allowed_path(rule),
            RuleType::Path | RuleType::FileType => self.path(rule, rejects).tests(),
            RuleType::HostName => self.host(rule, port).tests(),
            RuleType::Header if rule.is_on_host() => self.host(rule, port).tests(),
            RuleType::Header => {
                let name = key.to_ascii_lowercase();
                // The first sees each item of a list, and the second a whole value that has a comma in it.
                let samples = vec![keyed("req.hdr"), keyed("req.fhdr")];
                let several = |count| format!("{{ {} -m int gt 1 }}", quote::word(&keyed(count)));
                let is_repeated = match dissents(rule, &samples[..1]).pop() {
                    Some(item) if !LISTS.contains(&&*name) => format!("{} {{ {item} }}", several("req.hdr_cnt")),
                    _ => several("req.fhdr_cnt"),
                };
                self.headers.insert(name);
                let dissents = dissents(rule, &samples[1..]);
                Tests { dissents, is_repeated: Some(is_repeated), ..Comparing::new(rule, samples).tests() }
            }
            RuleType::Cookie => self.cookie(rule, key, keyed("req.cook")),
            RuleType::SslConnHasCert => only("ssl_c_used".to_owned()),
            RuleType::SslVerifyResult => {
                self.verify_result = true;
                only(format!("var(req.verify_result) -m int eq {}", quote::word(&rule.value)))
            }
            RuleType::SslDnField => Comparing::new(rule, vec![keyed("ssl_c_s_dn")]).tests(),
        }
    }

    /// What `tests` would compare, if it is that simple.
    pub fn literal(&mut self, rule: &Rule, rejects: bool, port: u16) -> Option<Literal> {
        let is_whole = rule.comparison == Comparison::EqualTo;
        let Comparing { samples, texts, ignores_case, .. } = match rule.kind {
            _ if rule.invert => return None,
            RuleType::Path if is_whole || rule.comparison == Comparison::StartsWith => self.path(rule, rejects),
            _ if is_whole && rule.is_on_host() => self.host(rule, port),
            _ => return None,
        };
        let subject = match &*samples.concat() {
            "var(txn.host)" => Subject::Host,
            "var(txn.path)" => Subject::Path,
            "var(txn.folded_path)" => Subject::FoldedPath,
            _ => return None,
        };
        // The variables that are compared without case have no capitals.
        let text = |text: Vec<u8>| String::from_utf8(if ignores_case { text.to_ascii_lowercase() } else { text }).ok();
        Some(Literal { subject, is_whole, texts: texts.into_iter().map(text).collect::<Option<_>>()? })
    }

    pub fn fold_path(&mut self) {
        self.folded_path.get_or_insert_with(|| quote::word(&barring::folded_path()));
    }

    /// Patterns for names that no rule has, but that a CGI-style member takes for one that a rule has.
    pub fn header_aliases(&self) -> Vec<String> {
        let mut spellings: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for name in self.headers.iter().filter(|name| name.contains(['-', '_'])) {
            let loose = name.split(['-', '_']).map(regex::literal).collect::<Vec<_>>().join("[-_.]");
            spellings.entry(loose).or_default().push(regex::literal(name));
        }
        let pattern = |(loose, known): (String, Vec<String>)| {
            quote::word(&format!("(?<![^,])(?!(?:{})(?![^,])){loose}(?![^,])", known.join("|")))
        };
        spellings.into_iter().map(pattern).collect()
    }

    /// Patterns for what only some members read as a cookie that a rule has, or as another value of it.
    pub fn cookie_aliases(&self) -> Vec<String> {
        // Python writes these escapes itself, and would read any other too.
        let usual = r#"[^\\"]++|\\(?:["\\]|054|073|0[0-3][0-7]|177|[23][0-7]{2})"#;
        let mut spellings: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for name in self.cookies.keys() {
            spellings.entry(name.to_ascii_lowercase()).or_default().push(regex::literal(name));
        }
        let pattern = |name: &String| {
            // Once for all the names that differ only in case.
            let known = spellings.remove(&name.to_ascii_lowercase()).map(|known| known.join("|"));
            let name = regex::literal(name);
            let other_case = known.map(|known| format!(r"(?<![^;,\s])(?!{known})(?i:{name})\s*+=|"));
            let after_space = format!(r"[^;,\s]\s++{name}=");
            let escaped = format!(r#"(?<![^;,\s]){name}\s*+=\s*+"(?:{usual})*+\\"#);
            quote::word(&format!("{}{after_space}|{escaped}", other_case.unwrap_or_default()))
        };
        self.cookies.keys().map(pattern).collect()
    }

    /// Every reading has to be allowed, so a pattern that takes an escaped slash in one takes it in the others.
    fn allowed_path(&mut self, rule: &Rule) -> Tests {
        let tests = self.path(rule, false).tests();
        let (sample, wider) = match spelling::path_pattern(&rule.value) {
            Some(pattern) => ("var(txn.path)", spelling::with_escaped_slashes(&pattern)),
            None => ("var(txn.split_path)", spelling::with_decoded_slashes(&rule.value)),
        };
        let Some(wider) = wider.filter(|_| rule.comparison == Comparison::Regex) else { return tests };
        self.split_path |= sample.contains("split_path");
        tests.or(Comparing { texts: vec![wider.into()], ..Comparing::new(rule, vec![sample.to_owned()]) }.tests())
    }

    /// Some members ignore letter case and a final slash, so a rule that bars a path does too.
    fn path(&mut self, rule: &Rule, bars: bool) -> Comparing {
        self.path = true;
        self.parameters |= rule.value.contains(';');
        let mut comparing = Comparing::new(rule, vec!["var(txn.path)".to_owned()]);
        let decoded = percent_decode_str(&rule.value).decode_utf8_lossy();
        if bars {
            self.fold_path();
        }
        if rule.comparison == Comparison::Regex {
            self.path_on_one_line = true;
            let mut folded = barring::folded_sample(&decoded);
            match spelling::path_pattern(&rule.value) {
                Some(pattern) => comparing.texts = vec![pattern.into()],
                None => {
                    (self.escaped_path, comparing.samples) = (true, vec!["var(txn.escaped_path)".to_owned()]);
                    folded = "var(txn.escaped_path),lower".to_owned();
                }
            }
            // Ignoring case would turn `[A-Z]` or `[^a-z]` into something else.
            if bars && !spelling::has_capitals(&rule.value) {
                comparing.samples.push(folded);
            }
            if bars && barring::minds_the_end(&rule.value) {
                comparing.samples.extend(comparing.samples.last().map(|it| barring::without_final_slash(it)));
            }
            return comparing;
        }
        match spelling::path_texts(&rule.value) {
            Some(mut texts) if bars => {
                let folded = barring::folded_sample(&decoded);
                if decoded.is_ascii() {
                    comparing.samples = vec![folded];
                } else {
                    comparing.samples.push(folded);
                    texts.extend(
                        texts.clone().iter().flat_map(|it| str::from_utf8(it)).map(|it| barring::folded(it).into()),
                    );
                }
                texts.extend(texts.clone().iter().filter_map(|text| barring::twin(rule, text)));
                (comparing.texts, comparing.ignores_case) = (texts, true);
            }
            Some(texts) => comparing.texts = texts,
            None => (comparing.samples, comparing.ignores_case) = (vec!["path".to_owned()], true),
        }
        match (rule.kind, rule.comparison) {
            // A file's type is the end of its path.
            (RuleType::FileType, Comparison::EqualTo) => comparing.comparison = Comparison::EndsWith,
            (RuleType::FileType, Comparison::StartsWith | Comparison::Contains) => {
                for sample in &mut comparing.samples {
                    let path = if bars { barring::without_final_slash(sample) } else { sample.clone() };
                    *sample = format!("{path},field(-1,/),{},field(-1,.)", regsub(r"^[^.]*+\z", "", ""));
                }
            }
            _ => {}
        }
        comparing
    }

    fn host(&mut self, rule: &Rule, port: u16) -> Comparing {
        self.host = true;
        let text = match rule.comparison {
            Comparison::Regex => rule.value.to_string(),
            comparison => spelling::host_text(&rule.value, comparison, port),
        };
        let mut samples = vec!["var(txn.host)".to_owned()];
        let final_dots = [r"\.$", r"\.)$", r"\.\z", "[.]$"];
        if rule.comparison == Comparison::Regex && final_dots.iter().any(|dot| text.contains(dot)) {
            samples.push("var(txn.host),concat(.)".to_owned());
        }
        if text.replace("(?:", "").contains(':') {
            self.port = true;
            samples.push("var(txn.host_and_port)".to_owned());
        }
        Comparing { samples, comparison: rule.comparison, texts: vec![text.into()], ignores_case: true }
    }

    fn cookie(&mut self, rule: &Rule, name: &str, fetch: String) -> Tests {
        let number = self.cookies.len() + 1;
        let Cookie { variable, .. } = self.cookies.entry(name.to_owned()).or_insert_with(|| Cookie::new(name, number));
        let ends = ["first", "last"].map(|end| format!("var({variable}.{end})"));
        let written = [&[fetch][..], &ends].concat();
        // Many members remove quotes and decode escapes. Those that are bad, or of a control character, stay.
        let (unquote, hide) = (regsub(r#"^"|"$"#, "", "g"), regsub("%(?![2-9a-f][0-9a-f])", r"\x01", "gi"));
        let decode = format!("{unquote},{hide},url_dec,{}", regsub(r"\x01", "%", "g"));
        let decoded = written.iter().map(|sample| format!("{sample},{decode}"));
        let tests = Comparing::new(rule, written.iter().cloned().chain(decoded).collect()).tests();
        Tests { dissents: dissents(rule, &written), ..tests }
    }
}

impl Tests {
    /// Not for tests that have `dissents`.
    pub fn or(self, other: Tests) -> Tests {
        Tests {
            matches: self.matches.or(other.matches),
            starts: self.starts.zip(other.starts).map(|(own, other)| own.or(other)),
            gave_up: [self.gave_up, other.gave_up].concat(),
            ..Tests::default()
        }
    }
}

impl Alternatives {
    fn or(mut self, other: Alternatives) -> Alternatives {
        for (test, values) in other.0 {
            match self.0.iter_mut().find(|(own, _)| *own == test) {
                Some((_, own)) => own.extend(values),
                None => self.0.push((test, values)),
            }
        }
        self
    }

    pub fn lines(&self) -> Vec<String> {
        let lines = |(test, values): &(String, Vec<String>)| match values[..] {
            [] => vec![test.clone()],
            // After `--`, a value that starts with a hyphen is not a flag.
            _ => values.chunks(VALUES_PER_LINE).map(|values| format!("{test} -- {}", values.join(" "))).collect(),
        };
        self.0.iter().flat_map(lines).collect()
    }
}

impl Cookie {
    fn new(name: &str, number: usize) -> Self {
        let start = format!(r"[ \t]*+{}[ \t]*+=[ \t]*+", regex::literal(name));
        let value = |skip: &str| {
            let before = regsub(&format!(r"\A(?s:.*{skip})(?<![^\n])cookie:(?:.*{skip};)?{skip}{start}"), "", "");
            quote::word(&format!(r#"req.hdrs,{before},{},rtrim(" ")"#, regsub(r"(?s)[;\r\n].*", "", "")))
        };
        let presence = quote::word(&format!("(?:^|;){start}"));
        Cookie { variable: format!("req.cookie{number}"), presence, first: value("?"), last: value("") }
    }
}

impl Comparing {
    fn new(rule: &Rule, samples: Vec<String>) -> Self {
        Comparing {
            samples,
            comparison: rule.comparison,
            texts: vec![rule.value.as_bytes().into()],
            ignores_case: false,
        }
    }

    fn tests(self) -> Tests {
        let method = match self.comparison {
            Comparison::EqualTo => "str",
            Comparison::StartsWith => "beg",
            Comparison::EndsWith => "end",
            Comparison::Contains => "sub",
            Comparison::Regex => "reg",
        };
        let (flag, letter) = if self.ignores_case { (" -i", "i") } else { ("", "") };
        let compare = |method: &str, values: Vec<String>| {
            let test = |sample: &String| (format!("{}{flag} -m {method}", quote::word(sample)), values.clone());
            Alternatives(self.samples.iter().map(test).collect())
        };
        let matches = compare(method, self.texts.iter().map(|text| quote::bytes(text)).collect());
        if self.comparison != Comparison::Regex {
            return Tests { matches, ..Tests::default() };
        }
        let patterns = || self.texts.iter().map(|pattern| String::from_utf8_lossy(pattern));
        let start = |pattern: &str| {
            let (start, method) = (regex::start(pattern), if pattern.starts_with('^') { "beg" } else { "sub" });
            (start.len() > 1).then(|| compare(method, vec![quote::word(&start)]))
        };
        let starts = patterns().try_fold(Alternatives::default(), |all, pattern| Some(all.or(start(&pattern)?)));
        let watched = patterns().filter(|pattern| regex::may_give_up(pattern));
        let gave_up = watched.flat_map(|pattern| misses(&self.samples, &regex::sure_to_match(&pattern), letter));
        Tests { matches, starts, gave_up: gave_up.collect(), ..Tests::default() }
    }
}

fn dissents(rule: &Rule, samples: &[String]) -> Vec<String> {
    let text = regex::literal(&rule.value);
    let pattern = match rule.comparison {
        _ if !rule.invert => return Vec::new(),
        Comparison::EqualTo => format!("^{text}$"),
        Comparison::StartsWith => format!("^{text}"),
        Comparison::EndsWith => format!("{text}$"),
        Comparison::Contains => text,
        Comparison::Regex => rule.value.to_string(),
    };
    misses(samples, &pattern, "")
}

/// Tests for a value in which the pattern is not found. An ACL can only ask whether any value matches, so a match is
/// first marked with a line break, which no value has.
fn misses(samples: &[String], pattern: &str, flags: &str) -> Vec<String> {
    let mark = regsub(&regex::without_captures(pattern), r"\x0a", flags);
    samples.iter().map(|sample| format!(r"{} -m reg '\A[^\n]*+\z'", quote::word(&format!("{sample},{mark}")))).collect()
}
