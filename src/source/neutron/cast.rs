//! The server's casts, reduced to what they are trusted for.

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use super::convert;
use super::hint::Hint;
use super::wire::{self, PoolRef};
use crate::model::{Id, Invalid, Kind, ObjectRef};
use crate::oslo::Request;

pub const MISSING: &str = "an argument is missing";

pub enum Cast {
    Notice(Notice),
    /// From another agent: something has moved out of this load balancer.
    Recheck(Id),
    AgentUpdated {
        admin_state_up: bool,
    },
}

/// That something in a load balancer has changed.
pub struct Notice {
    pub load_balancer: Id,
    /// `None` for a delete, which the server completes by itself.
    pub awaits_status: Option<ObjectRef>,
    /// It is new, or has been moved here from another host.
    pub is_scheduled_here: bool,
    pub hint: Option<Hint>,
    /// The load balancer that had the object before, which may be another host's.
    pub moved_from: Option<Id>,
}

/// The arguments of every v2 cast. The `old_` half of an update is skipped.
#[derive(Deserialize)]
struct Arguments {
    loadbalancer: Option<Named>,
    listener: Option<wire::Listener>,
    pool: Option<PoolRef>,
    member: Option<wire::Member>,
    healthmonitor: Option<Named>,
}

#[derive(Deserialize)]
struct AgentUpdate {
    payload: Option<AgentState>,
}

#[derive(Deserialize)]
struct AgentState {
    admin_state_up: bool,
}

#[derive(Deserialize)]
struct Named {
    id: Id,
    pool: Option<PoolRef>,
}

impl Cast {
    /// `of_dialect` reads those that differ between v1 and v2.
    pub fn read(request: &Request, of_dialect: fn(&Request) -> Result<Self>) -> Result<Self> {
        let read = if request.method == "agent_updated" { Self::agent_updated } else { of_dialect };
        read(request).with_context(|| Invalid::new(&request.method, "message"))
    }

    fn agent_updated(request: &Request) -> Result<Self> {
        let AgentState { admin_state_up } = request.arguments::<AgentUpdate>()?.payload.context(MISSING)?;
        Ok(Self::AgentUpdated { admin_state_up })
    }

    pub fn of_v2(request: &Request) -> Result<Self> {
        let arguments: Arguments = request.arguments()?;
        let (verb, noun) = request.method.split_once('_').unwrap_or_default();
        let mut hint = None;
        let (object, load_balancer) = match (verb, noun) {
            ("create" | "update" | "delete", "loadbalancer") => {
                let id = arguments.loadbalancer.context(MISSING)?.id;
                (Kind::LoadBalancer.of(&id), Some(id))
            }
            ("create" | "update" | "delete", "listener") => {
                let listener = arguments.listener.context(MISSING)?;
                hint = convert::listener(&listener).ok().map(|listener| Hint::Listener(listener.into()));
                (Kind::Listener.of(&listener.id), listener.loadbalancer_id)
            }
            ("create" | "update" | "delete", "pool") => {
                let pool = arguments.pool.context(MISSING)?;
                (Kind::Pool.of(&pool.id), pool.loadbalancer_id)
            }
            ("create" | "update" | "delete", "member") => {
                let member = arguments.member.context(MISSING)?;
                let parts = member.pool.as_ref().zip(convert::member(&member).ok());
                hint = parts.map(|(pool, member)| Hint::Member { pool: pool.id.clone(), member: member.into() });
                (Kind::Member.of(&member.id), member.pool.and_then(|pool| pool.loadbalancer_id))
            }
            ("create" | "update" | "delete", "healthmonitor") => {
                let monitor = arguments.healthmonitor.context(MISSING)?;
                (Kind::Monitor.of(&monitor.id), monitor.pool.and_then(|pool| pool.loadbalancer_id))
            }
            _ => bail!("there is no such method"),
        };
        Ok(Self::Notice(Notice {
            load_balancer: load_balancer.context("it names no load balancer")?,
            is_scheduled_here: verb == "create" && object.kind == Kind::LoadBalancer,
            awaits_status: (verb != "delete").then_some(object),
            hint: hint.filter(|_| verb == "create"),
            moved_from: None,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures;
    use super::*;

    #[test]
    fn all_fifteen_captured_casts_name_their_load_balancer_and_object() {
        for verb in ["create", "update", "delete"] {
            for noun in ["loadbalancer", "listener", "pool", "member", "healthmonitor"] {
                let method = format!("{verb}_{noun}");
                let notice = fixtures::notice(&method);
                let captured = if verb == "delete" { "a91e7042-" } else { "2e34698c-" };
                assert!(notice.load_balancer.starts_with(captured), "{method}: {}", notice.load_balancer);
                let awaited = notice.awaits_status.map(|object| object.kind.to_string());
                assert_eq!(awaited.as_deref(), (verb != "delete").then_some(noun), "{method}");
                assert_eq!(notice.is_scheduled_here, method == "create_loadbalancer", "{method}");
                assert_eq!(notice.hint.is_some(), method == "create_listener" || method == "create_member", "{method}");
            }
        }
    }

    #[test]
    fn agent_updated_carries_the_administrative_state() {
        let cast = Cast::read(&fixtures::cast("agent_updated"), Cast::of_v2).unwrap();
        assert!(matches!(cast, Cast::AgentUpdated { admin_state_up: false }));
    }

    #[test]
    fn an_unknown_method_or_a_missing_argument_is_refused_in_printable_words() {
        let refusal = |method: &str| {
            let mut request = fixtures::cast("agent_updated");
            request.method = method.into();
            format!("{:#}", Cast::read(&request, Cast::of_v2).err().unwrap())
        };
        assert_eq!(refusal("reboot\n"), r#""reboot\n" message: there is no such method"#);
        assert_eq!(refusal("create_pool"), r#""create_pool" message: an argument is missing"#);
    }
}
