//! `/metrics` for Prometheus, and `/healthz`.
//!
//! A scrape reads what the last poll found, so that no number of scrapes can slow a load balancer.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::engine::{Engine, View};
use crate::model::{Counters, Id, Kind, Listener, LoadBalancer, Member, Pool, Statuses};
use crate::oslo;
use crate::settings::{Mode, Settings};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves both in the background, if the settings give an address.
pub async fn start(settings: &Settings, mode: Mode, engine: &Engine) -> Result<()> {
    let Some(address) = settings.agent.metrics_address else { return Ok(()) };
    let listener = tokio::net::TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}, the metrics_address"))?;

    let uses_broker = mode != Mode::Standalone;
    let mut registry = Registry::with_prefix("lbaas");
    engine.register_metrics(&mut registry);
    registry.register_collector(Box::new(Balancers(engine.clone())));
    if uses_broker {
        oslo::metrics::register(&mut registry);
    }
    let registry = Arc::new(registry);
    let routes = Router::new()
        .route("/metrics", get(move || scrape(registry.clone())))
        .route("/healthz", get(move || async move { health(uses_broker) }));
    crate::task::spawn_vital(async { drop(axum::serve(listener, routes).await) });
    Ok(())
}

async fn scrape(registry: Arc<Registry>) -> Result<impl IntoResponse, StatusCode> {
    let encode = move || {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).map(|()| text)
    };
    match tokio::task::spawn_blocking(encode).await {
        Ok(Ok(text)) => Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text)),
        _ => Err(StatusCode::INTERNAL_SERVER_ERROR),
    }
}

/// The agent's own health. A tenant's broken load balancer is no part of it.
fn health(uses_broker: bool) -> (StatusCode, &'static str) {
    if uses_broker && !oslo::metrics::is_connected() {
        (StatusCode::SERVICE_UNAVAILABLE, "the broker is unreachable or blocked\n")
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

struct Balancers(Engine);

impl fmt::Debug for Balancers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Balancers")
    }
}

impl Collector for Balancers {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let views = self.0.views();
        let served: Vec<_> = views.iter().filter_map(|view| Served::of(view)).collect();
        let listeners =
            || served.iter().flat_map(|one| one.model.listeners.iter().map(move |listener| (one, listener)));
        let pools = || served.iter().flat_map(|one| one.model.pools.iter().map(move |pool| (one, pool)));
        let members = || pools().flat_map(|(one, pool)| pool.members.iter().map(move |member| (one, pool, member)));
        let mut out = Families(encoder);

        let help = "Load balancers with a pass waiting or running";
        out.gauges("queue_depth", help, [(Labels::new(), self.0.queue_depth() as u64)])?;
        out.gauges("load_balancers", "Load balancers on this host", [(Labels::new(), views.len() as u64)])?;
        let faults = |view: &View| u64::from(view.error().is_some()) + view.refusals.len() as u64;
        let rows = views.iter().map(|view| (vec![("lb_id", view.id.to_string())], faults(view)));
        out.gauges("load_balancer_faults", "Failed changes and refused objects that stand now", rows)?;

        let help = "1, with the operating status as a label";
        let rows = served.iter().filter_map(|one| one.status(Kind::LoadBalancer, &one.model.id, one.identity()));
        out.gauges("load_balancer_status", help, rows)?;
        let rows = listeners().filter_map(|(one, it)| one.status(Kind::Listener, &it.id, one.listener(it)));
        out.gauges("listener_status", help, rows)?;
        let rows = pools().filter_map(|(one, pool)| one.status(Kind::Pool, &pool.id, one.pool(pool)));
        out.gauges("pool_status", help, rows)?;
        let rows = members().filter_map(|(one, pool, it)| one.status(Kind::Member, &it.id, one.member(pool, it)));
        out.gauges("member_status", help, rows)?;

        for (name, help, kind, value) in TRAFFIC {
            let rows = listeners().map(|(one, it)| (one.listener(it), one.view.listeners.get(&it.id).map_or(0, value)));
            out.family(&format!("listener_{name}"), help, kind, rows)?;
            let rows = members().filter_map(|(one, pool, member)| {
                Some((one.member(pool, member), value(&one.view.members.get(&member.id)?.traffic)))
            });
            out.family(&format!("member_{name}"), help, kind, rows)?;
        }

        let of_listeners = listeners().filter_map(|(one, listener)| {
            let tls = listener.tls.as_ref()?;
            let first = tls.sni.iter().map(|identity| identity.not_after).fold(tls.default.not_after, i64::min);
            Some((one.listener(listener), first))
        });
        let of_pools =
            pools().filter_map(|(one, pool)| Some((one.pool(pool), pool.tls.as_ref()?.client.as_ref()?.not_after)));
        let rows = of_listeners.chain(of_pools).map(|(labels, time)| (labels, time.try_into().unwrap_or(0)));
        out.gauges(
            "certificate_expiry_timestamp_seconds",
            "When a listener's or pool's first certificate expires",
            rows,
        )
    }
}

/// A load balancer that has a model, and the labels of its objects.
struct Served<'a> {
    view: &'a View,
    model: &'a LoadBalancer,
    statuses: Statuses,
}

impl<'a> Served<'a> {
    fn of(view: &'a View) -> Option<Self> {
        Some(Self { view, model: view.load_balancer()?, statuses: view.statuses() })
    }

    fn labels<const N: usize>(&self, own: [(&'static str, String); N]) -> Labels {
        std::iter::once(("lb_id", self.model.id.to_string())).chain(own).collect()
    }

    fn identity(&self) -> Labels {
        let vip = self.model.vip_addresses().next().map(|vip| vip.to_string()).unwrap_or_default();
        self.labels([("name", self.model.name.to_string()), ("vip", vip)])
    }

    fn listener(&self, listener: &Listener) -> Labels {
        let port = format!("{}:{}", listener.protocol, listener.port);
        self.labels([("listener_id", listener.id.to_string()), ("listener", port)])
    }

    fn pool(&self, pool: &Pool) -> Labels {
        self.labels([("pool_id", pool.id.to_string())])
    }

    fn member(&self, pool: &Pool, member: &Member) -> Labels {
        let address = std::net::SocketAddr::new(member.address, member.port.get()).to_string();
        self.labels([("pool_id", pool.id.to_string()), ("member_id", member.id.to_string()), ("member", address)])
    }

    fn status(&self, kind: Kind, id: &Id, mut labels: Labels) -> Option<(Labels, u64)> {
        labels.push(("status", self.statuses.get(&kind.of(id))?.to_string()));
        Some((labels, 1))
    }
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
            let series = family.encode_family(&labels)?;
            match kind {
                MetricType::Counter => ConstCounter::new(value).encode(series),
                _ => ConstGauge::new(i64::try_from(value).unwrap_or(i64::MAX)).encode(series),
            }
        })
    }
}
