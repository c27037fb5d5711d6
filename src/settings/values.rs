//! The types of options, and the functions that parse them. An error says what was expected.

use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

type Parsed<T> = Result<T, String>;

/// Text that must not reach a log.
#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
#[debug("***")]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InterfaceDriver {
    LinuxBridge,
    OpenVswitch,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OvsdbAddress {
    /// `host:port`
    Tcp(String),
    Unix(PathBuf),
}

/// What to do when a haproxy dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChildAction {
    Respawn,
    Exit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CertificateManager {
    Barbican,
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeystoneVersion {
    V2,
    V3,
}

fn expected(what: impl Display, found: &str) -> String {
    format!("expected {what}, found {found:?}")
}

/// An empty value means "not set".
pub fn optional<T>(parse: impl Fn(&str) -> Parsed<T>) -> impl Fn(&str) -> Parsed<Option<T>> {
    move |value| (!value.is_empty()).then(|| parse(value)).transpose()
}

pub fn one_of<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&str) -> Parsed<T> {
    move |value| {
        let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
        let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(" or ");
        choice.map(|(_, choice)| *choice).ok_or_else(|| expected(names(), value))
    }
}

pub fn number<T: FromStr + PartialOrd + Display>(range: RangeInclusive<T>) -> impl Fn(&str) -> Parsed<T> {
    move |value| {
        let number = value.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| expected(format!("a number from {} to {}", range.start(), range.end()), value))
    }
}

pub fn text(value: &str) -> Parsed<String> {
    if value.is_empty() { Err("the value is empty".to_owned()) } else { Ok(value.to_owned()) }
}

/// Text that may be empty.
pub fn any_text(value: &str) -> Parsed<String> {
    Ok(value.to_owned())
}

pub fn secret(value: &str) -> Parsed<Secret> {
    text(value).map(Secret)
}

pub fn path(value: &str) -> Parsed<PathBuf> {
    text(value).map(PathBuf::from)
}

pub fn absolute_path(value: &str) -> Parsed<PathBuf> {
    std::path::absolute(path(value)?).map_err(|error| error.to_string())
}

pub fn boolean(value: &str) -> Parsed<bool> {
    match value.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(expected("true or false", value)),
    }
}

/// Ten years: more than anyone means, and little enough to add to any instant.
const MAX_SECONDS: f64 = 315_360_000.0;

const SHORTEST_INTERVAL: f64 = 0.05;
/// For what oslo would repeat without a pause.
const AS_OFTEN_AS_SENSIBLE: Duration = Duration::from_secs(1);

/// A number as Python reads it, which has no bounds.
fn python_number(value: &str) -> Parsed<f64> {
    let number = value.trim().replace('_', "").parse().ok().filter(|number: &f64| !number.is_nan());
    number.ok_or_else(|| expected("a number", value))
}

pub fn integer(value: &str) -> Parsed<i64> {
    let number = python_number(value).ok().filter(|number| number.fract() == 0.0);
    number.map(|number| number as i64).ok_or_else(|| expected("a whole number", value))
}

/// A duration with its units, such as 500ms or 1h30m. Months and years have no fixed length.
pub fn with_units(value: &str) -> Option<Duration> {
    // Without a unit at its end, 1:30:00 would pass as well.
    let span: Span = value.trim().ends_with(char::is_alphabetic).then(|| value.trim().parse().ok())??;
    span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}

fn seconds(value: &str) -> Parsed<f64> {
    let seconds = python_number(value).ok().or_else(|| Some(with_units(value)?.as_secs_f64()));
    seconds.ok_or_else(|| expected("a number of seconds, or a duration such as 500ms, 30s or 1h", value))
}

fn seconds_within(range: RangeInclusive<f64>, value: &str) -> Parsed<f64> {
    let seconds = Some(seconds(value)?).filter(|seconds| range.contains(seconds));
    seconds.ok_or_else(|| expected(format!("a number from {} to {} seconds", range.start(), range.end()), value))
}

/// How long a command waits.
pub fn duration(value: &str) -> Parsed<Duration> {
    let seconds =
        Some(seconds(value)?).filter(|seconds| *seconds >= 0.0).ok_or_else(|| expected("0 or more", value))?;
    Ok(Duration::from_secs_f64(seconds.min(MAX_SECONDS)))
}

/// Seconds for which zero would mean a busy loop or an instant failure.
pub fn interval(value: &str) -> Parsed<Duration> {
    seconds_within(SHORTEST_INTERVAL..=MAX_SECONDS, value).map(Duration::from_secs_f64)
}

