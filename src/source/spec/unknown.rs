//! What to do about a field that files do not have.

use super::document::spells;

/// Fields of Octavia's API. The first entry counts whose second part is among the object's own fields, or is empty.
const OF_THE_API: &[(&[&str], &str, &str)] = &[
    (
        &["project_id", "tenant_id", "provider", "availability_zone"],
        "",
        "remove it; it has a meaning only in OpenStack",
    ),
    (&["vip_qos_policy_id", "vip_vnic_type"], "", "remove it; it has a meaning only in OpenStack"),
    (&["provisioning_status", "operating_status", "created_at", "updated_at"], "", "remove it; it is no setting"),
    (&["id"], "vip_address", "remove it; the file's name is the id"),
    (&["id"], "", "remove it; the agent makes the ids"),
    (&["flavor_id"], "tuning", "remove it; tuning sets the size"),
    (&["vip_sg_ids"], "vip_address", "remove it; a listener's allowed_cidrs admits clients"),
    (
        &["vip_subnet_id", "vip_network_id", "vip_port_id"],
        "vip_network",
        "remove it; vip_network describes the network",
    ),
    (&["subnet_id", "port_id"], "cidr", "remove it; cidr gives the subnet"),
    (
        &["subnet_id"],
        "address",
        "remove it; list the member's network under member_networks, unless vip_network reaches it",
    ),
    (&["default_pool_id"], "default_pool", "write default_pool with the pool's name"),
    (&["redirect_pool_id"], "redirect_pool", "write redirect_pool with the pool's name"),
    (&["healthmonitor_id"], "healthmonitor", "write the monitor itself under healthmonitor"),
    (&["listener_id", "listeners"], "lb_algorithm", "remove it; a listener names its pool in default_pool"),
    (&["loadbalancer_id", "loadbalancers"], "", "remove it; the file is the load balancer"),
    (&["listener_id"], "action", "remove it; a policy belongs to the listener that it is written in"),
    (&["pool_id", "pools"], "max_retries", "remove it; a monitor belongs to the pool that it is written in"),
    (&["pool_id"], "backup", "remove it; a member belongs to the pool that it is written in"),
];

/// `known` are the fields of the object that has `written`. One of the `missing` that it misspells is taken from them,
/// because that is the same mistake.
pub fn remedy(written: &str, known: &[&str], missing: &mut Vec<&str>) -> String {
    let applies = |(fields, beside, _): &&(&[&str], &str, &str)| {
        fields.iter().any(|field| spells(written, field)) && (beside.is_empty() || known.contains(beside))
    };
    if let Some((.., remedy)) = OF_THE_API.iter().find(applies) {
        return (*remedy).to_owned();
    }
    let score = |name: &str| (similarity(written, name), missing.contains(&name));
    let close = known.iter().rev().map(|name| (score(name), *name)).filter(|((similarity, _), _)| *similarity >= 0.8);
    match close.max_by(|(a, _), (b, _)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))) {
        Some((_, name)) => {
            missing.retain(|other| *other != name);
            format!("did you mean {name}?")
        }
        None => "remove it, or check its indentation; `lbaas-agent schema` lists the fields".to_owned(),
    }
}

fn similarity(written: &str, known: &str) -> f64 {
    let written = written.to_lowercase();
    // `port` is a better hint of `protocol_port` than their first letters suggest.
    let as_last_word = if known.ends_with(&format!("_{written}")) { 0.9 } else { 0.0 };
    strsim::jaro_winkler(&written, known).max(as_last_word)
}
