//! Which listeners can reach a pool through one backend of haproxy. Each further backend is a copy of all its members.

use super::{Listener, Pool, PoolProtocol, Timeouts};

/// The member timeouts that a haproxy can set for one HTTP request. None can for a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PerRequest {
    Neither,
    Data,
    Both,
}

impl PerRequest {
    pub(super) fn fewer(self) -> Option<Self> {
        match self {
            Self::Both => Some(Self::Data),
            Self::Data => Some(Self::Neither),
            Self::Neither => None,
        }
    }
}

/// What a listener decides about a backend, since haproxy cannot take it from the frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variant {
    pub is_http: bool,
    /// A PROXYV2 header should describe the client's TLS session.
    pub forwards_tls_details: bool,
    member_connect: Option<u32>,
    member_data: Option<u32>,
}

impl Variant {
    pub fn new(pool: &Pool, listener: Option<&Listener>, per_request: PerRequest) -> Self {
        let is_http = match pool.protocol {
            PoolProtocol::Http => true,
            PoolProtocol::Proxy | PoolProtocol::ProxyV2 => listener.is_some_and(|it| it.protocol.is_http()),
            PoolProtocol::Https | PoolProtocol::Tcp | PoolProtocol::Udp => false,
        };
        let per_request = if is_http { per_request } else { PerRequest::Neither };
        let Timeouts { member_connect, member_data, .. } =
            listener.map(|it| it.timeouts.in_force()).unwrap_or_default();
        Self {
            is_http,
            forwards_tls_details: pool.protocol == PoolProtocol::ProxyV2 && listener.is_some_and(|it| it.tls.is_some()),
            member_connect: (per_request != PerRequest::Both).then_some(member_connect),
            member_data: (per_request == PerRequest::Neither).then_some(member_data),
        }
    }
}
