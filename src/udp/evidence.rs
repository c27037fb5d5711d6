//! What clients' flows have shown of members.
//!
//! A host rations its ICMP errors, to about one a second for each peer. Clients' packets to a closed port use up that
//! ration, and a probe then meets the silence of a healthy member. So the rules note every error, whoever drew it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;

use super::inventory;
use crate::net::nft;

/// How long a sign is kept.
pub const MEMORY_SECONDS: u32 = 30;
/// A member that refuses some datagrams while it answers others is alive.
const UNANSWERED: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub enum Sign {
    Answered,
    Refused,
}

/// How long ago each member last gave a sign.
type Ages = BTreeMap<SocketAddr, Duration>;

impl Sign {
    pub fn set(self, is_ipv6: bool) -> String {
        format!("{self:?}_{}", if is_ipv6 { "ip6" } else { "ip" }).to_lowercase()
    }

    fn ages(self, is_ipv6: bool) -> Result<Ages> {
        let mut ages = Ages::new();
        inventory::elements(&nft::open()?, &self.set(is_ipv6), |key, left| {
            let age = Duration::from_secs(MEMORY_SECONDS.into()).saturating_sub(left);
            ages.extend(endpoint(key).map(|member| (member, age)));
        })?;
        Ok(ages)
    }
}

/// Whether a member's silence towards a probe hides a closed port, given that a host which has sent no error
/// `lately` had one to spare for the probe. It runs inside the namespace.
pub fn is_refusing(member: SocketAddr, lately: Duration) -> Result<bool> {
    let refused = Sign::Refused.ages(member.is_ipv6())?;
    Ok(refused.contains_key(&member) && judge(member, lately, &refused, &Sign::Answered.ages(member.is_ipv6())?))
}

/// All of a host's ports share its ration, so the latest error may be about another.
fn judge(member: SocketAddr, lately: Duration, refused: &Ages, answered: &Ages) -> bool {
    let is_rationed = refused.iter().any(|(other, age)| other.ip() == member.ip() && *age < lately);
    let is_last_word = |refusal: &Duration| answered.get(&member).is_none_or(|answer| *answer > *refusal + UNANSWERED);
    is_rationed && refused.get(&member).is_some_and(is_last_word)
}

/// A key is an address, and a port that is padded to four bytes.
fn endpoint(key: &[u8]) -> Option<SocketAddr> {
    let (address, &[high, low, _, _]) = key.split_last_chunk()?;
    let ip =
        <[u8; 4]>::try_from(address).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(address).map(IpAddr::from));
    Some(SocketAddr::new(ip.ok()?, u16::from_be_bytes([high, low])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_counts_while_the_host_rations_errors_and_the_member_answers_nobody() {
        type Signs = &'static [(u16, u64)];
        let at = |port| SocketAddr::from(([192, 0, 2, 21], port));
        let ages = |signs: Signs| signs.iter().map(|&(port, age)| (at(port), Duration::from_secs(age))).collect();
        let cases: &[(&str, Signs, Signs, bool)] = &[
            ("closed", &[(53, 1)], &[(53, 9)], true),
            ("never answers", &[(53, 1)], &[], true),
            ("answers others", &[(53, 0)], &[(53, 1)], false),
            ("had an error to spare", &[(53, 5)], &[], false),
            ("another port drew the last error", &[(53, 5), (54, 0)], &[], true),
            ("only another port is closed", &[(54, 0)], &[], false),
        ];
        for (name, refused, answered, is_closed) in cases {
            assert_eq!(judge(at(53), Duration::from_secs(2), &ages(refused), &ages(answered)), *is_closed, "{name}");
        }
    }
}
