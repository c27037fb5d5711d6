//! Bringing haproxy into line with a model, in the least disturbing way that works.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use tracing::{debug, warn};

use super::{Effect, Goal, Proxy, Serving, is_needed, refill};
use crate::digest::sha256;
use crate::haproxy::config::{Peering, Rendered, grown_threads, growth};
use crate::haproxy::layout::Layout;
use crate::haproxy::live::{self, Command, LiveUpdate};
use crate::haproxy::runtime::{RuntimeError, Session};
use crate::haproxy::succession::{self, Succession};
use crate::model::{Id, LoadBalancer, Method};
use crate::supervise::Supervised;

const HALF_MADE: &str = "a change was left half made";

enum Approach {
    Unchanged,
    /// The Python agent's process stays, on these terms.
    Inherit(String),
    Live(LiveUpdate),
    Reload(String),
    Start,
}

impl Approach {
    fn effect(&self) -> Effect {
        let (method, reason) = match self {
            Self::Live(plan) if !plan.is_empty() => (Method::Live, None),
            Self::Unchanged | Self::Inherit(_) | Self::Live(_) => (Method::Unchanged, None),
            Self::Reload(reason) => (Method::Reload, Some(reason.clone())),
            Self::Start => (Method::Start, None),
        };
        Effect { method, reason }
    }
}

impl Proxy {
    /// Returns once new connections are served as `lb` says. After an error, what served before still does.
    /// `must_reload` is a reason to replace the process even if its configuration could stay.
    pub async fn converge(&mut self, goal: Goal<'_>, must_reload: Option<&str>) -> Result<Effect> {
        let (Goal { lb, namespace, down, .. }, peering) = (goal, goal.peering());
        self.catch_up(namespace).await?;
        if !is_needed(lb, peering) {
            return self.stop(lb).await;
        }
        let mut rendered = self.render(lb, peering)?;
        rendered.warnings.extend(self.host.unenforced(lb));
        self.relay_access_log(lb)?;

        let mut approach = self.decide(&rendered, down, must_reload);
        if matches!(approach, Approach::Start | Approach::Reload(_)) || self.files.config() != Some(&rendered.config) {
            self.await_disk().await?;
        }
        if let Approach::Live(plan) = &mut approach
            && let Some(refusal) = self.change_live(&rendered, down, plan).await?
        {
            approach = Approach::Reload(refusal);
        }
        match &approach {
            Approach::Inherit(terms) => self.files.accept_inheritance(terms)?,
            Approach::Unchanged => self.files.add_attachments(&rendered.files, &mut Vec::new())?,
            Approach::Live(_) => {}
            Approach::Start if self.supervisor.is_pausing() && self.files.config() == Some(&rendered.config) => {
                bail!(self.supervisor.trouble().unwrap_or_default());
            }
            Approach::Start => self.launch(goal, &rendered).await?,
            Approach::Reload(_) => self.reload(goal, &rendered).await?,
        }
        self.listen_for_verdicts(lb);
        self.crowded.clear();
        self.watch_for_crowds();
        self.bound_draining(lb).await;

        // The change has taken effect, so what fails from here on is left for `tend` to repeat.
        let tidied = self.files.keep_only_attachments(&rendered.files).and(self.enclose(lb, false).await);
        tidied.unwrap_or_else(|cause| warn!("{cause:#}"));
        for warning in rendered.warnings.iter().filter(|warning| !self.warnings.contains(warning)) {
            warn!("{warning}");
        }
        self.warnings = rendered.warnings;
        Ok(approach.effect())
    }

    /// What `converge` would do.
    pub fn preview(&self, lb: &LoadBalancer, peering: Option<&Peering>, must_reload: Option<&str>) -> Result<Effect> {
        let method = match (self.serving(), is_needed(lb, peering)) {
            (Some(serving), true) => {
                return Ok(self.decide(&self.render(lb, peering)?, &serving.state.withheld, must_reload).effect());
            }
            (Some(_), false) => Method::Stop,
            (None, true) => Method::Start,
            (None, false) => Method::Unchanged,
        };
        Ok(Effect { method, reason: None })
    }

