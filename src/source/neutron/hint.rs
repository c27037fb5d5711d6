//! A head start: a new listener or member is served from its cast before the model is fetched.
//!
//! A cast can be a duplicate or stale, so a hint only ever adds one object to what is served, and is never reported.

use crate::model::{self, Id, Listener, LoadBalancer, Member};

#[derive(Clone, Debug)]
pub enum Hint {
    Listener(Box<Listener>),
    Member { pool: Id, member: Box<Member> },
}

impl Hint {
    pub fn id(&self) -> &Id {
        match self {
            Self::Listener(listener) => &listener.id,
            Self::Member { member, .. } => &member.id,
        }
    }

    /// `None` if the object is there already, or needs anything that is not, such as its certificate.
    pub fn add_to(self, served: &LoadBalancer) -> Option<LoadBalancer> {
        let mut lb = served.clone();
        match self {
            Self::Listener(listener) => {
                let place = lb.listeners.binary_search_by(|each| each.id.cmp(&listener.id)).err()?;
                lb.listeners.insert(place, *listener);
            }
            Self::Member { pool, member } => {
                let members = &mut lb.pools.iter_mut().find(|each| each.id == pool)?.members;
                let place = members.binary_search_by(|each| each.id.cmp(&member.id)).err()?;
                members.insert(place, *member);
            }
        }
        model::faults(&lb).is_empty().then_some(lb)
    }
}

/// The ids of all that a hint could have added.
pub fn hintable(lb: &LoadBalancer) -> impl Iterator<Item = &Id> {
    lb.listeners.iter().map(|listener| &listener.id).chain(lb.members().map(|member| &member.id))
}

#[cfg(test)]
mod tests {
    use super::super::fixtures;
    use super::*;

    fn hint(method: &str) -> Hint {
        fixtures::notice(method).hint.unwrap()
    }

    #[test]
    fn a_hint_adds_its_one_object_and_a_duplicate_changes_nothing() {
        let served = fixtures::draft(&fixtures::model("rich")).model.load_balancer;
        assert_eq!(hint("create_member").add_to(&served), None);
        assert_eq!(hint("create_listener").add_to(&served), None);

        let mut expected = served.clone();
        expected.pools[2].members[0].weight = 1;
        let mut before = served;
        before.pools[2].members.clear();
        assert_eq!(hint("create_member").add_to(&before), Some(expected));
    }

    #[test]
    fn a_hint_that_does_not_fit_is_dropped() {
        let mut served = fixtures::draft(&fixtures::model("rich")).model.load_balancer;
        served.listeners[2].id = "ff-has-port-80-now".parse().unwrap();
        assert_eq!(hint("create_listener").add_to(&served), None);
        served.listeners.clear();
        served.pools.clear();
        assert_eq!(hint("create_member").add_to(&served), None);
        assert_eq!(hint("create_listener").add_to(&served).unwrap().listeners.len(), 1);
    }
}
