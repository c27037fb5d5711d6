//! What the engine asks of a source, and the report that a source gives it.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::BoxFuture;

use super::view::{Remarks, View};
use super::{Engine, Pass};
use crate::model::{Draft, Id, Model};

/// Says which load balancers this host should have, supplies their models and takes their status back.
pub trait Source: Send + Sync + 'static {
    /// Learns what the load balancer should be, gives `pass` its report, and passes the result on. One runs at a time
    /// for each id. An error is logged, and the pass is tried again after a back-off.
    fn pass(self: Arc<Self>, pass: Pass) -> BoxFuture<'static, Result<()>>;

    /// A pass that removes this host's copy at an operator's word, or says why it must stay. It is tried once.
    fn release(self: Arc<Self>, pass: Pass) -> BoxFuture<'static, Result<()>>;

    /// Lists the load balancers anew and requests a pass for each.
    fn resync(&self) -> BoxFuture<'_, Result<()>>;

    /// The same for one, which may be new to this host.
    fn resync_one(&self, engine: &Engine, id: &Id) -> BoxFuture<'_, Result<()>> {
        engine.request(id, None);
        Box::pin(async { Ok(()) })
    }

    /// Brings about a pass with the full model, because a certificate has become valid or has expired. It must not
    /// block. If it returns false, it is asked again after the next poll.
    fn offer_again(&self, engine: &Engine, id: &Id) -> bool {
        engine.request(id, None);
        true
    }

    /// The absolute path of the directory that it serves, if it serves one.
    fn directory(&self) -> Option<&Path> {
        None
    }

    /// Called after each report and each poll, whether or not anything differs. It must not block.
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

/// All that one pass found.
pub struct Report {
    pub want: Want,
    /// They replace those of the last report.
    pub remarks: Remarks,
    /// The source has seen a change, which a process that another kind of agent started cannot be assumed to serve.
    pub has_changed_at_source: bool,
}

pub enum Want {
    /// What is good in the draft. The view then lists what was refused.
    Serve(Draft),
    /// The model as it is, or none of it.
    ServeWhole(Model),
    /// The last good model, if there is one.
    LastGood,
    AsItIs,
    /// Off the network, keeping the record and totals for when it is served again.
    Suspend,
    /// Every trace, from any half-finished state.
    Remove,
}

impl Report {
    pub fn of(want: Want) -> Self {
        Self { want, remarks: Remarks::default(), has_changed_at_source: false }
    }

    pub fn with_error(mut self, error: String) -> Self {
        self.remarks.error = Some(error);
        self
    }

    pub fn with_warning(mut self, warning: Option<String>) -> Self {
        self.remarks.warning = warning;
        self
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
