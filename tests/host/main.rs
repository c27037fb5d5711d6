//! Tests of the real binary against a real kernel and real servers. `support` explains how to write one.

// A helper that cannot do its job fails the test, as an assertion would.
#![allow(clippy::unwrap_used)]

mod support;

mod harness;
mod endurance;
mod cli;
mod docs;
mod standalone;
mod features;
mod layer7;
mod listeners;
mod monitors;
mod pools;
mod tls;
mod broker;
mod network;
mod ovs;
mod ping;
mod udp;
mod changes;
mod isolation;
mod supervision;
mod versions;
mod metrics;
mod package;
mod doctor;
