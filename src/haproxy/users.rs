//! Whom each haproxy runs as.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Group, User};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{Uid, getpriority_user};

use crate::model::Id;
use crate::settings;

const NOBODY: u32 = 65534;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
}

pub struct Users {
    uids: Uids,
    /// Without one, each process is in the group that has its uid's number.
    gid: Option<u32>,
}

enum Uids {
    Shared(u32),
    /// Each load balancer has a number of its own. The configuration files are the record.
    Separate {
        range: RangeInclusive<u32>,
        given: Mutex<Given>,
    },
}

#[derive(Default)]
struct Given {
    by_id: BTreeMap<Id, u32>,
    uids: BTreeSet<u32>,
}

impl Users {
    pub fn new(settings: &settings::Haproxy) -> Result<Self> {
        let gid = settings.user_group.as_deref().map(gid_of).transpose()?;
        let uids = match settings.uid_range.clone() {
            Some(range) => Uids::Separate { range, given: Mutex::default() },
            None => Uids::Shared(User::from_name("nobody")?.map_or(NOBODY, |user| user.uid.as_raw())),
        };
        Ok(Self { uids, gid })
    }

    /// A container may have only the first 65,536 uids, and haproxy could then not give up root.
    pub fn check_range(&self) -> Result<()> {
        let Uids::Separate { range, .. } = &self.uids else { return Ok(()) };
        // A kernel without user namespaces has no such file.
        let is_usable = std::fs::read_to_string("/proc/self/uid_map").map_or(true, |map| maps(&map, range));
        let (first, last) = (range.start(), range.end());
        ensure!(is_usable, "this container lacks the uids {first}-{last}: set `uid_range` in [haproxy] to free ones");
        Ok(())
    }

    /// Keeps for a load balancer the number that an earlier agent gave it.
    pub fn reserve(&self, id: &Id, uid: u32) {
        if let Uids::Separate { range, given } = &self.uids {
            let mut given = given.lock();
            if range.contains(&uid)
                && given.uids.insert(uid)
                && let Some(earlier) = given.by_id.insert(id.clone(), uid)
            {
                given.uids.remove(&earlier);
            }
        }
    }

    pub fn of(&self, id: &Id) -> Result<Credentials> {
        let uid = self.uid_of(id)?;
        Ok(Credentials { uid, gid: self.gid.unwrap_or(uid) })
    }

    fn uid_of(&self, id: &Id) -> Result<u32> {
        let (range, mut given) = match &self.uids {
            Uids::Shared(uid) => return Ok(*uid),
            Uids::Separate { range, given } => (range, given.lock()),
        };
        if let Some(&uid) = given.by_id.get(id) {
            return Ok(uid);
        }
        // Starting from the id gives a load balancer the same number again after it was stopped or rebuilt.
        let (first, last) = (*range.start(), *range.end());
        let hash = id.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        let preferred = first + hash % (last - first).saturating_add(1);
        let taken = &given.uids;
        let uid = (preferred..=last).chain(first..preferred).find(|uid| !taken.contains(uid) && !has_a_process(*uid));
        let uid = uid.with_context(|| format!("every uid from {first} to {last} is taken: widen `uid_range`"))?;
        given.uids.insert(uid);
        given.by_id.insert(id.clone(), uid);
        Ok(uid)
    }

    pub fn release(&self, id: &Id) {
        if let Uids::Separate { given, .. } = &self.uids {
            let mut given = given.lock();
            given.by_id.remove(id).inspect(|uid| _ = given.uids.remove(uid));
        }
    }
}

fn gid_of(name: &str) -> Result<u32> {
    let group = Group::from_name(name)?;
    let group = group.with_context(|| format!("there is no group {name}: set `user_group` in [haproxy]"))?;
    ensure!(group.gid.as_raw() != 0, "`user_group` in [haproxy] must not be root's group");
    Ok(group.gid.as_raw())
}

/// It may be another agent's haproxy, or any other program. This is the one call that asks by uid.
fn has_a_process(uid: u32) -> bool {
    getpriority_user(Uid::from_raw(uid)) != Err(Errno::SRCH)
}

/// Each line of a `uid_map` has its first uid here, the same outside, and a count.
fn maps(map: &str, range: &RangeInclusive<u32>) -> bool {
    let covered = |line: &str| {
        let mut numbers = line.split_whitespace().flat_map(str::parse::<u64>);
        let (first, count) = (numbers.next()?, numbers.nth(1)?);
        (first + count).min(u64::from(*range.end()) + 1).checked_sub(first.max((*range.start()).into()))
    };
    map.lines().filter_map(covered).sum::<u64>() > u64::from(range.end() - range.start())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example::id;

    #[test]
    fn no_two_load_balancers_hold_one_number() {
        let users = Users { uids: Uids::Separate { range: 66000..=66001, given: Mutex::default() }, gid: None };
        users.reserve(&id("kept"), 66001);
        users.reserve(&id("copied"), 66001);
        users.reserve(&id("outside"), 65534);
        let uid = |name| users.of(&id(name)).map(|user| user.uid).map_err(|error| error.to_string());
        assert_eq!([uid("copied"), uid("kept"), uid("copied")], [Ok(66000), Ok(66001), Ok(66000)]);
        assert_eq!(uid("outside").unwrap_err(), "every uid from 66000 to 66001 is taken: widen `uid_range`");
        users.release(&id("kept"));
        assert_eq!(uid("outside"), Ok(66001));
    }

    #[test]
    fn a_container_must_have_the_whole_range() {
        let has = |map| maps(map, &(70_000..=99_999));
        assert!(has("         0          0 4294967295\n") && has("0 1 80000\n80000 500000 20000"));
        assert!(!has("0 100000 65536") && !has("0 100000 99999"));
    }
}
