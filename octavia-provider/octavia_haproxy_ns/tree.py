"""One load balancer and its children, as Octavia's database has them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from . import Json

ACTIVE = "ACTIVE"
DELETED = "DELETED"
ERROR = "ERROR"
PENDING_DELETE = "PENDING_DELETE"
PENDING = ("PENDING_CREATE", "PENDING_UPDATE", PENDING_DELETE)
SINGULAR = {
    "loadbalancers": "loadbalancer",
    "listeners": "listener",
    "l7policies": "l7policy",
    "l7rules": "l7rule",
    "pools": "pool",
    "members": "member",
    "healthmonitors": "healthmonitor",
}


@dataclass
class Node:
    # The object's key in a status update, such as "listeners".
    kind: str
    id: str
    provisioning: str
    operating: str
    # Under their names in Octavia's API.
    fields: Json
    children: list["Node"] = field(default_factory=list)

    @property
    def is_pending(self) -> bool:
        return self.provisioning in PENDING

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def kept(self, kind: str) -> list["Node"]:
        """The children of one kind that are not being deleted."""
        return [child for child in self.children if child.kind == kind and child.provisioning != PENDING_DELETE]


def changed(tree: Node) -> list[Node]:
    """What the user asked to change. Octavia also marks its parents PENDING, and the listeners that use a pool."""
    pending = [node for node in tree.walk() if node.is_pending]
    has_pending_pool = any(node.kind == "pools" for node in pending)

    def is_only_locked(node: Node) -> bool:
        if node.kind == "listeners" and node.provisioning == "PENDING_UPDATE" and has_pending_pool:
            return True
        return any(child.is_pending for child in node.children)

    return [node for node in pending if not is_only_locked(node)]
