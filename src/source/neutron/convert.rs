//! A v2 model as the engine's, keeping the meanings that the Python agent gave it.

use std::net::IpAddr;
use std::num::NonZeroU16;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail};
use ipnetwork::IpNetwork;

use super::wire::{self, Provisioning};
use crate::model::*;

/// v2 has no setting for it, and this is haproxy's default.
const SUCCESSES_TO_RISE: u8 = 2;

/// Listeners still lack their certificates. Objects are sorted by id, because the server's order is not stable.
/// Fails only if the port cannot be used and there is no `last_good` one.
pub fn draft(source: &wire::LoadBalancer, plug: &Plug, last_good: Option<&Model>) -> Result<Draft> {
    let mut refusals = Refusals::default();
    let (vips, instance) = match (network(source, plug).context("vip_port"), last_good) {
        (Ok(network), _) => network,
        (Err(cause), None) => return Err(cause),
        (Err(cause), Some(good)) => {
            refusals.keep::<()>(Kind::LoadBalancer.of(&source.id), Err(cause));
            (good.load_balancer.vips.clone(), good.instance.clone())
        }
    };
    let mut lb = LoadBalancer::new(source.id.clone(), vips);
    lb.name = label(&source.name);
    lb.admin_state_up = source.admin_state_up;
    lb.pools = pools(source, last_good.map(|model| &model.load_balancer), &mut refusals);
    for each in source.listeners.iter().filter(|listener| stays(listener.provisioning_status)) {
        lb.listeners.extend(refusals.keep(Kind::Listener.of(&each.id), listener(each)));
    }
    lb.listeners.sort_by(|a, b| a.id.cmp(&b.id));
    for leaving in source.pools.iter().filter(|pool| !stays(pool.provisioning_status)) {
        lb.listeners.iter_mut().for_each(|listener| drop(listener.default_pool.take_if(|pool| *pool == leaving.id)));
    }
    Ok(Draft { model: Model { load_balancer: lb, instance }, refusals: refusals.0 })
}

/// What would be refused of its pools, for a load balancer that has no port to serve them on.
pub fn rehearse(source: &wire::LoadBalancer) -> Vec<Refusal> {
    let mut refusals = Refusals::default();
    let found = faults_of(&source.id, pools(source, None, &mut refusals));
    refusals.0.into_iter().chain(found.into_iter().map(|fault| Refusal::new(fault.object.clone(), fault))).collect()
}

/// A listener's own persistence that cannot be used. It serves with its last good one, or none.
pub fn persistence_fault(source: &wire::LoadBalancer) -> Option<Refusal> {
    let setting = source.pools.iter().find_map(|pool| pool.session_persistence.as_ref())?;
    let (listener, cause) = (setting.listener.as_ref()?, persistence(setting).err()?);
    Some(Refusal::new(Kind::Listener.of(listener), format!("session_persistence: {cause:#}")))
}

fn faults_of(id: &Id, pools: Vec<Pool>) -> Vec<Fault> {
    faults(&LoadBalancer { pools, ..LoadBalancer::new(id.clone(), Vec::new()) })
}

#[derive(Default)]
struct Refusals(Vec<Refusal>);

impl Refusals {
    fn keep<T>(&mut self, object: ObjectRef, converted: Result<T>) -> Option<T> {
        converted.map_err(|cause| self.0.push(Refusal::new(object, format!("{cause:#}")))).ok()
    }
}

fn stays(status: Provisioning) -> bool {
    status != Provisioning::PendingDelete
}

fn network(lb: &wire::LoadBalancer, plug: &Plug) -> Result<(Vec<Address>, Instance)> {
    let port = lb.vip_port.as_ref().context("the port has been deleted")?;
    let mut addresses = port.fixed_ips.iter().map(address).collect::<Result<Vec<_>>>()?;
    let vip = lb.vip_address.as_deref().and_then(|text| text.parse().ok());
    addresses.sort_by_key(|address| (Some(address.cidr.ip()) != vip, address.cidr.ip()));
    let port = Port {
        id: port.id.clone(),
        plug: plug.clone(),
        mac: port.mac_address.parse()?,
        mtu: port.network.as_ref().and_then(|network| network.mtu).filter(|mtu| *mtu > 0),
        addresses: Vec::new(),
    };
    Ok((addresses, Instance::alone(port, Vec::new())))
}

