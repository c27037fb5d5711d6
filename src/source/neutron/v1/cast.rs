//! The server's casts. Each names one object and its pool.

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use crate::model::{Id, Kind};
use crate::oslo::Request;
use crate::source::neutron::cast::{Cast, MISSING, Notice};

/// The one cast that an agent sends to the others: something has left this pool.
pub const RECHECK_POOL: &str = "recheck_pool";

#[derive(Deserialize)]
struct Arguments {
    pool: Option<Named>,
    vip: Option<Named>,
    old_vip: Option<Named>,
    member: Option<Named>,
    old_member: Option<Named>,
    health_monitor: Option<Named>,
    pool_id: Option<Id>,
}

#[derive(Deserialize)]
struct Named {
    id: Id,
    pool_id: Option<Id>,
}

pub fn read(request: &Request) -> Result<Cast> {
    let arguments: Arguments = request.arguments()?;
    if request.method == RECHECK_POOL {
        return Ok(Cast::Recheck(arguments.pool_id.context(MISSING)?));
    }
    let (verb, noun) = request.method.split_once('_').unwrap_or_default();
    let (kind, object, before) = match (verb, noun) {
        ("create" | "update" | "delete", "pool") => (Kind::Pool, arguments.pool, None),
        ("create" | "update" | "delete", "vip") => (Kind::Listener, arguments.vip, arguments.old_vip),
        ("create" | "update" | "delete", "member") => (Kind::Member, arguments.member, arguments.old_member),
        ("create" | "update" | "delete", "pool_health_monitor") => (Kind::Monitor, arguments.health_monitor, None),
        _ => bail!("there is no such method"),
    };
    let Named { id, pool_id } = object.context(MISSING)?;
    let pool =
        if kind == Kind::Pool { id.clone() } else { pool_id.or(arguments.pool_id).context("it names no pool")? };
    Ok(Cast::Notice(Notice {
        awaits_status: (verb != "delete").then(|| kind.of(&id)),
        is_scheduled_here: verb == "create" && kind == Kind::Pool,
        hint: None,
        moved_from: before.and_then(|before| before.pool_id).filter(|before| *before != pool),
        load_balancer: pool,
    }))
}
