//! The task that connects to each broker in turn, reads from it, and starts over at any fault.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use lapin::tcp::AMQPUriTcpExt;
use lapin::uri::{AMQPAuthority, AMQPQueryString, AMQPScheme, AMQPUri, AMQPUserInfo};
use lapin::{Connection, ConnectionProperties, Consumer, Event};
use tokio::sync::{mpsc, watch};
use tracing::{debug, info, warn};

use super::envelope::Reply;
use super::session::Session;
use super::topology::{Topology, refuses_transient_queues};
use super::url::{Broker, TransportUrl};
use super::{Link, Request, Service, State, metrics, tls};
use crate::backoff::Backoff;
use crate::settings::Messaging;

/// How long a broker has to accept a connection, and then to declare the queues.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DECLARE_TIMEOUT: Duration = Duration::from_secs(60);
/// A session that ends sooner counts as a failure, so that a fault which recurs at once is not retried in a tight loop.
const SHORTEST_GOOD_SESSION: Duration = Duration::from_secs(5);
/// AMQP allows 255 bytes, and a fanout queue adds 40 to its topic.
const MAX_NAME: usize = 215;

type Served = (Service, mpsc::Sender<Request>);

/// It uses `only` the broker at that place in the URL, or else any.
pub fn start(settings: &Messaging, served: Option<Served>, only: Option<usize>) -> Result<watch::Receiver<Link>> {
    let mut settings = settings.clone();
    let mut url = TransportUrl::parse(settings.transport_url.expose()).context("transport_url")?;
    url.override_settings(&mut settings).context("transport_url")?;
    if let Some(place) = only {
        url.brokers = url.brokers.into_iter().skip(place).take(1).collect();
    }
    tls::connector(&settings)?;
    ensure!(
        !(settings.rabbit_quorum_queue && settings.amqp_auto_delete),
        "rabbit_quorum_queue and amqp_auto_delete cannot both be set: a quorum queue is never deleted automatically"
    );
    ensure!(settings.control_exchange.len() <= MAX_NAME, "control_exchange is longer than {MAX_NAME} bytes");
    if let Some((service, _)) = &served {
        ensure!(service.topic.len() + service.server.len() <= MAX_NAME, "host is too long for the name of a queue");
    }
    // Each agent tries the brokers in its own order, which spreads a fleet over them.
    fastrand::shuffle(&mut url.brokers);

    let (link, receiver) = watch::channel(Link::default());
    let task = Task { settings, url, served, link };
    tokio::spawn(async move {
        tokio::select! {
            () = task.run() => {}
            () = task.link.closed() => {}
        }
    });
    Ok(receiver)
}

struct Task {
    settings: Messaging,
    url: TransportUrl,
    served: Option<Served>,
    link: watch::Sender<Link>,
}

struct Open {
    session: Arc<Session>,
    events: BoxStream<'static, Event>,
    replies: Consumer,
    requests: Vec<Consumer>,
}

