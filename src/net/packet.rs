//! Sockets for whole Ethernet frames, in the namespace of the calling thread.

use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::errno::Errno;
use socket2::{Domain, SockFilter, Socket, Type};
use tokio::net::UdpSocket;

const ADDRESS_SIZE: libc::socklen_t = size_of::<libc::sockaddr_ll>() as libc::socklen_t;

/// One instruction of a classic BPF program.
pub fn instruction(code: u32, operand: u32, skip_if_true: u8, skip_if_false: u8) -> SockFilter {
    SockFilter::new(code as u16, skip_if_true, skip_if_false, operand)
}

pub fn load(size: u32, offset: u32) -> SockFilter {
    instruction(libc::BPF_LD | size | libc::BPF_ABS, offset, 0, 0)
}

/// Loads something that the kernel knows about the frame.
pub fn load_fact(fact: i32) -> SockFilter {
    load(libc::BPF_W, (libc::SKF_AD_OFF + fact) as u32)
}

pub fn equals(value: u32, skip_if_so: u8, skip_if_not: u8) -> SockFilter {
    instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value, skip_if_so, skip_if_not)
}

/// Ends the program, and lets this many bytes of the frame through.
pub fn keep(length: usize) -> SockFilter {
    instruction(libc::BPF_RET | libc::BPF_K, length as u32, 0, 0)
}

/// Hears the frames of this EtherType that the program lets through, on one device or on all. Despite its name, the
/// type reads any datagrams.
pub fn listen(ether_type: i32, device: Option<u32>, program: &[SockFilter]) -> Result<UdpSocket> {
    // It hears nothing until it is bound, so no frame gets past the filter.
    let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
    socket.attach_filter(program)?;
    let address = link_address(ether_type as u16, device.unwrap_or(0));
    // SAFETY: the pointer comes with the size of what it points to, and outlives the call.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), ADDRESS_SIZE) })?;
    Ok(UdpSocket::from_std(socket.into())?)
}

/// Closing a packet socket sleeps for milliseconds, so it is done off the runtime's threads.
pub fn close(socket: impl AsRawFd + Send + 'static) {
    tokio::task::spawn_blocking(move || drop(socket));
}

pub fn send_frame(socket: &impl AsRawFd, device: u32, frame: &[u8]) -> nix::Result<()> {
    let (socket, address) = (socket.as_raw_fd(), link_address(0, device));
    // SAFETY: both pointers come with the sizes of what they point to, and outlive the call.
    let sent = unsafe {
        libc::sendto(socket, frame.as_ptr().cast(), frame.len(), 0, (&raw const address).cast(), ADDRESS_SIZE)
    };
    Errno::result(sent).map(drop)
}

/// Neither nix nor rustix can build this kind of address.
fn link_address(ether_type: u16, device: u32) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: ether_type.to_be(),
        sll_ifindex: device as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}
