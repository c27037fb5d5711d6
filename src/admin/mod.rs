//! The local control socket and metrics.