    /// If the Python agent's process still serves, it predates a change and is reloaded even though it looks right.
    pub fn outdate_inherited(&mut self) {
        let is_new = |serving: &Supervised<Serving>| self.files.inheritance(&serving.process.name()).is_none();
        if self.is_inherited() && self.serving().is_some_and(is_new) {
            self.doubt = Some("it has changed since the Python agent started haproxy");
        }
    }

    pub(super) fn render(&self, lb: &LoadBalancer, peering: Option<&Peering>) -> Result<Rendered> {
        let running = self.files.config().unwrap_or_default();
        let grown = growth(running).grown.into_iter().map(str::to_owned).chain(self.crowded.iter().cloned());
        let threads = self.more_threads.unwrap_or_else(|| grown_threads(running));
        self.host.render(lb, peering, self.files.directory(), grown.collect(), threads)
    }

    async fn reload(&mut self, goal: Goal<'_>, rendered: &Rendered) -> Result<()> {
        self.await_verdicts(Some(&Layout::parse(&rendered.config))).await;
        let Some(rehearsal) = self.rehearsal(goal)? else { return self.launch(goal, rendered).await };
        let interim = self.render(&rehearsal, goal.peering())?;
        self.launch(Goal { lb: &rehearsal, ..goal }, &interim).await?;
        self.await_verdicts(Some(&Layout::parse(&interim.config))).await;
        self.launch(goal, rendered).await.inspect_err(|_| self.doubt = Some(HALF_MADE))
    }

    fn decide(
        &self,
        Rendered { config, files, .. }: &Rendered,
        down: &BTreeSet<Id>,
        must_reload: Option<&str>,
    ) -> Approach {
        let Some(serving) = self.serving() else { return Approach::Start };
        if let Some(reason) = self.doubt.or(must_reload) {
            return Approach::Reload(reason.to_owned());
        }
        let Some(running) = self.files.config() else {
            return Approach::Reload("haproxy's configuration file was missing".to_owned());
        };
        if self.is_inherited() {
            return self.decide_on_inherited(serving, running, config, down);
        }
        if running == config && serving.state.withheld == *down {
            return Approach::Unchanged;
        }
        let (old, new) =
            (Layout::parse(running).withholding(&serving.state.withheld), Layout::parse(config).withholding(down));
        let read =
            |path: &str| String::from_utf8(files.get(path).cloned().or_else(|| self.files.read_list(path))?).ok();
        live::plan(&old, &new, &serving.state.retired, &read, &self.host.capabilities)
            .map_or_else(Approach::Reload, Approach::Live)
    }

    /// The Python agent's file never equals ours, so its process stays for as long as ours would have stayed the same.
    fn decide_on_inherited(
        &self,
        serving: &Supervised<Serving>,
        running: &str,
        config: &str,
        down: &BTreeSet<Id>,
    ) -> Approach {
        let process = serving.process.name();
        let terms = format!("{process} {}", hex::encode(sha256(config.as_bytes())));
        match self.files.inheritance(&process) {
            Some(accepted) if accepted == terms && down.is_empty() => Approach::Unchanged,
            None if Layout::parse(running).resembles(&Layout::parse(config).withholding(down)) => {
                Approach::Inherit(terms)
            }
            _ => Approach::Reload("the Python agent's haproxy takes no changes while it runs".to_owned()),
        }
    }

