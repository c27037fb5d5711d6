//! Warnings about options that will not do what their author expects.
//!
//! The files are shared with other services, so an unknown option is normal. It is reported only if it looks like a
//! misspelt or misplaced option of the agent's, or stands in `[haproxy]`, which no other service reads.

use super::ini::Assignment;
use super::options::{OPTIONS, RABBIT};
use super::rabbit;
use super::resolve::{Assignments, Spec};
use super::values::boolean;

const OUR_SECTION: &str = "haproxy";

const HAPROXY_DRIVER: &str = "neutron_lbaas.drivers.haproxy.namespace_driver.HaproxyNSDriver";
const V1_HAPROXY_DRIVERS: [&str; 2] = [
    "neutron_lbaas.services.loadbalancer.drivers.haproxy.namespace_driver.HaproxyNSDriver",
    "neutron.services.loadbalancer.drivers.haproxy.namespace_driver.HaproxyNSDriver",
];
const FIXED_FORMAT: &str = "the format is fixed; set use_json to process the log";
const USE_INTERVALS: &str = "set rabbit_retry_interval and rabbit_interval_max";

/// The Python agent's options that have no effect here. Each has its section and name, the value that gets no warning
/// because the agent behaves that way in any case, and what to do instead.
pub const UNHONOURED: &[(&str, &str, &str, &str)] = &[
    ("haproxy", "jinja_config_template", "", "put your additions in [haproxy] template_dir"),
    (
        "DEFAULT",
        "device_driver",
        HAPROXY_DRIVER,
        "only haproxy is driven; run other drivers in the Python agent on another host",
    ),
    ("DEFAULT", "log_config_append", "", "set log_file, use_journal or use_json"),
    ("DEFAULT", "use_syslog", "false", "set use_journal, and let the journal forward to syslog"),
    ("DEFAULT", "default_log_levels", "", "set debug for more detail"),
    ("DEFAULT", "log_date_format", "", FIXED_FORMAT),
    ("DEFAULT", "logging_context_format_string", "", FIXED_FORMAT),
    ("DEFAULT", "logging_default_format_string", "", FIXED_FORMAT),
    ("DEFAULT", "log_rotation_type", "none", "rotate the file with logrotate"),
    ("agent", "log_agent_heartbeats", "false", "set debug, or watch the RPC metrics"),
    (RABBIT, "ssl_version", "", "TLS 1.2 or 1.3 is negotiated; restrict it on the broker"),
    (RABBIT, "kombu_compression", "", "messages are not compressed; remove it on the server too"),
    (RABBIT, "kombu_failover_strategy", "round-robin", "remove it; hosts are tried in turn, in a random order"),
    (RABBIT, "kombu_reconnect_delay", "1.0", USE_INTERVALS),
    (RABBIT, "rabbit_retry_backoff", "2", USE_INTERVALS),
    (RABBIT, "rabbit_login_method", "AMQPLAIN", "the agent logs in with PLAIN; give a password in transport_url"),
    (RABBIT, "rabbit_qos_prefetch_count", "0", "set parallelism to bound the work in hand"),
    (RABBIT, "heartbeat_rate", "2", "set heartbeat_timeout_threshold"),
    (RABBIT, "tls_minimum_version", "", "TLS 1.2 or 1.3 is negotiated; restrict it on the broker"),
    (RABBIT, "tls_maximum_version", "", "TLS 1.2 or 1.3 is negotiated; restrict it on the broker"),
    (RABBIT, "rabbit_stream_fanout", "false", "fanout casts come through a queue of the agent's own"),
    (
        "certificates",
        "barbican_auth",
        "barbican_acl_auth",
        "give the [service_auth] user access through Barbican's ACLs",
    ),
];

pub fn warnings(assignments: &Assignments) -> Vec<String> {
    let ignored = UNHONOURED.iter().filter_map(|(section, name, harmless, instead)| {
        let assignment = assignments.last(section, name)?;
        let value = assignment.value.as_str();
        let is_harmless = value.is_empty()
            || value.eq_ignore_ascii_case(harmless)
            || (*harmless == HAPROXY_DRIVER && V1_HAPROXY_DRIVERS.contains(&value))
            || boolean(value).is_ok_and(|flag| boolean(harmless) == Ok(flag));
        (!is_harmless).then(|| format!("{}: [{section}] {name} is ignored: {instead}", assignment.place))
    });
    let commented = OPTIONS.iter().filter_map(|Spec { section, name, .. }| {
        let Assignment { value, place, .. } = assignments.last(section, name)?;
        let looks_commented = [" #", "\t#", " ;", "\t;"].iter().any(|mark| value.contains(mark));
        looks_commented
            .then(|| format!("{place}: [{section}] {name} goes on to the end of the line; a comment needs its own"))
    });
    let overruled = ["rabbit_host", "rabbit_hosts"].into_iter().filter_map(|name| {
        let Assignment { place, .. } = assignments.last(RABBIT, name).filter(|_| rabbit::are_overruled(assignments))?;
        Some(format!("{place}: [{RABBIT}] {name} is ignored: transport_url names the broker"))
    });
    ignored.chain(overruled).chain(commented).chain(assignments.all.iter().filter_map(unknown_option)).collect()
}

fn unknown_option(assignment: &Assignment) -> Option<String> {
    let Assignment { section, name, place, .. } = assignment;
    if OPTIONS.iter().any(|spec| spec.is(section, name))
        || UNHONOURED.iter().any(|(section, name, ..)| assignment.is(section, name))
    {
        return None;
    }
    match OPTIONS.iter().find(|spec| is_misplaced(assignment, spec) || is_misspelt(assignment, spec)) {
        Some(meant) => {
            let (section, name) = (section.escape_debug(), name.escape_debug());
            Some(format!("{place}: [{section}] {name} is unknown; did you mean [{}] {}?", meant.section, meant.name))
        }
        // The name is quoted only if it looks like one, because a stray line may be the rest of a password.
        None if section == OUR_SECTION => {
            let is_name = name.chars().all(|c| c.is_ascii_lowercase() || c == '_');
            Some(format!("{place}: [{section}] {} is unknown", if is_name { name } else { "this option" }))
        }
        None => None,
    }
}

fn is_misspelt(assignment: &Assignment, spec: &Spec) -> bool {
    is_near(&assignment.section, spec.section) && is_near(&assignment.name, spec.name)
}

/// One of our options, in the wrong one of the sections that we read. Credentials and TLS options do not count, because
/// other services have options of the same names.
fn is_misplaced(assignment: &Assignment, spec: &Spec) -> bool {
    assignment.name == spec.name
        && spec.section != "service_auth"
        && !spec.name.starts_with("ssl")
        && OPTIONS.iter().any(|other| other.section.eq_ignore_ascii_case(&assignment.section))
}

fn is_near(written: &str, ours: &str) -> bool {
    let allowed = match ours.len() {
        ..4 => 0,
        4..12 => 1,
        _ => 2,
    };
    written.len().abs_diff(ours.len()) <= allowed
        && strsim::osa_distance(&written.replace('-', "_"), &ours.to_ascii_lowercase()) <= allowed
}
