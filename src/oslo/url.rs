//! oslo's `transport_url`, which is not a URL: it lists several hosts, each with credentials of its own.
//!
//! No error quotes any of it, because an unescaped character can put part of a password anywhere.

use std::fmt;

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode_str;

use crate::settings::Messaging;

const DEFAULT_PORT: u16 = 5672;
const DEFAULT_CREDENTIAL: &str = "guest";
const ESCAPING: &str = "percent-encode any , / ? # in a user name or password";

#[derive(Clone, PartialEq)]
pub struct Broker {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
}

impl fmt::Display for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

pub struct TransportUrl {
    pub brokers: Vec<Broker>,
    pub vhost: String,
    query: Vec<(String, String)>,
}

impl TransportUrl {
    pub fn parse(text: &str) -> Result<Self> {
        let (scheme, rest) = text.trim().split_once("://").context("it must start with rabbit://")?;
        ensure!(
            ["rabbit", "kombu", "kombu+amqp", "kombu+pyamqp"].iter().any(|known| scheme.eq_ignore_ascii_case(known)),
            "it must start with rabbit://, since only RabbitMQ is supported"
        );
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        ensure!(!rest.contains('#') && !path.contains('@') && !query.contains('@'), "{ESCAPING}");

        let hosts: Vec<_> = hosts.split(',').filter(|host| !host.is_empty()).collect();
        let with_credentials = hosts.iter().filter(|host| host.contains('@')).count();
        ensure!(
            with_credentials == 0 || hosts[0].contains('@'),
            "its first host has no credentials but a later one has; {ESCAPING}"
        );
        let brokers = (if hosts.is_empty() { vec!["localhost"] } else { hosts }.into_iter().zip(1..))
            .map(|(host, position)| broker(host).with_context(|| format!("host number {position}")))
            .collect::<Result<_>>()?;
        let vhost = if path.is_empty() { "/".into() } else { unescape(path)? };
        // lapin panics at a longer one.
        ensure!(vhost.len() <= 255, "its vhost is longer than the 255 bytes that AMQP allows");
        Ok(Self { brokers, vhost, query: url::form_urlencoded::parse(query.as_bytes()).into_owned().collect() })
    }

    /// As in oslo, the query string overrides `[oslo_messaging_rabbit]`.
    pub fn override_settings(&self, settings: &mut Messaging) -> Result<()> {
        for (key, value) in &self.query {
            match settings.set("oslo_messaging_rabbit", key, value) {
                Some(outcome) => outcome.ok().with_context(|| format!("{key} has a value that it cannot take"))?,
                None => tracing::warn!("{key:?} has no effect in transport_url"),
            }
        }
        Ok(())
    }
}

fn broker(text: &str) -> Result<Broker> {
    let (credentials, address) = text.rsplit_once('@').unwrap_or(("", text));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let credential = |text: &str| unescape(if text.is_empty() { DEFAULT_CREDENTIAL } else { text });
    let (host, port) = match address.strip_prefix('[') {
        Some(bracketed) => {
            let (host, rest) = bracketed.split_once(']').context("an IPv6 address lacks its closing bracket")?;
            (host, rest.strip_prefix(':').unwrap_or(rest))
        }
        None => address.split_once(':').unwrap_or((address, "")),
    };
    ensure!(!host.is_empty(), "it has no name");
    ensure!(
        !host.contains(|c: char| c.is_control() || "[]".contains(c)),
        "its name holds a control character or a stray bracket"
    );
    let port = match port {
        "" => DEFAULT_PORT,
        digits => digits.parse().ok().with_context(|| format!("its port is not a number up to 65535; {ESCAPING}"))?,
    };
    Ok(Broker { host: host.into(), port, user: credential(user)?, password: credential(password)? })
}

fn unescape(text: &str) -> Result<String> {
    Ok(percent_decode_str(text).decode_utf8().ok().context("a percent escape is not UTF-8")?.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(text: &str) -> String {
        let url = TransportUrl::parse(text).unwrap();
        let brokers: Vec<_> = url.brokers.iter().map(|b| format!("{} {} {b}", b.user, b.password)).collect();
        format!("{} in {}", brokers.join(" + "), url.vhost)
    }

    #[test]
    fn hosts_credentials_and_vhost_read_as_oslo_reads_them() {
        for (text, expected) in [
            ("rabbit://", "guest guest localhost:5672 in /"),
            ("rabbit://mq/", "guest guest mq:5672 in /"),
            ("rabbit://a:b@one:1,c:d@[::1]:2,e:f@[::2]/cloud", "a b one:1 + c d [::1]:2 + e f [::2]:5672 in cloud"),
            ("rabbit://a%40b:p%2C%2F%25+@mq//", "a@b p,/%+ mq:5672 in /"),
            ("rabbit://a:p@ss:word@mq/%2Fx?ssl=1", "a p@ss:word mq:5672 in /x"),
        ] {
            assert_eq!(summary(text), expected, "{text}");
        }
    }

    #[test]
    fn the_query_overrides_the_section() {
        let mut settings = crate::settings::Settings::parse("").unwrap().messaging;
        let url =
            TransportUrl::parse("rabbit://mq/?ssl=True&ssl_ca_file=%2Fca.pem&rabbit_quorum_delivery_limit=-1").unwrap();
        url.override_settings(&mut settings).unwrap();
        assert_eq!(settings.rabbit_quorum_delivery_limit, -1);
        assert_eq!((settings.ssl, settings.ssl_ca_file), (true, Some("/ca.pem".into())));
    }

    #[test]
    fn what_cannot_be_sent_or_shown_is_refused() {
        let refusal = |text: &str| TransportUrl::parse(text).err().map(|error| format!("{error:#}"));
        for text in ["rabbit://\x7f", "rabbit://[[]:1", "rabbit://mq]"] {
            assert!(refusal(text).unwrap().starts_with("host number 1: its name holds a"), "{text:?}");
        }
        assert_eq!(refusal(&format!("rabbit://mq/{}", "%76".repeat(255))), None);
        assert!(refusal(&format!("rabbit://mq/{}", "v".repeat(256))).unwrap().contains("longer than the 255 bytes"));
    }

    #[test]
    fn a_refusal_never_quotes_the_password() {
        for text in [
            "amqp://u:hunter@mq/",
            "u:hunter@mq",
            "rabbit://u:hunter/2@mq/",
            "rabbit://u:12,hunter@mq/",
            "rabbit://u:12?hunter@mq/",
            "rabbit://u:hunter#@mq/",
            "rabbit://u:hunter%ff@mq/",
            "rabbit://u:hunter@mq:99999/",
            "rabbit://u:hunter@[::1/",
            "rabbit://u:hunter@/",
        ] {
            let error = TransportUrl::parse(text).err().unwrap_or_else(|| panic!("{text} was accepted"));
            assert!(!format!("{error:#}").contains("hunter"), "{error:#}");
        }
    }
}
