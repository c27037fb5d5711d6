//! Gives TERMINATED_HTTPS listeners their certificates.

use std::collections::BTreeSet;

use super::wire::{self, Provisioning};
use crate::certs::{FetchError, Store};
use crate::model::*;

/// Refuses each listener whose certificates cannot be had. Returns the cause if asking again may help.
///
/// With `awaited` not empty, a change waits, and listeners that it leaves alone are not looked up again.
pub async fn attach(
    draft: &mut Draft,
    source: &wire::LoadBalancer,
    store: &Store,
    last_good: Option<&LoadBalancer>,
    awaited: &BTreeSet<ObjectRef>,
) -> Option<String> {
    let (mut outage, mut room) = (None, Limit::Certificates.most());
    let terminating = |listener: &&mut Listener| listener.protocol == ListenerProtocol::TerminatedHttps;
    for listener in draft.model.load_balancer.listeners.iter_mut().filter(terminating) {
        let Some(source) = source.listeners.iter().find(|source| source.id == listener.id) else { continue };
        let object = Kind::Listener.of(&listener.id);
        let is_unchanged = source.provisioning_status == Provisioning::Active && !awaited.contains(&object);
        let served = last_good.iter().flat_map(|lb| &lb.listeners).find(|served| served.id == listener.id);
        listener.tls = served.and_then(|served| served.tls.clone()).filter(|_| is_unchanged);
        if listener.tls.is_some() && !awaited.is_empty() {
            continue;
        }
        // Fetching is slow, so a listener that could not be served is refused first. One that serves keeps its own.
        let Some(left) = room.checked_sub(1 + source.sni_containers.len()) else {
            draft.refusals.extend(listener.tls.is_none().then(|| Refusal::new(object, Limit::Certificates)));
            continue;
        };
        room = left;
        match termination(source, store).await {
            Ok(termination) => listener.tls = termination.map(Box::new),
            Err((reason, FetchError::Unreachable(_))) if listener.tls.is_some() => {
                tracing::warn!("{object} keeps the certificates that it has: {reason}");
            }
            Err((reason, cause)) => {
                draft.refusals.push(Refusal::new(object, &reason));
                outage = outage.or(matches!(cause, FetchError::Unreachable(_)).then_some(reason));
            }
        }
    }
    outage
}

async fn termination(listener: &wire::Listener, store: &Store) -> Result<Option<Termination>, (String, FetchError)> {
    let Some(default) = &listener.default_tls_container_id else { return Ok(None) };
    let mut containers: Vec<_> = listener.sni_containers.iter().collect();
    containers.sort_by_key(|container| (container.position, &container.tls_container_id));
    let default = fetch(store, default).await?;
    let mut sni = Vec::new();
    for container in containers {
        sni.push(fetch(store, &container.tls_container_id).await?);
    }
    Ok(Some(Termination { default, sni, options: TlsOptions::default(), client_authentication: None, hsts: None }))
}

async fn fetch(store: &Store, reference: &str) -> Result<Identity, (String, FetchError)> {
    store.fetch(reference).await.map_err(|cause| (format!("certificate {}: {cause:#}", Printable(reference)), cause))
}
