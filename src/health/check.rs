//! One check of one member, from inside the load balancer's namespace.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::socket::{setsockopt, sockopt};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, ipproto, socket_with};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, UdpSocket};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::tally::CheckResult::{self, Failed, Passed};
use super::tally::Tally;
use super::turns::Turns;
use crate::model::{Check, HttpCheck, HttpVersion, Monitor};
use crate::net::{Namespace, RollCall, sysctl};

const LONGEST_STATUS_LINE: usize = 512;

/// When a silent check asks what clients' flows have seen. The second time is for a port that had only just closed.
const ENQUIRIES: [Duration; 2] = [Duration::from_millis(500), Duration::from_millis(3500)];
/// How old an error may be and still count. A router reports a missing host every three seconds.
const LATELY: Duration = Duration::from_millis(3500);
/// A member that is out has lost its flows, and with them the router's next report.
const LATELY_WHEN_OUT: Duration = Duration::from_millis(6500);
/// The silence that lets a member in once its host has answered an echo.
const SILENCE_OF_A_LIVE_HOST: Duration = Duration::from_millis(600);
/// The same without an echo. It leaves time for a router's report, however short the monitor's timeout.
const SILENCE_OF_ANY_HOST: Duration = Duration::from_secs(4);

/// Says, inside the namespace, whether errors of at most this age show a port to be closed.
pub type Witness = fn(SocketAddr, Duration) -> Result<bool>;

/// The longest that a member's first check takes.
pub fn longest_first_check(monitor: &Monitor) -> Duration {
    if monitor.check == Check::UdpConnect { SILENCE_OF_ANY_HOST } else { Duration::from_secs(monitor.timeout.into()) }
}

/// The member that is checked.
#[derive(Clone)]
pub struct Subject {
    pub namespace: Namespace,
    /// Where checks go.
    pub endpoint: SocketAddr,
    /// Where clients' traffic goes.
    pub service: SocketAddr,
    pub witness: Witness,
    pub turns: Arc<Turns>,
}

/// An error means that the check could not be made, and says nothing of the member.
pub async fn run(subject: &Subject, monitor: &Monitor, so_far: &Tally) -> Result<CheckResult> {
    let (namespace, endpoint) = (&subject.namespace, subject.endpoint);
    let patience = Duration::from_secs(monitor.timeout.into());
    let family = family_of(endpoint);
    let stream = async || {
        let socket = namespace.run(move || Ok(open(family, SocketType::STREAM, None)?)).await?;
        anyhow::Ok(TcpSocket::from_std_stream(socket.into()))
    };
    let finished = match &monitor.check {
        Check::Ping => {
            let socket = subject.datagrams(open_for_ping).await?;
            timeout(patience, ping(&socket, endpoint)).await
        }
        Check::UdpConnect => {
            let roll_call = namespace.run(move || RollCall::begin(endpoint.ip())).await?;
            let socket = subject.datagrams(open_for_udp).await?;
            // A member that is out has no clients to show that its own port is still closed.
            let also = Some(subject.service).filter(|it| *it != endpoint && so_far.health.down && !so_far.is_joining);
            tokio::select! {
                biased;
                finished = udp(&socket, endpoint, also) => Ok(finished),
                is_refusing = subject.sit_out_silence(so_far.health.down, patience) => {
                    Ok(Ok(subject.judge_silence(roll_call, is_refusing?).await?))
                }
            }
        }
        Check::Tcp => {
            let connected = timeout(patience, stream().await?.connect(endpoint)).await;
            connected.map(|connection| connection.map(|_| Passed("connected".into())))
        }
        Check::Http(check) => timeout(patience, http(stream().await?, endpoint, check)).await,
        Check::Https(_) | Check::TlsHello => bail!("only haproxy makes checks over TLS"),
    };
    Ok(match finished {
        Ok(Ok(outcome)) => outcome,
        // Clients have left no room to track the check's own packet.
        Ok(Err(error)) if error.raw_os_error() == Some(libc::EPERM) => bail!("this host dropped the check's packet"),
        Ok(Err(error)) => Failed(error.kind().to_string()),
        Err(_) => Failed(format!("no answer in {} s", monitor.timeout)),
    })
}

