"""Reads Octavia's database. Its one write is the id of a VIP port that had to be made again.

The driver interface can neither list load balancers nor tell their statuses, so through it alone a change whose
message was lost would stay PENDING for ever.
"""

import hashlib
import json
from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from octavia.db import api, models

from . import AMPHORA_PROVIDERS, PROVIDER
from .limits import FIELDS, PERSISTENCE
from .totals import COUNTERS
from .tree import DELETED, PENDING, Node

BALANCER = models.LoadBalancer.__table__
LISTENER = models.Listener.__table__
POLICY = models.L7Policy.__table__
POOL = models.Pool.__table__
VIP = models.Vip.__table__


def _rows(model: Any, column: str, parents: Any, *order: str) -> Any:
    table = model.__table__
    return sa.select(table).where(table.c[column].in_(parents)).order_by(*(table.c[name] for name in order))


def _profiles(model: Any, profile: Any, data: str, key: str, column: str) -> Any:
    table, profiles = model.__table__, profile.__table__
    chosen = BALANCER.join(table, table.c[key] == BALANCER.c[column]).join(profiles)
    return sa.select(BALANCER.c.id, profiles.c[data].label("data")).select_from(chosen).where(BALANCER.c.id.in_(_IDS))


_IDS = sa.bindparam("ids", expanding=True)
_LISTENERS = sa.select(LISTENER.c.id).where(LISTENER.c.load_balancer_id.in_(_IDS))
_POLICIES = sa.select(POLICY.c.id).where(POLICY.c.listener_id.in_(_LISTENERS))
_POOLS = sa.select(POOL.c.id).where(POOL.c.load_balancer_id.in_(_IDS))

# Kind, the column that names its parent, and the query. Parents come first.
CHILDREN = [
    ("listeners", "load_balancer_id", _rows(models.Listener, "load_balancer_id", _IDS, "id")),
    ("l7policies", "listener_id", _rows(models.L7Policy, "listener_id", _LISTENERS, "position", "id")),
    ("l7rules", "l7policy_id", _rows(models.L7Rule, "l7policy_id", _POLICIES, "id")),
    ("pools", "load_balancer_id", _rows(models.Pool, "load_balancer_id", _IDS, "id")),
    ("members", "pool_id", _rows(models.Member, "pool_id", _POOLS, "id")),
    ("healthmonitors", "pool_id", _rows(models.HealthMonitor, "pool_id", _POOLS)),
]
QUERIES = {
    "root": sa.select(BALANCER).where(
        BALANCER.c.id.in_(_IDS),
        BALANCER.c.provider.in_((PROVIDER, *AMPHORA_PROVIDERS)),
        BALANCER.c.provisioning_status != DELETED,
    ),
    "vip": _rows(models.Vip, "load_balancer_id", _IDS),
    "additional_vips": _rows(models.AdditionalVip, "load_balancer_id", _IDS, "subnet_id"),
    "groups": _rows(models.VipSecurityGroup, "load_balancer_id", _IDS, "sg_id"),
    "sni": _rows(models.SNI, "listener_id", _LISTENERS, "position", "tls_container_id"),
    "cidrs": _rows(models.ListenerCidr, "listener_id", _LISTENERS, "cidr"),
    "statistics": _rows(models.ListenerStatistics, "listener_id", _LISTENERS),
    "persistence": _rows(models.SessionPersistence, "pool_id", _POOLS),
    "flavor": _profiles(models.Flavor, models.FlavorProfile, "flavor_data", "id", "flavor_id"),
    "zone": _profiles(
        models.AvailabilityZone, models.AvailabilityZoneProfile, "availability_zone_data", "name", "availability_zone"
    ),
}
_COLUMNS = {
    kind: {name: column or name for name, _, column in (word.partition("=") for word in words.split())}
    for kind, words in FIELDS.items()
}
# No migration rebuilds this table.
SET_UP_AT = sa.text(
    "SELECT UNIX_TIMESTAMP(create_time) FROM information_schema.tables"
    " WHERE table_schema = DATABASE() AND table_name = 'alembic_version'"
)


def _node(kind: str, row: Any) -> Node:
    fields = {name: row[column] for name, column in _COLUMNS[kind].items()}
    return Node(kind, row["id"], row["provisioning_status"], row["operating_status"], fields)


def url() -> Any:
    return api.get_engine().url


def deployment() -> str:
    """Tells this Octavia from others on the same Neutron, by where its database is and when that was set up.

    The address alone would not do: two sites can use one name for different servers.
    """
    engine = api.get_engine()
    identity = [engine.url.host, engine.url.port, engine.url.database]
    if engine.dialect.name in ("mysql", "mariadb"):
        with engine.connect() as connection:
            identity.append(connection.scalar(SET_UP_AT))
    return hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest()[:32]


def deleted() -> set[str]:
    """Those that Octavia's housekeeping has not yet purged."""
    query = sa.select(BALANCER.c.id).where(BALANCER.c.provider == PROVIDER, BALANCER.c.provisioning_status == DELETED)
    with api.get_engine().connect() as connection:
        return set(connection.scalars(query))


