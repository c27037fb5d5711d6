//! How many checks run at once. Each holds up to three descriptors, and tenants' pools must leave most to the agent.

use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};

/// However many checks of other load balancers wait for an answer.
const GUARANTEED: usize = 4;

static MOST_SHARED: LazyLock<usize> =
    LazyLock::new(|| (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20) / 6).max(2) as usize);
static SHARED: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*MOST_SHARED));

/// Of one load balancer.
pub struct Turns {
    guaranteed: Semaphore,
    /// Its part of those that all share.
    share: Semaphore,
}

impl Default for Turns {
    fn default() -> Self {
        Self { guaranteed: Semaphore::new(GUARANTEED), share: Semaphore::new(*MOST_SHARED / 2) }
    }
}

impl Turns {
    /// The turn lasts until these are dropped.
    pub async fn take(&self) -> [Option<SemaphorePermit<'_>>; 2] {
        // A permit that the losing arm has got so far is given back.
        tokio::select! {
            biased;
            own = self.guaranteed.acquire() => [own.ok(), None],
            shared = async { [self.share.acquire().await.ok(), SHARED.acquire().await.ok()] } => shared,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn neighbours_with_many_silent_members_leave_a_load_balancer_some_turns() {
        let all: [Turns; 4] = Default::default();
        let mut held = Vec::new();
        let counts = all.each_ref().map(|turns| {
            let before = held.len();
            held.extend(std::iter::from_fn(|| tokio::task::unconstrained(turns.take()).now_or_never()));
            held.len() - before
        });
        assert!(counts[..2] == [GUARANTEED + *MOST_SHARED / 2; 2] && counts[3] == GUARANTEED, "{counts:?}");
    }
}
