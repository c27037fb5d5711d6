//! The two generations of LBaaS, and what each calls things on the wire.

use crate::oslo::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    V1,
    V2,
}

/// The only device driver that this agent offers.
pub const DRIVER: &str = "haproxy_ns";

pub struct Names {
    /// The Python agent's program.
    pub binary: &'static str,
    pub agent_type: &'static str,
    pub agent: Target,
    pub plugin: Target,
    pub state_reports: Target,
    /// The class of the exception for what has been deleted.
    pub not_found: &'static str,
}

impl Dialect {
    pub const fn names(self) -> Names {
        match self {
            Self::V1 => Names {
                binary: "neutron-lbaas-agent",
                agent_type: "Loadbalancer agent",
                agent: Target { topic: "n-lbaas_agent", version: "2.0" },
                plugin: Target { topic: "n-lbaas-plugin", version: "2.0" },
                state_reports: Target { topic: "n-lbaas-plugin", version: "1.0" },
                not_found: "NoResultFound",
            },
            Self::V2 => Names {
                binary: "neutron-lbaasv2-agent",
                agent_type: "Loadbalancerv2 agent",
                agent: Target { topic: "n-lbaasv2_agent", version: "1.0" },
                plugin: Target { topic: "n-lbaasv2-plugin", version: "1.0" },
                state_reports: Target { topic: "n-lbaasv2-plugin", version: "1.2" },
                not_found: "EntityNotFound",
            },
        }
    }
}
