//! The text of `/metrics`, which can be many megabytes. One is made at a time, and all who wait for it share it.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use prometheus_client::registry::Registry;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::listener::MOST_CONNECTIONS;

/// Beyond so many pages in memory, those who still read the oldest are cut off.
const MOST_PAGES: usize = 4;
/// The pause after a page is as long as making it took, and at least this.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

type Order = (oneshot::Sender<Bytes>, CancellationToken);

#[derive(Clone)]
pub struct Pages(mpsc::Sender<Order>);

struct Page(Arc<String>);

impl AsRef<[u8]> for Page {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Pages {
    pub fn start(registry: Registry) -> Self {
        let (sender, orders) = mpsc::channel(MOST_CONNECTIONS);
        crate::task::spawn_vital(make(Arc::new(registry), orders));
        Self(sender)
    }

    /// A page that is begun after this call. `hang_up` is cancelled if the reader keeps it for too long.
    pub async fn fresh(&self, hang_up: CancellationToken) -> Option<Bytes> {
        let (sender, page) = oneshot::channel();
        self.0.send((sender, hang_up)).await.ok()?;
        page.await.ok()
    }
}

async fn make(registry: Arc<Registry>, mut orders: mpsc::Receiver<Order>) {
    let mut in_use = VecDeque::<(Weak<String>, Vec<CancellationToken>)>::new();
    let mut waiting = Vec::new();
    while orders.recv_many(&mut waiting, MOST_CONNECTIONS).await > 0 {
        let (senders, readers): (Vec<_>, Vec<_>) = waiting.drain(..).filter(|(sender, _)| !sender.is_closed()).unzip();
        if senders.is_empty() {
            continue;
        }
        in_use.retain(|(page, _)| page.strong_count() > 0);
        if in_use.len() >= MOST_PAGES {
            in_use.pop_front().into_iter().flat_map(|(_, readers)| readers).for_each(|reader| reader.cancel());
        }
        let (began, registry) = (Instant::now(), registry.clone());
        let encode = move || {
            let mut text = String::new();
            prometheus_client::encoding::text::encode(&mut text, &registry).map(|()| Arc::new(text))
        };
        if let Ok(Ok(text)) = tokio::task::spawn_blocking(encode).await {
            in_use.push_back((Arc::downgrade(&text), readers));
            let page = Bytes::from_owner(Page(text));
            senders.into_iter().for_each(|sender| drop(sender.send(page.clone())));
        }
        tokio::time::sleep(began.elapsed().max(SHORTEST_PAUSE)).await;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_crowd_shares_one_page_and_only_a_few_pages_are_kept_for_slow_readers() {
        let (pages, slowest) = (Pages::start(Registry::default()), CancellationToken::new());
        let mut held = join_all((0..10).map(|_| pages.fresh(slowest.clone()))).await;
        let place = |page: &Option<Bytes>| page.as_ref().unwrap().as_ptr();
        assert!(held.iter().all(|page| place(page) == place(&held[0])));

        for _ in 0..2 * MOST_PAGES {
            pages.fresh(CancellationToken::new()).await.unwrap();
        }
        for _ in 0..MOST_PAGES {
            assert!(!slowest.is_cancelled());
            held.push(pages.fresh(CancellationToken::new()).await);
        }
        assert!(slowest.is_cancelled());
    }
}
