//! The calls that we make to neutron-server.
//!
//! Two are left out on purpose. `loadbalancer_deployed` also activates changes that we have not fetched, and
//! `unplug_vip_port` ignores its host, so it can unplug a port that another agent now serves.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::statuses::Update;
use super::wire;
use crate::model::{Counters, Id};
use crate::oslo::{self, Target, Transport};
use crate::settings::Settings;

pub const AGENT_TOPIC: &str = "n-lbaasv2_agent";
const PLUGIN: Target = Target { topic: "n-lbaasv2-plugin", version: "1.0" };
const STATE_REPORTS: Target = Target { version: "1.2", ..PLUGIN };

/// Heartbeats wait in the same queue on the server, and a late one can trigger failover.
const CALLS_IN_FLIGHT: usize = 6;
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
    transport: Transport,
    host: String,
    timeout: Duration,
    heartbeat_timeout: Duration,
    in_flight: Semaphore,
}

/// How many load balancers the server lists for `host`. It changes nothing.
pub async fn ask_server(transport: &Transport, host: &str, timeout: Duration) -> Result<usize, oslo::Error> {
    let listed: Vec<IgnoredAny> = transport.call(PLUGIN, "get_ready_devices", &json!({"host": host}), timeout).await?;
    Ok(listed.len())
}

impl Server {
    pub fn new(transport: Transport, settings: &Settings) -> Self {
        let timeout = settings.messaging.rpc_response_timeout;
        Self {
            transport,
            host: settings.agent.host.clone(),
            timeout,
            heartbeat_timeout: settings.agent.report_interval.max(HEARTBEAT_PATIENCE).min(timeout),
            in_flight: Semaphore::new(CALLS_IN_FLIGHT),
        }
    }

    pub fn link(&self) -> tokio::sync::watch::Receiver<oslo::Link> {
        self.transport.link()
    }

    pub async fn report_state(&self, instances: usize, is_first: bool) -> Result<Standing> {
        let mut state = json!({
            "agent_type": "Loadbalancerv2 agent",
            "binary": "neutron-lbaasv2-agent",
            "host": self.host,
            "topic": AGENT_TOPIC,
            "configurations": {"device_drivers": ["haproxy_ns"], "instances": instances},
        });
        if is_first {
            state["start_flag"] = true.into();
        }
        let time = jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%S.%6f").to_string();
        let arguments = json!({"agent_state": {"agent_state": state}, "time": time});
        let answer = self.transport.call(STATE_REPORTS, "report_state", &arguments, self.heartbeat_timeout).await;
        let standing: Option<Standing> = answer.context("report_state")?;
        standing.context("the server ignored a heartbeat from before its own start; if this lasts, check the clocks")
    }

    pub async fn ready_devices(&self) -> Result<BTreeSet<Id>> {
        self.call("get_ready_devices", json!({"host": self.host})).await
    }

    /// `None` only on the server's word that there is no such load balancer.
    pub async fn load_balancer(&self, id: &Id) -> Result<Option<wire::LoadBalancer>> {
        match self.call::<wire::LoadBalancer>("get_loadbalancer", json!({"loadbalancer_id": id})).await {
            Ok(model) if model.id == *id => Ok(Some(model)),
            Ok(model) => anyhow::bail!("get_loadbalancer: the server sent {} instead", model.id),
            Err(cause) if is_not_found(&cause) => Ok(None),
            Err(cause) => Err(cause),
        }
    }

    pub async fn plug_vip_port(&self, port: &Id) -> Result<()> {
        self.tell("plug_vip_port", json!({"port_id": port, "host": self.host})).await
    }

    pub async fn update_status(&self, Update { object, provisioning, operating }: &Update) -> Result<()> {
        let arguments = json!({
            "obj_type": object.kind,
            "obj_id": object.id,
            "provisioning_status": provisioning,
            "operating_status": operating,
        });
        self.tell("update_status", arguments).await
    }

    pub async fn update_statistics(&self, id: &Id, total: Counters) -> Result<()> {
        let stats = json!({
            "active_connections": total.active_connections,
            "total_connections": total.total_connections,
            "bytes_in": total.bytes_in,
            "bytes_out": total.bytes_out,
        });
        self.tell("update_loadbalancer_stats", json!({"loadbalancer_id": id, "stats": stats})).await
    }

    /// News about something that has just been deleted is no failure.
    async fn tell(&self, method: &'static str, arguments: Value) -> Result<()> {
        match self.call::<IgnoredAny>(method, arguments).await {
            Err(cause) if !is_not_found(&cause) => Err(cause),
            _ => Ok(()),
        }
    }

    async fn call<T: DeserializeOwned>(&self, method: &'static str, arguments: Value) -> Result<T> {
        let _permit = self.in_flight.acquire().await?;
        self.transport.call(PLUGIN, method, &arguments, self.timeout).await.context(method)
    }
}

fn is_not_found(cause: &anyhow::Error) -> bool {
    matches!(cause.downcast_ref(), Some(oslo::Error::Remote(remote)) if remote.class == "EntityNotFound")
}
