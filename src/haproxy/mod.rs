//! Everything that knows haproxy's languages.

pub mod capabilities;
pub mod config;
