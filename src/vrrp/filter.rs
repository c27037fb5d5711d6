//! Keeps an instance's nftables rules in force.

use anyhow::{Context, Result};

use super::rules::{FORMER_HOLDER, Rules, TABLE, deletion};
use crate::net::Namespace;
use crate::net::netlink::{Netlink, attribute, text};
use crate::net::nft::{self, attributes};

// From linux/netfilter/nf_tables.h.
const RULE_TABLE: u16 = 1;
const RULE_USERDATA: u16 = 7;

pub struct Filter {
    netlink: Netlink,
    /// The version that was in force at this generation of the namespace's rules.
    seen: Option<(String, u32)>,
}

impl Filter {
    pub async fn open(namespace: &Namespace) -> Result<Self> {
        Ok(Self { netlink: namespace.run(nft::open).await?, seen: None })
    }

    /// With nothing changed it costs one question to the kernel.
    pub async fn converge(&mut self, namespace: &Namespace, rules: &Rules) -> Result<()> {
        let now = (rules.version.clone(), nft::generation(&self.netlink)?);
        if self.seen.as_ref() == Some(&now) || self.has(rules)? {
            self.seen = Some(now);
            return Ok(());
        }
        let script = rules.script();
        namespace.run(move || nft::run_script(&script)).await
    }

    /// Ends the copying of segments to the peer that had the VIPs.
    pub async fn forget_former_holder(&self, namespace: &Namespace) -> Result<()> {
        let mut is_there = false;
        nft::each_element(&self.netlink, TABLE, FORMER_HOLDER, |_, _| is_there = true)?;
        let script = format!("flush set inet {TABLE} {FORMER_HOLDER}");
        if is_there { namespace.run(move || nft::run_script(&script)).await } else { Ok(()) }
    }

    pub async fn remove(namespace: &Namespace) -> Result<()> {
        namespace.run(|| nft::run_script(&deletion())).await
    }

    fn has(&self, rules: &Rules) -> Result<bool> {
        let (kind, query) = nft::request(libc::NFNL_SUBSYS_NFTABLES, libc::NFT_MSG_GETRULE, 0);
        let (mut all, mut right) = (0, 0);
        let count = |payload: &[u8]| {
            let field = |kind| attribute(attributes(payload), kind).map(text).unwrap_or_default();
            if field(RULE_TABLE) == TABLE {
                all += 1;
                right += usize::from(field(RULE_USERDATA).contains(&rules.version));
            }
        };
        self.netlink.dump(kind, &query, count).context("cannot read nftables")?;
        Ok(all == right && all == rules.all.len())
    }
}
