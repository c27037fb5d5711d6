//! One load balancer on this host: its parts, and what is recorded of it.
//!
//! `change` takes the parts from one model to the next, and `upkeep` holds them to the recorded one.

mod admission;
mod change;
mod leftovers;
mod pairing;
mod probing;
mod transitions;
mod upkeep;
mod usage;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tracing::{info, warn};

use self::admission::Strictness;
use self::pairing::Pair;
use self::transitions::Ration;
use super::Shared;
use super::source::{ApplyError, Report, Want};
use super::turns::in_turn;
use super::view::{PairView, Remarks, View};
use crate::haproxy::Proxy;
use crate::health::Probes;
use crate::model::{Carriers, Counters, Draft, Id, MemberHealth, Model, Port, Role};
use crate::net::{Faults, Holder, Namespace};
use crate::small_map::SmallMap;
use crate::store::disk::{self, Saver};
use crate::store::{self, Ledger, RECORD, Record};
use crate::task::Wake;
use crate::udp::Forwarder;
use crate::vrrp::Candidate;

const LEDGER: &str = "ledger.json";
/// One that takes longer waits for a switch, and lets the next begin.
const LONGEST_REMOVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Held,
    /// A removal has begun, so nothing may be repaired.
    Removing,
    Removed,
}

/// How the network stands to the recorded model and leftovers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NetworkState {
    /// An earlier agent built it.
    Unknown,
    /// It was converged on them, and any difference is drift.
    AsRecorded,
    /// This agent has changed one or the other since.
    Changed,
}

pub struct Balancer {
    id: Id,
    directory: PathBuf,
    phase: Phase,
    record: Record,
    record_is_saved: bool,
    record_file: Saver,
    ledger: Ledger,
    ledger_file: Saver,
    /// The ledger as last written, while the disk takes no later one. It is what is shown, so that no total falls.
    unwritten: Option<Box<Unwritten>>,
    /// `None` until it is built, and nothing is tended until then.
    namespace: Option<Namespace>,
    network: NetworkState,
    proxy: Proxy,
    forwarder: Forwarder,
    probes: Probes,
    candidate: Candidate,
    /// `None` unless it is built and has peers.
    pair: Option<Box<Pair>>,
    /// Wakes the keeper.
    wake: Wake,
    members: Arc<SmallMap<Id, MemberHealth>>,
    remarks: Remarks,
    change_error: Option<String>,
    upkeep_error: Option<String>,
    /// Whether that is about the network or UDP's rules.
    is_impaired: bool,
    faults: Faults,
    /// The machines that last had the addresses which it was refused.
    former_holders: Vec<Holder>,
    ration: Ration,
}

struct Unwritten {
    last_written: Ledger,
    /// Only once a second write has failed, since the first may merely be slow.
    cause: Option<String>,
}

impl Balancer {
    /// Finds what the state directory records and what runs. It changes nothing.
    pub fn adopt(shared: &Shared, id: &Id, wake: Wake) -> Self {
        let directory = shared.state.of(id);
        let mut record: Record = store::load_or_default(&directory.join(RECORD));
        // A copy has no room to spare.
        record.model = record.model.map(|model| Arc::new(Model::clone(&model)));
        let open = || shared.net.open(id).inspect_err(|cause| warn!("{cause:#}; going on without it")).ok();
        let namespace = directory.exists().then(open).flatten().flatten();
        let probes = probing::resume(wake.clone(), &record, namespace.as_ref());
        let candidate = Candidate::adopt(shared.vrrp.clone(), &directory, wake.clone());
        let is_paired = namespace.is_some() && record.model.as_ref().is_some_and(|model| model.has_peers());
        let last_role = if record.has_stood_by { Role::Standby } else { Role::Active };
        Self {
            pair: is_paired.then(|| Pair::new(last_role, candidate.priority())),
            candidate,
            id: id.clone(),
            phase: Phase::Held,
            members: Arc::new(probes.health()),
            record,
            record_is_saved: true,
            record_file: Saver::new(directory.join(RECORD)),
            ledger: store::load_or_default(&directory.join(LEDGER)),
            ledger_file: Saver::new(directory.join(LEDGER)),
            unwritten: None,
            namespace,
            network: NetworkState::Unknown,
            proxy: Proxy::adopt(shared.haproxy.clone(), id.clone(), directory.clone(), wake.clone()),
            forwarder: Forwarder::default(),
            probes,
            wake,
            remarks: Remarks::default(),
            change_error: None,
            upkeep_error: None,
            is_impaired: false,
            faults: Faults::default(),
            former_holders: Vec::new(),
            ration: Ration::default(),
            directory,
        }
    }

    pub fn is_removed(&self) -> bool {
        self.phase == Phase::Removed
    }

    pub fn is_hurried(&self) -> bool {
        self.pair.as_ref().is_some_and(|pair| pair.is_hurried())
            || self.record.model.as_ref().is_some_and(|model| self.proxy.relays_verdicts(&model.load_balancer))
    }

    pub async fn carry_out(&mut self, shared: &Shared, report: Report) -> Result<(), ApplyError> {
        self.note_turning_points(&report.want);
        self.remarks = report.remarks;
        if report.has_changed_at_source {
            self.proxy.outdate_inherited();
        }
        let (draft, strictness) = match report.want {
            Want::Serve(draft) => (draft, Strictness::EachObject),
            Want::ServeWhole(model) => (Draft { model, refusals: Vec::new() }, Strictness::Whole),
            Want::LastGood => match self.last_good() {
                Some(draft) => (draft, Strictness::Whole),
                None => return Ok(()),
            },
            Want::AsItIs => return Ok(()),
            Want::Suspend => return Ok(self.suspend(shared).await?),
            Want::Remove => return Ok(self.remove(shared).await?),
        };
        if self.namespace.is_none() {
            disk::await_answer(shared.state.root()).await?;
            let found = shared.net.open(&self.id).ok().flatten();
            self.proxy.expect_strangers(found.is_some());
            if let Some(namespace) = found {
                self.candidate.adopt_strangers(&namespace).await?;
            }
        }
        self.apply(shared, draft, strictness).await
    }

