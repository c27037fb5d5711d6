//! From a snapshot to a draft of the model. A bad field refuses its own object and nothing else.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU16;

use anyhow::{Result, anyhow};
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::sealing::Secrets;
use super::wire::{self, Object, Snapshot};
use crate::model::*;
use crate::source::spec::{Content, Converter, Origin, Problem, Route, decode, document};

/// Each object's own fields as JSON, by its id.
pub type Fields = BTreeMap<Id, String>;

fn parse<T: DeserializeOwned>(part: &Value) -> Result<T> {
    serde_path_to_error::deserialize(part)
        .map_err(|cause| anyhow!("it is malformed: {}", Printable(&cause.to_string())))
}

pub fn draft(snapshot: &Snapshot, secrets: &Secrets, plug: &Plug) -> Result<(Draft, Fields)> {
    snapshot.check_format()?;
    let wire: wire::LoadBalancer = parse(&snapshot.load_balancer)?;
    let wire::Instance { vip_port, member_ports, peers, standing } = parse(&snapshot.instance)?;
    // A secret is sent once, and each object that names it gets a copy.
    let mut bytes_left = Limit::CertificateBytes.most();
    let mut read = |reference: &str, content| {
        let section = match content {
            Content::Identity => &secrets.identities,
            Content::Trust => &secrets.trust,
        };
        let missing = || Problem::new(format!("{reference}: it cannot be fetched, or Octavia may not read it"), "");
        let pem = section.get(reference).ok_or_else(missing)?;
        let too_much = || Problem::new(Limit::CertificateBytes.to_string(), "");
        bytes_left = bytes_left.checked_sub(pem.len()).ok_or_else(too_much)?;
        Ok(pem.clone().into_bytes())
    };
    let mut walk = Walk {
        converter: Converter::new(Origin::Api, &mut read),
        schemas: HashMap::new(),
        refusals: Vec::new(),
        fields: Fields::new(),
    };
    walk.converter.pools = wire.pools.iter().map(|pool| (pool.id.to_string(), pool.id.clone())).collect();

    let usable = |addresses: Vec<Address>| addresses.into_iter().map(Address::without_unusable_routes).collect();
    let port = |wire::Port { id, mac, mtu, addresses }| Port {
        id,
        plug: plug.clone(),
        mac,
        mtu,
        addresses: usable(addresses),
    };
    let load_balancer = LoadBalancer {
        name: wire.name.unwrap_or_default(),
        admin_state_up: wire.admin_state_up,
        listeners: wire.listeners.iter().map(|listener| walk.listener(listener)).collect(),
        pools: wire.pools.iter().map(|pool| walk.pool(pool)).collect(),
        tuning: wire.flavor.tuning,
        access_log: wire.flavor.access_log,
        ..LoadBalancer::new(snapshot.id.clone(), usable(wire.vips))
    };
    let alone = Instance::alone(port(vip_port), member_ports.into_iter().map(port).collect());
    let model = Model { load_balancer, instance: Instance { peers, standing, ..alone } };
    Ok((Draft { model, refusals: walk.refusals }, walk.fields))
}

/// A refused parent gets a placeholder, so that changes to its children still apply.
struct Walk<'a> {
    converter: Converter<'a>,
    schemas: HashMap<Kind, Schema>,
    refusals: Vec<Refusal>,
    fields: Fields,
}

impl<'a> Walk<'a> {
    fn listener(&mut self, wire: &Object) -> Listener {
        let own = self.convert(Kind::Listener, wire, |converter, at, id, spec| Some(converter.listener(at, id, spec)));
        let own = own.unwrap_or_else(|| Listener::new(wire.id.clone(), ListenerProtocol::Http, NonZeroU16::MIN));
        Listener { policies: wire.l7policies.iter().map(|policy| self.policy(policy, &wire.id)).collect(), ..own }
    }

