//! What nftables and connection tracking share: their netlink socket and the header of a request.

use anyhow::{Context, Result};
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::net::netlink::Netlink;

/// The nftables table that holds all of a namespace's rules.
pub const TABLE: &str = "lbaas";

pub fn open() -> Result<Netlink> {
    Netlink::open(NETLINK_NETFILTER).context("cannot reach the kernel's netfilter, which UDP listeners need")
}

/// A request to one of netfilter's subsystems: its message type, and its `struct nfgenmsg`.
pub fn request(subsystem: libc::c_int, message: libc::c_int, family: u8) -> (u16, Vec<u8>) {
    ((subsystem << 8 | message) as u16, vec![family, 0, 0, 0])
}