    fn last_good(&self) -> Option<Draft> {
        Some(Draft { model: Model::clone(self.record.model.as_ref()?), refusals: self.record.refusals.clone() })
    }

    async fn remove(&mut self, shared: &Shared) -> Result<()> {
        self.phase = Phase::Removing;
        if self.directory.exists() {
            self.tear_down(shared).await?;
            shared.state.disown(&self.id)?;
            info!("removed");
        }
        self.phase = Phase::Removed;
        Ok(())
    }

    async fn suspend(&mut self, shared: &Shared) -> Result<()> {
        if self.phase == Phase::Held && self.directory.exists() {
            self.observe().await;
            self.tear_down(shared).await?;
        }
        Ok(())
    }

    async fn tear_down(&mut self, shared: &Shared) -> Result<()> {
        disk::await_answer(shared.state.root()).await?;
        let left = Box::pin(self.take_leave()).await;
        // Their sockets would keep the namespace alive.
        self.probes = probing::resume(self.wake.clone(), &self.record, None);
        (self.forwarder, self.faults) = Default::default();
        let stopped = self.proxy.destroy(self.namespace.take()).await;
        let ports: Vec<_> = self.known_ports().cloned().collect();
        let unplugged = in_turn(&shared.removals, LONGEST_REMOVAL, false, || shared.net.destroy(&self.id, &ports));
        let result = left.and(stopped).and(unplugged.await);
        self.change_error = result.as_ref().err().map(|cause| format!("{cause:#}"));
        if result.is_ok() && !self.record.leftovers.is_empty() {
            self.edit_record().leftovers.clear();
        }
        result
    }

    /// Every port that may be plugged.
    fn known_ports(&self) -> impl Iterator<Item = &Port> {
        let current = self.record.model.iter().flat_map(|model| model.instance.ports());
        current.chain(&self.record.tentative_ports).chain(self.record.leftovers.iter().map(|leftover| &leftover.port))
    }

    fn leftover_ports(&self) -> Vec<Port> {
        self.record.leftovers.iter().map(|leftover| leftover.port.clone()).collect()
    }

    pub fn view(&self) -> View {
        let listeners = self.record.model.iter().flat_map(|model| &model.load_balancer.listeners);
        let written = self.unwritten.as_ref().map_or(&self.ledger, |unwritten| &unwritten.last_written);
        let shown = |of: &dyn Fn(&Ledger) -> Counters| Counters {
            active_connections: of(&self.ledger).active_connections,
            ..of(written)
        };
        let stands_still = self
            .unwritten
            .as_ref()
            .and_then(|it| it.cause.as_ref())
            .map(|cause| format!("its totals stand still: {cause}"));
        let pair = self.pair.as_ref().zip(self.record.model.as_ref()).map(|(pair, model)| pair.view(model));
        let barred = self.candidate.trouble();
        let carriers = Carriers {
            is_built: self.namespace.is_some(),
            haproxy_serves: self.proxy.is_serving(),
            is_cut_off: self.faults.is_cut_off
                || (barred.is_some() && pair.as_ref().is_some_and(|it| it.role == Role::Fault)),
            is_impaired: (self.is_impaired && self.upkeep_error.is_some()) || !self.faults.causes.is_empty(),
            failing_pools: self.proxy.failing_pools(),
            closed_listeners: self.record.refusals.iter().filter_map(|it| it.listener.clone()).collect(),
        };
        let failing =
            carriers.failing_pools.iter().map(|pool| format!("no recent request to the pool {pool} reached a member"));
        let fault = self.faults.causes.first().cloned();
        View {
            id: self.id.clone(),
            model: self.record.model.clone(),
            refusals: self.record.refusals.clone(),
            host_error: self
                .change_error
                .clone()
                .or_else(|| self.proxy.trouble())
                .or(self.upkeep_error.clone())
                .or(fault)
                .or(barred),
            host_warnings: (self.proxy.warnings().into_iter().chain(stands_still).chain(failing))
                .chain(pair.iter().flat_map(PairView::warnings))
                .collect(),
            pair,
            takeovers: self.record.takeovers,
            carriers,
            remarks: self.remarks.clone(),
            leftover_ports: self.leftover_ports(),
            total: shown(&Ledger::grand_total),
            members: self.members.clone(),
            health_changes: self.record.health_changes.clone(),
            listeners: listeners
                .map(|listener| (listener.id.clone(), shown(&|ledger| ledger.total(&listener.id))))
                .collect(),
            last_change: self.record.last_change.clone(),
        }
    }

    fn edit_record(&mut self) -> &mut Record {
        self.record_is_saved = false;
        &mut self.record
    }

    async fn save_record(&mut self) -> Result<()> {
        self.save_record_within(disk::PATIENCE).await
    }

    async fn save_record_within(&mut self, patience: Duration) -> Result<()> {
        if !self.record_is_saved {
            self.record_file.save(self.record.clone(), patience).await?;
            self.record_is_saved = true;
        }
        Ok(())
    }
}