fn address(fixed: &wire::FixedIp) -> Result<Address> {
    let own: IpAddr = parse_address(&fixed.ip_address)?;
    let subnet: IpNetwork = parse_address(&fixed.subnet.cidr)?;
    let route = |route: &wire::HostRoute| {
        Some(Route { destination: route.destination.parse().ok()?, nexthop: route.nexthop.parse().ok()? })
    };
    let address = Address {
        cidr: IpNetwork::new(own, subnet.prefix())?,
        gateway: fixed.subnet.gateway_ip.as_deref().and_then(|text| text.parse().ok()),
        host_routes: fixed.subnet.host_routes.iter().flatten().filter_map(route).collect(),
    };
    Ok(address.without_unusable_routes())
}

/// L7 policies are left out: the server refuses them for this driver, yet keeps them in the model.
pub fn listener(source: &wire::Listener) -> Result<Listener> {
    let protocol: ListenerProtocol = source.protocol.parse().context("protocol")?;
    let has_certificate = source.default_tls_container_id.as_ref().is_some_and(|it| !it.is_empty());
    if (has_certificate || !source.sni_containers.is_empty()) && protocol != ListenerProtocol::TerminatedHttps {
        bail!("protocol: a {protocol} listener would ignore its certificates; remove them, or use TERMINATED_HTTPS");
    }
    Ok(Listener {
        name: label(&source.name),
        admin_state_up: source.admin_state_up,
        connection_limit: source.connection_limit.filter(|limit| *limit > 0).map(|n| n.try_into().unwrap_or(u32::MAX)),
        default_pool: source.default_pool_id.clone(),
        insert_headers: protocol.is_http().then_some(InsertHeader::ForwardedFor).into_iter().collect(),
        ..Listener::new(source.id.clone(), protocol, port_number(source.protocol_port)?)
    })
}

fn pools(source: &wire::LoadBalancer, served: Option<&LoadBalancer>, refusals: &mut Refusals) -> Vec<Pool> {
    let mut pools = Vec::new();
    for each in source.pools.iter().filter(|pool| stays(pool.provisioning_status)) {
        let converted = pool(each, served.and_then(|lb| lb.pool(&each.id)), refusals);
        pools.extend(refusals.keep(Kind::Pool.of(&each.id), converted));
    }
    pools.sort_by(|a, b| a.id.cmp(&b.id));
    pools
}

fn pool(source: &wire::Pool, served: Option<&Pool>, refusals: &mut Refusals) -> Result<Pool> {
    let protocol = source.protocol.parse().context("protocol")?;
    let mut pool = Pool::new(source.id.clone(), protocol, source.lb_algorithm.parse().context("lb_algorithm")?);
    pool.name = label(&source.name);
    pool.admin_state_up = source.admin_state_up;
    if let Some(each) = &source.session_persistence {
        pool.persistence = match persistence(each) {
            // `persistence_fault` has it. Refusing the listener would hold back its other changes, or close it.
            Err(_) if each.listener.is_some() => served.and_then(|pool| pool.persistence.clone()),
            converted => refusals.keep(Kind::Pool.of(&source.id), converted.context("session_persistence")),
        };
    }
    if let Some(each) = source.healthmonitor.as_ref().filter(|monitor| stays(monitor.provisioning_status)) {
        pool.monitor = refusals.keep(Kind::Monitor.of(&each.id), monitor(each));
    }
    for each in source.candidate_monitors.iter().filter(|it| it.admin_state_up && stays(it.provisioning_status)) {
        let sound = refusals.keep(Kind::Monitor.of(&each.id), sound_monitor(each, &pool));
        pool.monitor = pool.monitor.or(sound);
    }
    for each in source.members.iter().filter(|member| stays(member.provisioning_status)) {
        pool.members.extend(refusals.keep(Kind::Member.of(&each.id), member(each)));
    }
    pool.members.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(pool)
}

