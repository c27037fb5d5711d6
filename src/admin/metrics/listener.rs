//! HTTP connections, of which no client can hold enough to harm the agent or to keep others out.

use std::cmp::Reverse;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::Router;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

pub const MOST_CONNECTIONS: usize = 64;
/// For a connection's one request and its answer.
const LONGEST_CONNECTION: Duration = Duration::from_secs(60);
const LONGEST_REQUEST: usize = 16 << 10;
/// The kernel would otherwise hold megabytes for each client that does not read.
const SEND_BUFFER: usize = 256 << 10;

struct Client {
    address: IpAddr,
    hang_up: CancellationToken,
    task: JoinHandle<()>,
}

pub async fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address).await?;
    // Connections inherit both. The second frees what is still unsent after one is closed.
    SockRef::from(&listener).set_send_buffer_size(SEND_BUFFER)?;
    SockRef::from(&listener).set_tcp_user_timeout(Some(LONGEST_CONNECTION))?;
    Ok(listener)
}

/// `routes` is given what ends the connection that they are for.
pub async fn serve(mut listener: TcpListener, routes: impl Fn(CancellationToken) -> Router) {
    let mut clients = Vec::<Client>::new();
    loop {
        // This one pauses after an error, such as a lack of descriptors.
        let (stream, peer) = axum::serve::Listener::accept(&mut listener).await;
        clients.retain(|client| !client.task.is_finished());
        if clients.len() >= MOST_CONNECTIONS {
            let addresses: Vec<_> = clients.iter().map(|client| client.address).collect();
            let client = clients.remove(oldest_of_the_greediest(&addresses));
            client.hang_up.cancel();
            _ = client.task.await;
        }
        let hang_up = CancellationToken::new();
        let task = tokio::spawn(answer(stream, routes(hang_up.clone()), hang_up.clone()));
        clients.push(Client { address: peer.ip(), hang_up, task });
    }
}

/// Which connection makes room for a new one. They are given oldest first.
fn oldest_of_the_greediest(addresses: &[IpAddr]) -> usize {
    let held_by = |address| addresses.iter().filter(|other| **other == address).count();
    (0..addresses.len()).min_by_key(|place| Reverse(held_by(addresses[*place]))).unwrap_or(0)
}

async fn answer(stream: TcpStream, routes: Router, hang_up: CancellationToken) {
    let connection = hyper::server::conn::http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(LONGEST_REQUEST)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    _ = hang_up.run_until_cancelled(tokio::time::timeout(LONGEST_CONNECTION, connection)).await;
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_crowd_from_one_address_displaces_only_itself() {
        let addresses = [1, 2, 3, 2, 3, 2].map(|host| [192, 0, 2, host].into());
        assert_eq!(super::oldest_of_the_greediest(&addresses), 1);
    }
}
