"""The complete description of a load balancer that a host is sent. tests/fixtures/octavia has an example."""

import hashlib
import json
import re
from collections.abc import Container

from . import Json
from .tree import Node

# Raised for a change that an earlier host would misread. Hosts ignore keys that they do not know.
FORMAT = 3


def own_fields(tree: Node, node: Node, stand_in: str | None = None) -> Json:
    fields = json.loads(stand_in) if stand_in else {key: value for key, value in node.fields.items() if key != "totals"}
    if node.kind == "listeners" and all(pool.id != fields["default_pool_id"] for pool in tree.kept("pools")):
        fields["default_pool_id"] = None
    return fields


def describe(
    tree: Node, vips: list[Json], unreachable: dict[str, str], closed: Container[str], stand_ins: dict[str, str]
) -> Json:
    """What should be served: objects that await deletion are left out. It holds no secret."""

    def plain(node: Node, **more: object) -> Json:
        return {"id": node.id, **own_fields(tree, node, stand_ins.get(node.id)), **more}

    def listener(node: Node) -> Json:
        policies = [plain(each, rules=[*map(plain, each.kept("l7rules"))]) for each in node.kept("l7policies")]
        return plain(node, l7policies=policies) | ({"admin_state_up": False} if node.id in closed else {})

    def pool(node: Node) -> Json:
        members = [plain(each, unreachable=unreachable.get(each.fields["subnet_id"])) for each in node.kept("members")]
        return plain(node, members=members, healthmonitor=next(map(plain, node.kept("healthmonitors")), None))

    return {
        "name": tree.fields["name"],
        "admin_state_up": tree.fields["admin_state_up"],
        "flavor": tree.fields["flavor"],
        "vips": vips,
        "listeners": [*map(listener, tree.kept("listeners"))],
        "pools": [*map(pool, tree.kept("pools"))],
    }


def peer(host: str, address: str, mac: str, is_former: bool) -> Json:
    # Hosts only show the name, and Neutron allows more in it than they do.
    return {
        "host": re.sub(r"^\W|[^\w.-]", "_", host, flags=re.ASCII),
        "address": address,
        "mac": mac,
        "is_former": is_former,
    }


def digest(description: Json) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:32]


def build(id: str, description: Json, version: int, sealed: Json | None) -> Json:
    return {
        "format": FORMAT,
        "id": id,
        "version": version,
        "digest": digest(description),
        "sealed": sealed,
    } | description