impl Task {
    async fn run(&self) {
        let first = self.settings.rabbit_retry_interval;
        let longest = Some(self.settings.rabbit_interval_max).filter(|longest| !longest.is_zero()).unwrap_or(first);
        let mut backoff = Backoff::new(first, longest);
        let mut causes = Vec::new();
        let mut logged = Vec::new();
        for broker in self.url.brokers.iter().cycle() {
            match self.open(broker).await {
                Ok(open) => {
                    info!("connected to the broker at {broker}");
                    let opened = Instant::now();
                    let cause = format!("lost the broker at {broker}: {:#}", self.serve(open).await);
                    warn!("{cause}");
                    self.set(State::Down(cause));
                    causes.clear();
                    logged.clear();
                    if opened.elapsed() > SHORTEST_GOOD_SESSION {
                        backoff.reset();
                    }
                }
                Err(error) => {
                    let cause = format!("cannot use the broker at {broker}: {error:#}");
                    match logged.contains(&cause) {
                        true => debug!("{cause}"),
                        false => warn!("{cause}"),
                    }
                    causes.push(cause);
                    if causes.len() < self.url.brokers.len() {
                        continue;
                    }
                    self.set(State::Down(causes.join("; ")));
                    logged = std::mem::take(&mut causes);
                }
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }

    fn set(&self, state: State) {
        metrics::record_state(&state);
        self.link.send_modify(|link| link.state = state);
    }

    /// A broker tells that it has no transient queues only by closing the connection that declares one.
    async fn open(&self, broker: &Broker) -> Result<Open> {
        match self.open_with(broker, true).await {
            Err(error) if refuses_transient_queues(&error) => self.open_with(broker, false).await,
            opened => opened,
        }
    }

    async fn open_with(&self, broker: &Broker, has_transient_queues: bool) -> Result<Open> {
        let connection = tokio::time::timeout(CONNECT_TIMEOUT, self.dial(broker))
            .await
            .ok()
            .with_context(|| format!("no answer within {} s", CONNECT_TIMEOUT.as_secs()))??;
        let events = connection.events_listener().boxed();
        let declare = async {
            let (session, replies) = Session::open(broker.to_string(), connection, &self.settings).await?;
            let topology =
                Topology { connection: &session.connection, channel: &session.channel, settings: &self.settings };
            let requests = match &self.served {
                Some((service, _)) => topology.requests(service, has_transient_queues).await?,
                None => Vec::new(),
            };
            Ok(Open { session: Arc::new(session), events, replies, requests })
        };
        tokio::time::timeout(DECLARE_TIMEOUT, declare).await.ok().context("declaring the queues timed out")?
    }

    async fn dial(&self, broker: &Broker) -> Result<Connection> {
        // AMQP drops a connection after two missed heartbeats, so the interval is half of the timeout.
        let heartbeat = self.settings.heartbeat_timeout_threshold.as_secs().div_ceil(2);
        let uri = AMQPUri {
            scheme: AMQPScheme::AMQP,
            authority: AMQPAuthority {
                userinfo: AMQPUserInfo { username: broker.user.clone(), password: broker.password.clone() },
                host: broker.host.clone(),
                port: broker.port,
            },
            vhost: self.url.vhost.clone(),
            query: AMQPQueryString { heartbeat: Some(heartbeat.try_into().unwrap_or(u16::MAX)), ..Default::default() },
        };
        let tls = tls::connector(&self.settings)?;
        let properties = ConnectionProperties::default().with_connection_name(env!("CARGO_PKG_NAME").into());
        let connection = Connection::connector(
            uri,
            lapin::runtime::default_runtime()?,
            async move |uri, runtime| {
                // This also sets TCP_NODELAY.
                let plain = uri.connect_async(&runtime).await?;
                let Some(tls) = &tls else { return Ok(plain) };
                Ok(plain.into_openssl(&tls.connector, &uri.authority.host).await.map_err(|error| tls.explain(error))?)
            },
            properties,
        );
        connection.await.map_err(explain)
    }

    /// Runs one session, and returns what ended it.
    async fn serve(&self, Open { session, events, replies, requests }: Open) -> anyhow::Error {
        metrics::record_connection();
        let state = State::Up(session.clone());
        metrics::record_state(&state);
        self.link.send_modify(|link| *link = Link { generation: link.generation + 1, state });
        // Answers keep flowing while the application is slow to take requests. All three end with the session.
        let Err(cause) = tokio::select! {
            ended = self.follow_events(events, &session) => ended,
            ended = follow_replies(replies, &session) => ended,
            ended = self.follow_requests(requests) => ended,
        };
        session.end();
        cause
    }

    async fn follow_events(&self, mut events: BoxStream<'_, Event>, session: &Arc<Session>) -> Ended {
        while let Some(event) = events.next().await {
            match event {
                Event::ConnectionBlocked(reason) => {
                    let cause = format!("the broker at {} accepts no messages: {reason}", session.broker);
                    warn!("{cause}");
                    self.set(State::Blocked(cause));
                }
                Event::ConnectionUnblocked => {
                    info!("the broker at {} accepts messages again", session.broker);
                    self.set(State::Up(session.clone()));
                }
                // An error of one channel is ignored: if the session needs that channel, its consumers end too.
                Event::Error(error) if !session.connection.status().connected() => bail!("{error}"),
                _ => {}
            }
        }
        bail!("the connection closed")
    }

    async fn follow_requests(&self, consumers: Vec<Consumer>) -> Ended {
        let Some((_, application)) = &self.served else { return std::future::pending().await };
        let mut incoming = stream::select_all(consumers.into_iter().map(bodies));
        while let Some(body) = incoming.try_next().await? {
            match Request::decode(body) {
                Ok(request) => _ = application.send(request).await,
                Err(error) => warn!("dropped a {error}"),
            }
        }
        bail!("the connection closed")
    }
}

type Ended = Result<std::convert::Infallible>;

async fn follow_replies(consumer: Consumer, session: &Session) -> Ended {
    let mut incoming = bodies(consumer);
    while let Some(body) = incoming.try_next().await? {
        match Reply::decode(body) {
            Ok(reply) => session.answer(reply),
            Err(error) => warn!("dropped a {error}"),
        }
    }
    bail!("the connection closed")
}

/// The messages of a queue. They end in an error, because the broker cancels a consumer only when its queue has gone.
fn bodies(consumer: Consumer) -> BoxStream<'static, Result<Vec<u8>>> {
    let queue = consumer.queue();
    let cancelled = stream::once(async move { bail!("queue {queue} was deleted") });
    // Acknowledged on receipt, as in oslo, so that a message which cannot be handled is not delivered for ever.
    let acknowledged =
        consumer.and_then(async |delivery| delivery.acker.ack(Default::default()).await.map(|_| delivery.data));
    acknowledged.map_err(explain).chain(cancelled).boxed()
}

/// lapin's errors repeat their causes, so only the text is kept.
fn explain(error: lapin::Error) -> anyhow::Error {
    let text = error.to_string();
    match text.contains("ACCESS") || text.contains("NOT_ALLOWED") {
        true => anyhow::anyhow!("{text} (check the user, password and vhost in transport_url)"),
        false => anyhow::anyhow!(text),
    }
}
