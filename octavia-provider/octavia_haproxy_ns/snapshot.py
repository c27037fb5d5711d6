"""The complete description of a load balancer that its host is sent. tests/fixtures/octavia has an example."""

import hashlib
import json

from . import Json
from .needs import Wiring
from .tree import Node

# Raised for a change that an earlier host would misread. Hosts ignore keys that they do not know.
# A snapshot states the lowest format that holds it, so that hosts which await an upgrade can read most.
PLAIN_FORMAT = 1
SEALED_FORMAT = 2


def _plain(node: Node, **children: object) -> Json:
    return {"id": node.id, **node.fields, **children}


def describe(tree: Node, wiring: Wiring) -> Json:
    """What should be served: objects that await deletion are left out. It holds no secret."""
    pools = tree.kept("pools")

    def listener(node: Node) -> Json:
        policies = [_plain(each, rules=[*map(_plain, each.kept("l7rules"))]) for each in node.kept("l7policies")]
        fields = _plain(node, l7policies=policies)
        del fields["totals"]
        if all(pool.id != fields["default_pool_id"] for pool in pools):
            fields["default_pool_id"] = None
        return fields

    def member(node: Node) -> Json:
        return _plain(node, unreachable=wiring.unreachable.get(node.fields["subnet_id"]))

    def pool(node: Node) -> Json:
        monitor = next(map(_plain, node.kept("healthmonitors")), None)
        return _plain(node, members=[*map(member, node.kept("members"))], healthmonitor=monitor)

    return {
        "name": tree.fields["name"],
        "admin_state_up": tree.fields["admin_state_up"],
        "flavor": tree.fields["flavor"],
        "vip_port": wiring.ports[0].details,
        "member_ports": [port.details for port in wiring.ports[1:]],
        "listeners": [*map(listener, tree.kept("listeners"))],
        "pools": [*map(pool, pools)],
    }


def digest(description: Json) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:32]


def build(tree: Node, description: Json, version: int, sealed: Json | None) -> Json:
    return {
        "format": SEALED_FORMAT if sealed else PLAIN_FORMAT,
        "id": tree.id,
        "version": version,
        "digest": digest(description),
        "load_balancer": description,
        "sealed": sealed,
        # A new host counts on from these.
        "totals": {listener.id: listener.fields["totals"] for listener in tree.kept("listeners")},
    }
