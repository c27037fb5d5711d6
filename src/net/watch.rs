//! Hears of changes, so that checking a load balancer that nobody touched takes a few system calls and no lock of the
//! kernel's.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};
use parking_lot::Mutex;

use super::kernel::{Standing, link_name, standing};
use super::layout::is_named_as_ours;
use super::netlink::{LONGEST_DATAGRAM, messages};

/// News of devices, addresses, routes and rules.
pub const NETWORK_GROUPS: &[u32] = &[
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
];

/// The names that nothing was heard of since they were last looked at. Whoever looks calls `arm` first, so that a
/// change during the look is not missed.
#[derive(Default)]
pub struct Quiet(Mutex<HashSet<String>>);

impl Quiet {
    pub fn arm(&self, name: &str) {
        self.0.lock().insert(name.to_owned());
    }

    pub fn disturb(&self, name: &str) {
        self.0.lock().remove(name);
    }

    pub fn disturb_all(&self) {
        self.0.lock().clear();
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.lock().contains(name)
    }
}

/// Changes to the devices of the namespace that it was opened in.
pub struct LinkWatch {
    socket_and_buffer: Mutex<(Socket, Vec<u8>)>,
    quiet: Quiet,
    epoch: AtomicU64,
    /// The last news of each device that is no load balancer's port.
    others: Mutex<HashMap<[u8; 8], Standing>>,
}

impl LinkWatch {
    pub fn open() -> io::Result<Self> {
        let socket = subscribe(&[libc::RTNLGRP_LINK])?;
        let socket_and_buffer = Mutex::new((socket, Vec::with_capacity(LONGEST_DATAGRAM)));
        Ok(Self { socket_and_buffer, quiet: Quiet::default(), epoch: AtomicU64::new(0), others: Mutex::default() })
    }

    /// A number that grows whenever a bridge, or a port of it that is no load balancer's, may have changed.
    pub fn epoch(&self) -> u64 {
        self.quiet();
        self.epoch.load(Relaxed)
    }

    fn hear(&self, kind: u16, payload: &[u8]) {
        let Some(name) = link_name(payload) else { return };
        self.quiet.disturb(&name);
        let Some((key, now)) = standing(payload).filter(|_| !is_named_as_ours(&name)) else { return };
        let mut others = self.others.lock();
        if others.remove(&key).as_ref() != Some(&now) || kind == libc::RTM_DELLINK {
            self.epoch.fetch_add(1, Relaxed);
        }
        if kind != libc::RTM_DELLINK {
            others.insert(key, now);
        }
    }

    /// Up to date with every change that ended before this call.
    pub fn quiet(&self) -> &Quiet {
        let (socket, buffer) = &mut *self.socket_and_buffer.lock();
        loop {
            buffer.clear();
            match socket.recv(buffer, libc::MSG_DONTWAIT) {
                Ok(_) => {
                    messages(buffer).for_each(|each| self.hear(each.message_type(), each.payload()));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return &self.quiet,
                Err(error) => {
                    self.quiet.disturb_all();
                    self.others.lock().clear();
                    self.epoch.fetch_add(1, Relaxed);
                    if !is_overflow(&error) {
                        return &self.quiet;
                    }
                }
            }
        }
    }
}

/// Changes to the devices, addresses, routes and rules of the namespace that it was opened in.
pub struct NamespaceWatch(Socket);

impl NamespaceWatch {
    pub fn open() -> io::Result<Self> {
        Self::of(NETWORK_GROUPS)
    }

    pub fn of_devices_and_addresses() -> io::Result<Self> {
        Self::of(&[libc::RTNLGRP_LINK, libc::RTNLGRP_IPV4_IFADDR, libc::RTNLGRP_IPV6_IFADDR])
    }

    fn of(groups: &[u32]) -> io::Result<Self> {
        let socket = subscribe(groups)?;
        // That something happened is all we need to know, so the smallest queue will do.
        socket.set_rx_buf_sz(0)?;
        Ok(Self(socket))
    }

    /// Whether anything happened since the last call.
    pub fn heard_something(&self) -> bool {
        let mut heard = false;
        loop {
            match self.0.recv(&mut &mut [0; 1][..], libc::MSG_DONTWAIT) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return heard,
                Err(error) if !is_overflow(&error) => return true,
                _ => heard = true,
            }
        }
    }
}

impl AsRawFd for NamespaceWatch {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

pub fn subscribe(groups: &[u32]) -> io::Result<Socket> {
    let mut socket = Socket::new(NETLINK_ROUTE)?;
    socket.bind(&SocketAddr::new(0, groups.iter().map(|group| 1 << (group - 1)).sum()))?;
    Ok(socket)
}

fn is_overflow(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ENOBUFS)
}
