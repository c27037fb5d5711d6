//! The difference between two models in words, for the log, `status` and `plan`.

use std::collections::BTreeMap;

use super::*;

pub fn describe_change(old: Option<&Model>, Model { load_balancer: new, instance }: &Model) -> Vec<String> {
    let Some(Model { load_balancer: old, instance: old_instance }) = old else {
        return new.vip_addresses().take(1).map(|vip| format!("create the load balancer at {vip}")).collect();
    };
    let mut words = Vec::new();
    switched(&mut words, "the load balancer", old.admin_state_up, new.admin_state_up);
    let networks = old.vips != new.vips || old_instance != instance;
    for (differs, what) in [
        (old.name != new.name, "rename the load balancer"),
        (networks, "change the networks"),
        (old.tuning != new.tuning, "change the tuning"),
    ] {
        words.extend(differs.then(|| what.to_owned()));
    }
    switched(&mut words, "the access log", old.access_log, new.access_log);
    compare(&mut words, &old.listeners, &new.listeners);
    compare(&mut words, &old.pools, &new.pools);
    words
}

fn switched(words: &mut Vec<String>, what: &str, old: bool, new: bool) {
    if old != new {
        words.push(format!("{} {what}", if new { "enable" } else { "disable" }));
    }
}

trait Described: PartialEq {
    fn id(&self) -> &Id;
    fn title(&self) -> String;
    fn describe(&self, old: &Self, words: &mut Vec<String>);
}

fn compare<T: Described>(words: &mut Vec<String>, old: &[T], new: &[T]) {
    let mut before: BTreeMap<&Id, &T> = old.iter().map(|item| (item.id(), item)).collect();
    for item in new {
        match before.remove(item.id()) {
            None => words.push(format!("add {}", item.title())),
            Some(old) if old != item => item.describe(old, words),
            Some(_) => {}
        }
    }
    words.extend(before.values().map(|item| format!("remove {}", item.title())));
}

impl Described for Listener {
    fn id(&self) -> &Id {
        &self.id
    }

    fn title(&self) -> String {
        format!("listener {}:{}", self.protocol, self.port)
    }

    fn describe(&self, old: &Self, words: &mut Vec<String>) {
        let title = self.title();
        switched(words, &title, old.admin_state_up, self.admin_state_up);
        words.extend((old.tls != self.tls).then(|| format!("change the TLS settings of {title}")));
        words.extend((old.policies != self.policies).then(|| format!("change the policies of {title}")));
        let rest = |listener: &Self| Self { admin_state_up: true, tls: None, policies: Vec::new(), ..listener.clone() };
        words.extend((rest(old) != rest(self)).then(|| format!("change {title}")));
    }
}

impl Described for Pool {
    fn id(&self) -> &Id {
        &self.id
    }

    fn title(&self) -> String {
        if self.name.as_str().is_empty() { format!("pool {}", self.id) } else { format!("pool {}", self.name) }
    }

    fn describe(&self, old: &Self, words: &mut Vec<String>) {
        let title = self.title();
        switched(words, &title, old.admin_state_up, self.admin_state_up);
        words.extend((old.monitor != self.monitor).then(|| format!("change the monitor of {title}")));
        let rest = |pool: &Self| Self { admin_state_up: true, monitor: None, members: Vec::new(), ..pool.clone() };
        words.extend((rest(old) != rest(self)).then(|| format!("change {title}")));
        compare(words, &old.members, &self.members);
    }
}

impl Described for Member {
    fn id(&self) -> &Id {
        &self.id
    }

    fn title(&self) -> String {
        format!("member {}", self.endpoint())
    }

    fn describe(&self, old: &Self, words: &mut Vec<String>) {
        let title = self.title();
        switched(words, &title, old.admin_state_up, self.admin_state_up);
        words.extend((old.weight != self.weight).then(|| format!("set the weight of {title} to {}", self.weight)));
        let rest = |member: &Self| Self { admin_state_up: true, weight: 1, ..member.clone() };
        words.extend((rest(old) != rest(self)).then(|| format!("change {title}")));
    }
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
