//! The calls that we make to neutron-server.
//!
//! Two are left out on purpose. `loadbalancer_deployed` also activates changes that we have not fetched, and
//! `unplug_vip_port` ignores its host, so it can unplug a port that another agent now serves.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::dialect::{DRIVER, Dialect};
use super::rpc::Rpc;
use super::statuses::Update;
use super::v1::statuses::Status;
use super::{v1, wire};
use crate::model::{Counters, Id};
use crate::oslo::{self, Transport};
use crate::settings::Settings;

/// A heartbeat is given up when the next is due, though not sooner than this.
const HEARTBEAT_PATIENCE: Duration = Duration::from_secs(20);

/// How the server saw this agent before a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    New,
    Revived,
    #[serde(other)]
    Alive,
}

pub struct Server {
    rpc: Rpc,
    pub dialect: Dialect,
    host: String,
    device_mtu: Option<u32>,
    heartbeat_timeout: Duration,
}

/// How many load balancers the server lists for `host`. It changes nothing.
pub async fn ask_server(transport: &Transport, settings: &Settings, dialect: Dialect) -> Result<usize, oslo::Error> {
    let (arguments, timeout) = (json!({"host": settings.agent.host}), settings.messaging.rpc_response_timeout);
    let listed: Vec<IgnoredAny> =
        transport.call(dialect.names().plugin, "get_ready_devices", &arguments, timeout).await?;
    Ok(listed.len())
}

impl Server {
    pub fn new(transport: Transport, settings: &Settings, dialect: Dialect) -> Self {
        let timeout = settings.messaging.rpc_response_timeout;
        Self {
            rpc: Rpc::new(transport, dialect.names(), timeout),
            dialect,
            host: settings.agent.host.clone(),
            device_mtu: settings.network.network_device_mtu,
            heartbeat_timeout: settings.agent.report_interval.max(HEARTBEAT_PATIENCE).min(timeout),
        }
    }

    pub fn link(&self) -> tokio::sync::watch::Receiver<oslo::Link> {
        self.rpc.transport.link()
    }

    pub async fn report_state(&self, instances: usize, is_first: bool) -> Result<Standing> {
        let names = &self.rpc.names;
        let mut state = json!({
            "agent_type": names.agent_type,
            "binary": names.binary,
            "host": self.host,
            "topic": names.agent.topic,
            "configurations": {"device_drivers": [DRIVER], "instances": instances},
        });
        if is_first {
            state["start_flag"] = true.into();
        }
        let time = jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%S.%6f").to_string();
        let arguments = json!({"agent_state": {"agent_state": state}, "time": time});
        let (target, timeout) = (names.state_reports, self.heartbeat_timeout);
        if self.dialect == Dialect::V1 {
            // It gives no answer, and has no failover that an answer could warn of.
            self.rpc.transport.cast(target, "report_state", &arguments, timeout).await.context("report_state")?;
            return Ok(Standing::Alive);
        }
        let answer = self.rpc.transport.call(target, "report_state", &arguments, timeout).await;
        let standing: Option<Standing> = answer.context("report_state")?;
        standing.context("the server ignored a heartbeat from before its own start; if this lasts, check the clocks")
    }

    pub async fn ready_devices(&self) -> Result<BTreeSet<Id>> {
        self.rpc.call("get_ready_devices", json!({"host": self.host})).await
    }

    /// `None` only on the server's word that there is no such load balancer for this agent's driver.
    pub async fn load_balancer(&self, id: &Id, context: v1::device::Context<'_>) -> Result<Option<wire::LoadBalancer>> {
        let fetched = match self.dialect {
            Dialect::V1 => v1::calls::fetch(&self.rpc, id, context, self.device_mtu).await,
            Dialect::V2 => self.rpc.call("get_loadbalancer", json!({"loadbalancer_id": id})).await.map(Some),
        };
        match fetched {
            Ok(Some(model)) if model.id != *id => anyhow::bail!("the server sent the model of {} instead", model.id),
            Err(cause) if self.rpc.is_not_found(&cause) => Ok(None),
            other => other,
        }
    }

    pub async fn plug_vip_port(&self, port: &Id) -> Result<()> {
        self.rpc.tell("plug_vip_port", json!({"port_id": port, "host": self.host})).await
    }

    pub async fn update_status(
        &self,
        id: &Id,
        update @ Update { object, provisioning, operating }: &Update,
    ) -> Result<()> {
        if self.dialect == Dialect::V1 {
            return v1::calls::set_status(&self.rpc, id, object, Status::of(update)).await;
        }
        let arguments = json!({
            "obj_type": object.kind,
            "obj_id": object.id,
            "provisioning_status": provisioning,
            "operating_status": operating,
        });
        self.rpc.tell("update_status", arguments).await
    }

    /// Sends the health of the first of these members, or of more if one call takes them, and says of how many.
    pub async fn update_health(&self, id: &Id, total: Counters, members: &[Update]) -> Result<usize> {
        match (self.dialect, members) {
            (Dialect::V1, _) => {
                v1::calls::update_stats(&self.rpc, &self.host, id, total, members).await.map(|()| members.len())
            }
            (Dialect::V2, [first, ..]) => self.update_status(id, first).await.map(|()| 1),
            (Dialect::V2, []) => Ok(0),
        }
    }

    pub async fn update_statistics(&self, id: &Id, total: Counters) -> Result<()> {
        if self.dialect == Dialect::V1 {
            return v1::calls::update_stats(&self.rpc, &self.host, id, total, &[]).await;
        }
        let stats = json!({
            "active_connections": total.active_connections,
            "total_connections": total.total_connections,
            "bytes_in": total.bytes_in,
            "bytes_out": total.bytes_out,
        });
        self.rpc.tell("update_loadbalancer_stats", json!({"loadbalancer_id": id, "stats": stats})).await
    }

    pub async fn ask_agents_to_recheck(&self, pool: &Id) -> Result<()> {
        let (agents, method) = (self.rpc.names.agent, v1::cast::RECHECK_POOL);
        self.rpc.transport.broadcast(agents, method, &json!({"pool_id": pool}), self.rpc.timeout).await.context(method)
    }
}
