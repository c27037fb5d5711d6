//! What the engine asks of a source, and what it tells it.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::BoxFuture;

use super::View;
use crate::model::Id;

/// Says which load balancers this host should have, supplies their models and takes their status back.
pub trait Source: Send + Sync + 'static {
    /// Learns what the load balancer should be, calls `Engine::apply` or `Engine::remove`, and reports the result.
    /// One runs at a time for each id. An error is logged, and the pass is tried again after a back-off.
    fn pass<'a>(&'a self, id: &'a Id) -> BoxFuture<'a, Result<()>>;

    /// Lists the load balancers anew and requests a pass for each.
    fn resync(&self) -> BoxFuture<'_, Result<()>>;

    /// Removes this host's copy at an operator's word, or says why it must stay.
    fn release<'a>(&'a self, id: &'a Id) -> BoxFuture<'a, Result<()>>;

    /// Called after each change and each poll, whether or not anything differs. It must not block.
    fn observed(&self, _view: &Arc<View>) {}

    /// Whether the engine may put back a port or an address that has gone. It must not when another host may have
    /// taken the load balancer over, because a missing port is then a fence.
    fn may_repair_network(&self, _id: &Id) -> bool {
        true
    }

    /// The source's last word before the agent exits on a signal. It must be brief.
    fn stopping(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

/// In both cases the last good model, if there is one, still serves.
#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    /// The model cannot be served, and trying it again would not help.
    #[error("{0}")]
    Refused(String),
    /// Something on the host went wrong, and may pass.
    #[error(transparent)]
    Failed(#[from] anyhow::Error),
}
