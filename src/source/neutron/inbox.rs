//! What has come in about each load balancer since its last pass, and which job that makes of the next. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::cast::Notice;
use super::hint::Hint;
use crate::model::{Id, ObjectRef};

/// Whoever posts one also requests a pass.
pub enum Message {
    Cast(Notice, CastTime),
    /// The operator has disabled this agent.
    Withdraw,
    /// The server lists a load balancer that is recorded here and does not run, as after a reboot.
    Restore,
    /// The permit is held until the model is fetched, which paces a resync.
    Resync(Option<OwnedSemaphorePermit>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CastTime {
    pub at: Instant,
    /// False if it may have waited in the queue while the load balancer was moved elsewhere.
    pub is_fresh: bool,
}

/// What one pass does. The first three ask the server for no model, and go first.
#[derive(Debug)]
pub enum Job {
    Withdraw,
    Restore,
    HeadStart(Hint),
    Fetch(Fetch),
}

#[derive(Debug, Default)]
pub struct Fetch {
    /// The objects that casts have named since the last fetch that succeeded.
    pub awaited: BTreeSet<ObjectRef>,
    pub is_scheduled_here: bool,
    /// Anything may have changed, and not only what casts have named.
    pub is_resync: bool,
    pub permit: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
struct Mail {
    last_cast: Option<CastTime>,
    must_withdraw: bool,
    must_restore: bool,
    hint: Option<Hint>,
    fetch: Option<Fetch>,
}

#[derive(Default)]
pub struct Inbox {
    mail: Mutex<BTreeMap<Id, Mail>>,
    is_withdrawn: AtomicBool,
}

impl Inbox {
    pub fn post(&self, id: &Id, message: Message) {
        let mut all = self.mail.lock();
        let mail = all.entry(id.clone()).or_default();
        match message {
            Message::Cast(notice, time) => {
                let fetch = mail.fetch.get_or_insert_default();
                fetch.awaited.extend(notice.awaits_status);
                fetch.is_scheduled_here |= notice.is_scheduled_here;
                (mail.last_cast, mail.hint) = (Some(time), notice.hint.filter(|_| time.is_fresh));
            }
            Message::Withdraw => (mail.must_withdraw, _) = (true, mail.fetch.get_or_insert_default()),
            Message::Restore => mail.must_restore = true,
            Message::Resync(permit) => {
                let fetch = mail.fetch.get_or_insert_default();
                (fetch.is_resync, fetch.permit) = (true, permit);
            }
        }
    }

    /// A pass that no message explains, such as an operator's `resync`, fetches.
    pub fn take(&self, id: &Id) -> Job {
        let mut all = self.mail.lock();
        let (mail, is_withdrawn) = (all.entry(id.clone()).or_default(), self.is_withdrawn());
        if take(&mut mail.must_withdraw) && is_withdrawn {
            Job::Withdraw
        } else if take(&mut mail.must_restore) && !is_withdrawn {
            Job::Restore
        } else if let Some(hint) = mail.hint.take().filter(|_| !is_withdrawn) {
            Job::HeadStart(hint)
        } else {
            Job::Fetch(mail.fetch.take().unwrap_or(Fetch { is_resync: true, ..Fetch::default() }))
        }
    }

    pub fn has_fetch(&self, id: &Id) -> bool {
        self.mail.lock().get(id).is_some_and(|mail| mail.fetch.is_some())
    }

    /// Keeps a job that failed for the retry. A load balancer that is backing off must not hold up a resync.
    pub fn put_back(&self, id: &Id, job: Job) {
        let mut all = self.mail.lock();
        let mail = all.entry(id.clone()).or_default();
        let fetch = mail.fetch.get_or_insert_default();
        match job {
            Job::Withdraw => (mail.must_withdraw, fetch.permit) = (true, None),
            Job::Restore | Job::HeadStart(_) => {}
            Job::Fetch(failed) => {
                fetch.awaited.extend(failed.awaited);
                fetch.is_scheduled_here |= failed.is_scheduled_here;
                fetch.is_resync |= failed.is_resync;
            }
        }
    }

    pub fn last_cast(&self, id: &Id) -> Option<CastTime> {
        self.mail.lock().get(id)?.last_cast
    }

    /// For a load balancer that has been removed. A cast that came meanwhile stays for its own pass.
    pub fn forget(&self, id: &Id) {
        let mut all = self.mail.lock();
        if all.get(id).and_then(|mail| mail.fetch.as_ref()).is_none_or(|fetch| fetch.awaited.is_empty()) {
            all.remove(id);
        }
    }

    /// Includes the load balancers that are only now being built.
    pub fn ids(&self) -> Vec<Id> {
        self.mail.lock().keys().cloned().collect()
    }

    /// Whether the operator has this agent disabled in Neutron.
    pub fn is_withdrawn(&self) -> bool {
        self.is_withdrawn.load(SeqCst)
    }

    /// Says whether that is news.
    pub fn set_withdrawn(&self, is_withdrawn: bool) -> bool {
        self.is_withdrawn.swap(is_withdrawn, SeqCst) != is_withdrawn
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures;
    use super::*;
    use crate::model::example::id;

    fn cast(method: &str, is_fresh: bool) -> Message {
        Message::Cast(fixtures::notice(method), CastTime { at: Instant::now(), is_fresh })
    }

    /// The jobs of the passes that follow, up to the fetch.
    fn jobs(inbox: &Inbox) -> Vec<String> {
        let next = || match inbox.take(&id("lb")) {
            Job::Fetch(fetch) => format!("fetch {}", fetch.awaited.len()),
            Job::HeadStart(_) => "HeadStart".to_owned(),
            other => format!("{other:?}"),
        };
        std::iter::successors(Some(next()), |_| inbox.has_fetch(&id("lb")).then(next)).collect()
    }

    #[test]
    fn messages_merge_into_jobs_of_which_the_fetch_is_last() {
        let cases = [
            (false, vec![], &["fetch 0"][..]),
            (false, vec![Message::Restore], &["Restore"]),
            (false, vec![cast("update_pool", true), cast("create_member", true)], &["HeadStart", "fetch 2"]),
            (false, vec![cast("create_member", true), cast("delete_member", true)], &["fetch 1"]),
            (false, vec![cast("create_member", false), Message::Restore], &["Restore", "fetch 1"]),
            (true, vec![Message::Restore, cast("create_member", true), Message::Withdraw], &["Withdraw", "fetch 1"]),
            (false, vec![Message::Withdraw], &["fetch 0"]),
        ];
        for (is_withdrawn, messages, expected) in cases {
            let inbox = Inbox::default();
            inbox.set_withdrawn(is_withdrawn);
            messages.into_iter().for_each(|message| inbox.post(&id("lb"), message));
            assert_eq!(jobs(&inbox), expected);
        }
    }

    #[test]
    fn a_failed_job_comes_again_with_what_came_meanwhile() {
        let (inbox, lb) = (Inbox::default(), id("lb"));
        inbox.post(&lb, cast("update_pool", true));
        let failed = inbox.take(&lb);
        inbox.post(&lb, cast("update_member", true));
        inbox.put_back(&lb, failed);
        inbox.set_withdrawn(true);
        inbox.put_back(&lb, Job::Withdraw);
        inbox.forget(&lb);
        assert_eq!(jobs(&inbox), ["Withdraw", "fetch 2"]);
    }
}
