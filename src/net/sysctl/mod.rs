//! Kernel settings under `/proc/sys/net`, which belong to the namespace of the calling thread.

mod procfs;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, openat};

use super::rtnl;

/// The settings that wait for the kernel's lock in the way that `rtnl` describes.
const SPINS_WHEN_READ: &str = "addr_gen_mode";
const SPIN_WHEN_WRITTEN: [&str; 2] = ["disable_ipv6", "forwarding"];

/// What a namespace needs before its devices arrive. A new one inherits the host's IPv4 settings, whatever they are.
pub(super) fn prepare_namespace() -> Result<()> {
    set(
        "ipv4",
        &[
            // A client on a member network arrives by the VIP's port.
            ("conf/all/rp_filter", "0"),
            ("conf/default/rp_filter", "0"),
            // Each port speaks for its own addresses only.
            ("conf/all/arp_ignore", "1"),
            ("conf/all/arp_announce", "2"),
            // Removing one VIP keeps the others of its subnet.
            ("conf/all/promote_secondaries", "1"),
            // Each connection to a member needs a port, also over IPv6, and finding one is slow once half are taken.
            ("ip_local_port_range", "1024\t65535"),
            // Closed connections give theirs up after a second, or if the member sends no timestamps, beyond this many.
            ("tcp_tw_reuse", "1"),
            ("tcp_max_tw_buckets", "16384"),
            // A peer that stops reading would otherwise hold 4 MiB on its own side and up to 32 MiB on the other.
            ("tcp_notsent_lowat", "131072"),
            ("tcp_rmem", "4096\t131072\t2097152"),
        ],
    )?;
    // Clients that wait at a listener which closes go to its successor. Kernels before 5.14 lack this.
    drop(set("ipv4", &[("tcp_migrate_req", "1")]));
    set(
        "ipv6/conf",
        &[
            // Addresses and routes come from the model alone, and a port without IPv6 stays silent.
            ("default/accept_ra", "0"),
            ("default/addr_gen_mode", "1"),
            ("default/disable_ipv6", "0"),
        ],
    )
}

pub(super) fn prepare_for_peers() -> Result<()> {
    // A local route alone lets only IPv4 bind.
    set("ipv6", &[("ip_nonlocal_bind", "1"), ("fwmark_reflect", "1")])?;
    // After a handover, marks tell this instance's connections from its peer's.
    set("ipv4", &[("tcp_fwmark_accept", "1"), ("fwmark_reflect", "1")])
}

/// Whether the kernel forwards packets at all. Returns true if that was a change.
pub fn set_forwarding(on: bool) -> Result<bool> {
    let setting = [("all/forwarding", if on { "1" } else { "0" })];
    Ok(change("ipv4/conf", &setting)? | change("ipv6/conf", &setting)?)
}

pub fn set(directory: &str, settings: &[(&str, &str)]) -> Result<()> {
    change(directory, settings).map(drop)
}

fn change(directory: &str, settings: &[(&str, &str)]) -> Result<bool> {
    let opened = match procfs::open(&format!("sys/net/{directory}")) {
        // The kernel runs without IPv6, or the device's MTU is too small for it.
        Err(error) if error.kind() == io::ErrorKind::NotFound && directory.starts_with("ipv6") => return Ok(false),
        opened => opened.with_context(|| format!("cannot open /proc/sys/net/{directory}"))?,
    };
    settings.iter().try_fold(false, |changed, (name, value)| {
        let differed = change_one(&opened, name, value)
            .with_context(|| format!("cannot set /proc/sys/net/{directory}/{name} to {value}"))?;
        Ok(changed || differed)
    })
}

/// Reads first, because many writes take the kernel's one lock on all network devices.
fn change_one(directory: &File, name: &str, value: &str) -> io::Result<bool> {
    let mut file = File::from(openat(directory, name, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?);
    let mut current = [0; 32];
    let turn = name.ends_with(SPINS_WHEN_READ).then(rtnl::for_a_setting);
    let length = file.read(&mut current)?;
    let differs = current[..length].trim_ascii() != value.as_bytes();
    if differs {
        let _turn = turn.or_else(|| SPIN_WHEN_WRITTEN.iter().any(|it| name.ends_with(it)).then(rtnl::for_a_setting));
        file.write_all_at(value.as_bytes(), 0)?;
    }
    Ok(differs)
}
