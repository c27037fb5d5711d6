//! Where load balancers come from.

pub mod files;
pub mod neutron;
pub mod octavia;
