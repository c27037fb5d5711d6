//! The network of each load balancer: its namespace, ports, addresses and routes.
//!
//! `layout` says what a model needs, `kernel` and `ovs` say what there is, `plan` lists the steps between the two, and
//! `host` runs them. `watch` and `lookout` hear of outside changes, so that a check of an untouched one asks nobody.
//! `probe` asks the neighbours whether an address is free, and `sentry` notices one who takes it later.

mod announce;
mod frames;
mod host;
mod kernel;
mod layout;
mod lookout;
mod namespace;
mod neighbour;
pub mod netlink;
pub mod nft;
mod observed;
mod ovs;
mod packet;
mod plan;
mod probe;
mod routing;
mod rtnl;
mod screen;
mod sentry;
mod step;
pub mod sysctl;
pub mod tcp;
mod twin;
mod watch;

pub use host::{Converged, Faults, Host, LIFELINE, Mooring, Reservation, Sight};
pub use layout::{
    Layout, derived_mac, inner_name, instance_mac, link_local, pin_routes_of_leaving_members, reroutes_a_member,
    vip_marks,
};
pub use namespace::{Identity, Namespace};
pub use neighbour::{RollCall, anyone_answers};
pub use ovs::Switch;
pub use probe::Holder;
pub use screen::Screen;
pub use twin::announced_elsewhere;
