//! Load balancers in network namespaces. `docs/architecture.md` has the tour.

mod admin;
mod backoff;
mod certs;
mod cli;
mod engine;
mod haproxy;
mod health;
mod logging;
mod model;
mod net;
mod oslo;
mod settings;
mod source;
mod store;
mod supervise;
mod udp;

fn main() {}
