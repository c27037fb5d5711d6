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
