"""How large one load balancer may be. Hosts have the same limits, and count what only they know besides."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from . import Json
from .limits import Unsupported
from .tree import ACTIVE, Node


class Limit(NamedTuple):
    most: int
    what: str


VIPS = Limit(64, "VIPs")
SUBNETS = Limit(100, "member subnets")
LISTENERS = Limit(2_000, "listeners")
UDP_LISTENERS = Limit(250, "UDP listeners")
CIDRS = Limit(50_000, "allowed_cidrs, counted for each listener")
CERTIFICATES = Limit(5_000, "certificates, counted for each use")
POLICIES = Limit(5_000, "L7 policies")
RULES = Limit(10_000, "L7 rules")
POOLS = Limit(5_000, "pools")
MEMBERS = Limit(10_000, "members")
SOCKETS = Limit(10_000, "sockets, one for each listener at each VIP")
SERVERS = Limit(30_000, "servers in haproxy, which copies a pool for each listener with other member timeouts")
UDP_PATHS = Limit(20_000, "UDP paths, one for each member of each listener at each VIP")

# Each kind's id in the driver interface, and the kinds of its children with the fields that hold them.
SHAPES: dict[str, tuple[str, dict[str, str]]] = {
    "loadbalancers": ("loadbalancer_id", {"listeners": "listeners", "pools": "pools"}),
    "listeners": ("listener_id", {"l7policies": "l7policies"}),
    "l7policies": ("l7policy_id", {"l7rules": "rules"}),
    "l7rules": ("l7rule_id", {}),
    "pools": ("pool_id", {"members": "members"}),
    "members": ("member_id", {}),
}


def node(kind: str, fields: Json) -> Node:
    """An object of a request, with its children."""
    key, nested = SHAPES[kind]
    children = [node(child, each) for child, name in nested.items() for each in fields.get(name) or []]
    return Node(kind, fields.get(key) or fields["id"], ACTIVE, "", fields, children)


def check_new(fields: Json) -> None:
    vips = [{"subnet_id": fields.get("vip_subnet_id")}, *(fields.get("additional_vips") or [])]
    check_whole(node("loadbalancers", fields | {"vips": vips}))


def check_whole(tree: Node) -> None:
    _check(Counter(), tree)


def check_change(tree: Node | None, parent_id: str, objects: list[Node], *, replaces_all: bool = False) -> None:
    """`objects` are new or updated children of one parent. One that is updated keeps the children that it has."""

    def changed(each: Node) -> Node:
        if each.id != parent_id:
            return replace(each, children=[*map(changed, each.children)])
        children = {} if replaces_all else {child.id: child for child in each.children}
        for new in objects:
            children[new.id] = replace(new, children=children.get(new.id, new).children)
        return replace(each, children=[*children.values()])

    if tree:
        _check(_count(tree), changed(tree))


def _check(before: Counter[Limit], tree: Node) -> None:
    """Only growth is refused, so that a load balancer from before the limits can still be edited."""
    for limit, count in _count(tree).items():
        if count > max(limit.most, before[limit]):
            raise Unsupported(f"a load balancer can have at most {limit.most} {limit.what}")


def _count(tree: Node) -> Counter[Limit]:
    vips, listeners, pools = tree.fields["vips"], tree.kept("listeners"), tree.kept("pools")
    policies = [policy for listener in listeners for policy in listener.kept("l7policies")]
    members = {pool.id: pool.kept("members") for pool in pools}
    subnets = {member.fields.get("subnet_id") for each in members.values() for member in each}
    udp = [listener.fields for listener in listeners if listener.fields["protocol"] == "UDP"]
    return Counter(
        {
            VIPS: len(vips),
            SUBNETS: len(subnets - {None, *(vip.get("subnet_id") for vip in vips)}),
            LISTENERS: len(listeners),
            UDP_LISTENERS: len(udp),
            CIDRS: sum(len(listener.fields.get("allowed_cidrs") or []) for listener in listeners),
            CERTIFICATES: sum(_certificates(each.fields) for each in listeners + pools),
            POLICIES: len(policies),
            RULES: sum(len(policy.kept("l7rules")) for policy in policies),
            POOLS: len(pools),
            MEMBERS: sum(map(len, members.values())),
            SOCKETS: len(listeners) * len(vips),
            SERVERS: sum(len(members[pool]) * count for pool, count in _backends(listeners, pools)),
            UDP_PATHS: len(vips) * sum(len(members.get(each.get("default_pool_id") or "", [])) for each in udp),
        }
    )


def _certificates(fields: Json) -> int:
    of_pool = fields.get("tls_enabled") and fields.get("tls_container_ref")
    return bool(of_pool or fields.get("default_tls_container_ref")) + len(fields.get("sni_container_refs") or [])


def _backends(listeners: list[Node], pools: list[Node]) -> Iterator[tuple[str, int]]:
    """How many each pool needs on the newest haproxy, which can set the timeouts of an HTTP request."""
    users: dict[str | None, list[Json]] = defaultdict(list)
    for listener in listeners:
        policies = (policy.fields for policy in listener.kept("l7policies"))
        chosen = (policy.get("redirect_pool_id") for policy in policies if policy["action"] == "REDIRECT_TO_POOL")
        for pool_id in {listener.fields.get("default_pool_id"), *chosen}:
            users[pool_id].append(listener.fields)

    def variant(protocol: str, listener: Json) -> object:
        if protocol == "HTTP" or listener["protocol"] in ("HTTP", "TERMINATED_HTTPS"):
            return protocol == "PROXYV2" and listener["protocol"] == "TERMINATED_HTTPS"
        return listener.get("timeout_member_connect") or 5_000, listener.get("timeout_member_data") or 50_000

    for pool in pools:
        if (protocol := pool.fields["protocol"]) != "UDP":
            yield pool.id, len({variant(protocol, listener) for listener in users[pool.id]}) or 1
