//! `/metrics` for Prometheus, and `/healthz`.
//!
//! A scrape reads what the last poll found, so that no number of scrapes can slow a load balancer.

mod instances;
mod listener;
mod pages;

use std::fmt;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use tokio_util::sync::CancellationToken;

use self::pages::Pages;
use crate::engine::{Engine, View};
use crate::model::Kind::{self, Listener, LoadBalancer, Member, Pool};
use crate::model::{Counters, Id, OperatingStatus};
use crate::oslo;
use crate::settings::{Mode, Settings};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves both in the background, if the settings give an address. `more` adds the rest of the program's metrics.
pub async fn start(settings: &Settings, mode: Mode, engine: &Engine, more: fn(&mut Registry)) -> Result<()> {
    let Some(address) = settings.agent.metrics_address else { return Ok(()) };
    let listener = listener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}, the metrics_address"))?;

    let uses_broker = mode != Mode::Standalone;
    let mut registry = Registry::with_prefix("lbaas");
    engine.register_metrics(&mut registry);
    registry.register_collector(Box::new(Balancers(engine.clone())));
    if uses_broker {
        oslo::metrics::register(&mut registry);
    }
    more(&mut registry);
    let (pages, engine) = (Pages::start(registry), engine.clone());
    crate::task::spawn_vital(listener::serve(listener, move |hang_up| {
        let (pages, engine) = (pages.clone(), engine.clone());
        Router::new()
            .route("/metrics", get(move || scrape(pages, hang_up)))
            .route("/healthz", get(move || std::future::ready(health(uses_broker, &engine))))
    }));
    Ok(())
}

async fn scrape(pages: Pages, hang_up: CancellationToken) -> Result<impl IntoResponse, StatusCode> {
    let page = pages.fresh(hang_up).await;
    page.map(|page| ([(header::CONTENT_TYPE, OPEN_METRICS)], page)).ok_or(StatusCode::INTERNAL_SERVER_ERROR)
}

/// The agent's own health. A tenant's broken load balancer is no part of it.
fn health(uses_broker: bool, engine: &Engine) -> (StatusCode, &'static str) {
    if uses_broker && !oslo::metrics::is_connected() {
        (StatusCode::SERVICE_UNAVAILABLE, "the broker is unreachable or blocked\n")
    } else if engine.is_held_up() {
        (StatusCode::SERVICE_UNAVAILABLE, "the state directory's disk does not answer\n")
    } else {
        (StatusCode::OK, "ok\n")
    }
}

