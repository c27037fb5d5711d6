//! Starting, adopting, watching and confining the processes of any program that runs as a daemon.
//!
//! A `Program` is what all its processes share. A `Supervisor` keeps one of them running from one directory.

mod census;
mod crashes;
mod descriptors;
mod launch;
mod process;
mod program;
mod scope;
mod supervisor;

pub use launch::{HEIRLOOM, find_program, launch};
pub use process::Process;
pub use program::{OnDeath, Program};
pub use scope::Limits;
pub use supervisor::{Predecessor, Supervised, Supervisor};
