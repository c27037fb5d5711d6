//! What a file that was cut short looks like when it is still valid. The lists that it must have show the rest.

use super::format;
use crate::model::ListenerProtocol;
use crate::source::spec::document::{Node, Value, position, spells};
use crate::source::spec::{Problem, Route};

/// A last listener that stops before it says where its traffic goes. Elsewhere in a file, or within braces, a listener
/// is known to be whole.
pub fn unfinished_listener(document: &Node, file: &format::LoadBalancer) -> Option<Problem> {
    let is_named = |key: &Node, name| matches!(&key.value, Value::Scalar(text) if spells(text, name));
    let Value::Mapping(top) = &document.value else { return None };
    let (_, listeners) = top.last().filter(|(key, _)| is_named(key, "listeners"))?;
    let Value::List(listeners) = &listeners.value else { return None };
    let last = listeners.last()?;
    let Value::Mapping(fields) = &last.value else { return None };

    let has_no_braces = position(last.referenced) == position(fields.first()?.0.referenced);
    let leads_nowhere = !fields.iter().any(|(key, _)| is_named(key, "default_pool") || is_named(key, "l7policies"));
    let listener = file.listeners.last()?;
    let answers_itself = listener.protocol == ListenerProtocol::Prometheus || listener.redirect_to_https;
    (has_no_braces && leads_nowhere && !answers_itself).then(|| {
        let cause = "the file ends before this listener has a pool or a policy, as if it were cut short";
        let at = Route::default().field("listeners").item(listeners.len() - 1);
        Problem::new(cause, "add the rest, or write default_pool: null for none").in_field(&at)
    })
}