def pending() -> set[str]:
    query = sa.select(BALANCER.c.id).where(BALANCER.c.provider == PROVIDER, BALANCER.c.provisioning_status.in_(PENDING))
    with api.get_engine().connect() as connection:
        return set(connection.scalars(query))


def vip_ports() -> dict[str, str]:
    """The VIP port of each load balancer that exists."""
    query = sa.select(BALANCER.c.id, VIP.c.port_id).join(VIP)
    query = query.where(BALANCER.c.provider == PROVIDER, BALANCER.c.provisioning_status != DELETED)
    with api.get_engine().connect() as connection:
        return dict(connection.execute(query).all())


def replace_vip_port(id: str, port_id: str) -> None:
    """The driver interface has no call for it."""
    with api.get_engine().begin() as connection:
        for table in (VIP, models.AdditionalVip.__table__):
            connection.execute(table.update().where(table.c.load_balancer_id == id).values(port_id=port_id))


def read(id: str) -> Node | None:
    return next(iter(read_all([id]).values()), None)


def read_all(ids: list[str]) -> dict[str, Node]:
    """Leaves out those that are deleted, are neither this provider's nor the amphora's, or have not been committed."""
    with api.get_engine().connect() as connection:

        def rows(query: Any) -> list[Any]:
            return list(connection.execute(query, {"ids": ids}).mappings())

        def by(column: str, name: str, may_exist: bool = True) -> dict[str, list[Any]]:
            groups = defaultdict(list)
            for row in rows(QUERIES[name]) if may_exist else ():
                groups[row[column]].append(row)
            return groups

        roots = rows(QUERIES["root"])
        if not roots:
            return {}
        vips, additional, groups = (by("load_balancer_id", name) for name in ("vip", "additional_vips", "groups"))
        flavors = by("id", "flavor", any(root["flavor_id"] is not None for root in roots))
        zones = by("id", "zone", any(root["availability_zone"] is not None for root in roots))
        trees = {root["id"]: _node("loadbalancers", root) for root in roots}
        nodes = dict(trees)
        for kind, parent, query in CHILDREN:
            for row in rows(query):
                if row[parent] in nodes:
                    nodes[row["id"]] = _node(kind, row)
                    nodes[row[parent]].children.append(nodes[row["id"]])
        sni, cidrs, statistics = (by("listener_id", name) for name in ("sni", "cidrs", "statistics"))
        persistence = by("pool_id", "persistence")

    for root in roots:
        id = root["id"]
        addresses = vips[id] + additional[id]
        trees[id].fields |= {
            "provider": root["provider"],
            "description": root["description"],
            "topology": root["topology"],
            "vip_network_id": addresses[0]["network_id"],
            "vip_port_id": addresses[0]["port_id"],
            "vip_qos_policy_id": addresses[0]["qos_policy_id"],
            "vip_sg_ids": [row["sg_id"] for row in groups[id]],
            "vips": [{"subnet_id": vip["subnet_id"], "ip_address": vip["ip_address"]} for vip in addresses],
            "flavor": {} if root["flavor_id"] is None else json.loads(flavors[id][0]["data"]),
            "availability_zone": {} if root["availability_zone"] is None else json.loads(zones[id][0]["data"]),
        }
    for node in nodes.values():
        if node.kind == "listeners":
            node.fields["sni_container_refs"] = [row["tls_container_id"] for row in sni[node.id]]
            node.fields["allowed_cidrs"] = [row["cidr"] for row in cidrs[node.id]]
            # Octavia adds the other rows, of former amphorae, by itself.
            own = [row for row in statistics[node.id] if row["amphora_id"] == node.id]
            node.fields["totals"] = {name: sum(row[name] for row in own) for name in COUNTERS}
        elif node.kind == "pools":
            settings = ({name: row[name] for name in PERSISTENCE} for row in persistence[node.id])
            node.fields["session_persistence"] = next(settings, None)
    return trees


def listener_protocol(id: str) -> str:
    with api.get_engine().connect() as connection:
        return str(connection.scalar(sa.select(LISTENER.c.protocol).where(LISTENER.c.id == id)))


def read_around(id: str) -> Node | None:
    """The load balancer that has this id, or this listener, policy or pool."""
    of_policy = sa.select(LISTENER.c.load_balancer_id).join(POLICY).where(POLICY.c.id == id)
    of_others = (sa.select(table.c.load_balancer_id).where(table.c.id == id) for table in (LISTENER, POOL))
    with api.get_engine().connect() as connection:
        parent = connection.scalar(sa.union(of_policy, *of_others))
    return read(parent or id)


def pool_protocol_and_vips(id: str) -> tuple[str, list[str]]:
    with api.get_engine().connect() as connection:
        protocol, parent = connection.execute(
            sa.select(POOL.c.protocol, POOL.c.load_balancer_id).where(POOL.c.id == id)
        ).one()
        results = [connection.execute(QUERIES[name], {"ids": [parent]}).all() for name in ("vip", "additional_vips")]
        return protocol, [row.ip_address for rows in results for row in rows]
