//! Where `redirect_to_https` leads, which depends on the file's other listeners.

use std::collections::BTreeSet;
use std::num::NonZeroU16;

use crate::model::ListenerProtocol::{Http, Https, Tcp, TerminatedHttps};
use crate::source::spec::{Converter, Listener, Route};

const USUAL_PORT: NonZeroU16 = NonZeroU16::new(443).unwrap();

/// The port to which `own`, one of `all`, redirects.
pub fn https_port(converter: &mut Converter, at: &Route, own: &Listener, all: &[Listener]) -> Option<NonZeroU16> {
    if !own.redirect_to_https {
        converter.refuse_given(at, "redirect_to_https", &[("redirect_https_port", own.redirect_https_port.is_some())]);
        return None;
    }
    if own.default_pool.is_none() && own.l7policies.iter().all(|policy| policy.redirect_pool.is_none()) {
        let for_members = [
            ("insert_headers", own.insert_headers.values().any(|on| *on)),
            ("timeout_member_connect", own.timeout_member_connect.is_some()),
            ("timeout_member_data", own.timeout_member_data.is_some()),
        ];
        converter.refuse_given(at, "a policy that leads to a pool", &for_members);
    }
    let may_speak_tls = |it: &&Listener| {
        matches!(it.protocol, Https | TerminatedHttps) || (it.protocol == Tcp && it.protocol_port == USUAL_PORT)
    };
    let ports: BTreeSet<_> = all.iter().filter(may_speak_tls).map(|it| it.protocol_port).collect();
    let port = match own.redirect_https_port {
        Some(port) => port,
        None if ports.is_empty() || ports.contains(&USUAL_PORT) => USUAL_PORT,
        None if ports.len() == 1 => *ports.first()?,
        None => {
            let (cause, remedy) = ("several listeners speak HTTPS, and none on 443", "add redirect_https_port");
            return converter.refuse(&at.field("redirect_to_https"), cause, remedy);
        }
    };
    if all.iter().any(|it| it.protocol == Http && it.protocol_port == port) {
        let cause = format!("it would lead to port {port}, where the listener speaks plain HTTP");
        return converter.refuse(&at.field("redirect_to_https"), cause, "set redirect_https_port to another");
    }
    Some(port)
}
