//! One load balancer, as a tree of listeners, pools and members.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use console::style;
use jiff::Timestamp;
use termtree::{GlyphPalette, Tree};

use super::style::{coloured, role_of, troubles};
use super::traffic::{Meter, Traffic};
use crate::admin::status::{
    CertificateStatus, ChangeStatus, ListenerStatus, LoadBalancerStatus, MemberStatus, PolicyStatus, PoolStatus,
    RuleStatus,
};
use crate::cli::counted;
use crate::model::{Counters, Id, Kind, Label, Method, ObjectRef, OperatingStatus, Printable};

const DAY: i64 = 86_400;
const EXPIRY_WARNING: i64 = 30 * DAY;
const NARROW: GlyphPalette = GlyphPalette { item_indent: "─ ", skip_indent: "  ", ..GlyphPalette::new() };

pub fn render(status: &LoadBalancerStatus, meter: &mut Meter, now: Timestamp) -> String {
    let pools = status.pools.iter().map(|pool| (&pool.id, pool)).collect();
    let mut writer = Writer { meter, now, pools, shown: BTreeSet::new() };
    let vips: Vec<_> = status.vip_address.iter().chain(&status.additional_vips).map(ToString::to_string).collect();
    let mut text = fields([
        titled(status.id.to_string(), &status.name),
        vips.join(" "),
        coloured(status.provisioning_status),
        coloured(status.operating_status),
    ]) + "\n";
    if !status.peers.is_empty() {
        text += &format!("Role: {}, after {}\n", coloured(status.role), counted(status.takeovers as usize, "takeover"));
        text.extend(status.peers.iter().map(|it| format!("Peer: {} at {}, {}\n", it.host, it.address, role_of(it))));
    }
    text += &troubles("", status);
    text.extend(status.last_change.iter().map(|change| writer.change(change)));

    let mut tree = Tree::new(text.trim_end_matches('\n').to_owned()).with_glyphs(NARROW);
    tree.extend(status.listeners.iter().map(|listener| writer.listener(listener)));
    let unused: Vec<_> = status.pools.iter().filter(|pool| !writer.shown.contains(&pool.id)).collect();
    tree.extend(unused.into_iter().map(|pool| writer.pool(pool)));
    tree.to_string()
}

struct Writer<'a> {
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

    fn listener(&mut self, listener: &'a ListenerStatus) -> Tree<String> {
        let mut children: Vec<_> = listener.certificates.iter().map(|it| self.certificate(it)).collect();
        children.extend((1..).zip(&listener.l7policies).map(|(position, it)| self.policy(position, it)));
        let rest = if listener.l7policies.is_empty() { "all requests" } else { "other requests" };
        if let Some(port) = listener.redirect_https_port {
            children.push(Tree::new(format!("{rest}: redirect to HTTPS on port {port}")));
        } else if let Some(pool) = listener.default_pool.as_ref().filter(|_| !listener.l7policies.is_empty()) {
            children.push(Tree::new(format!("{rest}: {}", self.title_of(pool))));
        }
        for id in &listener.pools {
            children.extend(self.pools.get(id).copied().map(|pool| self.pool(pool)));
        }
        let errors = listener.stats.request_errors as usize;
        let line = fields([
            titled(format!("listener {}:{}", listener.protocol, listener.protocol_port), &listener.name),
            coloured(listener.operating_status),
            self.traffic(Kind::Listener.of(&listener.id), listener.stats),
            if errors > 0 { counted(errors, "request error") } else { String::new() },
        ]);
        Tree::new(line).with_leaves(children)
    }

    fn policy(&self, position: usize, policy: &PolicyStatus) -> Tree<String> {
        let location = policy.redirect_url.as_ref().or(policy.redirect_prefix.as_ref());
        let line = fields([
            titled(format!("policy {position}"), &policy.name),
            coloured(policy.operating_status),
            policy.action.to_string(),
            policy.redirect_pool.as_ref().map(|pool| self.title_of(pool)).unwrap_or_default(),
            location.map(|location| Printable(location).to_string()).unwrap_or_default(),
            policy.redirect_http_code.map(|code| code.to_string()).unwrap_or_default(),
        ]);
        Tree::new(line).with_leaves(policy.rules.iter().map(rule))
    }

    fn title_of(&self, pool: &Id) -> String {
        let name = self.pools.get(pool).map(|it| &it.name).filter(|name| !name.as_str().is_empty());
        name.map_or_else(|| format!("pool {pool}"), |name| format!("pool {name}"))
    }

    fn pool(&mut self, pool: &'a PoolStatus) -> Tree<String> {
        let line = fields([
            self.title_of(&pool.id),
            coloured(pool.operating_status),
            format!("{} {}", pool.protocol, pool.lb_algorithm),
        ]);
        if !self.shown.insert(&pool.id) {
            return Tree::new(fields([line, "(see above)".to_owned()]));
        }
        let mut children: Vec<_> = pool.certificates.iter().map(|it| self.certificate(it)).collect();
        children.extend(pool.members.iter().map(|member| self.member(member)));
        Tree::new(line).with_leaves(children)
    }

    fn member(&mut self, member: &MemberStatus) -> Tree<String> {
        let state = if member.operating_status == OperatingStatus::Error { "down" } else { "up" };
        let since = member.since.map(|at| format!("{state} for {}", span(self.now.as_second() - at.as_second())));
        Tree::new(fields([
            titled(SocketAddr::new(member.address, member.protocol_port).to_string(), &member.name),
            coloured(member.operating_status),
            format!("weight {}{}", member.weight, if member.backup { ", backup" } else { "" }),
            self.traffic(Kind::Member.of(&member.id), member.stats),
            since.unwrap_or_default(),
            member.last_check.as_ref().map(|check| format!("last check: {}", Printable(check))).unwrap_or_default(),
        ]))
    }

    fn certificate(&self, certificate: &CertificateStatus) -> Tree<String> {
        let date = certificate.not_after.strftime("%Y-%m-%d");
        let left = certificate.not_after.as_second() - self.now.as_second();
        let expiry = match left {
            ..0 => style(format!("expired {date}, {} ago", span(-left))).red(),
            0..EXPIRY_WARNING => style(format!("expires {date}, in {}", span(left))).yellow(),
            _ => style(format!("expires {date}, in {}", span(left))),
        };
        Tree::new(fields([format!("certificate {}", certificate.subject), expiry.to_string()]))
    }

    fn traffic(&mut self, object: ObjectRef, counters: Counters) -> String {
        let Traffic { active, connections, bytes_in, bytes_out } = self.meter.read(object, counters);
        format!("connections {connections} ({active} open), in {bytes_in}, out {bytes_out}")
    }
}

fn rule(rule: &RuleStatus) -> String {
    let key = rule.key.as_ref().map(|key| format!(" {}", Printable(key))).unwrap_or_default();
    let not = if rule.invert { "not " } else { "" };
    fields([
        format!("if {}{key} {not}{} \"{}\"", rule.kind, rule.compare_type, Printable(&rule.value)),
        if rule.operating_status == OperatingStatus::Online { String::new() } else { coloured(rule.operating_status) },
    ])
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
