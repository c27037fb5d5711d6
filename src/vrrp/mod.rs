//! An instance's part in choosing who has the VIPs. keepalived does the choosing, and needs no agent for it.
//!
//! The agent has two levers: keepalived's priority, and the lifeline, which it lowers to give the VIPs up. The lifeline
//! goes up only through `entry`.

mod config;
mod entry;
mod filter;
mod keepalived;
mod rules;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep};
use tracing::{debug, info};

use self::entry::{Entry, Finding};
use self::filter::Filter;
pub use self::keepalived::Installation;
use self::keepalived::Keepalived;
use self::rules::Rules;
use crate::model::{Model, Role, Standing};
use crate::net::{self, Mooring, Namespace, Screen};
use crate::supervise::Limits;
use crate::task::{Task, Wake, spawn_owned};

/// The IP protocol.
const VRRP: u8 = 112;
/// For keepalived to notice the lifeline and tell its peers.
const LONGEST_RESIGNATION: Duration = Duration::from_millis(500);

/// What the engine asks for.
#[derive(Clone, Copy)]
pub struct Stance {
    pub can_serve: bool,
    pub priority: u8,
    pub keeps_announcing: bool,
}

pub struct Candidate {
    keepalived: Keepalived,
    wake: Wake,
    /// `None` while it has no peers.
    post: Option<Box<Post>>,
    /// Nothing of a time with peers is left.
    is_clear: bool,
    /// It counts at the next `converge` alone.
    owner: Option<Owner>,
    /// It has heard no active peer since it last stood for election.
    is_unopposed: bool,
}

/// Who has the VIPs as this instance's next keepalived starts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    /// It takes them without asking.
    ThisInstance,
    /// That may be about to change its own address too, and so fall silent for a moment.
    Peer,
}

struct Post {
    mooring: Mooring,
    filter: Filter,
    /// What was last applied, to the port with this index.
    screen: Option<(Option<u32>, Screen)>,
    /// From the wish to raise the lifeline until the election has had a result.
    entry: Option<Entry>,
    /// This entry is only a formality, during which keepalived neither answers for the VIPs nor announces them.
    is_caretaker: bool,
}

impl Candidate {
    /// Takes charge of whatever runs for the load balancer whose directory is `home`.
    pub fn adopt(host: Arc<Installation>, home: &Path, wake: Wake) -> Self {
        let keepalived = Keepalived::adopt(host, home, wake.clone());
        Self { keepalived, wake, post: None, is_clear: false, owner: None, is_unopposed: false }
    }

    /// For a namespace that the state directory does not account for.
    pub async fn adopt_strangers(&mut self, namespace: &Namespace) -> Result<()> {
        self.is_clear = false;
        self.keepalived.catch_up(Some(namespace), true).await
    }

    async fn post(&mut self, namespace: &Namespace) -> Result<&mut Post> {
        let post = match self.post.take().filter(|post| post.mooring.identity() == namespace.identity()) {
            Some(post) => post,
            None => {
                let host = self.keepalived.host.clone();
                let mooring =
                    Box::pin(Mooring::open(namespace, move || host.turn_to_wake(), self.wake.clone())).await?;
                Box::new(Post {
                    mooring,
                    filter: Box::pin(Filter::open(namespace)).await?,
                    screen: None,
                    entry: None,
                    is_caretaker: false,
                })
            }
        };
        Ok(self.post.insert(post))
    }

    /// What must be there before haproxy listens for peers, which it does on `peers_port`.
    pub async fn prepare(&mut self, namespace: &Namespace, model: &Model, peers_port: u16) -> Result<()> {
        self.is_clear = false;
        self.keepalived.leave_trace()?;
        let interval = self.keepalived.host.advert_interval();
        let post = self.post(namespace).await?;
        let index = post.mooring.look(model).await?.port.as_ref().map(|(_, index)| *index);
        let rules = index
            .and_then(|index| Rules::of(model, index, peers_port, interval))
            .context("the VIPs' port is missing")?;
        let screen = Screen::of(model).map(|screen| (index, screen));
        if post.screen != screen {
            apply(screen.clone().map(|(_, screen)| screen)).await;
            post.screen = screen;
        }
        let filtered = post.filter.converge(namespace, &rules).await;
        post.mooring.hold_lifeline(model).await.and(filtered)
    }

