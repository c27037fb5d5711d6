//! How operators and their tools look at a running agent and steer it.

mod client;
pub mod metrics;
mod protocol;
mod server;
pub mod status;

pub use client::Client;
pub use protocol::{About, Request};
pub use server::ControlSocket;
