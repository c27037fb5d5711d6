//! The local control socket and metrics.

pub mod metrics;
