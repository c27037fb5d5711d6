//! What one rule tests, and what has to be taken from a request for that.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::quote::{self, regsub};
use super::{regex, spelling};
use crate::model::{Comparison, Rule, RuleType};

/// What a listener's rules look at. `templates/request.j2` prepares that and no more.
#[derive(Default, Serialize)]
pub struct Needs {
    pub path: bool,
    escaped_path: bool,
    path_on_one_line: bool,
    pub parameters: bool,
    host: bool,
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
    pub matches: Vec<String>,
    /// The matcher reached a limit, so `matches` means nothing.
    pub gave_up: Vec<String>,
    /// For an inverted rule: one of several values does not match, and a member may take that one.
    pub dissents: Vec<String>,
    /// A condition without which `dissents` does not count.
    pub is_repeated: Option<String>,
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
        let only = |test: String| Tests { matches: vec![test], ..Tests::default() };
        match rule.kind {
            RuleType::Path | RuleType::FileType => self.path(rule, rejects && !rule.invert).tests(),
            RuleType::HostName => self.host(rule, port).tests(),
            RuleType::Header if key.eq_ignore_ascii_case("host") => self.host(rule, port).tests(),
            RuleType::Header => {
                self.headers.insert(key.to_ascii_lowercase());
                let is_repeated = format!("{{ {} -m int gt 1 }}", quote::word(&keyed("req.fhdr_cnt")));
                // The first sees each item of a list, and the second a whole value that has a comma in it.
                let tests = Comparing::new(rule, vec![keyed("req.hdr"), keyed("req.fhdr")]).tests();
                Tests { dissents: dissents(rule, &[keyed("req.fhdr")]), is_repeated: Some(is_repeated), ..tests }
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

    /// Some members ignore letter case, so a rule that `bars` a path does too.
    fn path(&mut self, rule: &Rule, bars: bool) -> Comparing {
        self.path = true;
        self.parameters |= rule.value.contains(';');
        let mut comparing = Comparing::new(rule, vec!["var(txn.path)".to_owned()]);
        if rule.comparison == Comparison::Regex {
            self.path_on_one_line = true;
            match spelling::path_pattern(&rule.value) {
                Some(pattern) => comparing.texts = vec![pattern.into()],
                None => (self.escaped_path, comparing.samples) = (true, vec!["var(txn.escaped_path)".to_owned()]),
            }
            // Ignoring case would turn `[A-Z]` or `[^a-z]` into something else.
            if bars && !spelling::has_capitals(&rule.value) {
                comparing.samples.push(format!("{},lower", comparing.samples[0]));
            }
            return comparing;
        }
        match spelling::path_texts(&rule.value) {
            Some(texts) => (comparing.texts, comparing.ignores_case) = (texts, bars),
            None => (comparing.samples, comparing.ignores_case) = (vec!["path".to_owned()], true),
        }
        match (rule.kind, rule.comparison) {
            // A file's type is the end of its path.
            (RuleType::FileType, Comparison::EqualTo) => comparing.comparison = Comparison::EndsWith,
            (RuleType::FileType, Comparison::StartsWith | Comparison::Contains) => {
                comparing.samples[0] += &format!(",field(-1,/),{},field(-1,.)", regsub(r"^[^.]*+\z", "", ""));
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
        let decoded = ends.iter().map(|end| format!("{end},{decode}"));
        let tests = Comparing::new(rule, written.iter().cloned().chain(decoded).collect()).tests();
        Tests { dissents: dissents(rule, &written), ..tests }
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
        let texts = self.texts.iter().map(|text| quote::bytes(text)).collect::<Vec<_>>().join(" ");
        // After `--`, a value that starts with a hyphen is not a flag.
        let matches = self.samples.iter().map(|sample| format!("{}{flag} -m {method} -- {texts}", quote::word(sample)));
        let gave_up = self.texts.iter().filter(|_| self.comparison == Comparison::Regex).flat_map(|pattern| {
            misses(&self.samples, &regex::sure_to_match(&String::from_utf8_lossy(pattern)), letter)
        });
        Tests { matches: matches.collect(), gave_up: gave_up.collect(), ..Tests::default() }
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
