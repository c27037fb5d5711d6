//! Everything about haproxy. `proxy` is the life cycle of its processes, and the rest are its languages.

pub mod capabilities;
mod carry;
pub mod config;
mod failures;
mod layout;
mod lists;
mod live;
mod proxy;
mod runtime;
mod sharing;
mod stats;
mod succession;
mod unwanted;
pub mod users;

pub use proxy::{Duty, Goal, Installation, Proxy, Rejected};
pub use sharing::{Contact, Note};
