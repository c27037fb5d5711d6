//! Servers that say who they are.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

use super::{Head, Machine};

/// Enough for any assertion, and bounded under load.
const REMEMBERED_REQUESTS: usize = 10_000;

type Handler = Arc<dyn Fn(TcpStream, &State) -> io::Result<()> + Send + Sync>;

struct State {
    name: String,
    is_healthy: AtomicBool,
    requests: Mutex<Vec<Head>>,
}

/// A server that runs until it is stopped or the test ends.
pub struct Member {
    machine: Machine,
    address: SocketAddr,
    /// None for UDP.
    handler: Option<Handler>,
    state: Arc<State>,
    listening: Mutex<Option<Listening>>,
}

impl Member {
    /// Answers every request with its name in `X-Member`, the peer's address in `X-Peer` and the request's head as the
    /// body. The status is 200, or NNN for the path `/status/NNN`, or 503 while it is unhealthy.
    pub fn http(machine: &Machine, name: &str, address: &str) -> Self {
        Self::start(machine, name, address, Some(Arc::new(serve_http)))
    }

    /// Sends its name on a line, then echoes.
    pub fn tcp(machine: &Machine, name: &str, address: &str) -> Self {
        let greet_and_echo = |stream: TcpStream, state: &State| {
            (&stream).write_all(format!("{}\n", state.name).as_bytes())?;
            io::copy(&mut &stream, &mut &stream).map(drop)
        };
        Self::start(machine, name, address, Some(Arc::new(greet_and_echo)))
    }

    /// Answers every datagram with its name.
    pub fn udp(machine: &Machine, name: &str, address: &str) -> Self {
        Self::start(machine, name, address, None)
    }

    /// Hands each TCP connection to `serve`, on a thread of its own.
    pub fn custom(
        machine: &Machine,
        address: &str,
        serve: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::start(machine, "", address, Some(Arc::new(move |stream, _| serve(stream))))
    }

    fn start(machine: &Machine, name: &str, address: &str, handler: Option<Handler>) -> Self {
        let state = Arc::new(State { name: name.to_owned(), is_healthy: true.into(), requests: Mutex::default() });
        let address = address.parse().unwrap();
        let member = Self { machine: machine.clone(), address, handler, state, listening: Mutex::default() };
        member.resume();
        member
    }

    pub fn set_healthy(&self, is_healthy: bool) {
        self.state.is_healthy.store(is_healthy, Ordering::SeqCst);
    }

    /// The HTTP requests since the last call, health checks included.
    pub fn take_requests(&self) -> Vec<Head> {
        std::mem::take(&mut self.state.requests.lock())
    }

    /// Closes the port. Open connections go on.
    pub fn stop(&self) {
        self.listening.lock().take().expect("a running member").close();
    }

    pub fn resume(&self) {
        let state = self.state.clone();
        let listening = match self.handler.clone() {
            Some(handler) => {
                let listener = self.machine.run(|| TcpListener::bind(self.address)).unwrap();
                rustix::net::listen(&listener, 4096).unwrap();
                Listening::spawn(listener, move |listener| {
                    let (stream, _) = listener.accept()?;
                    let (handler, state) = (handler.clone(), state.clone());
                    thread::spawn(move || handler(stream, &state));
                    Ok(())
                })
            }
            None => Listening::spawn(self.machine.run(|| UdpSocket::bind(self.address)).unwrap(), move |socket| {
                // Unlike std's, this call does not expect a sender when a shutdown wakes it.
                let (_, _, peer) = rustix::net::recvfrom(socket, &mut [0; 2048], rustix::net::RecvFlags::empty())?;
                let peer = peer.and_then(|peer| SocketAddr::try_from(peer).ok()).ok_or(io::ErrorKind::NotConnected)?;
                socket.send_to(state.name.as_bytes(), peer).map(drop)
            }),
        };
        *self.listening.lock() = Some(listening);
    }
}

fn serve_http(stream: TcpStream, state: &State) -> io::Result<()> {
    let peer = stream.peer_addr()?;
    let mut reader = BufReader::new(&stream);
    while !reader.fill_buf()?.is_empty() {
        let request = Head::read(&mut reader)?;
        io::copy(&mut (&mut reader).take(request.content_length().unwrap_or(0)), &mut io::sink())?;
        let status = match request.word(1).strip_prefix("/status/") {
            _ if !state.is_healthy.load(Ordering::SeqCst) => "503",
            asked => asked.unwrap_or("200"),
        };
        let is_last = request.word(2) == "HTTP/1.0" || request.header("connection") == Some("close");
        let reply = format!(
            "HTTP/1.1 {status} Test\r\nX-Member: {}\r\nX-Peer: {peer}\r\nContent-Length: {}\r\n{}\r\n{}",
            state.name,
            request.0.len(),
            if is_last { "Connection: close\r\n" } else { "" },
            if request.word(0) == "HEAD" { "" } else { &request.0 },
        );
        if let mut requests = state.requests.lock()
            && requests.len() < REMEMBERED_REQUESTS
        {
            requests.push(request);
        }
        (&stream).write_all(reply.as_bytes())?;
        if is_last {
            break;
        }
    }
    stream.shutdown(Shutdown::Write)
}

/// A socket with a thread that serves it.
struct Listening {
    socket: OwnedFd,
    is_closed: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Listening {
    fn spawn<S: AsFd + Send + 'static>(socket: S, serve: impl Fn(&S) -> io::Result<()> + Send + 'static) -> Self {
        let is_closed = Arc::new(AtomicBool::new(false));
        Self {
            socket: socket.as_fd().try_clone_to_owned().unwrap(),
            is_closed: is_closed.clone(),
            thread: thread::spawn(move || {
                while !is_closed.load(Ordering::SeqCst) {
                    // One peer's failure is not the server's.
                    let _ = serve(&socket);
                }
            }),
        }
    }

    fn close(self) {
        self.is_closed.store(true, Ordering::SeqCst);
        // This wakes the thread, although for UDP it also reports that there is no connection.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
        self.thread.join().unwrap();
    }
}
