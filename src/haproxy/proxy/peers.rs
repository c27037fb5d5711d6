//! What a haproxy with peers does for its instance, beside sharing its stick tables.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::Proxy;
use crate::haproxy::config::Peering;
use crate::haproxy::sharing::{self, Contact, Note};
use crate::net::LIFELINE;
use crate::supervise::{HEIRLOOM, Supervised};

impl Proxy {
    /// Leaves this instance's note for the peers, and reads theirs. `None` if haproxy cannot be asked.
    pub async fn exchange_notes(&self, peering: &Peering, note: Note) -> Option<BTreeMap<IpAddr, Contact>> {
        if !self.is_serving() {
            return None;
        }
        let command = sharing::exchange(peering.own, note);
        let reply = if self.draining.is_empty() {
            self.socket().ask(&command).await.ok()?
        } else {
            // A session answers each command apart.
            let (mut session, mut reply) = (Box::pin(self.session()).await.ok()?, String::new());
            for part in command.split(';') {
                reply += &(session.ask(part).await.ok()? + "\n");
            }
            reply
        };
        Some(sharing::parse(&reply, &peering.others))
    }

    /// A process whose lifeline was deleted has to be replaced, since it can take no other.
    pub(super) fn check_lifeline(&mut self, lifeline: &Arc<OwnedFd>) {
        let Some(Supervised { process, state, .. }) = &mut self.supervisor.current else { return };
        if state.lifeline.as_ptr() == Arc::as_ptr(lifeline) {
            return;
        }
        let about = std::fs::read_to_string(format!("/proc/{}/fdinfo/{HEIRLOOM}", process.pid()));
        if about.unwrap_or_default().lines().any(|line| line.split_whitespace().eq(["iff:", LIFELINE])) {
            state.lifeline = Arc::downgrade(lifeline);
        } else {
            self.doubt.get_or_insert("haproxy had lost its lifeline");
        }
    }
}