impl Subject {
    async fn datagrams(&self, open: fn(AddressFamily) -> Result<OwnedFd>) -> Result<UdpSocket> {
        let family = family_of(self.endpoint);
        Ok(UdpSocket::from_std(self.namespace.run(move || open(family)).await?.into())?)
    }

    /// Waits for as long as silence must last, and says whether the member refuses other datagrams than this check's.
    async fn sit_out_silence(&self, is_out: bool, patience: Duration) -> Result<bool> {
        if is_out {
            let echo = async || anyhow::Ok(ping(&self.datagrams(open_for_ping).await?, self.endpoint).await?);
            let of_a_live_host =
                async { if echo().await.is_ok() { sleep(SILENCE_OF_A_LIVE_HOST).await } else { pending().await } };
            let _ = timeout(SILENCE_OF_ANY_HOST, of_a_live_host).await;
            return self.is_refusing(LATELY_WHEN_OUT).await;
        }
        let began = Instant::now();
        for pause in ENQUIRIES.into_iter().filter(|pause| *pause < patience) {
            sleep_until(began + pause).await;
            if self.is_refusing(LATELY).await? {
                return Ok(true);
            }
        }
        sleep_until(began + patience).await;
        Ok(false)
    }

    /// A UDP service need not answer what it does not understand, but its host must be there. No error need say that
    /// it is not: clients' packets push the check's own out of the queue that waits for the host's MAC.
    async fn judge_silence(&self, roll_call: RollCall, is_refusing: bool) -> Result<CheckResult> {
        Ok(if is_refusing {
            Failed("refuses other datagrams".into())
        } else if self.namespace.run(move || roll_call.is_unanswered()).await? {
            Failed("no answer to address resolution".into())
        } else {
            Passed("not refused".into())
        })
    }

    async fn is_refusing(&self, lately: Duration) -> Result<bool> {
        let Self { endpoint, service, witness, .. } = *self;
        let ask = move || Ok(witness(endpoint, lately)? || (service != endpoint && witness(service, lately)?));
        self.namespace.run(ask).await
    }
}

fn family_of(endpoint: SocketAddr) -> AddressFamily {
    if endpoint.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

fn open(family: AddressFamily, kind: SocketType, protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)?)
}

/// With a datagram socket the kernel numbers the echoes, sums them, and hands us only the replies to ours.
fn open_for_ping(family: AddressFamily) -> Result<OwnedFd> {
    let protocol = Some(if family == AddressFamily::INET { ipproto::ICMP } else { ipproto::ICMPV6 });
    match open(family, SocketType::DGRAM, protocol) {
        // A namespace allows these sockets to no group at first, not even root's.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            sysctl::set("ipv4", &[("ping_group_range", &format!("{0}\t{0}", nix::unistd::getegid()))])?;
            open(family, SocketType::DGRAM, protocol)
        }
        opened => opened,
    }
    .context("cannot open an ICMP socket")
}

/// Unless asked, the kernel reports a closed port but not an unreachable host.
fn open_for_udp(family: AddressFamily) -> Result<OwnedFd> {
    let socket = open(family, SocketType::DGRAM, None)?;
    if family == AddressFamily::INET {
        setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?;
    } else {
        setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?;
    }
    Ok(socket)
}

async fn ping(socket: &UdpSocket, endpoint: SocketAddr) -> io::Result<CheckResult> {
    let echo_request = if endpoint.is_ipv4() { 8 } else { 128 };
    socket.connect(endpoint).await?;
    let request = [[echo_request, 0, 0, 0, 0, 0, 0, 1], fastrand::u64(..).to_ne_bytes()].concat();
    socket.send(&request).await?;
    let mut reply = [0; 16];
    // A late reply to an earlier check can carry this socket's number, but not its payload.
    while reply[8..] != request[8..] {
        socket.recv(&mut reply).await?;
    }
    Ok(Passed("echo reply".into()))
}

