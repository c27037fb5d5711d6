//! Pools, members and monitors.

use super::{Converter, Route, format, quoted, short_digest};
use crate::model::{Check, HttpCheck, HttpMethod, HttpVersion, Id, Kind, Label, Member, Monitor, Persistence, Pool};

/// Leaves room in a member's id for an IPv6 address and a port.
const LONGEST_NAME_AS_ID: usize = 64;

impl Converter<'_> {
    pub(super) fn pool(&mut self, at: &Route, file: &format::Pool) -> Option<Pool> {
        if file.name.is_empty() {
            return self.refuse(&at.field("name"), "is empty", "give the pool a name for listeners to use");
        }
        if self.pools.contains_key(&file.name) {
            let cause = format!("another pool is named {}", quoted(&file.name));
            return self.refuse(&at.field("name"), cause, "give each its own name");
        }
        let id = match file.name.parse::<Id>() {
            Ok(name) if name.len() <= LONGEST_NAME_AS_ID => self.identify(Kind::Pool, at, &name)?,
            _ => self.identify(Kind::Pool, at, &format!("pool_{}", short_digest(&file.name)))?,
        };
        self.pools.insert(file.name.clone(), id.clone());
        let mut members = self.each(&at.field("members"), &file.members, |this, at, it| this.member(at, &id, it));
        members.sort_by_key(Member::endpoint);
        let (persistence, monitor) = (file.session_persistence.as_ref(), file.healthmonitor.as_ref());
        Some(Pool {
            name: Label::new(&file.name),
            admin_state_up: file.admin_state_up,
            protocol: file.protocol.0,
            algorithm: file.lb_algorithm.0,
            persistence: persistence.and_then(|it| self.persistence(&at.field("session_persistence"), it)),
            tls: self.reencryption(at, file).map(Box::new),
            monitor: monitor.and_then(|it| self.monitor(&at.field("healthmonitor"), &id, it)),
            members,
            id,
        })
    }

    fn member(&mut self, at: &Route, pool: &Id, file: &format::Member) -> Option<Member> {
        let (address, port) = (file.address.0, file.protocol_port.0);
        Some(Member {
            id: self.identify(Kind::Member, at, &format!("{pool}_{address}_{port}"))?,
            name: Label::new(&file.name),
            admin_state_up: file.admin_state_up,
            address,
            port,
            weight: file.weight.unwrap_or(1),
            backup: file.backup,
            monitor_address: file.monitor_address.as_ref().map(|address| address.0),
            monitor_port: file.monitor_port.map(|port| port.0),
        })
    }

    fn persistence(&mut self, at: &Route, file: &format::Persistence) -> Option<Persistence> {
        use format::PersistenceType::{AppCookie, HttpCookie, SourceIp};
        let (timeout, granularity) = (file.persistence_timeout, file.persistence_granularity.as_ref().map(|it| it.0));
        if file.kind.0 != SourceIp {
            let fields =
                [("persistence_timeout", timeout.is_some()), ("persistence_granularity", granularity.is_some())];
            self.refuse_given(at, "type SOURCE_IP", &fields);
        }
        if file.kind.0 != AppCookie {
            self.refuse_given(at, "type APP_COOKIE", &[("cookie_name", file.cookie_name.is_some())]);
        }
        match (file.kind.0, &file.cookie_name) {
            (SourceIp, _) => Some(Persistence::SourceIp { timeout, granularity }),
            (HttpCookie, _) => Some(Persistence::HttpCookie),
            (AppCookie, Some(name)) => Some(Persistence::AppCookie(name.0.clone())),
            (AppCookie, None) => self.refuse(at, "cookie_name is missing", "name the application's cookie"),
        }
    }

    fn monitor(&mut self, at: &Route, pool: &Id, file: &format::Monitor) -> Option<Monitor> {
        use format::MonitorType::{Http, Https, Ping, Tcp, TlsHello, UdpConnect};
        let check = match file.kind.0 {
            Http => Check::Http(http_check(file)?),
            Https => Check::Https(http_check(file)?),
            TlsHello => Check::TlsHello,
            Tcp => Check::Tcp,
            Ping => Check::Ping,
            UdpConnect => Check::UdpConnect,
        };
        if !matches!(file.kind.0, Http | Https) {
            let fields = [
                ("http_method", file.http_method.is_some()),
                ("http_version", file.http_version.is_some()),
                ("url_path", file.url_path.is_some()),
                ("domain_name", file.domain_name.is_some()),
                ("expected_codes", file.expected_codes.is_some()),
            ];
            self.refuse_given(at, "type HTTP or HTTPS", &fields);
        }
        Some(Monitor {
            id: self.identify(Kind::Monitor, at, &format!("{pool}_monitor"))?,
            admin_state_up: file.admin_state_up,
            check,
            delay: file.delay,
            timeout: file.timeout,
            rise: file.max_retries,
            fall: file.max_retries_down.unwrap_or(3),
        })
    }
}

fn http_check(file: &format::Monitor) -> Option<HttpCheck> {
    Some(HttpCheck {
        method: file.http_method.map_or(HttpMethod::Get, |method| method.0),
        path: file.url_path.as_ref().map(|path| path.0.clone()).or_else(|| "/".parse().ok())?,
        version: file.http_version.map_or(HttpVersion::Http10, |version| version.0),
        domain_name: file.domain_name.as_ref().map(|name| name.0.clone()),
        expected_codes: file.expected_codes.as_ref().map(|codes| codes.0.clone()).or_else(|| "200".parse().ok())?,
    })
}
