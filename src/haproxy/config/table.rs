//! A listener's plain policies as one map, in which a request is looked up a few times however many there are.
//!
//! A key is `a:HOST|PATH`, and matches a request that starts with it. The host is left out if any will do, `!` stands
//! for `|` if the path is folded, and a last `|` says that the path ends there. So the keys fall into four *parts*, each
//! with a lookup of its own. A lookup finds the longest key, whose entry is that of the first policy among all that
//! match then. Of the four entries, the one with the lowest place wins.
//!
//! An entry is `PLACE|ACTION|POOL'S NUMBER|TARGET|BACKEND FOR WEBSOCKETS`, then the place and the pool's number of the
//! first policy that counts as a fallback.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::attachments::Attachments;
use super::names::{List, ListKind, Route};
use super::quote::{self, regsub};
use super::rules::{Literal, Needs, Subject};
use crate::model::{Action, Policy, REDIRECT_CODES, steers};

/// Its entry is the letter that the keys in force start with, then what a request needs: `|host`, `|path`, `|fold`, the
/// number of each part that has keys, and `|single` if one lookup will do. Only during a live change is the letter not
/// `USUAL_SIDE`.
pub const SIDE_KEY: &str = "side";
pub const USUAL_SIDE: &str = "a";

/// A place is this many times the number of batches before the policy, plus what tells it from others between them.
const PLACES_PER_BATCH: u64 = 100_000;
const NO_VERDICT: &str = "9999999999|none|-1|-|-";
const NO_FALLBACK: &str = "9999999999|-1";
/// Of a path or a target, so that an entry fits into a command.
const LONGEST_TEXT: usize = 2_000;

/// A policy that the table can hold.
pub struct Plain {
    keys: Vec<String>,
    /// For a redirect, its action and target.
    redirect: Option<(String, String)>,
}

impl Plain {
    /// It has a rule that names the host, one that names the path or its start, or both.
    pub fn new(policy: &Policy, port: u16, needs: &mut Needs) -> Option<Self> {
        let redirect = match &policy.action {
            Action::Reject | Action::RedirectToPool(_) => None,
            Action::RedirectToUrl { url, code } => Some(redirect("location", url, *code)?),
            Action::RedirectPrefix { prefix, code } => Some(redirect("prefix", prefix.trim_end_matches('/'), *code)?),
        };
        let (mut host, mut path) = (None, None);
        for rule in policy.rules.iter().filter(|rule| rule.admin_state_up) {
            let literal = needs.literal(rule, policy.action == Action::Reject, port)?;
            let is_host = literal.subject == Subject::Host;
            let fits = |text: &String| is_one_field(text) && !text.contains(if is_host { '!' } else { '#' });
            let place = if is_host { &mut host } else { &mut path };
            if !literal.texts.iter().all(fits) || place.replace(literal).is_some() {
                return None;
            }
        }
        let host = host.map(|host| host.texts.concat()).unwrap_or_default();
        let keys = match path {
            None => vec![format!("{host}|")],
            Some(Literal { subject, is_whole, texts }) => {
                let (start, end) = (if subject == Subject::Path { "|" } else { "!" }, if is_whole { "|" } else { "" });
                texts.iter().map(|text| format!("{host}{start}{text}{end}")).collect()
            }
        };
        Some(Self { keys, redirect })
    }
}

fn redirect(kind: &str, target: &str, code: u16) -> Option<(String, String)> {
    (is_one_field(target) && REDIRECT_CODES.contains(&code)).then(|| (format!("{kind}{code}"), target.to_owned()))
}

/// Whether it means only itself in an entry, in a map's file and on the runtime socket.
fn is_one_field(text: &str) -> bool {
    let is_special = |letter: char| steers(letter) || " |;\\<".contains(letter);
    (1..=LONGEST_TEXT).contains(&text.len()) && !text.contains(is_special)
}

/// The number of a key's part. The key is without its side.
pub fn part_of(key: &str) -> Option<u8> {
    key.find(['|', '!']).map(|host_length| part(host_length > 0, key[host_length..].starts_with('!')))
}

fn part(has_host: bool, is_folded: bool) -> u8 {
    u8::from(has_host) + 2 * u8::from(is_folded)
}

/// The lowest place of the policies that come after so many batches.
pub fn place_after(batches: usize) -> u64 {
    batches as u64 * PLACES_PER_BATCH
}

#[derive(Default)]
pub(super) struct Table {
    /// Each policy's half of an entry, in their order.
    halves: Vec<String>,
    keys: BTreeMap<String, Firsts>,
    place: u64,
    last_part: Option<u8>,
}

/// Indices in `halves`.
#[derive(Clone, Copy)]
struct Firsts {
    verdict: usize,
    fallback: usize,
}

const NONE: Firsts = Firsts { verdict: usize::MAX, fallback: usize::MAX };

/// A pool that a policy leads to.
pub(super) struct Choice<'a> {
    pub number: u64,
    pub route: Route<'a>,
    pub is_fallback: bool,
}

