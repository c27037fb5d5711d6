//! How any call reaches neutron-server's plugin.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use tokio::sync::Semaphore;

use super::dialect::Names;
use crate::oslo::{self, Transport};

/// Heartbeats wait in the same queue on the server, and a late one can trigger failover.
const CALLS_IN_FLIGHT: usize = 6;

pub struct Rpc {
    pub transport: Transport,
    pub names: Names,
    pub timeout: Duration,
    in_flight: Semaphore,
}

impl Rpc {
    pub fn new(transport: Transport, names: Names, timeout: Duration) -> Self {
        Self { transport, names, timeout, in_flight: Semaphore::new(CALLS_IN_FLIGHT) }
    }

    /// News about something that has just been deleted is no failure.
    pub async fn tell(&self, method: &'static str, arguments: Value) -> Result<()> {
        match self.call::<IgnoredAny>(method, arguments).await {
            Err(cause) if !self.is_not_found(&cause) => Err(cause),
            _ => Ok(()),
        }
    }

    pub async fn call<T: DeserializeOwned>(&self, method: &'static str, arguments: Value) -> Result<T> {
        let _permit = self.in_flight.acquire().await?;
        self.transport.call(self.names.plugin, method, &arguments, self.timeout).await.context(method)
    }

    pub fn is_not_found(&self, cause: &anyhow::Error) -> bool {
        matches!(cause.downcast_ref(), Some(oslo::Error::Remote(remote)) if remote.class == self.names.not_found)
    }
}