fn persistence(source: &wire::Persistence) -> Result<Persistence> {
    Ok(match source.kind.as_str() {
        "SOURCE_IP" => Persistence::SourceIp { timeout: None, granularity: None },
        "HTTP_COOKIE" => Persistence::HttpCookie,
        "APP_COOKIE" => {
            Persistence::AppCookie(source.cookie_name.as_deref().unwrap_or_default().parse().context("cookie_name")?)
        }
        other => bail!(Invalid::new(other, "is not SOURCE_IP, HTTP_COOKIE or APP_COOKIE")),
    })
}

/// A member in ERROR takes no traffic until its tenant updates it.
pub fn member(source: &wire::Member) -> Result<Member> {
    let address = parse_address(&source.address).context("address")?;
    Ok(Member {
        name: label(&source.name),
        admin_state_up: source.admin_state_up && source.provisioning_status != Provisioning::Error,
        weight: number("weight", source.weight.unwrap_or(1))?,
        ..Member::new(source.id.clone(), address, port_number(source.protocol_port)?)
    })
}

fn monitor(source: &wire::Monitor) -> Result<Monitor> {
    let check = match source.kind.as_str() {
        "PING" | "TCP" => Check::Tcp,
        "HTTPS" => Check::TlsHello,
        "HTTP" => Check::Http(HttpCheck {
            method: source.http_method.as_deref().unwrap_or("GET").parse().context("http_method")?,
            path: source.url_path.as_deref().unwrap_or("/").parse().context("url_path")?,
            expected_codes: source.expected_codes.as_deref().unwrap_or("200").parse().context("expected_codes")?,
            version: HttpVersion::Http10,
            domain_name: None,
        }),
        other => bail!("type: {}", Invalid::new(other, "is not PING, TCP, HTTP or HTTPS")),
    };
    Ok(Monitor {
        id: source.id.clone(),
        admin_state_up: source.admin_state_up,
        check,
        delay: number("delay", source.delay)?,
        timeout: number("timeout", source.timeout)?,
        rise: SUCCESSES_TO_RISE,
        fall: number("max_retries", source.max_retries)?,
    })
}

/// The engine would check only the one that decides, and could not then fall back on another.
fn sound_monitor(source: &wire::Monitor, pool: &Pool) -> Result<Monitor> {
    let monitor = monitor(source)?;
    let found = faults_of(&pool.id, vec![Pool { monitor: Some(monitor.clone()), ..pool.clone() }]);
    found.iter().find(|fault| fault.object.kind == Kind::Monitor).map_or(Ok(monitor), |fault| bail!("{fault}"))
}

fn label(name: &Option<String>) -> Label {
    Label::new(name.as_deref().unwrap_or_default())
}

fn parse_address<T: FromStr>(text: &str) -> Result<T, Invalid> {
    text.parse().map_err(|_| Invalid::new(text, "is not an IP address"))
}

fn number<T: TryFrom<i64>>(field: &str, value: i64) -> Result<T> {
    value.try_into().map_err(|_| anyhow!("{field}: {value} is out of range"))
}