    /// Gives the reason for a reload if haproxy refuses a command. There is no check and no sync before the commands.
    async fn change_live(
        &mut self,
        Rendered { config, files, .. }: &Rendered,
        down: &BTreeSet<Id>,
        plan: &mut LiveUpdate,
    ) -> Result<Option<String>> {
        self.files.add_new_attachments(files)?;
        let rewrites = self.files.config() != Some(config);
        if rewrites {
            self.files.stage(config).inspect_err(|_| drop(self.files.unstage()))?;
        }
        self.doubt = Some(HALF_MADE);
        let outdated = if self.draining.is_empty() { BTreeSet::new() } else { self.succession(config, down).outdated };
        let mut session = match self.command(plan, config).await {
            Ok(session) => session,
            Err(refusal) => return Ok(Some(format!("{refusal:#}"))),
        };
        if rewrites {
            self.files.exchange()?;
            self.files.commit(config.to_owned())?;
        }
        self.doubt = None;
        if let Some(serving) = self.serving_state() {
            serving.withheld.clone_from(down);
            serving.failures.forgive();
            serving.retired = std::mem::take(&mut plan.retired);
        }
        self.delete_retired(&mut session).await.unwrap_or_else(|cause| debug!("{cause}"));
        self.retire(Some(&outdated), None).await;
        Ok(None)
    }

    async fn command(&mut self, plan: &LiveUpdate, config: &str) -> Result<Session> {
        let mut session = self.session().await?;
        run(&mut session, &plan.gains).await?;
        let mut unchecked: Vec<_> = plan.joining.iter().collect();
        for attempt in 0.. {
            if unchecked.is_empty() {
                break;
            }
            ensure!(attempt < 3, "haproxy did not begin to check the new members");
            for &(target, server) in &unchecked {
                if attempt > 0 {
                    run(&mut session, &[Command::Disable(target.clone()), Command::Delete(target.clone())]).await?;
                }
                run(&mut session, &live::join(target, server)).await?;
            }
            // A check that was still off when its turn came would wait for a whole delay.
            let missed = self.checks_not_begun(&mut session).await?;
            unchecked.retain(|(target, _)| missed.contains(target));
        }
        self.welcome(plan.joining.keys().cloned().collect());
        if !self.newcomers.is_empty() && !plan.losses.is_empty() {
            self.await_verdicts(Some(&Layout::parse(config))).await;
            // It may have timed out meanwhile.
            session = self.session().await?;
        }
        refill::run(&mut session, &plan.refills).await?;
        run(&mut session, &plan.losses).await?;
        Ok(session)
    }

    /// From what the serving process runs to `config`.
    pub(super) fn succession(&self, config: &str, down: &BTreeSet<Id>) -> Succession {
        let withheld = self.serving().map(|serving| serving.state.withheld.clone()).unwrap_or_default();
        let old = Layout::parse(self.files.config().unwrap_or_default()).withholding(&withheld);
        succession::plan(&old, &Layout::parse(config).withholding(down), &self.servers)
    }

    /// Those that still have connections stay for a later try.
    pub(super) async fn delete_retired(&mut self, session: &mut Session) -> Result<(), RuntimeError> {
        let can_delete = self.host.capabilities.dynamic_servers();
        let Some(serving) = self.serving_state().filter(|_| can_delete) else { return Ok(()) };
        for target in serving.retired.keys().cloned().collect::<Vec<_>>() {
            let command = Command::Delete(target.clone());
            if command.succeeded(&session.ask(&command.to_string()).await?) {
                serving.retired.remove(&target);
            }
        }
        Ok(())
    }

    /// Lets the connections finish, and takes no more.
    async fn stop(&mut self, lb: &LoadBalancer) -> Result<Effect> {
        let method = if self.serving().is_some() { Method::Stop } else { Method::Unchanged };
        if method == Method::Stop || self.doubt.is_some() || self.files.config().is_some() {
            self.await_disk().await?;
            let session = self.session().await.ok();
            if let Some(process) = self.supervisor.release() {
                self.drain(process, session, &Succession::default()).await;
            }
            self.doubt = None;
            self.close_replaced();
            self.retire(None, None).await;
            self.bound_draining(lb).await;
            self.files.clear()?;
        }
        self.supervisor.release();
        self.forget_serving();
        Ok(Effect { method, reason: None })
    }
}

async fn run(session: &mut Session, commands: &[Command]) -> Result<()> {
    for command in commands {
        let reply = session.ask(&command.to_string()).await?;
        ensure!(command.succeeded(&reply), "haproxy refused `{command}`: {}", reply.lines().next().unwrap_or(""));
        debug!("{command}");
    }
    Ok(())
}
