//! The options that named the broker before `transport_url`, as the files of LBaaS v1's time still do.

use anyhow::Result;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::options::RABBIT;
use super::resolve::{Assignments, Spec};
use super::values::{Secret, secret, text};

const DEFAULTS: [(&str, &str); 6] = [
    ("rabbit_hosts", "$rabbit_host:$rabbit_port"),
    ("rabbit_host", "localhost"),
    ("rabbit_port", "5672"),
    ("rabbit_userid", "guest"),
    ("rabbit_password", "guest"),
    ("rabbit_virtual_host", "/"),
];

pub fn options() -> impl Iterator<Item = Spec> {
    let spec = |(name, default)| Spec {
        section: RABBIT,
        name,
        default,
        #[cfg(test)]
        help: &[],
    };
    DEFAULTS.into_iter().map(spec)
}

pub fn are_overruled(assignments: &Assignments) -> bool {
    assignments.last("DEFAULT", "transport_url").is_some_and(|url| !url.value.is_empty())
}

/// `None` unless one of them is set and `transport_url` is not.
pub fn transport_url(assignments: &Assignments) -> Result<Option<Secret>> {
    if are_overruled(assignments) || DEFAULTS.iter().all(|(name, _)| assignments.last(RABBIT, name).is_none()) {
        return Ok(None);
    }
    let value = |name| assignments.value(RABBIT, name, text);
    let escaped = |name| anyhow::Ok(utf8_percent_encode(&value(name)?, NON_ALPHANUMERIC).to_string());
    let (user, password, port) = (escaped("rabbit_userid")?, escaped("rabbit_password")?, value("rabbit_port")?);
    let broker = |host: &str| match host.contains(':') && !host.ends_with(']') {
        true => format!("{user}:{password}@{host}"),
        false => format!("{user}:{password}@{host}:{port}"),
    };
    let hosts = value("rabbit_hosts")?;
    let brokers: Vec<_> = hosts.split(',').map(str::trim).filter(|host| !host.is_empty()).map(broker).collect();
    Ok(secret(&format!("rabbit://{}/{}", brokers.join(","), escaped("rabbit_virtual_host")?)).ok())
}
