//! A private host for each test, with machines on its bridge.
//!
//! ```ignore
//! #[test]
//! fn requests_are_balanced() {
//!     isolated(|host| {
//!         let _members = [host.http_member("a", "192.0.2.21:8000"), host.http_member("b", "192.0.2.22:8000")];
//!         let agent = Agent::start("");
//!         agent.apply("web", &http_balancer("192.0.2.10", &["192.0.2.21", "192.0.2.22"]));
//!         assert_eq!(host.client.members_answering("192.0.2.10:80", 4), ["a", "b"]);
//!     });
//! }
//! ```
//!
//! Tests wait for conditions and never for a time, so that a slow machine makes them slower and nothing else.

mod agent;
mod broker;
mod client;
mod container;
mod documents;
mod haproxy;
mod host;
mod machine;
mod member;
mod mirror;
mod node;
mod ovs;
mod pki;
mod servers;
mod shell;
mod wait;

pub use agent::*;
pub use broker::*;
pub use client::*;
pub use container::*;
pub use documents::*;
pub use haproxy::*;
pub use host::*;
pub use machine::*;
pub use member::*;
pub use mirror::*;
pub use node::*;
pub use ovs::*;
pub use pki::*;
pub use servers::*;
pub use shell::*;
pub use wait::*;
