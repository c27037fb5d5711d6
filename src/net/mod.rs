//! The network of each load balancer: its namespace, ports, addresses and routes.

mod namespace;

pub use namespace::{Identity, Namespace};
