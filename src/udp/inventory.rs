//! What our nftables table holds. It is read over netlink, so that polling starts no process.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;

use crate::net::netlink::{Netlink, attribute, push_attribute, text};
use crate::net::nft::{attributes, each_element, request};

/// The nftables table that holds all of a namespace's UDP rules.
pub const TABLE: &str = "lbaas";

// From linux/netfilter/nf_tables.h. Every kind of object names its table in attribute 1.
const OWNING_TABLE: u16 = 1;
const TABLE_HANDLE: u16 = 4;
const CHAIN_NAME: u16 = 3;
const SET_NAME: u16 = 2;
const OBJECT_NAME: u16 = 2;
const OBJECT_TYPE: u16 = 3;
const TYPE_COUNTER: u32 = 1;
const OBJECT_DATA: u16 = 4;
const OBJECT_HANDLE: u16 = 6;
const COUNTER_BYTES: u16 = 1;
const COUNTER_PACKETS: u16 = 2;
const ELEMENT_EXPIRATION: u16 = 5;
const ELEMENT_EXPRESSION: u16 = 7;
const EXPRESSION_DATA: u16 = 2;

#[derive(Debug, Default)]
pub struct Inventory {
    pub chains: BTreeSet<String>,
    pub sets: BTreeSet<String>,
    pub counters: BTreeSet<String>,
    /// The other named objects, which set flows' idle times.
    pub policies: BTreeSet<String>,
}

#[derive(Clone, Copy, Default)]
pub struct Counter {
    /// A counter that was deleted and made again has another.
    pub handle: u64,
    pub packets: u64,
    pub bytes: u64,
}

impl Inventory {
    pub fn read(netlink: &Netlink) -> Result<Self> {
        let mut found = Self::default();
        dump(netlink, libc::NFT_MSG_GETOBJ, |object| {
            let is_counter = attribute(object, OBJECT_TYPE) == Some(&TYPE_COUNTER.to_be_bytes());
            let names = if is_counter { &mut found.counters } else { &mut found.policies };
            names.extend(attribute(object, OBJECT_NAME).map(text));
        })?;
        dump(netlink, libc::NFT_MSG_GETCHAIN, |chain| found.chains.extend(attribute(chain, CHAIN_NAME).map(text)))?;
        dump(netlink, libc::NFT_MSG_GETSET, |set| found.sets.extend(attribute(set, SET_NAME).map(text)))?;
        // These are written inside rules, and go with them.
        found.sets.retain(|name| !name.starts_with("__"));
        Ok(found)
    }
}

/// This takes far longer than reading the names.
pub fn count_rules(netlink: &Netlink) -> Result<usize> {
    let mut rules = 0;
    dump(netlink, libc::NFT_MSG_GETRULE, |_| rules += 1).map(|()| rules)
}

pub fn table_handle(netlink: &Netlink) -> Result<Option<u64>> {
    let (kind, mut query) = query(libc::NFT_MSG_GETTABLE);
    push_attribute(&mut query, OWNING_TABLE, format!("{TABLE}\0").as_bytes());
    match netlink.get(kind, &query) {
        Err(error) if error.errno == Errno::ENOENT => Ok(None),
        reply => Ok(Some(number(attributes(&reply.context("cannot read nftables")?), TABLE_HANDLE))),
    }
}

pub fn counters(netlink: &Netlink) -> Result<BTreeMap<String, Counter>> {
    let mut counters = BTreeMap::new();
    dump(netlink, libc::NFT_MSG_GETOBJ, |object| {
        let data = attribute(object, OBJECT_DATA).unwrap_or_default();
        let (packets, bytes) = (number(data, COUNTER_PACKETS), number(data, COUNTER_BYTES));
        let counter = Counter { handle: number(object, OBJECT_HANDLE), packets, bytes };
        counters.extend(attribute(object, OBJECT_NAME).map(|name| (text(name), counter)));
    })?;
    Ok(counters)
}

/// Gives the key of each element of a set, and the time that it has left. A missing set has none.
pub fn elements(netlink: &Netlink, set: &str, mut each: impl FnMut(&[u8], Duration)) -> Result<()> {
    each_element(netlink, TABLE, set, |key, element| {
        each(key, Duration::from_millis(number(element, ELEMENT_EXPIRATION)))
    })
}

/// Gives each key of a set that has counters, with its packets and bytes.
pub fn counted_elements(netlink: &Netlink, set: &str, mut each: impl FnMut(&[u8], u64, u64)) -> Result<()> {
    each_element(netlink, TABLE, set, |key, element| {
        let data =
            attribute(element, ELEMENT_EXPRESSION).and_then(|it| attribute(it, EXPRESSION_DATA)).unwrap_or_default();
        each(key, number(data, COUNTER_PACKETS), number(data, COUNTER_BYTES));
    })
}

fn query(message: libc::c_int) -> (u16, Vec<u8>) {
    request(libc::NFNL_SUBSYS_NFTABLES, message, libc::NFPROTO_INET as u8)
}

fn number(attributes: &[u8], kind: u16) -> u64 {
    attribute(attributes, kind).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

fn dump(netlink: &Netlink, message: libc::c_int, mut each: impl FnMut(&[u8])) -> Result<()> {
    let (kind, query) = query(message);
    let visit = |payload: &[u8]| {
        if attribute(attributes(payload), OWNING_TABLE).is_some_and(|table| text(table) == TABLE) {
            each(attributes(payload));
        }
    };
    netlink.dump(kind, &query, visit).context("cannot read nftables")
}
