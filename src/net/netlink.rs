//! Blocking requests to the kernel over netlink. A socket speaks to the namespace that it was opened in.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_ACK_TLVS, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};
use nix::errno::Errno;
use rustix::net::{RecvFlags, recv};

use super::rtnl;

const HEADER: usize = 16;
/// The kernel sends no longer datagram.
pub(super) const LONGEST_DATAGRAM: usize = 32 * 1024;
const NLMSGERR_ATTR_MSG: u16 = 1;

#[derive(Debug, thiserror::Error)]
#[error("{}", explanation.as_deref().unwrap_or(errno.desc()))]
pub struct Error {
    pub errno: Errno,
    explanation: Option<String>,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self { errno: error.raw_os_error().map_or(Errno::EIO, Errno::from_raw), explanation: None }
    }
}

/// Counts these errors as success, for a request whose aim may have been reached already.
pub fn tolerate(harmless: &[Errno], outcome: Result<(), Error>) -> Result<(), Error> {
    outcome.or_else(|error| if harmless.contains(&error.errno) { Ok(()) } else { Err(error) })
}

pub struct Netlink {
    socket: Socket,
    is_for_routing: bool,
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let socket = Socket::new(protocol)?;
        socket.set_cap_ack(true)?;
        socket.set_ext_ack(true)?;
        Ok(Self { socket, is_for_routing: protocol == NETLINK_ROUTE })
    }

    pub fn change(&self, kind: u16, flags: u16, payload: &[u8]) -> Result<(), Error> {
        self.exchange(kind, flags | NLM_F_ACK, payload, &mut |_| {})
    }

    pub fn get(&self, kind: u16, payload: &[u8]) -> Result<Vec<u8>, Error> {
        let mut answer = Vec::new();
        self.exchange(kind, NLM_F_ACK, payload, &mut |reply| answer = reply.to_vec())?;
        Ok(answer)
    }

    pub fn dump(&self, kind: u16, payload: &[u8], mut each: impl FnMut(&[u8])) -> Result<(), Error> {
        self.exchange(kind, NLM_F_DUMP, payload, &mut each)
    }

    /// Reads every reply up to the last, so none is left to be taken for an answer to the next request.
    fn exchange(&self, kind: u16, flags: u16, payload: &[u8], each: &mut dyn FnMut(&[u8])) -> Result<(), Error> {
        let mut buffer = Vec::with_capacity(HEADER + payload.len());
        buffer.extend(((HEADER + payload.len()) as u32).to_ne_bytes());
        buffer.extend(kind.to_ne_bytes());
        buffer.extend((flags | NLM_F_REQUEST).to_ne_bytes());
        buffer.resize(HEADER, 0);
        buffer.extend(payload);
        // Deleting a device takes long, but not under the kernel's lock.
        let _turn = (self.is_for_routing && kind != libc::RTM_DELLINK).then(rtnl::for_a_request);
        self.socket.send_to(&buffer, &SocketAddr::new(0, 0), 0)?;
        // On the heap, these would leave gaps between what each load balancer keeps.
        let mut room = [MaybeUninit::uninit(); LONGEST_DATAGRAM];
        loop {
            let ((datagram, _), _) = match recv(&self.socket, &mut room, RecvFlags::empty()) {
                Err(rustix::io::Errno::INTR) => continue,
                received => received.map_err(io::Error::from)?,
            };
            for message in messages(datagram) {
                match message.message_type() {
                    NLMSG_ERROR | NLMSG_DONE => return final_result(message.flags(), message.payload()),
                    _ => each(message.payload()),
                }
            }
        }
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// What the last message of a reply says: success, or the error.
fn final_result(flags: u16, payload: &[u8]) -> Result<(), Error> {
    let code = payload.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
    if code >= 0 {
        return Ok(());
    }
    // The code is followed by the request's header, and then by the kernel's own words.
    let details = payload.get(4 + HEADER..).filter(|_| flags & NLM_F_ACK_TLVS != 0);
    let explanation = details.and_then(|details| attribute(details, NLMSGERR_ATTR_MSG)).map(text);
    Err(Error { errno: Errno::from_raw(-code), explanation })
}

pub(super) fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// The value of the first attribute of this kind.
pub fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes).map_while(Result::ok).find(|each| each.kind() == kind)?;
    let length = usize::from(found.length());
    found.into_inner().get(4..length)
}

pub fn push_attribute(message: &mut Vec<u8>, kind: u16, value: &[u8]) {
    message.extend(((4 + value.len()) as u16).to_ne_bytes());
    message.extend(kind.to_ne_bytes());
    message.extend(value);
    message.resize(message.len().next_multiple_of(4), 0);
}

/// A string attribute, without its terminator.
pub fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value.strip_suffix(&[0]).unwrap_or(value)).into_owned()
}
