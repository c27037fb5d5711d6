//! From a snapshot to a draft of the model. A bad field refuses its own object and nothing else.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::wire::{self, FORMAT, Secrets, Snapshot};
use crate::certs::{self, BadCertificate};
use crate::model::*;

pub fn draft(snapshot: &Snapshot, secrets: &Secrets, plug: &Plug) -> Result<Draft> {
    let format = snapshot.format;
    ensure!(format <= FORMAT, "it has format {format}, and this release reads up to {FORMAT}: upgrade the host");
    let wire: wire::LoadBalancer = serde_path_to_error::deserialize(&snapshot.load_balancer)
        .map_err(|cause| anyhow!("it is malformed: {}", Printable(&cause.to_string())))?;
    let port = |wire::Port { id, mac, mtu, addresses }| Port { id, plug: plug.clone(), mac, mtu, addresses };
    let mut translator = Translator { secrets, refusals: Vec::new() };
    let load_balancer = LoadBalancer {
        name: wire.name.unwrap_or_default(),
        admin_state_up: wire.admin_state_up,
        member_ports: wire.member_ports.into_iter().map(port).collect(),
        listeners: wire.listeners.iter().map(|listener| translator.listener(listener)).collect(),
        pools: wire.pools.iter().map(|pool| translator.pool(pool)).collect(),
        tuning: wire.flavor,
        ..LoadBalancer::new(snapshot.id.clone(), port(wire.vip_port))
    };
    Ok(Draft { load_balancer, refusals: translator.refusals })
}

struct Translator<'a> {
    secrets: &'a Secrets,
    refusals: Vec<Refusal>,
}

impl Translator<'_> {
    /// A refused parent gets a placeholder, so that changes to its children still apply.
    fn accept<T>(&mut self, object: ObjectRef, result: Result<T>) -> Option<T> {
        result.map_err(|cause| self.refusals.push(Refusal::new(object, format_args!("{cause:#}")))).ok()
    }

    fn listener(&mut self, wire: &wire::Listener) -> Listener {
        let accepted = self.accept(Kind::Listener.of(&wire.id), listener(wire, self.secrets));
        let placeholder = || Listener::new(wire.id.clone(), ListenerProtocol::Http, wire.protocol_port);
        let policies = wire.l7policies.iter().map(|policy| self.policy(policy, &wire.id)).collect();
        Listener { policies, ..accepted.unwrap_or_else(placeholder) }
    }

    fn policy(&mut self, wire: &wire::Policy, listener: &Id) -> Policy {
        let action = self.accept(Kind::Policy.of(&wire.id), action(wire)).unwrap_or(Action::Reject);
        let mut rules = Vec::new();
        for each in &wire.rules {
            match rule(each) {
                Ok(rule) => rules.push(rule),
                Err(cause) => self.refusals.push(Refusal {
                    listener: (wire.admin_state_up && each.admin_state_up).then(|| listener.clone()),
                    ..Refusal::new(Kind::Rule.of(&each.id), format_args!("{cause:#}"))
                }),
            }
        }
        let name = wire.name.clone().unwrap_or_default();
        Policy { id: wire.id.clone(), name, admin_state_up: wire.admin_state_up, action, rules }
    }

    fn pool(&mut self, wire: &wire::Pool) -> Pool {
        let accepted = self.accept(Kind::Pool.of(&wire.id), pool(wire, self.secrets));
        let placeholder = || Pool::new(wire.id.clone(), PoolProtocol::Tcp, Algorithm::RoundRobin);
        Pool {
            monitor: wire
                .healthmonitor
                .as_ref()
                .and_then(|each| self.accept(Kind::Monitor.of(&each.id), monitor(each))),
            members: wire
                .members
                .iter()
                .filter_map(|each| self.accept(Kind::Member.of(&each.id), member(each)))
                .collect(),
            ..accepted.unwrap_or_else(placeholder)
        }
    }
}

fn parse<T: FromStr<Err: Display>>(field: &str, text: &str) -> Result<T> {
    text.parse().map_err(|cause| anyhow!("{field}: {cause}"))
}

/// Octavia stores an unset text as null or as empty.
fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

fn optional<T: FromStr<Err: Display>>(field: &str, text: &Option<String>) -> Result<Option<T>> {
    given(text).map(|text| parse(field, text)).transpose()
}

fn each<'a, T: FromStr<Err: Display>, C: FromIterator<T>>(
    field: &str,
    texts: impl IntoIterator<Item = &'a String>,
) -> Result<C> {
    texts.into_iter().map(|text| parse(field, text)).collect()
}

