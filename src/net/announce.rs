//! Tells neighbours where the addresses are, from one background task for the whole host.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::layout::{Layout, is_link_local};
use super::packet::{self, send_frame};
use super::{Namespace, frames};
use crate::task::spawn_vital;

/// Neutron's L2 agent wires a port seconds after it appears, or much later on a busy host, and earlier frames are lost.
/// These are the seconds between the rounds that follow those which the operator asked for.
const GAPS_UNTIL_WIRED: [u64; 9] = [1, 1, 1, 2, 2, 4, 8, 16, 32];

/// The sender of a broadcast pays for its copy to every port of the bridge. Resting this many times as long keeps
/// announcements within a hundredth of a core, however many ports there are.
const REST_FACTOR: u32 = 100;
const LONGEST_REST: Duration = Duration::from_millis(300);

pub struct Announcer {
    rounds: u32,
    by_namespace: Mutex<HashMap<String, Entry>>,
    added: Notify,
}

struct Entry {
    layout: Arc<Layout>,
    rounds_sent: u32,
    due: Instant,
}

impl Announcer {
    pub fn new(rounds: u32) -> Arc<Self> {
        let announcer = Arc::new(Self { rounds, by_namespace: Mutex::default(), added: Notify::new() });
        spawn_vital(Arc::clone(&announcer).serve());
        announcer
    }

    pub fn start(&self, layout: Arc<Layout>) {
        if self.rounds > 0 {
            let entry = Entry { layout, rounds_sent: 0, due: Instant::now() };
            self.by_namespace.lock().insert(entry.layout.namespace.clone(), entry);
            self.added.notify_one();
        }
    }

    /// Keeps the rounds still to come from claiming an address that has been given up.
    pub fn amend(&self, layout: &Arc<Layout>) {
        if let Some(entry) = self.by_namespace.lock().get_mut(&layout.namespace) {
            entry.layout = Arc::clone(layout);
        }
    }

    pub fn cancel(&self, namespace: &str) {
        self.by_namespace.lock().remove(namespace);
    }

    async fn serve(self: Arc<Self>) {
        loop {
            let Some(layout) = self.take_due_round() else {
                let next = self.by_namespace.lock().values().map(|entry| entry.due).min();
                match next {
                    Some(due) => drop(tokio::time::timeout_at(due, self.added.notified()).await),
                    None => self.added.notified().await,
                }
                continue;
            };
            match send_round(Arc::clone(&layout)).await {
                Ok(cost) => tokio::time::sleep((cost * REST_FACTOR).min(LONGEST_REST)).await,
                // The port is down or gone, and will be announced again when it is repaired.
                Err(error) => tracing::debug!(namespace = layout.namespace, "cannot announce: {error:#}"),
            }
        }
    }

    /// When rounds fall behind, those who have been announced least go first.
    fn take_due_round(&self) -> Option<Arc<Layout>> {
        let (mut entries, now) = (self.by_namespace.lock(), Instant::now());
        let due = entries.values_mut().filter(|entry| entry.due <= now);
        let entry = due.min_by_key(|entry| (entry.rounds_sent, entry.due))?;
        let layout = Arc::clone(&entry.layout);
        entry.rounds_sent += 1;
        let awaits_wiring = layout.devices.iter().any(|device| device.plug.is_wired_by_l2_agent());
        match self.gap_after(entry.rounds_sent, awaits_wiring) {
            Some(gap) => entry.due = now + gap,
            None => drop(entries.remove(&layout.namespace)),
        }
        Some(layout)
    }

    fn gap_after(&self, rounds_sent: u32, awaits_wiring: bool) -> Option<Duration> {
        let Some(further) = rounds_sent.checked_sub(self.rounds) else { return Some(Duration::from_secs(1)) };
        GAPS_UNTIL_WIRED.get(further as usize).copied().filter(|_| awaits_wiring).map(Duration::from_secs)
    }
}

/// Returns how long the sending itself took.
pub(super) async fn send_round(layout: Arc<Layout>) -> Result<Duration> {
    let namespace = Namespace::open(&layout.namespace)?.context("the namespace is gone")?;
    let (socket, cost) = namespace
        .run(move || {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?;
            let started = std::time::Instant::now();
            for device in &layout.devices {
                let index = netdevice::name_to_index(&socket, &device.inner)?;
                for address in device.addresses.iter().map(|cidr| cidr.ip()).filter(|ip| !is_link_local(*ip)) {
                    send_frame(&socket, index, &frames::announcement(device.mac, address))?;
                }
            }
            Ok((socket, started.elapsed()))
        })
        .await?;
    packet::close(socket);
    Ok(cost)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds_of_rounds(rounds: u32, l2_agent: bool) -> Vec<u64> {
        let announcer = Announcer::new(rounds);
        let gaps = (1..).map_while(|sent| announcer.gap_after(sent, l2_agent)).map(|gap| gap.as_secs());
        gaps.fold(vec![0], |times, gap| [&times[..], &[times[times.len() - 1] + gap]].concat())
    }

    #[tokio::test]
    async fn rounds_follow_the_setting_and_outlast_a_slow_l2_agent() {
        assert_eq!(seconds_of_rounds(1, false), [0]);
        assert_eq!(seconds_of_rounds(3, false), [0, 1, 2]);
        assert_eq!(seconds_of_rounds(3, true), [0, 1, 2, 3, 4, 5, 7, 9, 13, 21, 37, 69]);
    }

    #[tokio::test]
    async fn no_rounds_means_silence_even_with_an_l2_agent() {
        let announcer = Announcer::new(0);
        let mut model = crate::model::example::model(crate::model::example::web());
        model.instance.vip_port.plug = crate::model::Plug::LinuxBridge { bridge: None };
        announcer.start(Arc::new(Layout::of(&model)));
        assert!(announcer.by_namespace.lock().is_empty());
    }
}
