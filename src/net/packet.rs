//! Sockets for whole Ethernet frames, in the namespace of the calling thread.

use std::io::Read;
use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::errno::Errno;
use socket2::{Domain, Protocol, SockFilter, Socket, Type};
use tokio::net::UdpSocket;

/// One instruction of a classic BPF program.
pub fn instruction(code: u32, operand: u32, skip_if_true: u8, skip_if_false: u8) -> SockFilter {
    SockFilter::new(code as u16, skip_if_true, skip_if_false, operand)
}

/// Hears the frames of this EtherType that the program lets through. Despite its name, the type reads any datagrams.
pub fn listen(ether_type: i32, program: &[SockFilter]) -> Result<UdpSocket> {
    let protocol = Protocol::from(i32::from((ether_type as u16).to_be()));
    let mut socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(protocol))?;
    socket.attach_filter(program)?;
    // What came before the filter could be anything.
    while socket.read(&mut [0]).is_ok() {}
    Ok(UdpSocket::from_std(socket.into())?)
}

/// Closing a packet socket sleeps for milliseconds, so it is done off the runtime's threads.
pub fn close(socket: UdpSocket) {
    tokio::task::spawn_blocking(move || drop(socket));
}

pub fn send_frame(socket: &impl AsRawFd, device: u32, frame: &[u8]) -> nix::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: 0,
        sll_ifindex: device as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let size = size_of_val(&address) as libc::socklen_t;
    // SAFETY: both pointers come with the sizes of what they point to, and outlive the call. Neither nix nor rustix can
    // build this kind of address.
    let sent = unsafe {
        libc::sendto(socket.as_raw_fd(), frame.as_ptr().cast(), frame.len(), 0, (&raw const address).cast(), size)
    };
    Errno::result(sent).map(drop)
}
