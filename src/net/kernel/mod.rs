//! Reads and changes devices, addresses, routes and rules over netlink. Every call blocks.

mod read;
mod write;

use anyhow::{Context, Result};
use netlink_sys::protocols::NETLINK_ROUTE;
use parking_lot::Mutex;

pub use read::{Standing, link_name, standing};
pub use write::interface_request;

use super::Namespace;
use super::netlink::Netlink;

/// After the rule for local addresses, and before the one for the main table.
const RULE_PRIORITY: u32 = 100;

/// Held while a bridge's MTU is read for ports to follow, and while it passes through another value.
static BRIDGE_MTU: Mutex<()> = Mutex::new(());

/// The two sides of one load balancer's ports. Use it from a thread in the host's namespace.
pub struct Kernel {
    host: Netlink,
    inside: Option<(Namespace, Netlink)>,
}

impl Kernel {
    pub async fn open(namespace: Option<&Namespace>) -> Result<Self> {
        let open = || Netlink::open(NETLINK_ROUTE).context("cannot open a netlink socket");
        let inside = match namespace {
            Some(namespace) => Some((namespace.clone(), namespace.run(open).await?)),
            None => None,
        };
        Ok(Self { host: open()?, inside })
    }

    fn inside(&self) -> Result<&(Namespace, Netlink)> {
        self.inside.as_ref().context("there is no namespace")
    }
}
