//! The lines that wait for one destination, and which to drop when there are too many.

use std::collections::{HashMap, VecDeque};

const OWN_BYTES: usize = 2 << 20;
const ACCESS_BYTES: usize = 16 << 20;
/// The places that an empty queue keeps.
const SPARE_PLACES: usize = 64;

#[derive(Default)]
pub struct Entry {
    pub text: String,
    /// The same for standard error, if the destination has a format of its own.
    pub fallback: Option<String>,
    /// The load balancer whose access log it is part of.
    pub tenant: Option<String>,
}

impl Entry {
    fn bytes(&self) -> usize {
        let texts = self.fallback.iter().chain(&self.tenant).chain([&self.text]);
        size_of::<Self>() + texts.map(String::capacity).sum::<usize>()
    }
}

/// The agent's own lines have room of their own, and go first.
#[derive(Default)]
pub struct Backlog {
    own: Lane,
    access: Lane,
    bytes_of_tenant: HashMap<String, usize>,
}

#[derive(Default)]
struct Lane {
    entries: VecDeque<Entry>,
    bytes: usize,
}

impl Lane {
    fn push(&mut self, entry: Entry) {
        self.bytes += entry.bytes();
        self.entries.push_back(entry);
    }

    fn pop(&mut self) -> Option<Entry> {
        let entry = self.entries.pop_front()?;
        self.bytes -= entry.bytes();
        if self.entries.is_empty() {
            self.entries.shrink_to(SPARE_PLACES);
        }
        Some(entry)
    }
}

impl Backlog {
    /// Whether there was room. A tenant may hold no more than is still free, so a flood leaves room for the others.
    pub fn push(&mut self, entry: Entry) -> bool {
        let bytes = entry.bytes();
        match &entry.tenant {
            None if self.own.bytes + bytes > OWN_BYTES => return false,
            None => self.own.push(entry),
            Some(tenant) => {
                let held = self.bytes_of_tenant.get(tenant).unwrap_or(&0) + bytes;
                if held > ACCESS_BYTES - self.access.bytes {
                    return false;
                }
                self.bytes_of_tenant.insert(tenant.clone(), held);
                self.access.push(entry);
            }
        }
        true
    }

    pub fn pop(&mut self) -> Option<Entry> {
        let entry = self.own.pop().or_else(|| self.access.pop())?;
        if let Some(tenant) = &entry.tenant
            && let Some(held) = self.bytes_of_tenant.get_mut(tenant)
        {
            *held -= entry.bytes();
            if *held == 0 {
                self.bytes_of_tenant.remove(tenant);
            }
        }
        Some(entry)
    }

    pub fn is_empty(&self) -> bool {
        self.own.entries.is_empty() && self.access.entries.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many lines of a kilobyte fit.
    fn fill(backlog: &mut Backlog, tenant: Option<&str>) -> usize {
        let entry = || Entry { text: "x".repeat(1024), fallback: None, tenant: tenant.map(str::to_owned) };
        (0..).take_while(|_| backlog.push(entry())).count()
    }

    #[test]
    fn a_flood_leaves_room_for_other_tenants_and_the_agent_goes_first() {
        let mut backlog = Backlog::default();
        let counts = [Some("flood"), Some("second"), Some("third"), None].map(|tenant| fill(&mut backlog, tenant));
        assert!(counts.iter().all(|count| *count > 1500), "{counts:?}");
        assert!(counts.iter().sum::<usize>() * 1024 <= OWN_BYTES + ACCESS_BYTES);

        let tenants: Vec<_> = std::iter::from_fn(|| backlog.pop()).map(|entry| entry.tenant).collect();
        assert_eq!(tenants.len(), counts.iter().sum::<usize>());
        assert_eq!(tenants.iter().position(Option::is_some), Some(counts[3]));
        assert!(backlog.is_empty() && backlog.bytes_of_tenant.is_empty());
        assert_eq!(fill(&mut backlog, Some("flood")), counts[0]);
    }
}