type Labels = Vec<(&'static str, String)>;

/// A series' name, help, type and value.
type Figure = (&'static str, &'static str, MetricType, fn(&Counters) -> u64);

const TRAFFIC: [Figure; 5] = [
    ("active_connections", "Open connections", MetricType::Gauge, |counters| counters.active_connections),
    ("connections", "Connections made", MetricType::Counter, |counters| counters.total_connections),
    ("request_bytes", "Bytes from clients", MetricType::Counter, |counters| counters.bytes_in),
    ("response_bytes", "Bytes to clients", MetricType::Counter, |counters| counters.bytes_out),
    ("errors", "Requests that failed", MetricType::Counter, |counters| counters.request_errors),
];

#[derive(derive_more::Debug)]
struct Balancers(#[debug(skip)] Engine);

impl Collector for Balancers {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let views = self.0.views();
        let objects: Vec<_> = views.iter().flat_map(|view| objects(view)).collect();
        let of_kind = |kind| objects.iter().filter(move |object| object.kind == kind);
        let mut out = Families(encoder);

        let help = "Load balancers with a pass waiting or running";
        out.gauges("queue_depth", help, [(Labels::new(), self.0.queue_depth() as u64)])?;
        out.gauges("load_balancers", "Load balancers on this host", [(Labels::new(), views.len() as u64)])?;
        let faults = |view: &View| u64::from(view.error().is_some()) + view.refusals.len() as u64;
        let rows = views.iter().map(|view| (vec![("lb_id", view.id.to_string())], faults(view)));
        out.gauges("load_balancer_faults", "Failed changes and refused objects that stand now", rows)?;
        instances::encode(&mut out, &views)?;

        for (name, kind) in
            [("load_balancer", LoadBalancer), ("listener", Listener), ("pool", Pool), ("member", Member)]
        {
            let labels = |it: &Object| Some([it.labels.clone(), vec![("status", it.status?.to_string())]].concat());
            let rows = of_kind(kind).filter_map(labels).map(|labels| (labels, 1));
            out.gauges(&format!("{name}_status"), "1, with the operating status as a label", rows)?;
        }
        for (figure, help, metric, value) in TRAFFIC {
            for (name, kind) in [("listener", Listener), ("member", Member)] {
                let rows = of_kind(kind).filter_map(|it| Some((it.labels.clone(), value(&it.traffic?))));
                out.family(&format!("{name}_{figure}"), help, metric, rows)?;
            }
        }
        let help = "When a listener's or pool's first certificate expires";
        let rows = objects.iter().filter_map(|it| Some((it.labels.clone(), it.expiry?.try_into().unwrap_or(0))));
        out.gauges("certificate_expiry_timestamp_seconds", help, rows)
    }
}

/// What the series say of one load balancer, listener, pool or member.
struct Object {
    kind: Kind,
    labels: Labels,
    status: Option<OperatingStatus>,
    traffic: Option<Counters>,
    expiry: Option<i64>,
}

fn objects(view: &View) -> Vec<Object> {
    let Some(lb) = view.load_balancer() else { return Vec::new() };
    let statuses = view.statuses();
    let object = |kind: Kind, id: &Id, own: &[(&'static str, String)]| {
        let labels = [&[("lb_id", lb.id.to_string())], own].concat();
        Object { kind, labels, status: statuses.get(&kind.of(id)).copied(), traffic: None, expiry: None }
    };
    let vip = lb.vip_addresses().next().map(|vip| vip.to_string()).unwrap_or_default();
    let mut objects = vec![object(LoadBalancer, &lb.id, &[("name", lb.name.to_string()), ("vip", vip)])];
    for listener in &lb.listeners {
        let (id, port) = (&listener.id, format!("{}:{}", listener.protocol, listener.port));
        let identities = listener.tls.iter().flat_map(|tls| tls.sni.iter().chain([&tls.default]));
        objects.push(Object {
            traffic: Some(view.listeners.get(id).copied().unwrap_or_default()),
            expiry: identities.map(|identity| identity.not_after).min(),
            ..object(Listener, id, &[("listener_id", id.to_string()), ("listener", port)])
        });
    }
    for pool in &lb.pools {
        let pool_id = || ("pool_id", pool.id.to_string());
        let expiry = pool.tls.as_ref().and_then(|tls| tls.client.as_ref()).map(|identity| identity.not_after);
        objects.push(Object { expiry, ..object(Pool, &pool.id, &[pool_id()]) });
        for member in &pool.members {
            let labels = [pool_id(), ("member_id", member.id.to_string()), ("member", member.endpoint().to_string())];
            let traffic = view.members.get(&member.id).map(|health| health.traffic);
            objects.push(Object { traffic, ..object(Member, &member.id, &labels) });
        }
    }
    objects
}

struct Families<'a>(DescriptorEncoder<'a>);

impl Families<'_> {
    fn gauges(&mut self, name: &str, help: &str, rows: impl IntoIterator<Item = (Labels, u64)>) -> fmt::Result {
        self.family(name, help, MetricType::Gauge, rows)
    }

    fn family(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        rows: impl IntoIterator<Item = (Labels, u64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        rows.into_iter().try_for_each(|(labels, value)| {
            let mut series = family.encode_family(&labels)?;
            match kind {
                MetricType::Counter => series.encode_counter::<NoLabelSet, _, u64>(&value, None),
                _ => series.encode_gauge(&i64::try_from(value).unwrap_or(i64::MAX)),
            }
        })
    }
}