    /// For when no peer has a connection left from before a handover.
    pub async fn forget_former_holder(&mut self, namespace: &Namespace) -> Result<()> {
        self.post(namespace).await?.filter.forget_former_holder(namespace).await
    }

    pub fn lifeline(&self) -> Option<Arc<OwnedFd>> {
        self.post.as_ref()?.mooring.lifeline().cloned()
    }

    pub async fn look(&mut self, namespace: &Namespace, model: &Model) -> Result<Role> {
        let is_running = self.keepalived.is_running();
        let sight = self.post(namespace).await?.mooring.look(model).await?;
        Ok(match is_running && sight.has_link {
            true if !sight.vips.is_empty() => Role::Active,
            true if sight.is_lifeline_up => Role::Standby,
            _ => Role::Fault,
        })
    }

    fn finding(&self) -> Option<Finding> {
        Some(self.post.as_ref()?.entry.as_ref()?.finding())
    }

    /// Whether the last `look` found something under way that will end by itself in a moment.
    pub fn is_unsettled(&self, model: &Model) -> bool {
        let Some(sight) = self.post.as_ref().map(|post| post.mooring.sight()) else { return false };
        let is_reloading = !sight.vips.is_empty() && sight.vips != model.load_balancer.vip_addresses().collect();
        let is_electing = sight.vips.is_empty() && self.finding().is_some_and(|it| !matches!(it, Finding::Held(_)));
        sight.has_link && (is_reloading || is_electing)
    }

    /// Why it cannot have the VIPs, where only this module knows.
    pub fn trouble(&self) -> Option<String> {
        match self.finding() {
            Some(Finding::Held(holder)) => Some(format!(
                "{holder}, which sends this instance no VRRP; give its host the same instances, or free the address"
            )),
            _ => self.keepalived.trouble(),
        }
    }

    pub fn has_link(&self) -> bool {
        self.post.as_ref().is_some_and(|post| post.mooring.sight().has_link)
    }

    pub fn priority(&self) -> Option<u8> {
        self.keepalived.priority()
    }

    pub fn is_unopposed(&self) -> bool {
        self.is_unopposed
    }

    pub fn keep_vips(&mut self) {
        self.owner = Some(Owner::ThisInstance);
    }

    /// Stands down for a keepalived on another address, which goes on with the VIPs unless a peer takes them now. The
    /// network is asked, because a peer that last reported as a standby may have changed its address since.
    pub async fn vacate(&mut self, namespace: &Namespace, model: &Model) -> Result<()> {
        self.owner = Some(Owner::Peer);
        if self.stand_down(namespace, model).await? {
            // The most reluctant standby waits for less.
            sleep(self.keepalived.host.advert_interval() * 3 / 4).await;
            if self.post(namespace).await?.mooring.holders(model)().await?.is_empty() {
                info!("keeps the VIPs, which no peer took");
                self.keep_vips();
            } else {
                info!("a peer took the VIPs");
            }
        }
        Ok(())
    }

    /// Comes after `prepare`.
    pub async fn converge(
        &mut self,
        net: &net::Host,
        namespace: &Namespace,
        model: &Model,
        stance: Stance,
    ) -> Result<()> {
        self.keepalived.catch_up(Some(namespace), false).await?;
        let (interval, owner) = (self.keepalived.host.advert_interval(), self.owner.take());
        let keeps_vips = owner == Some(Owner::ThisInstance);
        let announce = async || net.announce_vips_once(model).await.unwrap_or_else(|cause| debug!("{cause:#}"));
        let sight = self.post(namespace).await?.mooring.look(model).await?;
        match config::render(model, sight, stance, interval) {
            Some(config) if self.keepalived.can_take(&config, namespace) => self.keepalived.reload(config)?,
            config => {
                Box::pin(self.stand_down(namespace, model)).await?;
                let Some(config) = config.filter(|_| !self.keepalived.is_pausing()) else { return Ok(()) };
                if keeps_vips {
                    announce().await;
                }
                Box::pin(self.keepalived.start(namespace, config)).await?;
                info!("started keepalived");
            }
        }
        let wake = self.wake.clone();
        let Post { mooring, entry, is_caretaker, .. } = self.post(namespace).await?;
        let sight = mooring.look(model).await?.clone();
        if !stance.can_serve {
            *entry = None;
            return if sight.is_lifeline_up { mooring.set_lifeline(false).await } else { Ok(()) };
        }
        if !sight.is_lifeline_up && entry.is_none() || keeps_vips {
            let own = model.instance.address_among_peers().context("there is no peer")?;
            let (holders, were_held) = (mooring.holders(model), owner == Some(Owner::Peer));
            *entry = Some(Box::pin(Entry::begin(namespace, own, interval, holders, were_held, wake)).await?);
            *is_caretaker = keeps_vips;
        }
        let finding = entry.as_ref().map(Entry::finding);
        let is_free = finding == Some(Finding::Free) && model.instance.standing != Standing::Joining;
        if !sight.is_lifeline_up && (keeps_vips || is_free || finding == Some(Finding::PeerIsActive)) {
            mooring.set_lifeline(true).await?;
        }
        entry.take_if(|_| finding == Some(Finding::PeerIsActive) || (sight.is_lifeline_up && !sight.vips.is_empty()));
        if *is_caretaker && entry.is_some() && matches!(finding, Some(Finding::Pending | Finding::Free)) {
            // For clients that have asked in vain.
            announce().await;
        }
        // One that has lost the VIPs to a peer has heard it.
        let stands_by = entry.is_none() && sight.vips.is_empty();
        self.is_unopposed = finding.map_or(self.is_unopposed && !stands_by, |it| it == Finding::Free);
        Ok(())
    }

