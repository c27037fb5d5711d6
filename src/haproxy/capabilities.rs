//! What the installed haproxy can do.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::model::PerRequest;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{major}.{minor}")]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

pub const OLDEST: Version = Version { major: 2, minor: 2 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub version: Version,
    pub tls: bool,
    pub prometheus: bool,
}

impl Capabilities {
    pub fn detect(binary: &Path) -> Result<Capabilities> {
        let command = || format!("`{} -vv`", binary.display());
        let output = Command::new(binary).arg("-vv").stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {}; is haproxy installed?", command()))?;
        ensure!(output.status.success(), "{} ended with {}", command(), output.status);
        let found = Capabilities::from_build_report(&String::from_utf8_lossy(&output.stdout))
            .with_context(|| format!("{} printed no haproxy version", command()))?;
        ensure!(found.version >= OLDEST, "haproxy {} is too old; install {OLDEST} or later", found.version);
        Ok(found)
    }

    /// That version as distributions build it.
    pub const fn for_version(major: u32, minor: u32) -> Capabilities {
        Capabilities { version: Version { major, minor }, tls: true, prometheus: true }
    }

    /// Reads what `haproxy -vv` prints.
    pub fn from_build_report(report: &str) -> Option<Capabilities> {
        let (_, rest) = report.split_once("Proxy version ")?;
        let mut numbers = rest.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        Some(Capabilities {
            tls: report.split_whitespace().any(|word| word == "+OPENSSL"),
            prometheus: report.contains("prometheus-exporter"),
            ..Capabilities::for_version(numbers.next()?.ok()?, numbers.next()?.ok()?)
        })
    }

    fn since(&self, major: u32, minor: u32) -> bool {
        self.version >= Version { major, minor }
    }

    /// `add server` and `del server`, with checks and without the experimental mode.
    pub fn dynamic_servers(&self) -> bool {
        self.since(2, 6)
    }

    /// `add server` takes a `cookie`.
    pub fn dynamic_cookies(&self) -> bool {
        self.since(3, 0)
    }

    /// `add server` gives a server that reuses its HTTP/2 connections.
    pub fn dynamic_multiplexing(&self) -> bool {
        self.since(3, 0)
    }

    /// Certificates can be added and renewed at run time. Some releases of 2.2 go on serving the old default.
    pub fn dynamic_certificates(&self) -> bool {
        self.since(2, 6)
    }

    /// The statistics have every byte that is spliced. 2.2 misses some.
    pub fn counts_spliced_bytes(&self) -> bool {
        self.since(2, 6)
    }

    /// 2.6 stalls a spliced HTTP answer when it finds no free pipe, or when the member resets the connection.
    pub fn splices_http(&self) -> bool {
        self.since(3, 0)
    }

    /// A process that is being replaced closes its idle connections at once unless told not to.
    pub fn idle_close_on_response(&self) -> bool {
        self.since(2, 6)
    }

    /// `del-header` takes a pattern.
    pub fn deletes_headers_by_pattern(&self) -> bool {
        self.since(2, 4)
    }

    /// The timeouts that `http-request set-timeout` takes.
    pub fn timeouts_per_request(&self) -> PerRequest {
        match (self.since(2, 4), self.since(3, 4)) {
            (_, true) => PerRequest::Both,
            (true, false) => PerRequest::Data,
            (false, false) => PerRequest::Neither,
        }
    }

    /// `balance hash`, which SOURCE_IP_PORT needs.
    pub fn balance_hash(&self) -> bool {
        self.since(2, 6)
    }

    /// A check over TLS asks for the name in its `Host` header unless told not to.
    pub fn takes_sni_from_host(&self) -> bool {
        self.since(3, 3)
    }

    /// A server takes `ws`, the protocol for WebSockets.
    pub fn chooses_websocket_protocol(&self) -> bool {
        self.since(2, 5)
    }

    /// It takes a member to choose the protocol that it chose on the last connection of the same name.
    pub fn remembers_alpn(&self) -> bool {
        self.since(3, 3)
    }

    /// The built-in HTTP client loads the system's CAs unless told not to.
    pub fn http_client_verifies(&self) -> bool {
        self.tls && self.since(2, 6)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_build_report_gives_version_and_features() {
        let old = "HA-Proxy version 2.2.9-2+deb11u6 2023/12/23\nFeature list : +EPOLL +OPENSSL +LUA\n\
                   Available services : prometheus-exporter\n";
        assert_eq!(Capabilities::from_build_report(old), Some(Capabilities::for_version(2, 2)));

        let bare = "HAProxy version 3.10-dev4\nFeature list : -OPENSSL +OPENSSL_AWSLC\nAvailable services : none\n";
        let expected = Capabilities { tls: false, prometheus: false, ..Capabilities::for_version(3, 10) };
        assert_eq!(Capabilities::from_build_report(bare), Some(expected));
    }

    #[test]
    fn another_program_is_not_taken_for_haproxy() {
        let error = Capabilities::detect(Path::new("true")).unwrap_err();
        assert_eq!(error.to_string(), "`true -vv` printed no haproxy version");
    }
}
