//! Hears of changes to the devices, addresses, routes and rules of all load balancers, on one socket.
//!
//! The kernel goes through every listening socket of every namespace for each notice that it sends. A socket in each
//! would make all work on the host's network slower with each load balancer.

use std::collections::HashSet;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::Namespace;
use super::namespace::in_new_namespace;
use super::netlink::{Netlink, attribute, push_attribute, tolerate};
use super::watch::{NETWORK_GROUPS, NamespaceWatch, subscribe};

/// It is read only when something is checked. If it overflows, every load balancer is looked at once.
const QUEUE_BYTES: usize = 4 << 20;
// From linux/net_namespace.h.
const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;
/// A `struct rtgenmsg`, padded.
const HEADER: [u8; 4] = [0; 4];

/// Empty until it is first needed, and `None` for an agent without `CAP_NET_BROADCAST`.
#[derive(Default)]
pub struct Lookout(OnceCell<Option<Arc<Post>>>);

/// Its sockets are in a namespace of their own, so they hear nothing of the host or its containers.
pub struct Post {
    notices: Socket,
    /// With the number that was given last.
    requests: Mutex<(Netlink, i32)>,
    /// The namespaces that nothing was heard of since they were last asked about, by their numbers here.
    quiet: Mutex<HashSet<i32>>,
}

/// On one namespace.
pub enum Watch {
    Shared(Arc<Post>, i32),
    Own(NamespaceWatch),
}

impl Lookout {
    pub async fn watch(&self, namespace: &Namespace) -> Result<Watch> {
        let Some(post) = self.0.get_or_try_init(|| in_new_namespace(Post::open)).await?.clone() else {
            return namespace.run(|| Ok(Watch::Own(NamespaceWatch::open()?))).await;
        };
        let namespace = namespace.clone();
        tokio::task::spawn_blocking(move || post.number(&namespace).map(|number| Watch::Shared(post, number))).await?
    }
}

impl Watch {
    /// Whether anything may have happened since the last call.
    pub fn heard_something(&self) -> bool {
        match self {
            Self::Shared(post, number) => post.heard_of(*number),
            Self::Own(watch) => watch.heard_something(),
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Self::Shared(post, number) = self {
            post.quiet.lock().remove(number);
        }
    }
}

impl Post {
    fn open() -> Result<Option<Arc<Self>>> {
        let notices = subscribe(NETWORK_GROUPS)?;
        match notices.set_listen_all_namespaces(true) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(None),
            other => other?,
        }
        // In a container the queue is limited to `net.core.rmem_max`.
        setsockopt(&notices, sockopt::RcvBufForce, &QUEUE_BYTES)
            .or_else(|_| setsockopt(&notices, sockopt::RcvBuf, &QUEUE_BYTES))?;
        let requests = Mutex::new((Netlink::open(NETLINK_ROUTE)?, i32::MAX));
        Ok(Some(Arc::new(Self { notices, requests, quiet: Mutex::default() })))
    }

    /// Only namespaces that have a number here are heard of. Each keeps it for life.
    fn number(&self, namespace: &Namespace) -> Result<i32> {
        let mut query = HEADER.to_vec();
        push_attribute(&mut query, NETNSA_FD, &namespace.as_fd().as_raw_fd().to_ne_bytes());
        let mut request = query.clone();
        let (requests, last) = &mut *self.requests.lock();
        // The kernel searches from the lowest for each notice, and the newest namespace sends the most.
        *last -= 1;
        push_attribute(&mut request, NETNSA_NSID, &last.to_ne_bytes());
        tolerate(&[Errno::EEXIST], requests.change(libc::RTM_NEWNSID, 0, &request))?;
        let reply = requests.get(libc::RTM_GETNSID, &query)?;
        let number = reply.get(HEADER.len()..).and_then(|attributes| attribute(attributes, NETNSA_NSID));
        number.and_then(<[u8]>::first_chunk).map(|bytes| i32::from_ne_bytes(*bytes)).context("it was given no number")
    }

    fn heard_of(&self, number: i32) -> bool {
        let mut quiet = self.quiet.lock();
        loop {
            match self.next_sender() {
                Ok(Some(sender)) => _ = quiet.remove(&sender),
                Err(Errno::EAGAIN) => return quiet.insert(number),
                Ok(None) | Err(Errno::ENOBUFS) => quiet.clear(),
                Err(_) => {
                    quiet.clear();
                    return true;
                }
            }
        }
    }

    /// Takes one notice. What it says does not matter.
    fn next_sender(&self) -> nix::Result<Option<i32>> {
        let (mut control, nothing) = (nix::cmsg_space!(i32), &mut [IoSliceMut::new(&mut [])]);
        let notice = recvmsg::<()>(self.notices.as_raw_fd(), nothing, Some(&mut control), MsgFlags::MSG_DONTWAIT)?;
        Ok(notice.cmsgs()?.find_map(|message| match message {
            ControlMessageOwned::Unknown(it) => it.data_bytes.first_chunk().copied().map(i32::from_ne_bytes),
            _ => None,
        }))
    }
}