    pub async fn enclose(&mut self, model: &Model, limits: impl FnOnce() -> Limits) -> Result<()> {
        self.keepalived.enclose(&model.load_balancer.id, limits).await
    }

    /// Tells the peers to take the VIPs, and returns once they have gone from here. The next `converge` stands again.
    /// Says whether it had them.
    pub async fn resign(&mut self, namespace: &Namespace, model: &Model) -> Result<bool> {
        let (is_running, deadline) = (self.keepalived.is_running(), Instant::now() + LONGEST_RESIGNATION);
        let Post { mooring, entry, .. } = self.post(namespace).await?;
        *entry = None;
        let sight = mooring.look(model).await?;
        let mut had_vips = !sight.vips.is_empty();
        if sight.is_lifeline_up {
            mooring.set_lifeline(false).await?;
        }
        while is_running && !mooring.look(model).await?.vips.is_empty() && Instant::now() < deadline {
            had_vips = true;
            sleep(Duration::from_millis(2)).await;
        }
        Ok(had_vips)
    }

    /// Resigns unless the task is dropped in time.
    pub fn resign_after(&self, patience: Duration) -> Option<Task> {
        let lower = self.post.as_ref()?.mooring.set_lifeline(false);
        Some(spawn_owned(async move {
            sleep(patience).await;
            lower.await.unwrap_or_else(|cause| debug!("{cause:#}"));
        }))
    }

    /// Resigns, and ends keepalived. Says whether it had the VIPs.
    pub async fn stand_down(&mut self, namespace: &Namespace, model: &Model) -> Result<bool> {
        self.keepalived.catch_up(Some(namespace), false).await?;
        let had_vips = self.resign(namespace, model).await?;
        self.keepalived.kill().await?;
        Mooring::clear(namespace, false).await?;
        Ok(had_vips)
    }

    /// Removes all that it had for its peers' sake. `lone` is its model from now on. It costs nothing for an
    /// instance that has had no peers.
    pub async fn dismiss(&mut self, namespace: Option<&Namespace>, lone: Option<&Model>) -> Result<()> {
        if self.is_clear {
            return Ok(());
        }
        self.keepalived.catch_up(namespace, false).await?;
        if self.keepalived.has_left_traces() {
            self.keepalived.kill().await?;
            self.post = None;
            if let Some(namespace) = namespace {
                Box::pin(Mooring::clear(namespace, true)).await?;
                // Without nft there are no rules either.
                Box::pin(Filter::remove(namespace)).await.unwrap_or_else(|cause| debug!("{cause:#}"));
            }
            apply(lone.and_then(Screen::of)).await;
            self.keepalived.forget()?;
        }
        (self.is_clear, self.owner) = (namespace.is_some(), None);
        Ok(())
    }
}

/// A kernel that cannot do this only spends more time.
async fn apply(screen: Option<Screen>) {
    if let Some(screen) = screen
        && let Ok(Err(cause)) = tokio::task::spawn_blocking(move || screen.apply()).await
    {
        info!("cannot screen the port from other instances' announcements: {cause:#}");
    }
}
