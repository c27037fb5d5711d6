//! What the passing of time means for a load balancer's certificates.

use std::collections::BTreeSet;

use super::authority::TrustFile;
use super::*;

const DEFAULT: &str = "default_tls_container_ref";
const SNI: &str = "sni_container_refs";
const CLIENT: &str = "tls_container_ref";
/// Of each listener or pool. A bundle of public roots can have dozens.
const MOST_TROUBLES: usize = 3;

/// Each certificate of `new` that would take the place of one in `served` that is in better order, or that
/// would leave a listener with no handshake to offer.
pub fn setbacks(new: &LoadBalancer, served: Option<&LoadBalancer>, now: i64) -> Vec<Fault> {
    let mut found = dead_ends(new, served);
    let Some(served) = served else { return found };
    let validity = |identity: &Identity| identity.credential().validity(now);
    let is_worse = |new: &Identity, old: &Identity| new != old && validity(new) > validity(old);
    let mut refuse = |object, field, identity: &Identity| {
        let why = identity.credential().lapse(now).unwrap_or_default();
        found.push(Fault { object, field, reason: format!("{why}, so it does not replace the one in service") });
    };
    for (id, new) in terminations(new) {
        let Some((_, old)) = terminations(served).find(|(other, old)| *other == id && *old != new) else { continue };
        if is_worse(&new.default, &old.default) {
            refuse(Kind::Listener.of(id), DEFAULT, &new.default);
            continue;
        }
        // A certificate that stays is chosen before any that is in worse order, so only those that go are at risk.
        let (coming, going) = (only_in(new, old), only_in(old, new));
        let takes_a_name = |new: &Identity, old: &Identity| {
            let (own, other) = (new.credential(), old.credential());
            let mut shared = own.names.iter().chain(&other.names).filter(|name| own.covers(name) && other.covers(name));
            shared.any(|name| coming.iter().all(|it| !it.credential().covers(name) || is_worse(it, old)))
        };
        if let Some(bad) =
            coming.iter().find(|new| going.iter().any(|old| is_worse(new, old) && takes_a_name(new, old)))
        {
            refuse(Kind::Listener.of(id), SNI, bad);
        }
    }
    for pool in &new.pools {
        if let (Some(new), Some(old)) = (client_of(pool), served.pool(&pool.id).and_then(client_of))
            && is_worse(new, old)
        {
            refuse(Kind::Pool.of(&pool.id), CLIENT, new);
        }
    }
    found
}

/// One that is recorded already passes, or the other listeners of its load balancer would stay down after a reboot.
fn dead_ends(new: &LoadBalancer, served: Option<&LoadBalancer>) -> Vec<Fault> {
    let is_new = |own: &(&Id, &Termination)| served.into_iter().flat_map(terminations).all(|old| old != *own);
    let unusable = terminations(new).filter(|(_, tls)| tls.identities().all(|it| tls.mismatch(it).is_some()));
    let fault = |(id, tls): (&Id, &Termination)| {
        Some(Fault { object: Kind::Listener.of(id), field: DEFAULT, reason: tls.mismatch(&tls.default)? })
    };
    unusable.filter(is_new).filter_map(fault).collect()
}

/// What is served as it was given, although the other side of a handshake may fail by it.
pub fn tls_warnings(lb: &LoadBalancer, now: i64) -> Vec<String> {
    let lapsed = identities(lb).filter_map(|(object, field, identity)| {
        Some(format!("{object}: {field}: {}", identity.credential().lapse(now)?))
    });
    let mut warnings: Vec<String> = lapsed.collect();
    for (id, tls) in terminations(lb) {
        let mismatches = with_fields(tls).filter_map(|(field, identity)| Some((field, tls.mismatch(identity)?)));
        let object = Kind::Listener.of(id);
        warnings.extend(mismatches.take(MOST_TROUBLES).map(|(field, why)| format!("{object}: {field}: {why}")));
    }
    for (object, [authorities, revocations], trust, verified) in trusts(lb) {
        if let Some(loophole) = trust.loophole() {
            warnings.push(format!("{object}: {revocations}: {loophole}, so a revoked certificate could pass"));
        }
        let troubles = trust.troubles(verified, now);
        warnings.extend(troubles.iter().take(MOST_TROUBLES).map(|(file, why)| {
            let field = if *file == TrustFile::Authorities { authorities } else { revocations };
            format!("{object}: {field}: {why}, which can lock out its {verified}")
        }));
        if troubles.len() > MOST_TROUBLES {
            warnings.push(format!("{object}: {authorities}: and so for {} more", troubles.len() - MOST_TROUBLES));
        }
    }
    warnings
}

/// The instants after `now` at which a certificate becomes valid or ceases to be, where that changes what is served.
pub fn turning_points(lb: &LoadBalancer, now: i64) -> BTreeSet<i64> {
    let periods = identities(lb).flat_map(|(.., identity)| identity.credential().periods());
    let periods = periods.chain(trusts(lb).flat_map(|(_, _, trust, _)| trust.periods()));
    periods.flat_map(|period| [period.from, period.until.saturating_add(1)]).filter(|at| *at > now).collect()
}

fn terminations(lb: &LoadBalancer) -> impl Iterator<Item = (&Id, &Termination)> {
    lb.listeners.iter().filter_map(|listener| Some((&listener.id, listener.tls.as_deref()?)))
}

fn client_of(pool: &Pool) -> Option<&Identity> {
    pool.tls.as_ref()?.client.as_ref()
}

fn only_in<'a>(one: &'a Termination, other: &Termination) -> Vec<&'a Identity> {
    let others: BTreeSet<_> = other.identities().map(|it| (&it.chain_pem, &it.key_pem.0)).collect();
    one.identities().filter(|own| !others.contains(&(&own.chain_pem, &own.key_pem.0))).collect()
}

fn with_fields(tls: &Termination) -> impl Iterator<Item = (&'static str, &Identity)> {
    std::iter::once(DEFAULT).chain(std::iter::repeat(SNI)).zip(tls.identities())
}

fn identities(lb: &LoadBalancer) -> impl Iterator<Item = (ObjectRef, &'static str, &Identity)> {
    let of_listeners = terminations(lb)
        .flat_map(|(id, tls)| with_fields(tls).map(|(field, identity)| (Kind::Listener.of(id), field, identity)));
    of_listeners.chain(lb.pools.iter().filter_map(|pool| Some((Kind::Pool.of(&pool.id), CLIENT, client_of(pool)?))))
}

/// Each with the names of its two fields.
fn trusts(lb: &LoadBalancer) -> impl Iterator<Item = (ObjectRef, [&'static str; 2], &Trust, Verified)> {
    let of_listeners = terminations(lb).filter_map(|(id, tls)| {
        let fields = ["client_ca_tls_container_ref", "client_crl_container_ref"];
        Some((Kind::Listener.of(id), fields, &tls.client_authentication.as_ref()?.trust, Verified::Clients))
    });
    let of_pools = lb.pools.iter().filter_map(|pool| {
        let fields = ["ca_tls_container_ref", "crl_container_ref"];
        Some((Kind::Pool.of(&pool.id), fields, pool.tls.as_ref()?.trust.as_ref()?, Verified::Members))
    });
    of_listeners.chain(of_pools)
}