impl Table {
    /// Adds the next policy, which comes after so many batches.
    pub fn push(&mut self, Plain { keys, redirect }: Plain, choice: Option<Choice>, batches: usize) {
        // Neighbours in one part share a place, so that most policies come and go without moving any other.
        let part = keys.first().and_then(|key| part_of(key));
        self.place += u64::from(self.last_part.is_some_and(|last| Some(last) != part));
        (self.place, self.last_part) = (self.place.max(place_after(batches)), part);

        let place = self.place;
        let mut own = Firsts { verdict: self.halves.len(), ..NONE };
        self.halves.push(match (&choice, redirect) {
            (Some(Choice { number, route: Route { backend, websocket_backend, .. }, .. }), _) => {
                format!("{place:010}|pool|{number}|{backend}|{}", websocket_backend.unwrap_or(backend))
            }
            (None, Some((action, target))) => format!("{place:010}|{action}|-1|{target}|-"),
            (None, None) => format!("{place:010}|reject|-1|-|-"),
        });
        if let Some(Choice { number, is_fallback: true, .. }) = choice {
            own.fallback = self.halves.len();
            self.halves.push(format!("{place:010}|{number}"));
        }
        for key in keys {
            self.keys.entry(key).and_modify(|firsts| *firsts = firsts.or(own)).or_insert(own);
        }
    }

    fn text(&self, needs: &Needs) -> String {
        let subjects = [("|host", needs.host), ("|path", needs.path), ("|fold", needs.folded_path.is_some())];
        let subjects: String = subjects.into_iter().filter_map(|(word, is_needed)| is_needed.then_some(word)).collect();
        let parts: BTreeSet<_> = self.keys.keys().filter_map(|key| part_of(key)).collect();
        // With no host to put in it, the lookup by host and path finds the keys that have none.
        let is_single = parts.iter().all(|&it| it == part(needs.host, false));
        let parts: String =
            parts.iter().map(|it| format!("|{it}")).chain(is_single.then(|| "|single".into())).collect();
        let mut text = format!("{SIDE_KEY} {USUAL_SIDE}{subjects}{parts}\n{USUAL_SIDE}: {NO_VERDICT}|{NO_FALLBACK}\n");
        let mut starts: Vec<(&str, Firsts)> = Vec::new();
        for (key, own) in &self.keys {
            while starts.pop_if(|(start, _)| !key.starts_with(*start)).is_some() {}
            let firsts = starts.last().map_or(*own, |(_, inherited)| own.or(*inherited));
            starts.push((key, firsts));
            let half = |index, otherwise| self.halves.get(index).map_or(otherwise, String::as_str);
            let (verdict, fallback) = (half(firsts.verdict, NO_VERDICT), half(firsts.fallback, NO_FALLBACK));
            text.extend([USUAL_SIDE, ":", key, " ", verdict, "|", fallback, "\n"]);
        }
        text
    }

    /// It has every lookup and action, used or not, so that only its file changes with its policies. So it comes to
    /// need the host and the path, though they are taken from a request only if the file says so.
    pub fn view(&self, port: u16, needs: &mut Needs, files: &mut Attachments) -> TableView {
        let file = files.add_list(List { port, kind: ListKind::Policies }, self.text(needs));
        (needs.host, needs.path) = (true, true);
        needs.fold_path();
        let mut lookups = Vec::new();
        for (variable, separator) in [("txn.path", '|'), ("txn.folded_path", '!')] {
            let is_folded = separator == '!';
            // A path's own `|` must not pass for its end.
            let preparation = Some(quote::word(&format!("var({variable}),{}", regsub("[|]", "#", "g"))));
            let sample = format!("var(req.side),concat(:{separator},req.key,|)");
            lookups.push(Lookup { part: part(false, is_folded), preparation, sample, is_folded });
            let sample = format!("var(req.side),concat(:,txn.host,{separator}),concat(,req.key,|)");
            lookups.push(Lookup { part: part(true, is_folded), preparation: None, sample, is_folded });
        }
        let action = |name: &str, words: &str| ActionView { name: name.to_owned(), words: words.to_owned() };
        let mut actions =
            vec![action("pool", "set-var(txn.policy) var(req.route),field(3,|)"), action("reject", "deny")];
        for kind in ["location", "prefix"] {
            let words = |code| format!("redirect {kind} %[var(req.route),field(4,|)] code {code}");
            actions.extend(REDIRECT_CODES.map(|code| action(&format!("{kind}{code}"), &words(code))));
        }
        TableView { file, side_key: SIDE_KEY, no_verdict: NO_VERDICT, no_fallback: NO_FALLBACK, lookups, actions }
    }
}

impl Firsts {
    fn or(self, other: Self) -> Self {
        Self { verdict: self.verdict.min(other.verdict), fallback: self.fallback.min(other.fallback) }
    }
}

#[derive(Serialize)]
pub struct TableView {
    file: String,
    side_key: &'static str,
    no_verdict: &'static str,
    no_fallback: &'static str,
    lookups: Vec<Lookup>,
    actions: Vec<ActionView>,
}

#[derive(Serialize)]
struct Lookup {
    part: u8,
    /// The sample for `req.key`, unless that is as the last lookup had it.
    preparation: Option<String>,
    sample: String,
    is_folded: bool,
}

#[derive(Serialize)]
struct ActionView {
    name: String,
    words: String,
}
