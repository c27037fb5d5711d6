//! Who gives way at a limit. `tests/fixtures/octavia/limits.json` and `tests/host/limits.rs` try the numbers.

use crate::model::example::{self, id, port_number};
use crate::model::*;

fn member(number: u16) -> Member {
    Member { id: id(&format!("m{number}")), port: port_number(number), ..example::member(1) }
}

/// Listeners `l1` and on, each with a data timeout of its own, that share one pool.
fn sharing(protocol: PoolProtocol, listeners: u16, members: u16) -> LoadBalancer {
    let mut lb = example::web();
    let listener = |number| Listener {
        default_pool: Some(id("web")),
        timeouts: Timeouts { member_data: u32::from(number), ..Timeouts::default() },
        ..Listener::new(id(&format!("l{number}")), ListenerProtocol::Tcp, port_number(number))
    };
    lb.listeners = (1..=listeners).map(listener).collect();
    (lb.pools[0].protocol, lb.pools[0].members) = (protocol, (1..=members).map(member).collect());
    lb
}

/// What a host with that haproxy serves, and what it refuses.
fn settle(lb: &LoadBalancer, served: Option<&LoadBalancer>, haproxy: PerRequest) -> (LoadBalancer, Vec<String>) {
    let draft = Draft { model: example::model(lb.clone()), refusals: Vec::new() };
    let unsupported = |lb: &LoadBalancer| excesses(lb, haproxy).map(|limit| limit.fault(lb)).collect();
    let Effective { model, refusals } =
        effective(draft, served.cloned().map(example::model).as_ref(), unsupported).unwrap();
    (model.load_balancer, refusals.iter().map(|refusal| refusal.object.to_string()).collect())
}

#[test]
fn what_is_served_stays_and_the_newcomer_is_refused_wherever_it_stands() {
    for (protocol, haproxy) in [(PoolProtocol::Tcp, PerRequest::Both), (PoolProtocol::Http, PerRequest::Neither)] {
        let served = sharing(protocol, 100, 300);
        let mut lb = served.clone();
        lb.pools[0].members.insert(0, member(301));
        lb.listeners.insert(0, sharing(protocol, 101, 0).listeners.remove(100));
        let (result, refused) = settle(&lb, Some(&served), haproxy);
        assert!(result == served);
        assert_eq!(refused, ["member m301", "listener l101"]);
    }
}

#[test]
fn an_edit_that_passes_a_limit_is_refused_and_others_apply() {
    let mut served = sharing(PoolProtocol::Http, 101, 300);
    let (name, action) = (Label::default(), Action::RedirectToPool(id("web")));
    served.listeners[0] = Listener {
        protocol: ListenerProtocol::Http,
        default_pool: None,
        timeouts: served.listeners[1].timeouts,
        policies: vec![Policy { id: id("policy"), name, admin_state_up: true, action, rules: Vec::new() }],
        ..served.listeners[0].clone()
    };
    let mut expected = served.clone();
    expected.pools[0].members[0].admin_state_up = false;
    expected.listeners[5].timeouts.client_data = 7;
    let mut lb = expected.clone();
    lb.listeners[0].timeouts.member_data = 999;
    let (result, refused) = settle(&lb, Some(&served), PerRequest::Neither);
    assert!(result == expected);
    assert_eq!(refused, ["listener l1"]);
}

#[test]
fn more_vips_do_not_cost_a_listener_its_place() {
    let served = sharing(PoolProtocol::Http, 1001, 1);
    let mut lb = served.clone();
    lb.vips.extend((1..10).map(|number| example::address(&format!("192.0.2.{number}/24"))));
    let (result, refused) = settle(&lb, Some(&served), PerRequest::Both);
    assert!(result == served);
    assert_eq!(refused, ["loadbalancer lb"]);
}

#[test]
fn more_objects_than_the_limit_go_on_serving_if_they_did_but_gain_none() {
    let served = sharing(PoolProtocol::Http, 2001, 1);
    let mut expected = served.clone();
    expected.listeners[2000].timeouts.member_data = 7;
    let mut lb = expected.clone();
    lb.listeners.push(sharing(PoolProtocol::Http, 2002, 0).listeners.remove(2001));
    let (result, refused) = settle(&lb, Some(&served), PerRequest::Both);
    assert!(result == expected);
    assert_eq!(refused, ["listener l2002"]);
}

#[test]
fn a_host_serves_as_many_listeners_as_its_haproxy_can() {
    let lb = sharing(PoolProtocol::Http, 1000, 5000);
    for (haproxy, listeners) in [(PerRequest::Data, 1000), (PerRequest::Neither, 6)] {
        let (result, refused) = settle(&lb, None, haproxy);
        assert_eq!(
            (result.listeners.len(), result.members().count(), refused.len()),
            (listeners, 5000, 1000 - listeners)
        );
    }
}
