//! Everything about haproxy. `proxy` is the life cycle of its processes, and the rest are its languages.

pub mod capabilities;
mod carry;
pub mod config;
mod failures;
mod layout;
mod live;
mod notes;
mod proxy;
mod runtime;
mod stats;
mod succession;
pub mod users;

pub use notes::{Contact, Note};
pub use proxy::{Goal, Installation, Proxy, Rejected};
