//! haproxy's runtime socket.

use std::io;
use std::path::Path;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::config::names::{AGENT_SOCKET, STATS_SOCKET};
use crate::store::socket_path;

const PROMPT: &[u8] = b"\n> ";
/// haproxy handles tenants' traffic and could be taken over, so it must not be able to exhaust the agent's memory.
const LONGEST_REPLY: usize = 64 << 20;
/// The socket takes 10 sessions, and each change that was cut short can leave one more process accepting.
const MOST_WRONG_SESSIONS: usize = 100;

#[derive(Debug, thiserror::Error)]
pub enum RuntimeError {
    #[error("haproxy does not answer on its socket")]
    Silent,
    #[error("haproxy is not listening on its socket")]
    Absent,
    #[error("cannot talk to haproxy: {0}")]
    Broken(io::Error),
}

impl From<io::Error> for RuntimeError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Self::Absent,
            // Its queue of connections is full.
            io::ErrorKind::WouldBlock => Self::Silent,
            _ => Self::Broken(error),
        }
    }
}

type Result<T> = std::result::Result<T, RuntimeError>;

/// The socket in one load balancer's directory.
#[derive(Clone, Copy)]
pub struct Socket<'a> {
    pub directory: &'a Path,
    /// How long one read or write may take.
    pub patience: Duration,
}

impl Socket<'_> {
    /// One command on a connection of its own, to whichever process answers.
    pub async fn ask(self, command: &str) -> Result<String> {
        self.connect().await?.exchange(command, None).await
    }

    /// A session with whichever process answers.
    pub async fn open(self) -> Result<Session> {
        let mut session = self.connect().await?;
        session.ask("prompt").await?;
        Ok(session)
    }

    /// A session with one process. Around a reload two of them accept from the same socket. Sessions that reach the
    /// wrong one are held open until it is at its limit of sessions, after which only the right one accepts.
    pub async fn open_with(self, pid: u32) -> Result<Session> {
        let mut wrong = Vec::new();
        while wrong.len() <= MOST_WRONG_SESSIONS {
            let mut session = self.open().await?;
            if session.info().await?.pid == pid {
                return Ok(session);
            }
            wrong.push(session);
        }
        Err(RuntimeError::Absent)
    }

    /// A process that this agent did not start may have only the socket that everyone uses.
    async fn connect(self) -> Result<Session> {
        match self.connect_to(AGENT_SOCKET).await {
            Err(RuntimeError::Absent) => self.connect_to(STATS_SOCKET).await,
            other => other,
        }
    }

    async fn connect_to(self, socket: &'static str) -> Result<Session> {
        let (path, _directory) = socket_path(self.directory, socket)?;
        Ok(Session { stream: UnixStream::connect(path).await?, patience: self.patience, socket })
    }
}

/// An open connection. It outlasts a reload, and keeps the replaced process from exiting until it is dropped.
pub struct Session {
    stream: UnixStream,
    patience: Duration,
    /// The name of the socket's file.
    pub socket: &'static str,
}

pub struct Info {
    pub pid: u32,
    pub stopping: bool,
    /// Of clients.
    pub connections: u32,
}

impl Info {
    /// Reads the reply to `show info`.
    pub fn parse(reply: &str) -> io::Result<Self> {
        let number = |name: &str| {
            let value = reply.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok());
            value.ok_or_else(|| io::Error::other(format!("`show info` lacks {name}")))
        };
        Ok(Self { pid: number("Pid")?, stopping: number("Stopping")? != 0, connections: number("CurrConns")? })
    }
}

impl Session {
    /// The reply, without the blank space around it. After an error the session is of no more use.
    pub async fn ask(&mut self, command: &str) -> Result<String> {
        self.exchange(command, Some(PROMPT)).await
    }

    /// Commands that usually have no reply, without waiting for each. Gives the first line of any reply.
    pub async fn tell(&mut self, commands: &[String]) -> Result<String> {
        let mut first = None;
        // So few that neither direction of the socket fills up.
        for batch in commands.chunks(100) {
            within(self.patience, self.stream.write_all((batch.join("\n") + "\n").as_bytes())).await?;
            let mut replies = Vec::new();
            while replies.windows(PROMPT.len()).filter(|window| *window == PROMPT).count() < batch.len() {
                if within(self.patience, self.stream.read_buf(&mut replies)).await? == 0 || replies.len() > 1 << 20 {
                    return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
                }
            }
            let text = String::from_utf8_lossy(&replies);
            let mut lines = text.lines().map(|line| line.trim_start_matches(['>', ' ']));
            first = first.or_else(|| lines.find(|line| !line.is_empty()).map(str::to_owned));
        }
        Ok(first.unwrap_or_default())
    }

    pub async fn info(&mut self) -> Result<Info> {
        Ok(Info::parse(&self.ask("show info").await?)?)
    }

    /// Reads up to `terminator`, or without one until haproxy hangs up.
    async fn exchange(&mut self, command: &str, terminator: Option<&[u8]>) -> Result<String> {
        within(self.patience, self.stream.write_all(format!("{command}\n").as_bytes())).await?;
        let mut reply = Vec::with_capacity(4096);
        loop {
            let count = within(self.patience, self.stream.read_buf(&mut reply)).await?;
            match terminator {
                Some(terminator) if reply.ends_with(terminator) => {
                    reply.truncate(reply.len() - terminator.len());
                    break;
                }
                // An empty line ends each reply, and is all that a command without output gets.
                None if count == 0 && (reply.ends_with(b"\n\n") || reply == b"\n") => break,
                _ if count == 0 => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                _ if reply.len() > LONGEST_REPLY => return Err(io::Error::other("the reply is too long").into()),
                _ => {}
            }
        }
        Ok(encoding_rs::UTF_8.decode_without_bom_handling(reply.trim_ascii()).0.into_owned())
    }
}

async fn within<T>(patience: Duration, step: impl Future<Output = io::Result<T>>) -> Result<T> {
    Ok(tokio::time::timeout(patience, step).await.map_err(|_| RuntimeError::Silent)??)
}
