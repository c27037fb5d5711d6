//! What `status --json` prints. Scripts depend on it: add keys, but rename or remove none.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::engine::{PeerView, View};
use crate::model::{
    self, Counters, HostName, Id, Kind, Label, Line, Method, OperatingStatus, Role, Statuses, keywords,
};
use crate::source::spec::Action;

keywords!(ProvisioningStatus { Active = "ACTIVE", PendingCreate = "PENDING_CREATE", Error = "ERROR" });

#[derive(Serialize, Deserialize)]
pub struct LoadBalancerStatus {
    pub id: Id,
    pub name: Label,
    pub vip_address: Option<IpAddr>,
    pub additional_vips: Vec<IpAddr>,
    pub provisioning_status: ProvisioningStatus,
    pub operating_status: OperatingStatus,
    pub role: Role,
    /// How often this instance has taken the VIPs from a peer.
    pub takeovers: u64,
    pub peers: Vec<PeerStatus>,
    pub error: Option<String>,
    /// Something to know although it serves.
    pub warning: Option<String>,
    /// In the standalone mode, the digest of the file that the rest of this status answers for.
    pub file_sha256: Option<String>,
    /// Objects that are not served as their owner wrote them.
    pub refusals: Vec<RefusalStatus>,
    pub last_change: Option<ChangeStatus>,
    pub stats: Counters,
    pub listeners: Vec<ListenerStatus>,
    pub pools: Vec<PoolStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct PeerStatus {
    pub host: HostName,
    pub address: IpAddr,
    /// These two are null unless its agent has lately reported.
    pub role: Option<Role>,
    pub has_same_version: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub struct RefusalStatus {
    pub kind: Kind,
    pub id: Id,
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
pub struct ChangeStatus {
    pub at: Timestamp,
    pub summary: String,
    pub method: Method,
    pub reason: Option<String>,
    pub milliseconds: f64,
}

#[derive(Serialize, Deserialize)]
pub struct ListenerStatus {
    pub id: Id,
    pub name: Label,
    pub protocol: model::ListenerProtocol,
    pub protocol_port: u16,
    pub operating_status: OperatingStatus,
    /// The ids of its default pool and of those that its policies name.
    pub pools: Vec<Id>,
    /// In the order in which they are tried.
    #[serde(default)]
    pub l7policies: Vec<PolicyStatus>,
    /// What no policy matches goes to this pool, or is redirected to HTTPS on this port.
    pub default_pool: Option<Id>,
    pub redirect_https_port: Option<u16>,
    pub certificates: Vec<CertificateStatus>,
    pub stats: Counters,
}

#[derive(Serialize, Deserialize)]
pub struct PolicyStatus {
    pub id: Id,
    pub name: Label,
    pub operating_status: OperatingStatus,
    pub action: Action,
    pub redirect_pool: Option<Id>,
    pub redirect_url: Option<Line>,
    pub redirect_prefix: Option<Line>,
    pub redirect_http_code: Option<u16>,
    pub rules: Vec<RuleStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct RuleStatus {
    pub id: Id,
    pub operating_status: OperatingStatus,
    #[serde(rename = "type")]
    pub kind: model::RuleType,
    pub compare_type: model::Comparison,
    pub key: Option<model::Token>,
    pub value: Line,
    pub invert: bool,
}

#[derive(Serialize, Deserialize)]
pub struct CertificateStatus {
    pub subject: Label,
    pub not_after: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub struct PoolStatus {
    pub id: Id,
    pub name: Label,
    pub protocol: model::PoolProtocol,
    pub lb_algorithm: model::Algorithm,
    pub operating_status: OperatingStatus,
    pub certificates: Vec<CertificateStatus>,
    pub members: Vec<MemberStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct MemberStatus {
    pub id: Id,
    pub name: Label,
    pub address: IpAddr,
    pub protocol_port: u16,
    pub weight: u16,
    pub backup: bool,
    pub operating_status: OperatingStatus,
    pub last_check: Option<String>,
    /// When its checks last took it out or let it back in, if they ever have.
    pub since: Option<Timestamp>,
    /// Since haproxy last started or reloaded. Active connections include those of replaced processes.
    pub stats: Counters,
}

impl LoadBalancerStatus {
    pub fn of(view: &View, is_draining: bool) -> Self {
        let peer = |PeerView { peer, role, has_same_version, .. }: &PeerView| PeerStatus {
            host: peer.host.clone(),
            address: peer.address,
            role: *role,
            has_same_version: *has_same_version,
        };
        let draining = view.pair.as_ref().filter(|_| is_draining).map(|_| "this host is draining".to_owned());
        let model = view.load_balancer();
        let describer = Describer { view, statuses: if view.is_built() { view.statuses() } else { Statuses::new() } };
        let mut vips = model.into_iter().flat_map(model::LoadBalancer::vip_addresses);
        let refusal =
            |model::Refusal { object, reason, .. }| RefusalStatus { kind: object.kind, id: object.id, reason };
        Self {
            id: view.id.clone(),
            name: model.map(|model| model.name.clone()).unwrap_or_default(),
            vip_address: vips.next(),
            additional_vips: vips.collect(),
            provisioning_status: match view.error() {
                Some(_) => ProvisioningStatus::Error,
                None if view.is_built() && model.is_some() => ProvisioningStatus::Active,
                None => ProvisioningStatus::PendingCreate,
            },
            operating_status: describer.status(Kind::LoadBalancer, &view.id),
            role: view.role(),
            takeovers: view.takeovers,
            peers: view.pair.iter().flat_map(|pair| &pair.peers).map(peer).collect(),
            error: view.error().map(str::to_owned),
            warning: view
                .remarks
                .warning
                .iter()
                .chain(&view.host_warnings)
                .cloned()
                .chain(draining)
                .chain(model.into_iter().flat_map(|lb| model::tls_warnings(lb, model::x509::now())))
                .reduce(|all, one| all + "; " + &one),
            file_sha256: view.remarks.revision.clone(),
            refusals: view.refusals.iter().cloned().map(refusal).collect(),
            last_change: view.last_change.clone().map(|change| ChangeStatus {
                at: timestamp(change.at),
                summary: change.summary,
                method: change.method,
                reason: change.reason,
                milliseconds: change.milliseconds,
            }),
            stats: view.total,
            listeners: model.iter().flat_map(|model| &model.listeners).map(|it| describer.listener(it)).collect(),
            pools: model.iter().flat_map(|model| &model.pools).map(|it| describer.pool(it)).collect(),
        }
    }
}

struct Describer<'a> {
    view: &'a View,
    statuses: Statuses,
}

impl Describer<'_> {
    fn status(&self, kind: Kind, id: &Id) -> OperatingStatus {
        self.statuses.get(&kind.of(id)).copied().unwrap_or(OperatingStatus::Offline)
    }

    fn listener(&self, listener: &model::Listener) -> ListenerStatus {
        let mut seen = std::collections::BTreeSet::new();
        let identities = listener.tls.iter().flat_map(|tls| tls.identities());
        ListenerStatus {
            id: listener.id.clone(),
            name: listener.name.clone(),
            protocol: listener.protocol,
            protocol_port: listener.port.get(),
            operating_status: self.status(Kind::Listener, &listener.id),
            pools: listener.pool_ids().filter(|pool| seen.insert(*pool)).cloned().collect(),
            l7policies: listener.policies.iter().map(|policy| self.policy(policy)).collect(),
            default_pool: listener.default_pool.clone(),
            redirect_https_port: listener.https_redirect.map(u16::from),
            certificates: identities.map(certificate).collect(),
            stats: self.view.listeners.get(&listener.id).copied().unwrap_or_default(),
        }
    }

    fn policy(&self, policy: &model::Policy) -> PolicyStatus {
        let (action, url, prefix, code) = match &policy.action {
            model::Action::Reject => (Action::Reject, None, None, None),
            model::Action::RedirectToPool(_) => (Action::RedirectToPool, None, None, None),
            model::Action::RedirectToUrl { url, code } => (Action::RedirectToUrl, Some(url), None, Some(*code)),
            model::Action::RedirectPrefix { prefix, code } => (Action::RedirectPrefix, None, Some(prefix), Some(*code)),
        };
        let rule = |rule: &model::Rule| RuleStatus {
            id: rule.id.clone(),
            operating_status: self.status(Kind::Rule, &rule.id),
            kind: rule.kind,
            compare_type: rule.comparison,
            key: rule.key.clone(),
            value: rule.value.clone(),
            invert: rule.invert,
        };
        PolicyStatus {
            id: policy.id.clone(),
            name: policy.name.clone(),
            operating_status: self.status(Kind::Policy, &policy.id),
            action,
            redirect_pool: policy.action.pool().cloned(),
            redirect_url: url.cloned(),
            redirect_prefix: prefix.cloned(),
            redirect_http_code: code,
            rules: policy.rules.iter().map(rule).collect(),
        }
    }

    fn pool(&self, pool: &model::Pool) -> PoolStatus {
        PoolStatus {
            id: pool.id.clone(),
            name: pool.name.clone(),
            protocol: pool.protocol,
            lb_algorithm: pool.algorithm,
            operating_status: self.status(Kind::Pool, &pool.id),
            certificates: pool.tls.iter().flat_map(|tls| &tls.client).map(certificate).collect(),
            members: pool.members.iter().map(|member| self.member(member)).collect(),
        }
    }

    fn member(&self, member: &model::Member) -> MemberStatus {
        let health = self.view.members.get(&member.id);
        MemberStatus {
            id: member.id.clone(),
            name: member.name.clone(),
            address: member.address,
            protocol_port: member.port.get(),
            weight: member.weight,
            backup: member.backup,
            operating_status: self.status(Kind::Member, &member.id),
            last_check: health.and_then(|health| health.last_check.clone()),
            since: self.view.health_changes.get(&member.id).map(|change| timestamp(change.at)),
            stats: health.map(|health| health.traffic).unwrap_or_default(),
        }
    }
}

fn certificate(identity: &model::Identity) -> CertificateStatus {
    CertificateStatus { subject: identity.subject.clone(), not_after: timestamp(identity.not_after) }
}

/// Certificates that never expire name the last second of the year 9999, a day beyond what `Timestamp` holds.
fn timestamp(seconds: i64) -> Timestamp {
    Timestamp::from_second(seconds.clamp(0, Timestamp::MAX.as_second())).unwrap_or_default()
}
