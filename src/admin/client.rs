//! The commands' end of the control socket.

use std::io::{BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;

use super::protocol::{Answer, Request, at_socket};
use super::status::LoadBalancerStatus;

/// Longer than the agent itself waits for anything.
const PATIENCE: Duration = Duration::from_secs(180);

pub struct Client {
    pub state_directory: PathBuf,
}

impl Client {
    /// Finds the one agent that runs on any of these state directories.
    pub fn find(candidates: &[PathBuf]) -> Result<Self> {
        let (mut running, mut denied) = (Vec::new(), None);
        for directory in candidates {
            match at_socket(directory, UnixStream::connect) {
                Ok(_) => running.push(directory.clone()),
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {}
                Err(error) => denied = Some((directory, error)),
            }
        }
        let listed = |paths: &[PathBuf], joint| {
            paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(joint)
        };
        match (running.as_slice(), denied) {
            ([only], _) => Ok(Self { state_directory: only.clone() }),
            ([], Some((directory, error))) => {
                let remedy = if error.kind() == ErrorKind::PermissionDenied { "; run this as root" } else { "" };
                bail!("cannot reach the agent on {}: {error}{remedy}", directory.display())
            }
            ([], None) => {
                let places = listed(candidates, " or ");
                bail!("no agent is running on {places}; start one, or name its state directory with --state-dir")
            }
            _ => bail!("agents are running on {}; choose one with --state-dir", listed(&running, " and ")),
        }
    }

    /// All load balancers, or the one that `target` names.
    pub fn status(&self, target: Option<&str>) -> Result<Vec<LoadBalancerStatus>> {
        self.ask(&Request::Status { target: target.map(str::to_owned) })
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let exchange = || -> Result<Answer<T>> {
            let mut stream = at_socket(&self.state_directory, UnixStream::connect)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.set_write_timeout(Some(PATIENCE))?;
            stream.write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
            Ok(serde_json::from_reader(BufReader::new(stream))?)
        };
        let answer =
            exchange().with_context(|| format!("no answer from the agent on {}", self.state_directory.display()))?;
        answer.map_err(|refusal| anyhow!(refusal))
    }
}
