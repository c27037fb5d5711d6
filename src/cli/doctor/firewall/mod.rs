//! Finds a firewall on the host that drops what crosses a Linux bridge, as Docker's does.

mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

use self::rules::{Fate, Packet, Table};
use super::{Diagnosis, Report};

/// One address family on one bridge.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Use {
    pub bridge: String,
    pub is_ipv6: bool,
    /// A file names it.
    pub is_certain: bool,
}

struct Finding {
    fate: Fate,
    culprit: String,
    remedy: String,
}

/// For when the files are not known.
pub fn every_bridge() -> BTreeSet<Use> {
    let devices = fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
    let bridges = devices.filter(|device| device.path().join("bridge").is_dir());
    let names = bridges.filter_map(|device| device.file_name().into_string().ok());
    names
        .flat_map(|name| [false, true].map(|is_ipv6| Use { bridge: name.clone(), is_ipv6, is_certain: false }))
        .collect()
}

pub fn check(report: &mut Report, uses: &BTreeSet<Use>) {
    if uses.is_empty() {
        return;
    }
    let ruleset =
        output("nft", &["--json", "--terse", "list", "ruleset"]).and_then(|it| serde_json::from_str(&it).ok());
    let ruleset: Value = ruleset.unwrap_or_default();
    let saved = [false, true].map(|is_ipv6| saved_tables(&ruleset, is_ipv6));
    // A table of the bridge family gives the same finding for every use.
    let mut diagnoses = BTreeMap::new();
    for used in uses {
        for Finding { fate, culprit, remedy } in findings(used, &ruleset, &saved[usize::from(used.is_ipv6)]) {
            let remedy = format!("run `{remedy}`, and add that to the firewall's own configuration");
            let diagnosis = match fate {
                Fate::Passes => continue,
                Fate::Doubtful => Diagnosis::warning(format!("{culprit}, but for what its rules single out"), &remedy),
                Fate::Dropped if used.is_certain => Diagnosis::failure(culprit, &remedy),
                Fate::Dropped => Diagnosis::warning(culprit, &remedy),
            };
            diagnoses.insert(remedy, diagnosis);
        }
    }
    if diagnoses.is_empty() {
        let verdict = if ruleset.is_null() { "not checked, as `nft` fails" } else { "bridged traffic is let through" };
        report.add("firewall", Diagnosis::ok(verdict));
    }
    diagnoses.into_values().for_each(|diagnosis| report.add("firewall", diagnosis));
}

/// The `filter` tables that exist, by the program that manages each. Asking for another would create it.
fn saved_tables(ruleset: &Value, is_ipv6: bool) -> BTreeMap<String, String> {
    let family = if is_ipv6 { "ip6" } else { "ip" };
    let legacy = fs::read_to_string(format!("/proc/net/{family}_tables_names")).unwrap_or_default();
    let has_legacy = legacy.lines().any(|table| table == "filter");
    let has_nft = objects(ruleset, "chain").any(|chain| chain["family"] == family && is_as_iptables_makes_it(chain));
    let save = |flavour| {
        let program = format!("{family}tables-{flavour}");
        let saved = output(&format!("{program}-save"), &["-t", "filter"])?;
        saved.contains("\n:FORWARD ").then_some((program, saved))
    };
    [("legacy", has_legacy), ("nft", has_nft)].into_iter().filter(|it| it.1).filter_map(|it| save(it.0)).collect()
}

fn findings(
    used @ Use { bridge, is_ipv6, .. }: &Use,
    ruleset: &Value,
    saved: &BTreeMap<String, String>,
) -> Vec<Finding> {
    let (family, version) = if *is_ipv6 { ("ip6", "IPv6") } else { ("ip", "IPv4") };
    let drops = format!("drops the {version} traffic that crosses {bridge}, which br_netfilter passes to it");
    let crossing = Packet { from: Some(bridge), to: Some(bridge), is_ipv6: *is_ipv6 };
    let (is_filtered, mut found) = (is_shown_to_ip_filters(used, family), Vec::new());
    for (program, saved) in saved.iter().filter(|_| is_filtered) {
        found.push(Finding {
            fate: Table::of_iptables(saved, crossing).fate("FORWARD", saved.contains("\n:FORWARD DROP")),
            culprit: format!("the FORWARD chain of {program} {drops}"),
            remedy: format!("{program} -I FORWARD -i {bridge} -o {bridge} -j ACCEPT"),
        });
    }
    for chain in objects(ruleset, "chain").filter(|chain| chain["hook"] == "forward") {
        let [kind, table, name] = ["family", "table", "name"].map(|key| chain[key].as_str().unwrap_or_default());
        let fate = |packet| {
            let rules = objects(ruleset, "rule").filter(|rule| rule["family"] == kind && rule["table"] == table);
            Table::of_nft(rules, packet).fate(name, chain["policy"] == "drop")
        };
        let insert = format!("insert rule {kind} {table} {name}");
        // iptables shows the matches that nft cannot.
        let is_judged = kind == family && is_as_iptables_makes_it(chain) && saved.keys().any(|it| it.ends_with("nft"));
        if kind == "bridge" {
            // Here the devices are the bridge's ports.
            let (ours, any) = (Some("tap0123456789a"), Packet { from: None, to: None, ..crossing });
            found.push(Finding {
                fate: fate(Packet { from: ours, ..any }).max(fate(Packet { to: ours, ..any })),
                culprit: format!("the nftables chain bridge {table} {name} drops the traffic of load balancers' ports"),
                remedy: format!(r#"nft '{insert} iifname "tap*" accept; {insert} oifname "tap*" accept'"#),
            });
        } else if is_filtered && !is_judged && [family, "inet"].contains(&kind) {
            found.push(Finding {
                fate: fate(crossing),
                culprit: format!("the nftables chain {kind} {table} {name} {drops}"),
                remedy: format!(r#"nft '{insert} iifname "{bridge}" oifname "{bridge}" accept'"#),
            });
        }
    }
    found
}

/// The host-wide switch exists only while br_netfilter is loaded. A bridge has one of its own as well.
fn is_shown_to_ip_filters(Use { bridge, .. }: &Use, family: &str) -> bool {
    let everywhere = format!("/proc/sys/net/bridge/bridge-nf-call-{family}tables");
    let is_on = |path: &str| fs::read_to_string(path).is_ok_and(|value| value.trim() == "1");
    Path::new(&everywhere).exists()
        && (is_on(&everywhere) || is_on(&format!("/sys/class/net/{bridge}/bridge/nf_call_{family}tables")))
}

fn is_as_iptables_makes_it(chain: &Value) -> bool {
    chain["table"] == "filter" && chain["name"] == "FORWARD"
}

fn objects<'a>(ruleset: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    ruleset["nftables"].as_array().into_iter().flatten().filter_map(move |object| object.get(kind))
}

fn output(program: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}