fn secret<T>(
    section: &BTreeMap<String, String>,
    reference: &str,
    read: impl FnOnce(&[u8]) -> Result<T, BadCertificate>,
) -> Result<T> {
    let pem = section.get(reference).context("the provider could not fetch it; its log says why");
    pem.and_then(|pem| Ok(read(pem.as_bytes())?)).with_context(|| Printable(reference).to_string())
}

fn identity(secrets: &Secrets, reference: &str) -> Result<Identity> {
    secret(&secrets.identities, reference, |pem| certs::identity(pem, None))
}

fn trust(secrets: &Secrets, authorities: &Option<String>, revocations: &Option<String>) -> Result<Option<Trust>> {
    let Some(authorities) = given(authorities) else { return Ok(None) };
    Ok(Some(Trust {
        ca_pem: secret(&secrets.trust, authorities, certs::authorities)?,
        crl_pem: given(revocations).map(|list| secret(&secrets.trust, list, certs::revocations)).transpose()?,
    }))
}

fn tls_options(wire: &wire::TlsOptions) -> Result<TlsOptions> {
    Ok(TlsOptions {
        versions: each("tls_versions", wire.tls_versions.iter().flatten())?,
        ciphers: optional("tls_ciphers", &wire.tls_ciphers)?,
        alpn: each("alpn_protocols", wire.alpn_protocols.iter().flatten())?,
    })
}

fn listener(wire: &wire::Listener, secrets: &Secrets) -> Result<Listener> {
    let (protocol, usual) = (parse("protocol", &wire.protocol)?, Timeouts::default());
    let headers = wire.insert_headers.iter().flatten().filter(|(_, is_on)| is_on.eq_ignore_ascii_case("true"));
    let terminates = protocol == ListenerProtocol::TerminatedHttps;
    Ok(Listener {
        name: wire.name.clone().unwrap_or_default(),
        admin_state_up: wire.admin_state_up,
        connection_limit: wire.connection_limit.and_then(|limit| limit.try_into().ok()).filter(|limit| *limit > 0),
        default_pool: wire.default_pool_id.clone(),
        allowed_cidrs: each("allowed_cidrs", &wire.allowed_cidrs)?,
        timeouts: Timeouts {
            client_data: wire.timeout_client_data.unwrap_or(usual.client_data),
            member_connect: wire.timeout_member_connect.unwrap_or(usual.member_connect),
            member_data: wire.timeout_member_data.unwrap_or(usual.member_data),
            tcp_inspect: wire.timeout_tcp_inspect.unwrap_or(usual.tcp_inspect),
        },
        insert_headers: each("insert_headers", headers.map(|(name, _)| name))?,
        tls: terminates.then(|| termination(wire, secrets)).transpose()?.map(Box::new),
        ..Listener::new(wire.id.clone(), protocol, wire.protocol_port)
    })
}

fn termination(wire: &wire::Listener, secrets: &Secrets) -> Result<Termination> {
    // Octavia accepts SNI certificates alone; the first is then the default.
    let others = wire.sni_container_refs.iter().map(String::as_str);
    let mut identities = given(&wire.default_tls_container_ref).into_iter().chain(others).map(|r| identity(secrets, r));
    let client_authentication = match given(&wire.client_authentication) {
        None | Some("NONE") => None,
        Some(mode) => Some(ClientAuthentication {
            required: mode != "OPTIONAL",
            trust: trust(secrets, &wire.client_ca_tls_container_ref, &wire.client_crl_container_ref)?
                .context("client_authentication needs client_ca_tls_container_ref")?,
        }),
    };
    Ok(Termination {
        default: identities.next().context("a TERMINATED_HTTPS listener needs a certificate")??,
        sni: identities.collect::<Result<_>>()?,
        options: tls_options(&wire.tls)?,
        client_authentication,
        hsts: wire.hsts_max_age.map(|max_age| Hsts {
            max_age,
            include_subdomains: wire.hsts_include_subdomains == Some(true),
            preload: wire.hsts_preload == Some(true),
        }),
    })
}

fn action(wire: &wire::Policy) -> Result<Action> {
    let code = wire.redirect_http_code.unwrap_or(302);
    let line = |field, text| parse(field, given(text).unwrap_or_default());
    Ok(match wire.action.as_str() {
        "REJECT" => Action::Reject,
        "REDIRECT_TO_POOL" => Action::RedirectToPool(wire.redirect_pool_id.clone().context("it names no pool")?),
        "REDIRECT_TO_URL" => Action::RedirectToUrl { url: line("redirect_url", &wire.redirect_url)?, code },
        "REDIRECT_PREFIX" => Action::RedirectPrefix { prefix: line("redirect_prefix", &wire.redirect_prefix)?, code },
        other => bail!("action: {} is unknown", Printable(other)),
    })
}

