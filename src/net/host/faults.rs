//! What is wrong with a load balancer's network although the agent has done its part.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Host;
use crate::model::{Id, Mac, Model};
use crate::net::Namespace;
use crate::net::kernel::Kernel;
use crate::net::layout::Layout;
use crate::net::plan::{Blockage, blockages};

/// The kernel may take a second to notice a carrier, and a rapid spanning tree three to find that a port is an edge.
const COMING_UP: Duration = Duration::from_secs(4);

#[derive(Default, PartialEq, Eq)]
pub struct Faults {
    /// The VIPs' port carries nothing.
    pub is_cut_off: bool,
    /// Another machine answers for one of its addresses.
    pub has_rival: bool,
    pub causes: Vec<String>,
}

/// As of the last look at the ports.
#[derive(Default)]
pub(super) struct Passage {
    pub blockages: Vec<Blockage>,
    pub plugged: Option<Instant>,
}

impl Host {
    /// It asks nobody. The `peers` may have its addresses.
    pub fn faults(&self, id: &Id, peers: &[Mac]) -> Faults {
        let Some(watched) = self.namespaces.lock().get(id).cloned() else { return Faults::default() };
        let mut rivals = self.sentries.rivals(watched.namespace.name());
        rivals.retain(|rival| !peers.contains(&rival.mac));
        let passage = watched.passage.lock();
        let is_coming_up = || passage.plugged.is_some_and(|at| at.elapsed() < COMING_UP);
        let blockages = || passage.blockages.iter().filter(|it| !(it.may_pass && is_coming_up()));
        let has_rival = !rivals.is_empty();
        let rivals = rivals.iter().map(|rival| format!("{rival} as well; take the address from one of the two"));
        Faults {
            is_cut_off: blockages().any(|it| it.is_of_vips),
            has_rival,
            causes: blockages().map(|it| it.cause.clone()).chain(rivals).collect(),
        }
    }

    /// Why those of the model's ports that are plugged carry no traffic. It changes nothing and takes no lock.
    pub async fn blocked_ports(&self, model: &Model) -> Result<Vec<String>> {
        let layout = Arc::new(Layout::of(model));
        let Some(namespace) = Namespace::open(&layout.namespace)? else { return Ok(Vec::new()) };
        let observed = self.observe_ports(&Arc::new(Kernel::open(Some(&namespace)).await?), &layout).await?;
        Ok(blockages(&layout, &observed).into_iter().filter(|it| it.may_pass).map(|it| it.cause).collect())
    }
}