    fn policy(&mut self, wire: &Object, listener: &Id) -> Policy {
        let (id, admin_state_up) = (wire.id.clone(), wire.is_enabled());
        let placeholder =
            Policy { id, name: Label::default(), admin_state_up, action: Action::Reject, rules: Vec::new() };
        let mut policy = self.convert(Kind::Policy, wire, Converter::policy).unwrap_or(placeholder);
        for each in &wire.rules {
            match (self.convert(Kind::Rule, each, Converter::rule), self.refusals.last_mut()) {
                (Some(rule), _) => policy.rules.push(rule),
                (None, Some(refusal)) if admin_state_up && each.is_enabled() => {
                    refusal.listener = Some(listener.clone())
                }
                (None, _) => {}
            }
        }
        policy
    }

    fn pool(&mut self, wire: &Object) -> Pool {
        let own = self.convert(Kind::Pool, wire, |converter, at, id, spec| Some(converter.pool(at, id, spec)));
        Pool {
            monitor: wire.healthmonitor.as_ref().and_then(|each| self.convert(Kind::Monitor, each, Converter::monitor)),
            members: wire.members.iter().filter_map(|each| self.member(each)).collect(),
            ..own.unwrap_or_else(|| Pool::new(wire.id.clone(), PoolProtocol::Tcp, Algorithm::RoundRobin))
        }
    }

    fn member(&mut self, wire: &Object) -> Option<Member> {
        self.convert(Kind::Member, wire, |converter, at, id, spec| match &wire.unreachable {
            Some(reason) => converter.refuse(at, reason, ""),
            None => Some(converter.member(id, spec)),
        })
    }

    /// Converts an object's own fields, or refuses it for the first that is bad.
    fn convert<S: DeserializeOwned + JsonSchema, T>(
        &mut self,
        kind: Kind,
        wire: &Object,
        convert: impl FnOnce(&mut Converter<'a>, &Route, &Id, &S) -> Option<T>,
    ) -> Option<T> {
        self.fields.insert(wire.id.clone(), serde_json::to_string(&wire.fields).unwrap_or_default());
        let schema = self.schemas.entry(kind).or_insert_with(|| schemars::schema_for!(S));
        let spec = decode(&document::from_json(&as_in_the_spec(wire.fields.clone())), schema, Origin::Api);
        let spec = spec.map_err(|problems| self.converter.problems = problems).ok();
        let converted = spec.and_then(|spec| convert(&mut self.converter, &Route::default(), &wire.id, &spec));
        let Some(Problem { route, cause, .. }) = self.converter.problems.drain(..).next() else { return converted };
        let reason = if route.0.is_empty() { cause } else { format!("{route}: {cause}") };
        self.refusals.push(Refusal::new(kind.of(&wire.id), Printable(&reason)));
        None
    }
}

/// Undoes what Octavia's database does differently from its API.
fn as_in_the_spec(mut fields: Map<String, Value>) -> Value {
    fn forget_unset(fields: &mut Map<String, Value>) {
        fields.retain(|_, value| !value.is_null() && value != "");
    }
    forget_unset(&mut fields);
    fields.values_mut().filter_map(Value::as_object_mut).for_each(forget_unset);
    fields.entry("name").or_insert("".into());
    for (column, field) in [("default_pool_id", "default_pool"), ("redirect_pool_id", "redirect_pool")] {
        if let Some(pool) = fields.remove(column) {
            fields.insert(field.to_owned(), pool);
        }
    }
    // It is stored as a float of single precision.
    if let Some(version) = fields.get("http_version").and_then(Value::as_f64) {
        fields["http_version"] = format!("{version:.1}").into();
    }
    if let Some(Value::Object(headers)) = fields.get_mut("insert_headers") {
        headers.retain(|_, is_on| is_on.as_str().is_some_and(|text| text.eq_ignore_ascii_case("true")));
    }
    // Octavia accepts SNI certificates alone; the first is then the default.
    if !fields.contains_key("default_tls_container_ref")
        && let Some(others) =
            fields.get_mut("sni_container_refs").and_then(Value::as_array_mut).filter(|it| !it.is_empty())
    {
        let first = others.remove(0);
        fields.insert("default_tls_container_ref".to_owned(), first);
    }
    fields.into()
}
