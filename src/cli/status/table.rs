//! All load balancers, one to a line, and then what is wrong with any of them.

use console::{Alignment, measure_text_width, pad_str};

use super::style::{coloured, role_of, troubles};
use super::traffic::Meter;
use crate::admin::status::LoadBalancerStatus;
use crate::model::{Kind, OperatingStatus};

const HEADINGS: [&str; 13] = [
    "STATE",
    "HEALTH",
    "ID",
    "NAME",
    "VIP",
    "MEMBERS",
    "OPEN",
    "CONNECTIONS",
    "IN",
    "OUT",
    "TAKEOVERS",
    "ROLE",
    "PEERS",
];
const NUMBERS: std::ops::Range<usize> = 5..11;
/// The rest appear only where some load balancer has peers.
const WITHOUT_PEERS: usize = 10;
const LONGEST_NAME: usize = 30;

pub fn render(statuses: &[LoadBalancerStatus], meter: &mut Meter) -> String {
    if statuses.is_empty() {
        return "The agent is running and has no load balancers.\n".to_owned();
    }
    let mut rows = vec![HEADINGS.map(str::to_owned)];
    rows.extend(statuses.iter().map(|status| row(status, meter)));
    for column in 0..HEADINGS.len() {
        let width = rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0);
        let alignment = if NUMBERS.contains(&column) { Alignment::Right } else { Alignment::Left };
        rows.iter_mut().for_each(|row| row[column] = pad_str(&row[column], width, alignment, None).into_owned());
    }
    let shown = if statuses.iter().any(|status| !status.peers.is_empty()) { HEADINGS.len() } else { WITHOUT_PEERS };
    let mut text: String = rows.iter().map(|row| format!("{}\n", row[..shown].join("  ").trim_end())).collect();

    let troubles: String = statuses.iter().map(|status| troubles(&format!("{}: ", status.id), status)).collect();
    if !troubles.is_empty() {
        text += &format!("\n{troubles}");
    }
    text
}

fn row(status: &LoadBalancerStatus, meter: &mut Meter) -> [String; HEADINGS.len()] {
    let members = || status.pools.iter().flat_map(|pool| &pool.members);
    let in_service =
        members().filter(|it| matches!(it.operating_status, OperatingStatus::Online | OperatingStatus::NoMonitor));
    let name = status.name.to_string();
    let traffic = meter.read(Kind::LoadBalancer.of(&status.id), status.stats);
    [
        coloured(status.provisioning_status),
        coloured(status.operating_status),
        status.id.to_string(),
        match name.char_indices().nth(LONGEST_NAME) {
            Some((end, _)) => format!("{}...", &name[..end]),
            None if name.is_empty() => "-".to_owned(),
            None => name,
        },
        status.vip_address.map_or("-".to_owned(), |address| address.to_string()),
        format!("{}/{}", in_service.count(), members().count()),
        traffic.active,
        traffic.connections,
        traffic.bytes_in,
        traffic.bytes_out,
        status.takeovers.to_string(),
        coloured(status.role),
        status
            .peers
            .iter()
            .map(|peer| format!("{} ({})", peer.host, role_of(peer)))
            .reduce(|all, one| all + ", " + &one)
            .unwrap_or("-".into()),
    ]
}
