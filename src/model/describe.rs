//! The difference between two models in words, for the log, `status` and `plan`.

use std::collections::BTreeMap;

use super::*;

pub fn describe_change(old: Option<&Model>, Model { load_balancer: new, instance }: &Model) -> Vec<String> {
    let Some(Model { load_balancer: old, instance: old_instance }) = old else {
        return new.vip_addresses().take(1).map(|vip| format!("create the load balancer at {vip}")).collect();
    };
    let mut words = Vec::new();
    switched(&mut words, "the load balancer", old.admin_state_up, new.admin_state_up);
    let networks = old.vips != new.vips || !old_instance.ports().eq(instance.ports());
    let peer = |it: &Peer| format!("the peer {} at {}", it.host, it.address);
    let only_in = |one: &Instance, other: &Instance| -> Vec<_> {
        one.peers.iter().map(peer).filter(|it| !other.peers.iter().any(|same| peer(same) == *it)).collect()
    };
    words.extend(only_in(instance, old_instance).iter().map(|peer| format!("add {peer}")));
    words.extend(only_in(old_instance, instance).iter().map(|peer| format!("remove {peer}")));
    for (differs, what) in [
        (old.name != new.name, "rename the load balancer"),
        (networks, "change the networks"),
        (old.tuning != new.tuning, "change the tuning"),
    ] {
        words.extend(differs.then(|| what.to_owned()));
    }
    switched(&mut words, "the access log", old.access_log, new.access_log);
    let title = |it: &Listener| format!("listener {}:{}", it.protocol, it.port);
    compare(&mut words, (&old.listeners, &new.listeners), |it| &it.id, title, listener);
    let title =
        |it: &Pool| if it.name.as_str().is_empty() { format!("pool {}", it.id) } else { format!("pool {}", it.name) };
    compare(&mut words, (&old.pools, &new.pools), |it| &it.id, title, pool);
    words
}

fn switched(words: &mut Vec<String>, what: &str, old: bool, new: bool) {
    if old != new {
        words.push(format!("{} {what}", if new { "enable" } else { "disable" }));
    }
}

/// `describe` is called for each one that has changed.
fn compare<T: PartialEq>(
    words: &mut Vec<String>,
    (old, new): (&[T], &[T]),
    id: fn(&T) -> &Id,
    title: fn(&T) -> String,
    describe: fn(&mut Vec<String>, &str, &T, &T),
) {
    let mut before: BTreeMap<&Id, &T> = old.iter().map(|item| (id(item), item)).collect();
    for item in new {
        match before.remove(id(item)) {
            None => words.push(format!("add {}", title(item))),
            Some(old) if old != item => describe(words, &title(item), old, item),
            Some(_) => {}
        }
    }
    words.extend(before.values().map(|item| format!("remove {}", title(item))));
}

fn listener(words: &mut Vec<String>, title: &str, old: &Listener, new: &Listener) {
    switched(words, title, old.admin_state_up, new.admin_state_up);
    words.extend((old.tls != new.tls).then(|| format!("change the TLS settings of {title}")));
    words.extend((old.policies != new.policies).then(|| format!("change the policies of {title}")));
    let rest = |it: &Listener| Listener { admin_state_up: true, tls: None, policies: Vec::new(), ..it.clone() };
    words.extend((rest(old) != rest(new)).then(|| format!("change {title}")));
}

fn pool(words: &mut Vec<String>, title: &str, old: &Pool, new: &Pool) {
    switched(words, title, old.admin_state_up, new.admin_state_up);
    words.extend((old.monitor != new.monitor).then(|| format!("change the monitor of {title}")));
    let rest = |it: &Pool| Pool { admin_state_up: true, monitor: None, members: Vec::new(), ..it.clone() };
    words.extend((rest(old) != rest(new)).then(|| format!("change {title}")));
    compare(words, (&old.members, &new.members), |it| &it.id, |it| format!("member {}", it.endpoint()), member);
}

fn member(words: &mut Vec<String>, title: &str, old: &Member, new: &Member) {
    switched(words, title, old.admin_state_up, new.admin_state_up);
    words.extend((old.weight != new.weight).then(|| format!("set the weight of {title} to {}", new.weight)));
    let rest = |it: &Member| Member { admin_state_up: true, weight: 1, ..it.clone() };
    words.extend((rest(old) != rest(new)).then(|| format!("change {title}")));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example;

    #[test]
    fn a_change_is_told_object_by_object() {
        let (old, mut new) = (example::model(example::web()), example::web());
        assert!(describe_change(Some(&old), &example::model(new.clone())).is_empty());
        new.listeners[0].admin_state_up = false;
        new.pools[0].members = vec![Member { weight: 5, ..example::member(1) }, example::member(3)];
        let expected = [
            "disable listener HTTP:80",
            "set the weight of member 192.0.2.21:8000 to 5",
            "add member 192.0.2.23:8000",
            "remove member 192.0.2.22:8000",
        ];
        assert_eq!(describe_change(Some(&old), &example::model(new.clone())), expected);
    }
}
