//! The validated load balancer tree, in Octavia's terms. Tenant text becomes a safe type here or is refused. No I/O.
//!
//! The tree is stored as JSON. A new field needs `#[serde(default)]`, and any other change a migration in `store`.

mod authority;
mod certificate;
mod circles;
mod credential;
mod culprits;
pub mod der;
mod describe;
mod effective;
#[cfg(test)]
pub mod example;
mod expiry;
mod fault;
mod handshake;
mod instance;
mod layer7;
mod limits;
mod listener;
mod network;
mod object;
mod pool;
mod revocation;
mod sharing;
mod status;
mod text;
mod validate;
mod verifier;
pub mod x509;

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

pub use authority::Verified;
pub use certificate::*;
pub use credential::{KeyKind, ServerName};
pub use culprits::culprits;
pub use describe::describe_change;
pub use effective::{Draft, Effective, Refusal, effective};
pub use expiry::{setbacks, tls_warnings, turning_points};
pub use fault::Fault;
pub use handshake::select_ciphers;
pub use instance::*;
pub use layer7::*;
pub use limits::{Limit, excesses, surplus};
pub use listener::*;
pub use network::*;
pub use object::{Kind, ObjectRef};
pub use pool::*;
pub use sharing::{PerRequest, Variant};
pub use status::*;
pub use text::*;
pub use validate::faults;

/// All that a source gives the engine about one load balancer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Model {
    pub load_balancer: LoadBalancer,
    pub instance: Instance,
}

impl Model {
    /// The instance's ports, the VIP port first, with the VIPs among its addresses.
    pub fn ports_with_vips(&self) -> Vec<Port> {
        let mut ports: Vec<Port> = self.instance.ports().cloned().collect();
        ports[0].addresses.extend(self.load_balancer.vips.iter().cloned());
        ports
    }

    /// The same, but without VIPs that may be with a peer.
    pub fn ports_held(&self) -> Vec<Port> {
        if self.has_peers() { self.instance.ports().cloned().collect() } else { self.ports_with_vips() }
    }

    pub fn has_peers(&self) -> bool {
        !self.instance.peers.is_empty()
    }
}

/// What is the same on every host that serves it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadBalancer {
    pub id: Id,
    pub name: Label,
    pub admin_state_up: bool,
    /// The first is the primary one.
    pub vips: Vec<Address>,
    pub listeners: Vec<Listener>,
    pub pools: Vec<Pool>,
    pub tuning: Tuning,
    pub access_log: bool,
}

/// What one busy load balancer is given beyond the host's dense defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Tuning {
    /// haproxy's threads.
    pub threads: Option<u16>,
    /// Connections at once, over all listeners.
    pub max_connections: Option<u32>,
    /// A memory limit in MiB.
    pub memory_mib: Option<u32>,
}

impl LoadBalancer {
    /// An enabled load balancer with no listeners.
    pub fn new(id: Id, vips: Vec<Address>) -> Self {
        Self {
            id,
            name: Label::default(),
            admin_state_up: true,
            vips,
            listeners: Vec::new(),
            pools: Vec::new(),
            tuning: Tuning::default(),
            access_log: false,
        }
    }

    pub fn vip_addresses(&self) -> impl Iterator<Item = IpAddr> + '_ {
        self.vips.iter().map(|vip| vip.cidr.ip())
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.pools.iter().flat_map(|pool| &pool.members)
    }

    pub fn pool(&self, id: &Id) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.id == *id)
    }

    /// The listeners that should accept traffic.
    pub fn open_listeners(&self) -> impl Iterator<Item = &Listener> {
        self.listeners.iter().filter(|listener| self.admin_state_up && listener.admin_state_up)
    }

    /// The enabled pools that an open listener can send traffic to.
    pub fn serving_pools(&self) -> impl Iterator<Item = &Pool> {
        let used: std::collections::BTreeSet<&Id> = self.open_listeners().flat_map(Listener::pool_ids).collect();
        self.pools.iter().filter(move |pool| pool.admin_state_up && used.contains(&pool.id))
    }

    pub fn has_udp_listener(&self) -> bool {
        self.listeners.iter().any(|listener| listener.protocol == ListenerProtocol::Udp)
    }

    /// False when every listener is closed or forwarded by the kernel.
    pub fn needs_haproxy(&self) -> bool {
        self.open_listeners().any(|listener| listener.protocol != ListenerProtocol::Udp)
    }
}

/// Declares an enum whose variants have Octavia's spellings, for display, storage and parsing in any letter case.
macro_rules! keywords {
    ($(#[$meta:meta])* $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $word:literal),+ $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[derive(derive_more::Display, schemars::JsonSchema)]
        #[display("{}", self.as_str())]
        #[schemars(inline)]
        pub enum $name {
            $($(#[$variant_meta])* #[serde(rename = $word)] $variant),+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word),+
                }
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::model::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                $crate::model::place_among(text, &[$($word),+]).map(|place| Self::ALL[place])
            }
        }
    };
}
pub(crate) use keywords;

/// Which of these words the text is, in any letter case.
pub fn place_among(text: &str, words: &[&str]) -> Result<usize, Invalid> {
    words.iter().position(|word| word.eq_ignore_ascii_case(text)).ok_or_else(|| {
        let why = if text.eq_ignore_ascii_case("SCTP") {
            "is not supported, because haproxy cannot proxy SCTP and this agent does not forward it; use one of"
        } else {
            "is not one of"
        };
        Invalid::new(text, format!("{why} {}", words.join(", ")))
    })
}
