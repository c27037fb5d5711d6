//! Exchanges and queues, declared as oslo.messaging declares them: the broker refuses any difference.

use anyhow::{Context, Result, anyhow};
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{Channel, Connection, Consumer, ExchangeKind};

use super::Service;
use super::envelope::unique_id;
use crate::settings::Messaging;

pub struct Topology<'a> {
    pub connection: &'a Connection,
    pub channel: &'a Channel,
    pub settings: &'a Messaging,
}

/// Whether other processes declare the same thing, or it belongs to one session.
#[derive(Clone, Copy, PartialEq)]
enum Lifetime {
    Shared,
    Session,
}

impl Topology<'_> {
    pub async fn control_exchange(&self) -> Result<()> {
        self.exchange(&self.settings.control_exchange, ExchangeKind::Topic, Lifetime::Shared).await
    }

    /// Each session has a queue of a new name: the broker may go on delivering to a dead session's consumer.
    pub async fn replies(&self) -> Result<Consumer> {
        let name = format!("reply_{}", unique_id());
        // Servers up to Rocky answer through an exchange of the same name, later ones through the default one.
        let options = ExchangeDeclareOptions { auto_delete: true, ..Default::default() };
        self.channel
            .exchange_declare(name.as_str().into(), ExchangeKind::Direct, options, FieldTable::default())
            .await?;
        self.consume(&name, &name, &name, Lifetime::Session).await
    }

    pub async fn requests(&self, Service { topic, server }: &Service) -> Result<Vec<Consumer>> {
        let fanout = format!("{topic}_fanout");
        self.exchange(&fanout, ExchangeKind::Fanout, Lifetime::Session).await?;
        let (exchange, own) = (&self.settings.control_exchange, format!("{topic}.{server}"));
        Ok(vec![
            self.consume(topic, exchange, topic, Lifetime::Shared).await?,
            self.consume(&own, exchange, &own, Lifetime::Shared).await?,
            self.consume(&format!("{fanout}_{}", unique_id()), &fanout, topic, Lifetime::Session).await?,
        ])
    }

    /// An exchange that exists with other options still routes, so it is used as it is. The broker closes the channel
    /// on which it refuses a declaration, so this uses a spare one.
    async fn exchange(&self, name: &str, kind: ExchangeKind, lifetime: Lifetime) -> Result<()> {
        let auto_delete = lifetime == Lifetime::Session || self.settings.amqp_auto_delete;
        let options = ExchangeDeclareOptions { durable: self.is_durable(lifetime), auto_delete, ..Default::default() };
        let spare = self.connection.create_channel().await?;
        match spare.exchange_declare(name.into(), kind, options, FieldTable::default()).await {
            Ok(()) => Ok(spare.close(200, "declared".into()).await?),
            Err(error) => {
                let advice = advice(&error.to_string(), lifetime).ok_or(error)?;
                tracing::warn!("using exchange {name} as it is, although {advice}");
                Ok(())
            }
        }
    }

    async fn consume(&self, queue: &str, exchange: &str, key: &str, lifetime: Lifetime) -> Result<Consumer> {
        let auto_delete = match lifetime {
            Lifetime::Shared => self.settings.amqp_auto_delete,
            Lifetime::Session => !self.is_quorum(lifetime),
        };
        let options = QueueDeclareOptions { durable: self.is_durable(lifetime), auto_delete, ..Default::default() };
        let (channel, name) = (self.channel, ShortString::from(queue));
        let declare = async {
            channel.queue_declare(name.clone(), options, self.arguments(lifetime)).await?;
            channel
                .queue_bind(name.clone(), exchange.into(), key.into(), Default::default(), Default::default())
                .await?;
            channel.basic_consume(name.clone(), name, Default::default(), Default::default()).await
        };
        declare
            .await
            .map_err(|error| advice(&error.to_string(), lifetime).map_or_else(|| error.into(), |text| anyhow!(text)))
            .with_context(|| format!("queue {queue}"))
    }

    fn is_quorum(&self, lifetime: Lifetime) -> bool {
        match lifetime {
            Lifetime::Shared => self.settings.rabbit_quorum_queue,
            Lifetime::Session => self.settings.rabbit_transient_quorum_queue,
        }
    }

    fn is_durable(&self, lifetime: Lifetime) -> bool {
        self.is_quorum(lifetime) || lifetime == Lifetime::Shared && self.settings.amqp_durable_queues
    }

    fn arguments(&self, lifetime: Lifetime) -> FieldTable {
        let settings = self.settings;
        let mut table = FieldTable::default();
        let mut limits = Vec::new();
        if self.is_quorum(lifetime) {
            table.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
            limits.extend([
                ("x-delivery-limit", i64::from(settings.rabbit_quorum_delivery_limit)),
                ("x-max-in-memory-length", i64::from(settings.rabbit_quorum_max_memory_length)),
                ("x-max-in-memory-bytes", i64::from(settings.rabbit_quorum_max_memory_bytes)),
            ]);
        } else if settings.rabbit_ha_queues {
            table.insert("x-ha-policy".into(), AMQPValue::LongString("all".into()));
        }
        if lifetime == Lifetime::Session {
            limits.push(("x-expires", settings.rabbit_transient_queues_ttl.as_millis().try_into().unwrap_or(0)));
        }
        for (name, limit) in limits.into_iter().filter(|(_, limit)| *limit > 0) {
            table.insert(name.into(), AMQPValue::LongLongInt(limit));
        }
        table
    }
}

/// Names the option behind the broker's "inequivalent arg" refusal.
fn advice(refusal: &str, lifetime: Lifetime) -> Option<String> {
    let (_, detail) = refusal.split_once("inequivalent arg '")?;
    let (argument, detail) = detail.split_once('\'')?;
    let option = match (argument, lifetime) {
        ("durable" | "x-queue-type", Lifetime::Session) => "rabbit_transient_quorum_queue",
        ("durable", Lifetime::Shared) => "amqp_durable_queues or rabbit_quorum_queue",
        ("x-queue-type", Lifetime::Shared) => "rabbit_quorum_queue",
        ("auto_delete", _) => "amqp_auto_delete",
        ("x-delivery-limit", _) => "rabbit_quorum_delivery_limit",
        ("x-max-in-memory-length", _) => "rabbit_quorum_max_memory_length",
        ("x-max-in-memory-bytes", _) => "rabbit_quorum_max_memory_bytes",
        _ => return None,
    };
    Some(format!(
        "[oslo_messaging_rabbit] {option} does not match what the broker has ({argument}{detail}); \
         give the option the value that the server uses, or delete the old one from the broker"
    ))
}
