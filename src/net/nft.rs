//! Runs `nft` and reaches netfilter, in the namespace of the calling thread.

use std::fs::File;
use std::io::{Seek, Write};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use netlink_packet_core::NlasIterator;
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::errno::Errno;
use rustix::fs::{MemfdFlags, memfd_create};

use super::netlink::{Netlink, attribute, push_attribute, tolerate};

pub fn open() -> Result<Netlink> {
    Netlink::open(NETLINK_NETFILTER).context("cannot reach the kernel's netfilter, which UDP and instances need")
}

/// A request to one of netfilter's subsystems: its message type, and its `struct nfgenmsg`.
pub fn request(subsystem: libc::c_int, message: libc::c_int, family: u8) -> (u16, Vec<u8>) {
    ((subsystem << 8 | message) as u16, vec![family, 0, 0, 0])
}

/// Those of a reply, which follow the same header.
pub fn attributes(payload: &[u8]) -> &[u8] {
    payload.get(4..).unwrap_or_default()
}

/// A number that rises with every change to the namespace's rules, by anyone.
pub fn generation(netlink: &Netlink) -> Result<u32> {
    const GENERATION_ID: u16 = 1;
    let (kind, query) = request(libc::NFNL_SUBSYS_NFTABLES, libc::NFT_MSG_GETGEN, 0);
    let reply = netlink.get(kind, &query).context("the kernel has no nftables, which UDP and instances need")?;
    let id = attribute(attributes(&reply), GENERATION_ID).and_then(<[u8]>::first_chunk);
    id.map(|id| u32::from_be_bytes(*id)).context("nftables gave no generation")
}

/// Gives the key and all the attributes of each element of a set in an `inet` table. A missing set has none.
pub fn each_element(netlink: &Netlink, table: &str, set: &str, mut each: impl FnMut(&[u8], &[u8])) -> Result<()> {
    const OWNING_TABLE: u16 = 1;
    const SET_NAME: u16 = 2;
    const ELEMENTS: u16 = 3;
    const ELEMENT_KEY: u16 = 1;
    const DATA_VALUE: u16 = 1;
    let (kind, mut query) = request(libc::NFNL_SUBSYS_NFTABLES, libc::NFT_MSG_GETSETELEM, libc::NFPROTO_INET as u8);
    push_attribute(&mut query, OWNING_TABLE, format!("{table}\0").as_bytes());
    push_attribute(&mut query, SET_NAME, format!("{set}\0").as_bytes());
    let visit = |payload: &[u8]| {
        let list = attribute(attributes(payload), ELEMENTS).unwrap_or_default();
        for element in NlasIterator::new(list).map_while(Result::ok) {
            let key = attribute(element.value(), ELEMENT_KEY).and_then(|key| attribute(key, DATA_VALUE));
            each(key.unwrap_or_default(), element.value());
        }
    };
    tolerate(&[Errno::ENOENT], netlink.dump(kind, &query, visit)).context("cannot read nftables")
}

/// Applies all of the commands, each a JSON object, or none.
pub fn run(commands: &[String]) -> Result<()> {
    if commands.is_empty() {
        return Ok(());
    }
    feed(&["--json"], &format!(r#"{{"nftables":[{}]}}"#, commands.join(",")))
}

/// The same for commands in nft's own language.
pub fn run_script(script: &str) -> Result<()> {
    feed(&[], script)
}

fn feed(options: &[&str], text: &str) -> Result<()> {
    // Unlike a pipe, a file cannot fill up while nft is writing its complaints.
    let mut input = File::from(memfd_create("nft", MemfdFlags::CLOEXEC)?);
    input.write_all(text.as_bytes())?;
    input.rewind()?;
    let output = Command::new("nft").args(options).args(["--file", "-"]).stdin(input).output();
    let output =
        output.context("cannot run nft, which UDP listeners and instances need; install the nftables package")?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    let first = complaints.lines().find(|line| !line.is_empty()).unwrap_or_default();
    ensure!(output.status.success(), "nft refused the rules ({}): {first}", output.status);
    Ok(())
}
