//! The calls that differ from v2's. `pool_deployed` is left out like its twin, and `pool_destroyed` does nothing.

use anyhow::Result;
use serde_json::{Map, json};

use super::device::{Context, Device};
use super::statuses::Status;
use crate::model::{Counters, Id, Kind, ObjectRef, Printable};
use crate::source::neutron::dialect::DRIVER;
use crate::source::neutron::rpc::Rpc;
use crate::source::neutron::statuses::Update;
use crate::source::neutron::wire;

/// `None` for a pool of another driver's, which is put in ERROR.
pub async fn fetch(rpc: &Rpc, pool: &Id, context: Context<'_>, mtu: Option<u32>) -> Result<Option<wire::LoadBalancer>> {
    let get = || rpc.call::<Device>("get_logical_device", json!({"pool_id": pool}));
    let mut device = get().await?;
    if device.driver != DRIVER {
        if !matches!(device.pool.status, Status::Error | Status::PendingDelete) {
            tracing::error!(
                "refused: it needs the device driver {}, and only {DRIVER} is here",
                Printable(&device.driver)
            );
            set_status(rpc, pool, &Kind::Pool.of(pool), Status::Error).await?;
        }
        return Ok(None);
    }
    // The server shows them once they are PENDING, and the pass then gives each its status anew.
    let left_out = device.left_out(context);
    for object in &left_out {
        set_status(rpc, pool, object, Status::PendingUpdate).await?;
    }
    if !left_out.is_empty() {
        device = get().await?;
    }
    Ok(Some(device.into_model(&context.fetch.awaited, mtu)))
}

pub async fn set_status(rpc: &Rpc, pool: &Id, object: &ObjectRef, status: Status) -> Result<()> {
    let (kind, id) = match object.kind {
        Kind::Monitor => ("health_monitor", json!({"pool_id": pool, "monitor_id": object.id})),
        Kind::Listener => ("vip", json!(object.id)),
        kind => (kind.as_str(), json!(object.id)),
    };
    rpc.tell("update_status", json!({"obj_type": kind, "obj_id": id, "status": status})).await
}

/// The server replaces the counters at each call, and the statuses of the members that the call has.
pub async fn update_stats(rpc: &Rpc, host: &str, pool: &Id, total: Counters, members: &[Update]) -> Result<()> {
    let health = |update: &Update| (update.object.id.to_string(), json!({"status": Status::of(update)}));
    let stats = json!({
        "active_connections": total.active_connections.to_string(),
        "total_connections": total.total_connections.to_string(),
        "bytes_in": total.bytes_in.to_string(),
        "bytes_out": total.bytes_out.to_string(),
        "members": Map::from_iter(members.iter().map(health)),
    });
    rpc.tell("update_pool_stats", json!({"pool_id": pool, "stats": stats, "host": host})).await
}
