//! The probes that haproxy cannot make.