async fn udp(socket: &UdpSocket, endpoint: SocketAddr, also: Option<SocketAddr>) -> io::Result<CheckResult> {
    socket.connect(endpoint).await?;
    socket.send(b"X").await?;
    if let Some(other) = also.filter(|other| other.is_ipv4() == endpoint.is_ipv4()) {
        socket.send_to(b"X", other).await?;
    }
    socket.recv(&mut [0]).await?;
    Ok(Passed("answered".into()))
}

async fn http(socket: TcpSocket, endpoint: SocketAddr, check: &HttpCheck) -> io::Result<CheckResult> {
    let mut stream = socket.connect(endpoint).await?;
    stream.write_all(http_request(endpoint, check).as_bytes()).await?;
    let mut line = Vec::new();
    let mut response = BufReader::with_capacity(LONGEST_STATUS_LINE, stream.take(LONGEST_STATUS_LINE as u64));
    response.read_until(b'\n', &mut line).await?;
    Ok(judge_status_line(&line, check))
}

fn http_request(endpoint: SocketAddr, check: &HttpCheck) -> String {
    const BREAKS_THE_LINE: &AsciiSet = &CONTROLS.add(b' ');
    let HttpCheck { method, path, version, domain_name, .. } = check;
    let host = match (domain_name, version) {
        (Some(name), _) => format!("Host: {name}\r\n"),
        (None, HttpVersion::Http11) => format!("Host: {endpoint}\r\n"),
        (None, HttpVersion::Http10) => String::new(),
    };
    format!("{method} {} HTTP/{version}\r\n{host}Connection: close\r\n\r\n", utf8_percent_encode(path, BREAKS_THE_LINE))
}

/// Nothing of the member's own text is kept.
fn judge_status_line(line: &[u8], check: &HttpCheck) -> CheckResult {
    let line = String::from_utf8_lossy(line);
    let code = line.strip_prefix("HTTP/").and_then(|rest| rest.split_ascii_whitespace().nth(1)?.parse::<u16>().ok());
    let is_expected = |code| check.expected_codes.ranges().iter().any(|&(first, last)| (first..=last).contains(&code));
    match code {
        Some(code) if is_expected(code) => Passed(format!("HTTP {code}")),
        Some(code) => Failed(format!("HTTP {code}")),
        None => Failed("not an HTTP response".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::HttpMethod;

    fn check() -> HttpCheck {
        HttpCheck {
            method: HttpMethod::Head,
            path: "/é x?a=%20".parse().unwrap(),
            version: HttpVersion::Http11,
            domain_name: None,
            expected_codes: "200-204,302".parse().unwrap(),
        }
    }

    #[test]
    fn a_path_stays_one_word_and_http_1_1_names_a_host() {
        assert_eq!(
            http_request("[2001:db8::1]:80".parse().unwrap(), &check()),
            "HEAD /%C3%A9%20x?a=%20 HTTP/1.1\r\nHost: [2001:db8::1]:80\r\nConnection: close\r\n\r\n"
        );
    }

    #[test]
    fn only_an_expected_status_passes() {
        assert_eq!(judge_status_line(b"HTTP/1.0 204\r\n", &check()), Passed("HTTP 204".into()));
        assert_eq!(judge_status_line(b"HTTP/1.1 301 \x1b[2J\r\n", &check()), Failed("HTTP 301".into()));
        for line in [&b""[..], b"SSH-2.0 200", b"HTTP/1.1", b"HTTP/1.1 \xff"] {
            assert_eq!(judge_status_line(line, &check()), Failed("not an HTTP response".into()));
        }
    }
}
