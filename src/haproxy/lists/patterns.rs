//! From one list of CIDRs, or one table of policies, to another.

use std::collections::{BTreeMap, BTreeSet};

use super::Edit;
use crate::haproxy::config::table::{SIDE_KEY, USUAL_SIDE, part_of};

const SPARE_SIDE: &str = "b";
/// Edits times entries. haproxy searches a whole list for most edits, so past this a reload disturbs it less.
const MOST_WORK: usize = 20_000_000;

/// A client that both lists admit is never turned away.
pub fn of_cidrs(old: &str, new: &str) -> Result<Vec<Edit>, String> {
    let (old, new) = (BTreeSet::from_iter(old.lines()), BTreeSet::from_iter(new.lines()));
    let added = new.difference(&old).map(|&cidr| Edit::AddCidr(cidr.into()));
    let deleted = old.difference(&new).map(|&cidr| Edit::DeleteCidr(cidr.into()));
    within_bounds(added.chain(deleted).collect(), old.len().max(new.len()), "allowed_cidrs")
}

pub fn of_policies(old: &str, new: &str) -> Result<Vec<Edit>, String> {
    let (old_subjects, subjects) = (subjects(old), subjects(new));
    let (old, new) = (entries(old), entries(new));
    let key = |side, key| format!("{side}:{key}");
    // A lookup finds the longest key, which sorts after its starts. So the longest comes first and goes last.
    let added = new.iter().rev().filter(|(it, _)| !old.contains_key(*it));
    let changed = new.iter().filter(|(it, entry)| old.get(*it).is_some_and(|before| before != *entry));
    let deleted = old.keys().filter(|it| !new.contains_key(*it));
    let mut in_place = Vec::new();
    in_place.extend(added.map(|(it, &entry)| (it, Edit::AddEntry(key(USUAL_SIDE, it), entry.into()))));
    in_place.extend(changed.map(|(it, &entry)| (it, Edit::SetEntry(key(USUAL_SIDE, it), entry.into()))));
    in_place.extend(deleted.map(|it| (it, Edit::DeleteEntry(key(USUAL_SIDE, it)))));
    let parts: BTreeSet<_> = in_place.iter().map(|(it, _)| part_of(it)).collect();
    let mut edits: Vec<_> = in_place.into_iter().map(|(_, edit)| edit).collect();

    // A request could find one part old and another new. So a copy of the new table serves meanwhile.
    if parts.len() > 1 || old_subjects != subjects {
        let turn_to = |side: &str| [Edit::SetEntry(SIDE_KEY.into(), format!("{side}{subjects}")), Edit::AwaitThreads];
        let copy = new.iter().map(|(it, &entry)| Edit::AddEntry(key(SPARE_SIDE, it), entry.into()));
        let without_copy = new.keys().map(|it| Edit::DeleteEntry(key(SPARE_SIDE, it)));
        edits = copy.chain(turn_to(SPARE_SIDE)).chain(edits).chain(turn_to(USUAL_SIDE)).chain(without_copy).collect();
    }
    within_bounds(edits, old.len().max(new.len()), "policies")
}

/// What follows the letter in the entry of `SIDE_KEY`, which is the first.
fn subjects(table: &str) -> &str {
    let entry = table.lines().next().unwrap_or_default();
    entry.find('|').map_or("", |start| &entry[start..])
}

/// By their keys, without the side.
fn entries(table: &str) -> BTreeMap<&str, &str> {
    table.lines().filter_map(|line| line.strip_prefix(USUAL_SIDE)?.strip_prefix(':')?.split_once(' ')).collect()
}

fn within_bounds(edits: Vec<Edit>, entries: usize, what: &str) -> Result<Vec<Edit>, String> {
    let is_light = edits.len().saturating_mul(entries) <= MOST_WORK;
    is_light.then_some(edits).ok_or_else(|| format!("too many {what} changed or moved at once"))
}