fn port_number(value: i64) -> Result<NonZeroU16> {
    NonZeroU16::new(number("protocol_port", value)?).context("protocol_port: 0 is out of range")
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{self, draft};
    use super::*;

    fn refused(draft: &Draft) -> Vec<String> {
        draft.refusals.iter().map(|refusal| format!("{} {}", refusal.object.kind, refusal.reason)).collect()
    }

    #[test]
    fn captured_models_convert_without_fault() {
        for name in ["minimal", "ipv6", "rich"] {
            let draft = draft(&fixtures::model(name));
            assert_eq!((refused(&draft), draft.model.faults()), (vec![], vec![]), "{name}");
        }
        insta::assert_snapshot!(serde_json::to_string_pretty(&draft(&fixtures::model("rich")).model).unwrap());
    }

    #[test]
    fn monitors_keep_their_v2_meanings() {
        let mut source = fixtures::model("rich").pools[2].healthmonitor.clone().unwrap();
        for (kind, check) in [("PING", Check::Tcp), ("HTTPS", Check::TlsHello)] {
            (source.kind, source.max_retries) = (kind.into(), 7);
            let converted = monitor(&source).unwrap();
            assert_eq!((converted.check, converted.fall, converted.rise), (check, 7, 2));
        }
    }

    #[test]
    fn a_bad_field_refuses_only_its_object() {
        let mut source = fixtures::model("rich");
        source.pools[0].members[0].address = "example.org".into();
        source.pools[2].session_persistence.as_mut().unwrap().cookie_name = Some("a\nb".into());
        source.pools[2].healthmonitor.as_mut().unwrap().url_path = Some("/\n".into());
        source.listeners[0].protocol_port = 0;
        let draft = draft(&source);
        let starts = ["member address", "pool session_persistence", "healthmonitor url_path", "listener protocol_port"];
        assert_eq!(refused(&draft).len(), starts.len());
        assert!(
            refused(&draft).iter().zip(starts).all(|(text, start)| text.starts_with(start)),
            "{:?}",
            refused(&draft)
        );
        assert_eq!(
            (draft.model.load_balancer.listeners.len(), draft.model.load_balancer.pools[2].members.len()),
            (2, 1)
        );
    }

    #[test]
    fn a_member_past_the_limit_is_refused_and_the_others_go_on_serving() {
        let mut source = fixtures::model("rich");
        let (first, known) = (source.pools[0].members[0].clone(), draft(&source).model.load_balancer.members().count());
        let member = |id: String, port| wire::Member { id: id.parse().unwrap(), protocol_port: port, ..first.clone() };
        let more = (20_000..).take(Limit::Members.most() - known);
        source.pools[0].members.extend(more.map(|port| member(format!("m{port}"), port)));
        let served = effective(draft(&source), None, |_| Vec::new()).unwrap();
        assert_eq!(served.refusals, []);

        source.pools[0].members.push(member("0".into(), 19_999));
        let next = effective(draft(&source), Some(&served.model), |_| Vec::new()).unwrap();
        assert!(next.model == served.model);
        assert_eq!(next.refusals, [Refusal::new(Kind::Member.of(&"0".parse().unwrap()), Limit::Members)]);
    }

    #[test]
    fn a_listener_that_would_ignore_its_certificate_is_refused() {
        let mut source = fixtures::model("rich").listeners.remove(0);
        (source.protocol, source.default_tls_container_id) = ("TCP".into(), Some("site".into()));
        assert!(listener(&source).unwrap_err().to_string().contains("would ignore its certificates"));
    }

    #[test]
    fn what_is_being_deleted_is_left_out_and_a_member_in_error_is_disabled() {
        let mut source = fixtures::model("rich");
        source.pools[2].provisioning_status = Provisioning::PendingDelete;
        source.pools[1].members[0].provisioning_status = Provisioning::Error;
        let lb = draft(&source).model.load_balancer;
        assert_eq!((lb.pools.len(), faults(&lb)), (2, vec![]));
        assert!(!lb.pools[1].members[0].admin_state_up);
    }

    #[test]
    fn an_unusable_host_route_is_skipped_and_a_deleted_port_keeps_the_last_good_one() {
        let mut source = fixtures::model("rich");
        let good = draft(&source).model;
        let routes = source.vip_port.as_mut().unwrap().fixed_ips[0].subnet.host_routes.as_mut().unwrap();
        routes.push(wire::HostRoute { destination: "203.0.113.0/24".into(), nexthop: "224.0.0.1".into() });
        assert_eq!(draft(&source).model, good);

        source.vip_port = None;
        assert!(super::draft(&source, &good.instance.vip_port.plug, None).is_err());
        let kept = super::draft(&source, &good.instance.vip_port.plug, Some(&good)).unwrap();
        assert_eq!(refused(&kept), ["loadbalancer vip_port: the port has been deleted"]);
    }
}
