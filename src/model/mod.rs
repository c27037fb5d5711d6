//! The validated load balancer tree.
