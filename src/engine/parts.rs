//! The signatures that the engine is written against, until the real parts replace them.
#![allow(unused)]
use crate::model::*;
use crate::net::Namespace;
use crate::store::Reading;
use anyhow::{Result, bail};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
pub struct NetHost;
pub struct Converged {
    pub namespace: Namespace,
    pub steps: Vec<String>,
}
impl NetHost {
    pub fn open(&self, _: &Id) -> Result<Option<Namespace>> {
        bail!("no network")
    }
    pub fn announce(&self, _: &LoadBalancer) {}
    pub async fn converge(&self, _: &LoadBalancer) -> Result<Converged> {
        bail!("no network")
    }
    pub async fn preview(&self, _: &LoadBalancer) -> Result<Vec<String>> {
        bail!("no network")
    }
    pub async fn destroy(&self, _: &Id, _: &[Port]) -> Result<()> {
        bail!("no network")
    }
}
#[derive(Default)]
pub struct Forwarder;
impl Forwarder {
    pub async fn converge(&mut self, _: &Namespace, _: &LoadBalancer, _: &BTreeSet<Id>) -> Result<Vec<String>> {
        Ok(vec![])
    }
    pub async fn readings(&mut self, _: &Namespace, _: &LoadBalancer) -> Result<Vec<Reading>> {
        Ok(vec![])
    }
}
pub struct Probes;
impl Probes {
    pub fn new(_: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self
    }
    pub async fn converge(&mut self, _: &Namespace, _: &LoadBalancer, _: &BTreeMap<Id, MemberHealth>) {}
    pub fn health(&self) -> BTreeMap<Id, MemberHealth> {
        BTreeMap::new()
    }
}
pub struct ProxyHost;
impl ProxyHost {
    pub fn unsupported(&self, _: &LoadBalancer) -> Vec<Fault> {
        vec![]
    }
}
#[derive(Debug, thiserror::Error)]
#[error("rejected")]
pub struct Rejected;
pub struct Outcome {
    pub method: Method,
    pub reason: Option<String>,
}
pub struct Tended {
    pub respawned: bool,
}
pub struct Observation {
    pub readings: Vec<Reading>,
    pub members: BTreeMap<Id, MemberHealth>,
}
pub struct Proxy;
impl Proxy {
    pub fn adopt(_: Arc<ProxyHost>, _: Id, _: std::path::PathBuf, _: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self
    }
    pub async fn converge(&mut self, _: &LoadBalancer, _: &Namespace, _: &BTreeSet<Id>) -> Result<Outcome> {
        bail!("no haproxy")
    }
    pub async fn tend(&mut self, _: &LoadBalancer, _: &Namespace, _: &BTreeSet<Id>) -> Result<Tended> {
        bail!("no haproxy")
    }
    pub async fn observe(&mut self, _: &LoadBalancer) -> Result<Observation> {
        bail!("no haproxy")
    }
    pub fn preview(&self, _: &LoadBalancer) -> Result<Outcome> {
        bail!("no haproxy")
    }
    pub async fn destroy(&mut self) -> Result<()> {
        bail!("no haproxy")
    }
    pub fn is_serving(&self) -> bool {
        false
    }
    pub fn trouble(&self) -> Option<String> {
        None
    }
}
