//! Everything that knows haproxy's languages.

pub mod capabilities;
pub mod carry;
pub mod config;
pub mod layout;
pub mod live;
pub mod runtime;
pub mod stats;
