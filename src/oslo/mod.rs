//! oslo.messaging RPC over RabbitMQ.
//!
//! A [`Transport`] is a handle on one background task, [`connection`], which keeps a session with one of the brokers
//! and replaces it whole at any fault. Calls wait for a session, and fail at once if it ends under them.

mod connection;
mod envelope;
pub mod metrics;
mod session;
mod tls;
mod topology;
mod url;

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, watch};

use self::envelope::RemoteError;
pub use self::envelope::Request;
use self::session::Session;
pub use self::tls::CERTIFICATE_REFUSED;
use crate::settings::Messaging;

/// Requests that may wait for the application. Beyond these the broker holds them.
const REQUEST_BACKLOG: usize = 16;

/// Where a message goes, and the version of the interface that it uses.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub topic: &'static str,
    pub version: &'static str,
}

/// What this process serves: `topic`, `topic.server` and the topic's fanout.
#[derive(Clone, Debug)]
pub struct Service {
    pub topic: String,
    pub server: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the broker has no queue for {0}: its server is not running, or uses another control_exchange or vhost")]
    Unroutable(&'static str),
    /// The server may or may not have acted.
    #[error("there is no working connection to the broker")]
    Interrupted,
    #[error("no answer within {} s", .0.as_secs())]
    Timeout(Duration),
    #[error(transparent)]
    Remote(RemoteError),
    #[error("malformed message: {0}")]
    Malformed(String),
}

/// The state of the connection to the broker.
#[derive(Clone, Default)]
pub struct Link {
    /// Counts sessions. Messages may have been lost whenever it rises.
    pub generation: u64,
    state: State,
}

#[derive(Clone, Default)]
enum State {
    #[default]
    Starting,
    Up(Arc<Session>),
    /// The broker is short of memory or disk, and reads nothing from publishers.
    Blocked(String),
    Down(String),
}

impl Link {
    pub fn is_up(&self) -> bool {
        matches!(self.state, State::Up(_))
    }
}

/// The connection closes when the last clone is dropped.
#[derive(Clone)]
pub struct Transport {
    link: watch::Receiver<Link>,
}

impl Transport {
    /// Starts connecting, to make calls only. Fails only on bad settings.
    pub fn connect(settings: &Messaging) -> anyhow::Result<Self> {
        connection::start(settings, None, None).map(|link| Self { link })
    }

    /// The same for each broker of a cluster. There is none if the URL names one broker.
    pub fn connect_to_each(settings: &Messaging) -> anyhow::Result<Vec<Self>> {
        let count = url::TransportUrl::parse(settings.transport_url.expose())?.brokers.len();
        let connect = |place| connection::start(settings, None, Some(place)).map(|link| Self { link });
        (0..count).filter(|_| count > 1).map(connect).collect()
    }

    /// Starts connecting, and delivers the requests addressed to `service`. Fails only on bad settings.
    pub fn serve(settings: &Messaging, service: Service) -> anyhow::Result<(Self, mpsc::Receiver<Request>)> {
        let (sender, requests) = mpsc::channel(REQUEST_BACKLOG);
        connection::start(settings, Some((service, sender)), None).map(|link| (Self { link }, requests))
    }

    pub fn link(&self) -> watch::Receiver<Link> {
        self.link.clone()
    }

    /// Waits until one broker has accepted us and gives its address, or until each has failed once and says why.
    pub async fn first_attempt(&self) -> Result<String, String> {
        let mut link = self.link();
        let link = link.wait_for(|link| !matches!(link.state, State::Starting)).await;
        match link.as_ref().map(|link| &link.state) {
            Ok(State::Up(session)) => Ok(session.broker.clone()),
            Ok(State::Blocked(cause) | State::Down(cause)) => Err(cause.clone()),
            _ => Err(Error::Interrupted.to_string()),
        }
    }

    /// Calls a method and waits for its result. `timeout` includes any wait for the broker.
    pub async fn call<T: DeserializeOwned>(
        &self,
        target: Target,
        method: &'static str,
        arguments: &impl Serialize,
        timeout: Duration,
    ) -> Result<T, Error> {
        let started = Instant::now();
        let exchange = async {
            let state = self.link().wait_for(Link::is_up).await.map(|link| link.state.clone());
            let Ok(State::Up(session)) = state else { return Err(Error::Interrupted) };
            session.call(target, method, arguments, timeout.saturating_sub(started.elapsed())).await
        };
        let result = within(timeout, exchange).await.and_then(|result| envelope::parse(result.get()));
        metrics::record_call(method, started.elapsed(), result.is_ok());
        result
    }

    /// Casts to one server of the topic. It does not wait for a lost broker, as the message would be stale by then.
    pub async fn cast(
        &self,
        target: Target,
        method: &'static str,
        arguments: &impl Serialize,
        timeout: Duration,
    ) -> Result<(), Error> {
        let body = envelope::encode_request(target, method, arguments, None)?;
        within(timeout, self.session()?.cast(target, &body, timeout)).await
    }

    /// The same to every server of the topic.
    pub async fn broadcast(
        &self,
        target: Target,
        method: &'static str,
        arguments: &impl Serialize,
        timeout: Duration,
    ) -> Result<(), Error> {
        let body = envelope::encode_request(target, method, arguments, None)?;
        within(timeout, self.session()?.broadcast(target, &body, timeout)).await
    }

    fn session(&self) -> Result<Arc<Session>, Error> {
        let State::Up(session) = self.link.borrow().state.clone() else { return Err(Error::Interrupted) };
        Ok(session)
    }
}

async fn within<T>(timeout: Duration, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    tokio::time::timeout(timeout, work).await.unwrap_or(Err(Error::Timeout(timeout)))
}
