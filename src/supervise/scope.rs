//! Transient systemd scopes, which take processes out of the agent's unit and put limits on them.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};
use zbus::{Connection, DynamicType, Variant};

use super::process::Process;

const PATIENCE: Duration = Duration::from_secs(25);
const SLICE: &str = "lbaas.slice";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    pub cpu_percent: Option<u32>,
    pub tasks: Option<u64>,
}

type Properties<'a> = Vec<(&'static str, Variant<'a>)>;

impl Limits {
    /// An absent limit is sent as infinity, so that it replaces an earlier one.
    fn properties(self) -> Properties<'static> {
        let cpu = self.cpu_percent.map(|percent| u64::from(percent) * 10_000);
        [("MemoryMax", self.memory_bytes), ("CPUQuotaPerSecUSec", cpu), ("TasksMax", self.tasks)]
            .map(|(name, limit)| (name, limit.unwrap_or(u64::MAX).into()))
            .into()
    }
}

async fn call(bus: &Connection, method: &str, arguments: &(impl Serialize + DynamicType)) -> zbus::Result<()> {
    let (service, interface) = (Some("org.freedesktop.systemd1"), Some("org.freedesktop.systemd1.Manager"));
    bus.call_method(service, "/org/freedesktop/systemd1", interface, method, arguments).await.map(drop)
}

/// The system's service manager. It connects when first needed, and again after the bus has restarted.
#[derive(Default)]
pub struct Systemd {
    bus: Mutex<Option<Connection>>,
}

impl Systemd {
    /// `None` unless systemd is the init that the agent sees. From another pid namespace our pids would mean nothing.
    pub fn detect() -> Option<Self> {
        let init = std::fs::read_to_string("/proc/1/comm").unwrap_or_default();
        (Path::new("/run/systemd/system").is_dir() && init.trim() == "systemd").then(Self::default)
    }

    /// Returns once the process is in the scope, which is made if need be, or has exited.
    pub async fn enclose(&self, scope: &str, description: &str, process: &Process, limits: Limits) -> Result<()> {
        let enclosed = async { enclose(&self.bus().await?, scope, description, process, limits).await }.await;
        let refused = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(zbus::Error::MethodError(..)));
        if enclosed.as_ref().is_err_and(|error| !refused(error)) {
            *self.bus.lock().await = None;
        }
        enclosed.with_context(|| format!("cannot put process {} in {scope}", process.pid()))
    }

    async fn bus(&self) -> Result<Connection> {
        let mut slot = self.bus.lock().await;
        if let Some(bus) = &*slot {
            return Ok(bus.clone());
        }
        let connecting = zbus::connection::Builder::system().method_timeout(PATIENCE).build();
        let bus = tokio::time::timeout(PATIENCE, connecting).await?.context("cannot reach the system's D-Bus")?;
        Ok(slot.insert(bus).clone())
    }
}

async fn enclose(bus: &Connection, scope: &str, description: &str, process: &Process, limits: Limits) -> Result<()> {
    let pid = process.pid();
    let deadline = Instant::now() + PATIENCE;
    let mut properties = limits.properties();
    properties.extend([
        ("Description", description.into()),
        ("Slice", SLICE.into()),
        ("PIDs", vec![pid].into()),
        // Only a delegated unit takes further processes.
        ("Delegate", true.into()),
        // A scope whose process was killed must not stay behind as failed and keep the name.
        ("CollectMode", "inactive-or-failed".into()),
    ]);
    let auxiliary_units: Vec<(&str, Properties)> = Vec::new();

    // After a crash the old scope may be on its way out, when it can be neither joined nor made.
    while !is_in_scope(process, scope) && !process.has_exited() {
        match call(bus, "StartTransientUnit", &(scope, "fail", &properties, &auxiliary_units)).await {
            Ok(()) => return await_arrival(process, scope, deadline).await,
            Err(zbus::Error::MethodError(name, ..)) if name.ends_with(".UnitExists") => {}
            Err(error) => return Err(error.into()),
        }
        match call(bus, "AttachProcessesToUnit", &(scope, "", vec![pid])).await {
            Ok(()) => await_arrival(process, scope, deadline).await?,
            Err(zbus::Error::MethodError(..)) if Instant::now() < deadline => sleep(Duration::from_millis(20)).await,
            Err(error) => return Err(error.into()),
        }
    }
    if !process.has_exited() {
        call(bus, "SetUnitProperties", &(scope, true, limits.properties())).await?;
    }
    Ok(())
}

/// systemd answers before it has moved the process. Looking is cheaper than subscribing to every job on the host.
async fn await_arrival(process: &Process, scope: &str, deadline: Instant) -> Result<()> {
    let mut pause = Duration::from_millis(1);
    while !is_in_scope(process, scope) && !process.has_exited() {
        if Instant::now() > deadline {
            bail!("systemd agreed, but has not moved it");
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(50));
    }
    Ok(())
}

pub fn is_in_scope(process: &Process, scope: &str) -> bool {
    let groups = std::fs::read_to_string(format!("/proc/{}/cgroup", process.pid())).unwrap_or_default();
    groups.lines().any(|line| line.rsplit('/').next() == Some(scope))
}

pub fn scope_name(owner: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let escape = |byte| if is_plain(byte) { char::from(byte).to_string() } else { format!("\\x{byte:02x}") };
    format!("lbaas-{}.scope", owner.bytes().map(escape).collect::<String>())
}
