//! Relays access logs. haproxy drops a line as soon as a few hundred are unread, so reading comes before logging.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tokio::net::UnixDatagram;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::log_socket;
use crate::haproxy::config::names::ACCESS_LOG_SOCKET;
use crate::haproxy::runtime::Socket;
use crate::model::{Id, Printable};
use crate::task::{Task, spawn_owned};

/// The log knows tenants' lines by this, and adds their field `dropped_lines` to its count.
const ACCESS: &str = concat!(env!("CARGO_CRATE_NAME"), "::access");
/// The `len` of the configuration's `log` line.
const LONGEST_LINE: usize = 4096;
/// How much one relay reads ahead of what it has logged.
const READ_AHEAD_BYTES: usize = 2 << 20;
/// What one relay does before the next has its turn.
const READS_IN_TURN: usize = 256;
const LINES_IN_TURN: usize = 8;
/// While lines come, haproxy is asked this often how many it has dropped.
const COUNT_INTERVAL: Duration = Duration::from_secs(2);

/// Relays until the task is dropped.
pub fn relay(id: &Id, jail: &Path, uid: u32) -> Result<Task> {
    let (socket, _context) = log_socket::bind(jail, ACCESS_LOG_SOCKET, uid)?;
    let (id, directory) = (id.clone(), jail.parent().unwrap_or(jail).to_owned());
    Ok(spawn_owned(async move {
        let traffic = Notify::new();
        tokio::select! {
            () = log_lines(&id, &socket, &traffic) => {}
            never = count_drops(&id, &directory, &traffic) => match never {},
        }
    }))
}

async fn log_lines(id: &Id, socket: &UnixDatagram, traffic: &Notify) {
    let mut buffer = vec![0; LONGEST_LINE];
    let bytes_of = |line: &Vec<u8>| size_of::<Vec<u8>>() + line.len();
    while socket.readable().await.is_ok() {
        let (mut lines, mut bytes) = (VecDeque::new(), 0);
        loop {
            for _ in 0..READS_IN_TURN {
                let Some(Ok(length)) = (bytes < READ_AHEAD_BYTES).then(|| socket.try_recv(&mut buffer)) else { break };
                let line = buffer[..length].trim_ascii_end().to_vec();
                bytes += bytes_of(&line);
                lines.push_back(line);
            }
            if lines.is_empty() {
                break;
            }
            for line in lines.drain(..lines.len().min(LINES_IN_TURN)) {
                bytes -= bytes_of(&line);
                info!(target: ACCESS, lb_id = %id, "access: {}", Printable(&String::from_utf8_lossy(&line)));
            }
            traffic.notify_one();
            tokio::task::yield_now().await;
        }
    }
}

/// haproxy drops a line only when others wait, so an idle one need not be asked.
async fn count_drops(id: &Id, directory: &Path, traffic: &Notify) -> Infallible {
    // The last few processes with their counts, because around a reload more than one may answer. What an adopted one
    // has dropped so far was an earlier agent's to count.
    let mut counted = VecDeque::from_iter(pid_and_drops(directory).await);
    loop {
        traffic.notified().await;
        tokio::time::sleep(COUNT_INTERVAL).await;
        let Some((pid, total)) = pid_and_drops(directory).await else { continue };
        let earlier = counted.iter().position(|(known, _)| *known == pid).and_then(|place| counted.remove(place));
        counted.push_front((pid, total));
        counted.truncate(4);
        let dropped_lines = total.saturating_sub(earlier.map_or(0, |(_, total)| total));
        if dropped_lines > 0 {
            warn!(target: ACCESS, lb_id = %id, dropped_lines, "haproxy dropped access lines that were not read in time");
        }
    }
}

async fn pid_and_drops(directory: &Path) -> Option<(u64, u64)> {
    let info = Socket { directory, patience: COUNT_INTERVAL }.ask("show info").await.ok()?;
    let number = |name| info.lines().find_map(|line| line.strip_prefix(name)?.parse().ok());
    number("Pid: ").zip(number("DroppedLogs: "))
}
