//! The sending half of one connection to a broker, and the calls that await an answer on it.

use std::collections::HashMap;
use std::time::Duration;

use lapin::options::BasicPublishOptions;
use lapin::{BasicProperties, Channel, Confirmation, Connection, Consumer};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::sync::{SetOnce, oneshot};

use super::envelope::{self, Caller, Reply};
use super::topology::Topology;
use super::{Error, REQUEST_BACKLOG, Target};
use crate::settings::Messaging;

const PERSISTENT: u8 = 2;

type Answer = Result<Box<RawValue>, Error>;

pub struct Session {
    pub broker: String,
    pub connection: Connection,
    pub channel: Channel,
    fanout_channel: tokio::sync::Mutex<Option<Channel>>,
    exchange: String,
    reply_queue: String,
    waiting: Mutex<HashMap<String, oneshot::Sender<Answer>>>,
    ended: SetOnce<()>,
}

impl Session {
    /// Declares what calls need, and gives the consumer of their answers.
    pub async fn open(
        broker: String,
        connection: Connection,
        settings: &Messaging,
    ) -> anyhow::Result<(Self, Consumer)> {
        let channel = connection.create_channel().await?;
        channel.basic_qos(REQUEST_BACKLOG as u16, Default::default()).await?;
        channel.confirm_select(Default::default()).await?;
        let topology = Topology { connection: &connection, channel: &channel, settings };
        topology.control_exchange().await?;
        let replies = topology.replies().await?;
        let session = Self {
            broker,
            connection,
            channel,
            fanout_channel: Default::default(),
            exchange: settings.control_exchange.clone(),
            reply_queue: replies.queue().to_string(),
            waiting: Mutex::default(),
            ended: SetOnce::new(),
        };
        Ok((session, replies))
    }

    pub async fn call(&self, target: Target, method: &str, arguments: &impl Serialize, lifetime: Duration) -> Answer {
        let call_id = envelope::unique_id();
        let caller = Caller { queue: &self.reply_queue, call_id: &call_id };
        let body = envelope::encode_request(target, method, arguments, Some(caller))?;
        let (sender, answer) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            // A call that timed out was dropped without removing its entry.
            waiting.retain(|_, sender| !sender.is_closed());
            waiting.insert(call_id, sender);
        }
        let failure = async {
            send(&self.channel, &self.exchange, target, &body, lifetime).await?;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            Ok(answer) = answer => answer,
            failure = self.unless_ended(failure) => failure,
        }
    }

    pub async fn cast(&self, target: Target, body: &[u8], lifetime: Duration) -> Result<(), Error> {
        self.unless_ended(send(&self.channel, &self.exchange, target, body, lifetime)).await
    }

    pub async fn broadcast(&self, target: Target, body: &[u8], lifetime: Duration) -> Result<(), Error> {
        self.unless_ended(async {
            let channel = self.fanout_channel().await.map_err(|_| Error::Interrupted)?;
            send(&channel, &format!("{}_fanout", target.topic), target, body, lifetime).await
        })
        .await
    }

    /// A fanout exchange exists only while its servers do, and publishing to a missing one closes the channel.
    async fn fanout_channel(&self) -> lapin::Result<Channel> {
        let mut current = self.fanout_channel.lock().await;
        if let Some(channel) = current.as_ref().filter(|channel| channel.status().connected()) {
            return Ok(channel.clone());
        }
        let channel = self.connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(current.insert(channel).clone())
    }

    /// Hands an answer to its call, if that still waits.
    pub fn answer(&self, reply: Reply) {
        if let Some(outcome) = reply.outcome
            && let Some(call) = self.waiting.lock().remove(&reply.call_id)
        {
            _ = call.send(outcome);
        }
    }

    /// Fails every call now, rather than at its deadline: no answer can reach it any more.
    pub fn end(&self) {
        _ = self.ended.set(());
    }

    async fn unless_ended<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        tokio::select! {
            result = work => result,
            _ = self.ended.wait() => Err(Error::Interrupted),
        }
    }
}

/// The message expires when its sender stops waiting, so a server that comes back late does not act on it.
async fn send(channel: &Channel, exchange: &str, target: Target, body: &[u8], lifetime: Duration) -> Result<(), Error> {
    let properties = BasicProperties::default()
        .with_content_type("application/json".into())
        .with_content_encoding("utf-8".into())
        .with_delivery_mode(PERSISTENT)
        .with_expiration(lifetime.as_millis().max(1).to_string().into());
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    let publish =
        async { channel.basic_publish(exchange.into(), target.topic.into(), options, body, properties).await?.await };
    match publish.await {
        Ok(Confirmation::Ack(None)) => Ok(()),
        Ok(Confirmation::Ack(Some(_returned))) => Err(Error::Unroutable(target.topic)),
        Err(error) if error.is_amqp_soft_error() => Err(Error::Unroutable(target.topic)),
        _ => Err(Error::Interrupted),
    }
}
