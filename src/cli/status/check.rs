//! A verdict for monitoring, with the words and exit codes of Nagios plugins.

use crate::admin::status::{LoadBalancerStatus, ProvisioningStatus};
use crate::cli::{counted, named};
use crate::model::{OperatingStatus, Role};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display(rename_all = "UPPERCASE")]
pub enum Verdict {
    Ok = 0,
    Warning = 1,
    Critical = 2,
    Unknown = 3,
}

/// The worst of any load balancer, and a line that says whose it is.
pub fn judge(statuses: &[LoadBalancerStatus]) -> (Verdict, String) {
    let worst = statuses.iter().map(verdict).max().unwrap_or(Verdict::Ok);
    let at_fault = named(statuses.iter().filter(|it| worst != Verdict::Ok && verdict(it) == worst));
    (worst, format!("{worst}: {}\n", at_fault.unwrap_or_else(|| counted(statuses.len(), "load balancer"))))
}

fn verdict(status: &LoadBalancerStatus) -> Verdict {
    let has_error = status.provisioning_status == ProvisioningStatus::Error;
    let is_as_asked = status.provisioning_status == ProvisioningStatus::Active && status.refusals.is_empty();
    if status.operating_status == OperatingStatus::Error
        || (status.operating_status == OperatingStatus::Offline && has_error && status.role == Role::Fault)
    {
        Verdict::Critical
    } else if status.operating_status == OperatingStatus::Degraded || !is_as_asked || status.warning.is_some() {
        Verdict::Warning
    } else {
        Verdict::Ok
    }
}