fn rule(wire: &wire::Rule) -> Result<Rule> {
    let kind = parse("type", &wire.r#type)?;
    // Octavia keeps a rule's key when its type changes to one that has no use for it.
    let uses_key = matches!(kind, RuleType::Header | RuleType::Cookie | RuleType::SslDnField);
    Ok(Rule {
        id: wire.id.clone(),
        admin_state_up: wire.admin_state_up,
        kind,
        comparison: parse("compare_type", &wire.compare_type)?,
        key: if uses_key { optional("key", &wire.key)? } else { None },
        value: parse("value", &wire.value)?,
        invert: wire.invert,
    })
}

fn pool(wire: &wire::Pool, secrets: &Secrets) -> Result<Pool> {
    let reencryption = || -> Result<_> {
        Ok(Box::new(Reencryption {
            options: tls_options(&wire.tls)?,
            trust: trust(secrets, &wire.ca_tls_container_ref, &wire.crl_container_ref)?,
            client: given(&wire.tls_container_ref).map(|reference| identity(secrets, reference)).transpose()?,
        }))
    };
    Ok(Pool {
        name: wire.name.clone().unwrap_or_default(),
        admin_state_up: wire.admin_state_up,
        persistence: wire.session_persistence.as_ref().map(persistence).transpose()?,
        tls: wire.tls_enabled.then(reencryption).transpose()?,
        ..Pool::new(wire.id.clone(), parse("protocol", &wire.protocol)?, parse("lb_algorithm", &wire.lb_algorithm)?)
    })
}

fn persistence(wire: &wire::Persistence) -> Result<Persistence> {
    Ok(match wire.r#type.as_str() {
        "SOURCE_IP" => Persistence::SourceIp {
            timeout: wire.persistence_timeout.map(u32::try_from).transpose().context("persistence_timeout")?,
            granularity: optional("persistence_granularity", &wire.persistence_granularity)?,
        },
        "HTTP_COOKIE" => Persistence::HttpCookie,
        "APP_COOKIE" => Persistence::AppCookie(parse("cookie_name", given(&wire.cookie_name).unwrap_or_default())?),
        other => bail!("session_persistence: {} is unknown", Printable(other)),
    })
}

fn member(wire: &wire::Member) -> Result<Member> {
    if let Some(reason) = &wire.unreachable {
        bail!("{}", Printable(reason));
    }
    Ok(Member {
        name: wire.name.clone().unwrap_or_default(),
        admin_state_up: wire.admin_state_up,
        weight: wire.weight.unwrap_or(1),
        backup: wire.backup,
        monitor_address: optional("monitor_address", &wire.monitor_address)?,
        monitor_port: wire.monitor_port,
        ..Member::new(wire.id.clone(), parse("address", &wire.address)?, wire.protocol_port)
    })
}

fn monitor(wire: &wire::Monitor) -> Result<Monitor> {
    let http = || -> Result<_> {
        let is_newer = wire.http_version.is_some_and(|version| version > 1.05);
        Ok(HttpCheck {
            method: optional("http_method", &wire.http_method)?.unwrap_or(HttpMethod::Get),
            path: parse("url_path", given(&wire.url_path).unwrap_or("/"))?,
            version: if is_newer { HttpVersion::Http11 } else { HttpVersion::Http10 },
            domain_name: optional("domain_name", &wire.domain_name)?,
            expected_codes: parse("expected_codes", given(&wire.expected_codes).unwrap_or("200"))?,
        })
    };
    Ok(Monitor {
        id: wire.id.clone(),
        admin_state_up: wire.admin_state_up,
        check: match wire.r#type.as_str() {
            "HTTP" => Check::Http(http()?),
            "HTTPS" => Check::Https(http()?),
            "TLS-HELLO" => Check::TlsHello,
            "TCP" => Check::Tcp,
            "PING" => Check::Ping,
            "UDP-CONNECT" => Check::UdpConnect,
            other => bail!("type: {} monitors are not supported", Printable(other)),
        },
        delay: wire.delay.try_into().context("delay")?,
        timeout: wire.timeout.try_into().context("timeout")?,
        rise: wire.max_retries,
        fall: wire.max_retries_down,
    })
}
