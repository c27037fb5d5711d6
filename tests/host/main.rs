//! Tests of the real binary against a real kernel and real servers. `support` explains how to write one.

// A helper that cannot do its job fails the test, as an assertion would.
#![allow(clippy::unwrap_used)]

mod support;

mod architecture;
mod broker;
mod certificates;
mod changes;
mod cli;
mod clients;
mod closing;
mod crowds;
mod docs;
mod doctor;
mod draining;
mod endurance;
mod features;
mod full_host;
mod guards;
mod harness;
mod instances;
mod isolation;
mod layer7;
mod lbaas_v1;
mod limits;
mod listeners;
mod lists;
mod metrics;
mod monitors;
mod neighbours;
mod network;
mod output;
mod ovs;
mod package;
mod ping;
mod pools;
mod provider;
mod recipes;
mod redirect;
mod removal;
mod stalls;
mod standalone;
mod supervision;
mod throughput;
mod tls;
mod transitions;
mod truth;
mod udp;
mod udp_defaults;
mod upgrade;
mod verdicts;
mod versions;
mod waiting;
