//! Whom each haproxy runs as.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Group, User};
use parking_lot::Mutex;

use crate::model::Id;
use crate::settings;

const NOBODY: u32 = 65534;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
}

pub enum Users {
    Shared(Credentials),
    /// Each load balancer has a number, for both its user and its group. The configuration files are the record.
    Separate {
        range: RangeInclusive<u32>,
        given: Mutex<BTreeMap<Id, u32>>,
    },
}

impl Users {
    pub fn new(settings: &settings::Haproxy) -> Result<Self> {
        if let Some(range) = settings.uid_range.clone() {
            return Ok(Self::Separate { range, given: Mutex::default() });
        }
        let name = &settings.user_group;
        let group = Group::from_name(name)?;
        let group = group.with_context(|| format!("there is no group {name:?}: set `user_group` in [haproxy]"))?;
        ensure!(group.gid.as_raw() != 0, "`user_group` in [haproxy] must not be root's group");
        let uid = User::from_name("nobody")?.map_or(NOBODY, |user| user.uid.as_raw());
        Ok(Self::Shared(Credentials { uid, gid: group.gid.as_raw() }))
    }

    /// Keeps for a load balancer the number that an earlier agent gave it.
    pub fn reserve(&self, id: &Id, uid: u32) {
        if let Self::Separate { range, given } = self {
            let mut given = given.lock();
            if range.contains(&uid) && !given.values().any(|taken| *taken == uid) {
                given.insert(id.clone(), uid);
            }
        }
    }

    pub fn of(&self, id: &Id) -> Result<Credentials> {
        let (range, mut given) = match self {
            Self::Shared(credentials) => return Ok(*credentials),
            Self::Separate { range, given } => (range, given.lock()),
        };
        if let Some(&uid) = given.get(id) {
            return Ok(Credentials { uid, gid: uid });
        }
        // Starting from the id gives a load balancer the same number again after it was stopped or rebuilt.
        let (first, last) = (*range.start(), *range.end());
        let hash = id.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        let preferred = first + hash % (last - first).saturating_add(1);
        let taken: BTreeSet<u32> = given.values().copied().collect();
        let uid = (preferred..=last).chain(first..preferred).find(|uid| !taken.contains(uid));
        let uid = uid.with_context(|| format!("every uid from {first} to {last} is taken: widen `uid_range`"))?;
        given.insert(id.clone(), uid);
        Ok(Credentials { uid, gid: uid })
    }

    pub fn release(&self, id: &Id) {
        if let Self::Separate { given, .. } = self {
            given.lock().remove(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example::id;

    #[test]
    fn no_two_load_balancers_hold_one_number() {
        let users = Users::Separate { range: 1000..=1001, given: Mutex::default() };
        users.reserve(&id("kept"), 1001);
        users.reserve(&id("copied"), 1001);
        users.reserve(&id("outside"), 65534);
        let uid = |name| users.of(&id(name)).map(|user| user.uid).map_err(|error| error.to_string());
        assert_eq!([uid("copied"), uid("kept"), uid("copied")], [Ok(1000), Ok(1001), Ok(1000)]);
        assert_eq!(uid("outside").unwrap_err(), "every uid from 1000 to 1001 is taken: widen `uid_range`");
        users.release(&id("kept"));
        assert_eq!(uid("outside"), Ok(1001));
    }
}