/// Seconds that VRRP can carry.
pub fn hundredths(value: &str) -> Parsed<Duration> {
    let hundredths = seconds_within(0.01..=10.0, value)? * 100.0;
    let is_whole = (hundredths - hundredths.round()).abs() < 1e-6;
    is_whole
        .then(|| Duration::from_millis(hundredths.round() as u64 * 10))
        .ok_or_else(|| expected("whole hundredths", value))
}

/// Seconds of an option that OpenStack lets be any number. Zero or less stands for `otherwise` seconds.
pub fn seconds_or(otherwise: f64) -> impl Fn(&str) -> Parsed<Duration> {
    move |value| {
        let seconds = Some(seconds(value)?).filter(|seconds| *seconds > 0.0);
        Ok(Duration::from_secs_f64(seconds.map_or(otherwise, |seconds| seconds.clamp(SHORTEST_INTERVAL, MAX_SECONDS))))
    }
}

/// The seconds of something that Neutron turns off for zero or no value, but not for a negative one.
pub fn seconds_or_off(value: &str) -> Parsed<Duration> {
    match optional(seconds)(value)? {
        None => Ok(Duration::ZERO),
        Some(seconds) if seconds < 0.0 => Ok(AS_OFTEN_AS_SENSIBLE),
        Some(_) => seconds_or(0.0)(value),
    }
}

pub fn keystone_version(value: &str) -> Parsed<KeystoneVersion> {
    let major = value.trim_start_matches('v').trim_end_matches(".0");
    one_of(&[("2", KeystoneVersion::V2), ("3", KeystoneVersion::V3)])(major)
}

/// Bytes, with systemd's binary suffixes.
pub fn bytes(value: &str) -> Parsed<u64> {
    let digits = value.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = one_of(&[("", 1), ("K", 1 << 10), ("M", 1 << 20), ("G", 1 << 30)])(&value[digits.len()..]).ok();
    let size = digits.trim_end().parse::<u64>().ok().and_then(|count| count.checked_mul(unit?));
    size.filter(|size| *size >= 1 << 20).ok_or_else(|| expected("a size of 1M or more, such as 512M or 2G", value))
}

pub fn percent(value: &str) -> Parsed<u32> {
    number(1..=100_000)(value.strip_suffix('%').unwrap_or(value))
}

pub fn uid_range(value: &str) -> Parsed<RangeInclusive<u32>> {
    let uid = |text: &str| number(1000..=i32::MAX.unsigned_abs())(text.trim()).ok();
    let range = value.split_once(['-', ':']).and_then(|(first, last)| Some(uid(first)?..=uid(last)?));
    range
        .filter(|range| !range.is_empty())
        .ok_or_else(|| expected("FIRST-LAST from 1000 up, such as 70000-79999", value))
}

pub fn socket_address(value: &str) -> Parsed<SocketAddr> {
    value.parse().map_err(|_| expected("an address and port, such as 127.0.0.1:9876 or [::]:9876", value))
}

pub fn host_name(value: &str) -> Parsed<String> {
    if value.is_empty() {
        let name = nix::unistd::gethostname().map_err(|error| format!("cannot read the host's name: {error}"))?;
        return Ok(name.to_string_lossy().into_owned());
    }
    let is_valid = value.len() <= 253 && value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c));
    if is_valid { Ok(value.to_owned()) } else { Err(expected("a host name or an address", value)) }
}

pub fn interface_driver(value: &str) -> Parsed<InterfaceDriver> {
    let class = value.strip_prefix("neutron.agent.linux.interface").map(|class| class.trim_start_matches(['.', ':']));
    match class {
        Some("BridgeInterfaceDriver") => Ok(InterfaceDriver::LinuxBridge),
        Some("OVSInterfaceDriver") => Ok(InterfaceDriver::OpenVswitch),
        _ => one_of(&[("linuxbridge", InterfaceDriver::LinuxBridge), ("openvswitch", InterfaceDriver::OpenVswitch)])(
            value,
        ),
    }
}

pub fn ovsdb_address(value: &str) -> Parsed<OvsdbAddress> {
    let has_port = |address: &str| address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    match value.split_once(':') {
        Some(("tcp", address)) if has_port(address) => Ok(OvsdbAddress::Tcp(address.to_owned())),
        Some(("unix", socket)) => path(socket).map(OvsdbAddress::Unix),
        _ => Err(expected("tcp:HOST:PORT or unix:PATH, such as unix:/run/openvswitch/db.sock", value)),
    }
}
