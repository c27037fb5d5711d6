//! One shared connection to ovsdb-server (RFC 7047), made when it is first needed and again after it is lost.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::framing::Framer;
use crate::net::watch::Quiet;
use crate::settings::OvsdbAddress;

const DATABASE: &str = "Open_vSwitch";

pub struct Client {
    shared: Arc<Shared>,
    session: Mutex<Option<mpsc::UnboundedSender<Call>>>,
}

struct Shared {
    address: OvsdbAddress,
    /// How long a call waits.
    patience: Duration,
    /// Ports and interfaces, by name.
    quiet: Quiet,
    /// A call has timed out and the server has said nothing since. Further calls fail at once, rather than each holding
    /// up a pass.
    is_stalled: AtomicBool,
}

struct Call {
    operations: Vec<Value>,
    reply: oneshot::Sender<Result<Value>>,
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

impl Client {
    pub fn new(address: OvsdbAddress, patience: Duration) -> Self {
        let shared = Shared { address, patience, quiet: Quiet::default(), is_stalled: AtomicBool::new(false) };
        Self { shared: Arc::new(shared), session: Mutex::default() }
    }

    pub fn patience(&self) -> Duration {
        self.shared.patience
    }

    pub fn quiet(&self) -> &Quiet {
        &self.shared.quiet
    }

    /// Runs one transaction, and gives the result of each operation. A failed operation is a result too.
    pub async fn transact(&self, operations: Vec<Value>) -> Result<Vec<Value>> {
        let answer = self.call(operations).await.and_then(|results| Ok(serde_json::from_value(results)?));
        answer.with_context(|| match &self.shared.address {
            OvsdbAddress::Tcp(address) => format!("cannot use Open vSwitch's database at {address}"),
            OvsdbAddress::Unix(path) => format!("cannot use Open vSwitch's database at {}", path.display()),
        })
    }

    async fn call(&self, operations: Vec<Value>) -> Result<Value> {
        ensure!(!self.shared.is_stalled.load(Ordering::Relaxed), "it does not answer");
        let (reply, answer) = oneshot::channel();
        // If the session has just ended, dropping the call reports it.
        let _ = self.session().send(Call { operations, reply });
        match timeout(self.patience(), answer).await {
            Ok(answer) => answer.context("the connection was lost")?,
            Err(_) => {
                self.shared.is_stalled.store(true, Ordering::Relaxed);
                // An empty transaction, so that the session has an answer to wait for, or its end to report.
                let _ = self.session().send(Call { operations: Vec::new(), reply: oneshot::channel().0 });
                bail!("it does not answer")
            }
        }
    }

    fn session(&self) -> mpsc::UnboundedSender<Call> {
        let mut session = self.session.lock();
        session.take_if(|calls| calls.is_closed());
        let start = || {
            let (sender, calls) = mpsc::unbounded_channel();
            crate::task::spawn_vital(
                Session { shared: Arc::clone(&self.shared), calls, waiting: HashMap::new() }.run(),
            );
            sender
        };
        session.get_or_insert_with(start).clone()
    }
}

struct Session {
    shared: Arc<Shared>,
    calls: mpsc::UnboundedReceiver<Call>,
    waiting: HashMap<u64, oneshot::Sender<Result<Value>>>,
}

impl Session {
    async fn run(mut self) {
        let Err(error) = self.converse().await else { return };
        self.calls.close();
        self.shared.quiet.disturb_all();
        self.shared.is_stalled.store(false, Ordering::Relaxed);
        let unsent = std::iter::from_fn(|| self.calls.try_recv().ok()).map(|call| call.reply);
        for reply in self.waiting.into_values().chain(unsent) {
            let _ = reply.send(Err(anyhow!("{error:#}")));
        }
    }

    async fn converse(&mut self) -> Result<()> {
        // After this long without an answer the connection itself is suspect.
        let silence_limit = self.shared.patience * 3;
        let mut stream =
            timeout(silence_limit, connect(&self.shared.address)).await.context("it does not answer")??;
        let changes_of = |columns: &[&str]| json!({ "columns": columns, "select": { "initial": false } });
        let tables = json!({
            "Port": changes_of(&["name", "tag"]),
            "Interface": changes_of(&["name", "type", "external_ids", "ofport"]),
        });
        self.send(&mut stream, json!({ "method": "monitor", "params": [DATABASE, null, tables], "id": "monitor" }))
            .await?;

        let (mut framer, mut buffer, mut last_id) = (Framer::default(), vec![0; 16 << 10], 0u64);
        loop {
            // Each arm can be cancelled without loss.
            tokio::select! {
                call = self.calls.recv() => {
                    let Some(Call { mut operations, reply }) = call else { return Ok(()) };
                    last_id += 1;
                    self.waiting.insert(last_id, reply);
                    operations.insert(0, DATABASE.into());
                    self.send(&mut stream, json!({ "method": "transact", "params": operations, "id": last_id })).await?;
                }
                length = stream.read(&mut buffer) => {
                    let received = &buffer[..length?];
                    ensure!(!received.is_empty(), "it closed the connection");
                    self.shared.is_stalled.store(false, Ordering::Relaxed);
                    for message in framer.feed(received)? {
                        self.receive(&mut stream, message).await?;
                    }
                }
                () = tokio::time::sleep(silence_limit), if !self.waiting.is_empty() => bail!("it does not answer"),
            }
        }
    }

    async fn send(&self, stream: &mut Box<dyn Stream>, message: Value) -> Result<()> {
        let text = message.to_string();
        Ok(timeout(self.shared.patience, stream.write_all(text.as_bytes())).await.context("it does not read")??)
    }

    async fn receive(&mut self, stream: &mut Box<dyn Stream>, mut message: Value) -> Result<()> {
        match message["method"].as_str() {
            Some("echo") => {
                self.send(stream, json!({ "id": message["id"], "result": message["params"], "error": null })).await?;
            }
            Some("update") => {
                let rows = values(&message["params"][1]).flat_map(values).flat_map(values);
                rows.filter_map(|row| row["name"].as_str()).for_each(|name| self.shared.quiet.disturb(name));
            }
            _ => {
                ensure!(message["error"].is_null(), "it refused a request: {}", message["error"]);
                if let Some(reply) = message["id"].as_u64().and_then(|id| self.waiting.remove(&id)) {
                    let _ = reply.send(Ok(message["result"].take()));
                }
            }
        }
        Ok(())
    }
}

fn values(object: &Value) -> impl Iterator<Item = &Value> {
    object.as_object().into_iter().flat_map(|object| object.values())
}

async fn connect(address: &OvsdbAddress) -> Result<Box<dyn Stream>> {
    Ok(match address {
        OvsdbAddress::Unix(path) => Box::new(UnixStream::connect(path).await?),
        OvsdbAddress::Tcp(address) => {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            Box::new(stream)
        }
    })
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixListener;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_the_first_call_waits_for_a_frozen_server() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("db.sock");
        let _never_accepting = UnixListener::bind(&path).unwrap();
        let client = Client::new(OvsdbAddress::Unix(path), Duration::from_secs(10));

        let failure = client.transact(Vec::new()).await.unwrap_err();
        assert!(format!("{failure:#}").ends_with("db.sock: it does not answer"), "{failure:#}");
        let paused_at = Instant::now();
        assert!(client.transact(Vec::new()).await.is_err());
        assert_eq!(Instant::now(), paused_at);
    }
}
