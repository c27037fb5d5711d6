//! All load balancers, one to a line, and then what is wrong with any of them.

use comfy_table::{CellAlignment, Table, presets};

use super::style::Style;
use super::traffic::Meter;
use crate::admin::status::LoadBalancerStatus;
use crate::model::{Kind, OperatingStatus};

const HEADINGS: [&str; 10] = ["STATE", "HEALTH", "ID", "NAME", "VIP", "MEMBERS", "OPEN", "CONNECTIONS", "IN", "OUT"];
const FIRST_NUMBER: usize = 5;
const LONGEST_NAME: usize = 30;

pub fn render(statuses: &[LoadBalancerStatus], style: Style, meter: &mut Meter) -> String {
    if statuses.is_empty() {
        return "The agent is running and has no load balancers.\n".to_owned();
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(HEADINGS);
    table.add_rows(statuses.iter().map(|status| row(status, meter)));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index < FIRST_NUMBER { CellAlignment::Left } else { CellAlignment::Right });
    }
    // Colour is added afterwards, because the layout would count its escape codes as width.
    let mut text: String = table.lines().map(|line| colour_first_words(line.trim_end(), style) + "\n").collect();

    let troubles: String = statuses.iter().map(|status| style.troubles(&format!("{}: ", status.id), status)).collect();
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
        status.provisioning_status.to_string(),
        status.operating_status.to_string(),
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
    ]
}

fn colour_first_words(line: &str, style: Style) -> String {
    let mut statuses_left = 2;
    let paint = |word: &str| {
        if word.is_empty() || statuses_left == 0 {
            return word.to_owned();
        }
        statuses_left -= 1;
        style.status(word)
    };
    line.split(' ').map(paint).collect::<Vec<_>>().join(" ")
}
