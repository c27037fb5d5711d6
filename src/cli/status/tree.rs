//! One load balancer, as a tree of listeners, pools and members.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use clap::builder::styling::AnsiColor;
use jiff::Timestamp;

use super::style::Style;
use super::traffic::Meter;
use crate::admin::status::{
    CertificateStatus, ChangeStatus, ListenerStatus, LoadBalancerStatus, MemberStatus, PoolStatus,
};
use crate::cli::counted;
use crate::model::{Counters, Id, Kind, Label, Method, ObjectRef, Printable};

const DAY: i64 = 86_400;
const EXPIRY_WARNING: i64 = 30 * DAY;

pub fn render(status: &LoadBalancerStatus, style: Style, meter: &mut Meter, now: Timestamp) -> String {
    let pools = status.pools.iter().map(|pool| (&pool.id, pool)).collect();
    let mut writer = Writer { style, meter, now, pools, shown: BTreeSet::new() };
    let vips: Vec<_> = status.vip_address.iter().chain(&status.additional_vips).map(ToString::to_string).collect();
    let mut text = fields([
        titled(status.id.to_string(), &status.name),
        vips.join(" "),
        style.status(status.provisioning_status),
        style.status(status.operating_status),
    ]) + "\n";
    text += &style.troubles("", status);
    text.extend(status.last_change.iter().map(|change| writer.change(change)));

    let mut branches: Vec<_> = status.listeners.iter().map(|listener| writer.listener(listener)).collect();
    let unused: Vec<_> = status.pools.iter().filter(|pool| !writer.shown.contains(&pool.id)).collect();
    branches.extend(unused.into_iter().map(|pool| writer.pool(pool)));
    draw(&branches, "", &mut text);
    text
}

struct Branch {
    line: String,
    children: Vec<Branch>,
}

fn leaf(line: String) -> Branch {
    Branch { line, children: Vec::new() }
}

fn draw(branches: &[Branch], indent: &str, text: &mut String) {
    for (index, branch) in branches.iter().enumerate() {
        let (joint, below) = if index + 1 == branches.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        *text += &format!("{indent}{joint}{}\n", branch.line);
        draw(&branch.children, &format!("{indent}{below}"), text);
    }
}

struct Writer<'a> {
    style: Style,
    meter: &'a mut Meter,
    now: Timestamp,
    pools: BTreeMap<&'a Id, &'a PoolStatus>,
    shown: BTreeSet<&'a Id>,
}

impl<'a> Writer<'a> {
    fn change(&self, change: &ChangeStatus) -> String {
        let method = match change.method {
            Method::Unchanged | Method::Live => "live, with no reload",
            Method::Reload => "by a reload",
            Method::Start => "by starting haproxy",
            Method::Stop => "by stopping haproxy",
        };
        let reason = change.reason.as_ref().map(|reason| format!(" ({})", Printable(reason))).unwrap_or_default();
        let age = span(self.now.as_second() - change.at.as_second());
        let (summary, milliseconds) = (Printable(&change.summary), change.milliseconds);
        format!("Last change: {summary}\n             {age} ago, in {milliseconds} ms, {method}{reason}\n")
    }

    fn listener(&mut self, listener: &'a ListenerStatus) -> Branch {
        let mut children: Vec<_> = listener.certificates.iter().map(|it| self.certificate(it)).collect();
        for id in &listener.pools {
            children.extend(self.pools.get(id).copied().map(|pool| self.pool(pool)));
        }
        let errors = listener.stats.request_errors as usize;
        let line = fields([
            titled(format!("listener {}:{}", listener.protocol, listener.protocol_port), &listener.name),
            self.style.status(listener.operating_status),
            self.traffic(Kind::Listener.of(&listener.id), listener.stats),
            if errors > 0 { counted(errors, "request error") } else { String::new() },
        ]);
        Branch { line, children }
    }

    fn pool(&mut self, pool: &'a PoolStatus) -> Branch {
        let title = if pool.name.as_str().is_empty() { pool.id.to_string() } else { pool.name.to_string() };
        let line = fields([
            format!("pool {title}"),
            self.style.status(pool.operating_status),
            format!("{} {}", pool.protocol, pool.lb_algorithm),
        ]);
        if !self.shown.insert(&pool.id) {
            return leaf(fields([line, "(see above)".to_owned()]));
        }
        let mut children: Vec<_> = pool.certificates.iter().map(|it| self.certificate(it)).collect();
        children.extend(pool.members.iter().map(|member| self.member(member)));
        Branch { line, children }
    }

    fn member(&mut self, member: &MemberStatus) -> Branch {
        leaf(fields([
            titled(SocketAddr::new(member.address, member.protocol_port).to_string(), &member.name),
            self.style.status(member.operating_status),
            format!("weight {}{}", member.weight, if member.backup { ", backup" } else { "" }),
            self.traffic(Kind::Member.of(&member.id), member.stats),
            member.last_check.as_ref().map(|check| format!("last check: {}", Printable(check))).unwrap_or_default(),
        ]))
    }

    fn certificate(&self, certificate: &CertificateStatus) -> Branch {
        let date = certificate.not_after.strftime("%Y-%m-%d");
        let left = certificate.not_after.as_second() - self.now.as_second();
        let expiry = match left {
            ..0 => self.style.paint(AnsiColor::Red, format!("expired {date}, {} ago", span(-left))),
            0..EXPIRY_WARNING => self.style.paint(AnsiColor::Yellow, format!("expires {date}, in {}", span(left))),
            _ => format!("expires {date}, in {}", span(left)),
        };
        leaf(fields([format!("certificate {}", certificate.subject), expiry]))
    }

    fn traffic(&mut self, object: ObjectRef, counters: Counters) -> String {
        let traffic = self.meter.read(object, counters);
        format!(
            "connections {} ({} open), in {}, out {}",
            traffic.connections, traffic.active, traffic.bytes_in, traffic.bytes_out
        )
    }
}

fn fields<const N: usize>(fields: [String; N]) -> String {
    fields.into_iter().filter(|field| !field.is_empty()).collect::<Vec<_>>().join("  ")
}

fn titled(title: String, name: &Label) -> String {
    if name.as_str().is_empty() { title } else { format!("{title} \"{name}\"") }
}

fn span(seconds: i64) -> String {
    let (length, unit) = [(DAY, "day"), (3600, "hour"), (60, "minute")]
        .into_iter()
        .find(|(length, _)| seconds >= 2 * length)
        .unwrap_or((1, "second"));
    counted(usize::try_from(seconds / length).unwrap_or(0), unit)
}
