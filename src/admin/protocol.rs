//! The control socket: one line of JSON asks, one JSON value answers, and the connection closes.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::model::Model;

pub const SOCKET: &str = "control.sock";

/// A `target` is an id, a name, a VIP, or the start of an id. `Release` is answered with the id, `Plan` with a plan,
/// `About` and `Drain` with what the agent is, and the others with a list of statuses.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status {
        target: Option<String>,
    },
    Resync {
        target: Option<String>,
    },
    Release {
        target: String,
    },
    Plan {
        model: Box<Model>,
    },
    /// Answered with their usage, or with why that cannot be told just now.
    Usage {
        target: String,
        members: Vec<String>,
        /// A standalone file is applied first.
        resyncs: bool,
    },
    About,
    /// Says what the marker in the state directory now is.
    Drain {
        is_on: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct About {
    pub host: String,
    pub is_standalone: bool,
    /// Of the standalone files.
    #[serde(default)]
    pub directory: Option<String>,
}

pub type Answer<T> = Result<T, String>;

/// Runs `act` on a name for the socket that is short enough.
pub fn at_socket<T>(state_directory: &Path, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let (path, _directory) = crate::store::socket_path(state_directory, SOCKET)?;
    act(path)
}
