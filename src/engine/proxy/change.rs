//! Bringing haproxy into line with a model, in the least disturbing way that works.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use tracing::{debug, warn};

use super::draining::Draining;
use super::{Outcome, Proxy, Serving};
use crate::digest::{hex, sha256};
use crate::haproxy::config::Rendered;
use crate::haproxy::layout::Layout;
use crate::haproxy::live::{self, Command, Plan};
use crate::haproxy::runtime::{RuntimeError, Session};
use crate::model::{Id, LoadBalancer, Method};
use crate::net::Namespace;

/// What a pass works towards.
pub(super) struct Goal<'a> {
    pub lb: &'a LoadBalancer,
    pub namespace: &'a Namespace,
    /// Members that the agent's own probes found dead.
    pub down: &'a BTreeSet<Id>,
    pub rendered: Rendered,
}

enum Verdict {
    Unchanged,
    /// The Python agent's process stays, on these terms.
    Inherit(String),
    Live(Plan),
    Reload(String),
    Start,
}

impl Verdict {
    fn outcome(&self) -> Outcome {
        let (method, reason) = match self {
            Self::Live(plan) if !plan.commands.is_empty() => (Method::Live, None),
            Self::Unchanged | Self::Inherit(_) | Self::Live(_) => (Method::Unchanged, None),
            Self::Reload(reason) => (Method::Reload, Some(reason.clone())),
            Self::Start => (Method::Start, None),
        };
        Outcome { method, reason }
    }
}

impl Proxy {
    /// Returns once new connections are served as `lb` says. After an error, what served before still does.
    pub async fn converge(&mut self, lb: &LoadBalancer, namespace: &Namespace, down: &BTreeSet<Id>) -> Result<Outcome> {
        self.catch_up(namespace).await?;
        if !lb.needs_haproxy() {
            return self.stop().await;
        }
        let goal = Goal { lb, namespace, down, rendered: self.render(lb)? };
        self.relay_access_log(lb)?;

        let mut verdict = self.decide(&goal.rendered.config, down);
        if let Verdict::Live(plan) = &mut verdict
            && let Some(refusal) = self.change_live(&goal, plan).await?
        {
            verdict = Verdict::Reload(refusal);
        }
        match &verdict {
            Verdict::Inherit(terms) => self.files.accept_inheritance(terms)?,
            Verdict::Unchanged | Verdict::Live(_) => self.files.add_keys(&goal.rendered.files, &mut Vec::new())?,
            Verdict::Start if self.crashes.is_pausing() && self.files.config() == Some(&goal.rendered.config) => {
                bail!(self.crashes.trouble().unwrap_or_default());
            }
            Verdict::Start | Verdict::Reload(_) => self.launch(&goal).await?,
        }

        // The change has taken effect, so what fails from here on is left for `tend` to repeat.
        let tidied = self.files.keep_only_keys(&goal.rendered.files).and(self.enclose(lb, false).await);
        tidied.unwrap_or_else(|cause| warn!("{cause:#}"));
        for warning in goal.rendered.warnings.iter().filter(|warning| !self.warnings.contains(warning)) {
            warn!("{warning}");
        }
        self.warnings = goal.rendered.warnings;
        Ok(verdict.outcome())
    }

    /// What `converge` would do.
    pub fn preview(&self, lb: &LoadBalancer) -> Result<Outcome> {
        let method = match (&self.current, lb.needs_haproxy()) {
            (Some(serving), true) => return Ok(self.decide(&self.render(lb)?.config, &serving.withheld).outcome()),
            (Some(_), false) => Method::Stop,
            (None, true) => Method::Start,
            (None, false) => Method::Unchanged,
        };
        Ok(Outcome { method, reason: None })
    }

    /// Says that the model has changed since the Python agent last served it, in case that agent's process still runs.
    pub fn distrust_inherited(&mut self) {
        let is_new = |serving: &Serving| self.files.inheritance(&serving.process.name()).is_none();
        if self.is_inherited() && self.current.as_ref().is_some_and(is_new) {
            self.doubt = Some("it has changed since the Python agent started haproxy");
        }
    }

    pub(super) fn render(&self, lb: &LoadBalancer) -> Result<Rendered> {
        self.host.render(lb, self.files.directory())
    }

