//! Notices another copy of a load balancer on the network, by its announcements.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use rustix::net::{AddressFamily, SocketFlags, SocketType, eth, socket_with};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::layout::namespace_name;
use super::{Namespace, frames};
use crate::model::{Mac, Model};

const LONGEST_ANNOUNCEMENT: usize = 128;

/// Returns when a frame arrives that is this load balancer's own announcement of a VIP, with its own MAC address.
pub async fn announced_elsewhere(Model { load_balancer: lb, instance }: &Model) -> Result<()> {
    let mac = instance.vip_port.mac;
    let namespace = Namespace::open(&namespace_name(&lb.id))?.context("the namespace is gone")?;
    let socket = Socket(Some(namespace.run(move || listen(mac)).await?));
    // SAFETY: `Socket` keeps its descriptor open, under one number, until it is dropped.
    let socket = unsafe { AsyncFd::register(socket) }.map_err(std::io::Error::from)?;
    drop(namespace);
    let ours: Vec<_> = lb.vip_addresses().map(|vip| frames::announcement(mac, vip)).collect();
    let mut frame = [0; LONGEST_ANNOUNCEMENT];
    loop {
        let receive = |socket: &Socket| Ok(recv(socket.as_raw_fd(), &mut frame, MsgFlags::empty())?);
        let length = socket.async_io(Interest::READABLE, receive).await?;
        // A switch may have padded it.
        if ours.iter().any(|announcement| frame[..length].starts_with(announcement)) {
            return Ok(());
        }
    }
}

/// Hears only frames that come in with this source address, so traffic never wakes the agent.
fn listen(Mac([.., a, b, c, d]): Mac) -> Result<OwnedFd> {
    const END_OF_SOURCE: u32 = 8;
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let mut program = [
        step(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::PACKET_OUTGOING.into(), 3, 0),
        step(BPF_LD | BPF_W | BPF_ABS, END_OF_SOURCE, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, u32::from_be_bytes([a, b, c, d]), 0, 1),
        step(BPF_RET | BPF_K, LONGEST_ANNOUNCEMENT as u32, 0, 0),
        step(BPF_RET | BPF_K, 0, 0, 0),
    ];
    let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, flags, Some(eth::ALL))?;
    let size = size_of_val(&filter) as libc::socklen_t;
    // SAFETY: `filter` and the program that it points to outlive the call, which copies them. Neither nix nor rustix
    // has this option.
    Errno::result(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, (&raw const filter).cast(), size)
    })?;
    // What came before the filter could be our own announcement on its way out.
    while recv(socket.as_raw_fd(), &mut [0], MsgFlags::empty()).is_ok() {}
    Ok(socket)
}

/// Closing a packet socket sleeps for milliseconds, so it is done off the runtime's threads.
struct Socket(Option<OwnedFd>);

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> i32 {
        self.0.as_ref().map_or(-1, OwnedFd::as_raw_fd)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let socket = self.0.take();
        tokio::task::spawn_blocking(move || drop(socket));
    }
}
