//! Exchanges and queues. Those that others declare too are declared as oslo.messaging does, because the broker refuses
//! any difference.

use anyhow::{Context, Result};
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

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Goes with the connection.
    Exclusive,
    Transient,
    Durable,
    Quorum,
}

/// Whether the broker has only durable and exclusive queues, as RabbitMQ has by default from 4.3.
pub fn refuses_transient_queues(error: &anyhow::Error) -> bool {
    format!("{error:#}").contains("transient_nonexcl_queues")
}

impl Topology<'_> {
    pub async fn control_exchange(&self) -> Result<()> {
        // The one without a name always exists, and leads to every queue.
        if self.settings.control_exchange.is_empty() {
            return Ok(());
        }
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
        self.consume(&name, &name, &name, Lifetime::Session, self.kind(Lifetime::Session)).await
    }

    pub async fn requests(&self, service: &Service, has_transient_queues: bool) -> Result<Vec<Consumer>> {
        let Service { topic, server } = service;
        let fanout = format!("{topic}_fanout");
        self.exchange(&fanout, ExchangeKind::Fanout, Lifetime::Session).await?;
        let shared = match self.kind(Lifetime::Shared) {
            // A classic queue that is durable cannot be used or replaced while its node of the cluster is down.
            Kind::Transient if !has_transient_queues && !self.settings.amqp_auto_delete => Kind::Quorum,
            Kind::Transient if !has_transient_queues => Kind::Durable,
            kind => kind,
        };
        let (exchange, own) = (&self.settings.control_exchange, format!("{topic}.{server}"));
        let copies = format!("{fanout}_{}", unique_id());
        Ok(vec![
            self.consume(topic, exchange, topic, Lifetime::Shared, shared).await?,
            self.consume(&own, exchange, &own, Lifetime::Shared, shared).await?,
            self.consume(&copies, &fanout, topic, Lifetime::Session, self.kind(Lifetime::Session)).await?,
        ])
    }

    /// An exchange that exists with other options still routes, so it is used as it is. The broker closes the channel
    /// on which it refuses a declaration, so this uses a spare one.
    async fn exchange(&self, name: &str, kind: ExchangeKind, lifetime: Lifetime) -> Result<()> {
        let auto_delete = lifetime == Lifetime::Session || self.settings.amqp_auto_delete;
        let durable = matches!(self.kind(lifetime), Kind::Durable | Kind::Quorum);
        let options = ExchangeDeclareOptions { durable, auto_delete, ..Default::default() };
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

    async fn consume(&self, queue: &str, exchange: &str, key: &str, life: Lifetime, kind: Kind) -> Result<Consumer> {
        let (channel, name) = (self.channel, ShortString::from(queue));
        let declare = async {
            self.queue(queue, life, kind).await?;
            if !exchange.is_empty() {
                let (options, arguments) = Default::default();
                channel.queue_bind(name.clone(), exchange.into(), key.into(), options, arguments).await?;
            }
            channel.basic_consume(name.clone(), name, Default::default(), Default::default()).await
        };
        declare.await.with_context(|| format!("queue {queue}"))
    }

    /// A queue that exists with other options is used as it is too: it may hold casts, and have other consumers.
    async fn queue(&self, name: &str, lifetime: Lifetime, kind: Kind) -> lapin::Result<()> {
        let options = QueueDeclareOptions {
            durable: matches!(kind, Kind::Durable | Kind::Quorum),
            exclusive: kind == Kind::Exclusive,
            auto_delete: kind != Kind::Quorum && self.settings.amqp_auto_delete,
            ..Default::default()
        };
        let declare = async |delivery_limit| {
            let spare = self.connection.create_channel().await?;
            spare.queue_declare(name.into(), options, self.arguments(lifetime, kind, delivery_limit)).await?;
            spare.close(200, "declared".into()).await
        };
        let limit = self.settings.rabbit_quorum_delivery_limit;
        let declared = match declare(limit).await {
            // A broker that has no word for "no limit" sets none by itself.
            Err(error) if limit < 0 && error.to_string().contains("invalid arg 'x-delivery-limit'") => declare(0).await,
            declared => declared,
        };
        let Err(error) = declared else { return Ok(()) };
        let advice = advice(&error.to_string(), lifetime).ok_or(error)?;
        // A broker without transient queues has made an earlier session choose another kind.
        if self.kind(lifetime) == Kind::Transient {
            tracing::debug!("using queue {name} as it is, although {advice}");
        } else {
            tracing::warn!("using queue {name} as it is, although {advice}");
        }
        Ok(())
    }

    /// What the options ask for.
    fn kind(&self, lifetime: Lifetime) -> Kind {
        match lifetime {
            Lifetime::Shared if self.settings.rabbit_quorum_queue => Kind::Quorum,
            Lifetime::Shared if self.settings.amqp_durable_queues => Kind::Durable,
            Lifetime::Shared => Kind::Transient,
            Lifetime::Session if self.settings.rabbit_transient_quorum_queue => Kind::Quorum,
            Lifetime::Session => Kind::Exclusive,
        }
    }

    fn arguments(&self, lifetime: Lifetime, kind: Kind, delivery_limit: i64) -> FieldTable {
        let settings = self.settings;
        let mut table = FieldTable::default();
        let mut limits = Vec::new();
        if kind == Kind::Quorum {
            table.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
            limits.extend([
                ("x-delivery-limit", delivery_limit),
                ("x-max-in-memory-length", settings.rabbit_quorum_max_memory_length.max(0)),
                ("x-max-in-memory-bytes", settings.rabbit_quorum_max_memory_bytes.max(0)),
            ]);
        } else if settings.rabbit_ha_queues && kind != Kind::Exclusive {
            table.insert("x-ha-policy".into(), AMQPValue::LongString("all".into()));
        }
        if lifetime == Lifetime::Session {
            limits.push(("x-expires", settings.rabbit_transient_queues_ttl.as_millis().try_into().unwrap_or(0)));
        }
        for (name, limit) in limits.into_iter().filter(|(_, limit)| *limit != 0) {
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