    fn decide(&self, config: &str, down: &BTreeSet<Id>) -> Verdict {
        let Some(serving) = &self.current else { return Verdict::Start };
        if let Some(doubt) = self.doubt {
            return Verdict::Reload(doubt.to_owned());
        }
        let Some(running) = self.files.config() else {
            return Verdict::Reload("haproxy's configuration file was missing".to_owned());
        };
        if self.is_inherited() {
            return self.decide_on_inherited(serving, running, config, down);
        }
        if running == config && serving.withheld == *down {
            return Verdict::Unchanged;
        }
        let (old, new) =
            (Layout::parse(running).withholding(&serving.withheld), Layout::parse(config).withholding(down));
        live::plan(&old, &new, &serving.retired, &self.host.capabilities).map_or_else(Verdict::Reload, Verdict::Live)
    }

    /// The Python agent's file never equals ours, so its process stays for as long as ours would have stayed the same.
    fn decide_on_inherited(&self, serving: &Serving, running: &str, config: &str, down: &BTreeSet<Id>) -> Verdict {
        let process = serving.process.name();
        let terms = format!("{process} {}", hex(&sha256(config.as_bytes())));
        match self.files.inheritance(&process) {
            Some(accepted) if accepted == terms && down.is_empty() => Verdict::Unchanged,
            None if Layout::parse(running).resembles(&Layout::parse(config).withholding(down)) => {
                Verdict::Inherit(terms)
            }
            _ => Verdict::Reload("the Python agent's haproxy takes no changes while it runs".to_owned()),
        }
    }

    /// Gives the reason for a reload if haproxy refuses a command. There is no check and no sync before the commands.
    async fn change_live(&mut self, goal: &Goal<'_>, plan: &mut Plan) -> Result<Option<String>> {
        let config = &goal.rendered.config;
        let rewrites = self.files.config() != Some(config);
        if rewrites {
            self.files.stage(config).inspect_err(|_| drop(self.files.unstage()))?;
        }
        self.doubt = Some("a change was left half made");
        let mut session = match self.command(&plan.commands).await {
            Ok(session) => session,
            Err(refusal) => return Ok(Some(format!("{refusal:#}"))),
        };
        if rewrites {
            self.files.exchange()?;
            self.files.commit(config.clone())?;
        }
        self.doubt = None;
        if let Some(serving) = &mut self.current {
            serving.withheld.clone_from(goal.down);
            serving.retired = std::mem::take(&mut plan.retired);
        }
        self.delete_retired(&mut session).await.unwrap_or_else(|cause| debug!("{cause}"));
        Ok(None)
    }

    async fn command(&self, commands: &[Command]) -> Result<Session> {
        let mut session = self.session().await?;
        for command in commands {
            let reply = session.ask(&command.to_string()).await?;
            ensure!(command.succeeded(&reply), "haproxy refused `{command}`: {}", reply.lines().next().unwrap_or(""));
            debug!("{command}");
        }
        Ok(session)
    }

    /// Those that still have connections stay for a later try.
    pub(super) async fn delete_retired(&mut self, session: &mut Session) -> Result<(), RuntimeError> {
        let Some(serving) = self.current.as_mut().filter(|_| self.host.capabilities.dynamic_servers()) else {
            return Ok(());
        };
        for target in serving.retired.keys().cloned().collect::<Vec<_>>() {
            let command = Command::Delete(target.clone());
            if command.succeeded(&session.ask(&command.to_string()).await?) {
                serving.retired.remove(&target);
            }
        }
        Ok(())
    }

    /// Lets the connections finish, and takes no more.
    async fn stop(&mut self) -> Result<Outcome> {
        let method = if self.current.is_some() { Method::Stop } else { Method::Unchanged };
        if method == Method::Stop || self.doubt.is_some() || self.files.config().is_some() {
            let session = self.session().await.ok();
            if let Some(serving) = self.current.take() {
                self.drain(serving, session).await;
            }
            self.files.clear()?;
        }
        (self.doubt, self.access_log, self.is_bereaved) = (None, None, false);
        self.servers = Vec::new();
        self.crashes = Default::default();
        Ok(Outcome { method, reason: None })
    }

    pub(super) async fn drain(&mut self, replaced: Serving, session: Option<Session>) {
        let process = replaced.process.clone();
        // Its exit is no longer news.
        drop(replaced);
        let draining = Draining::begin(&self.id, process, session, self.host.settings.max_draining_time).await;
        self.draining.push(draining);
        self.reap();
    }
}
