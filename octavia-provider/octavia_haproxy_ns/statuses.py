"""Status updates for Octavia. Each write changes an object's updated_at, so they hold only what differs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from . import Json
from .tree import ACTIVE, DELETED, ERROR, PENDING_DELETE, Node, changed

Update = dict[str, list[Json]]

# As Octavia writes them. The load balancer comes last, so it stays locked until the rest is done.
WRITE_ORDER = ("members", "healthmonitors", "pools", "l7rules", "l7policies", "listeners", "loadbalancers")
ROWS_PER_WRITE = 100
# Octavia loads the whole load balancer for each deletion, which has taken a second on a busy controller.
ROWS_PER_DELETION = 10


@dataclass(frozen=True)
class Report:
    """A host's account of one load balancer."""

    host: str
    id: str
    # Of the last snapshot or removal that the host acted on.
    version: int
    digest: str
    # Stands for this whole report in the host's inventory.
    mark: str
    is_removed: bool = False
    # Why the snapshot as a whole cannot be served.
    failure: str | None = None
    # "active", "standby" or "fault".
    role: str = "fault"
    # "joining", "willing" or "leaving".
    standing: str = "willing"
    trouble: str | None = None
    # It has the VIPs, but no neighbour answers it.
    is_isolated: bool = False
    # These three are by object id. A stand-in is the JSON of the fields with which a refused object is served.
    operating: dict[str, str] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    stand_ins: dict[str, str] = field(default_factory=dict)
    # The ids of ports of earlier snapshots that old connections still use.
    leftover_ports: list[str] = field(default_factory=list)


class Verdict(NamedTuple):
    """What all the instances' reports come to, by object id."""

    operating: dict[str, str]
    refusals: dict[str, str]


def _update(wanted: Iterable[tuple[Node, str, str]]) -> Update:
    update: Update = {}
    for node, provisioning, operating in wanted:
        row = {"provisioning_status": provisioning} if provisioning != node.provisioning else {}
        if operating != node.operating:
            row["operating_status"] = operating
        if row:
            update.setdefault(node.kind, []).append({"id": node.id, **row})
    return update


def _deleted(root: Node) -> Iterator[tuple[Node, str, str]]:
    # Octavia does not cascade, and counts each child against a quota.
    return ((node, DELETED, node.operating) for node in root.walk())


def served(tree: Node, seen: Verdict) -> Update:
    """For a tree whose snapshot the hosts have applied."""

    def visit(node: Node) -> Iterator[tuple[Node, str, str]]:
        if node.provisioning == PENDING_DELETE:
            yield from _deleted(node)
            return
        is_refused = node.id in seen.refusals
        # ERROR would lock the load balancer, whose last good version still serves.
        provisioning = ERROR if is_refused and node is not tree else ACTIVE
        yield node, provisioning, seen.operating.get(node.id, ERROR if is_refused else "OFFLINE")
        for child in node.children:
            yield from visit(child)

    return _update(visit(tree))


def deleted(tree: Node) -> Update:
    return _update(_deleted(tree))


def failed(tree: Node) -> Update:
    """Ends every PENDING status. Only what the user changed gets ERROR, because ERROR locks a parent."""
    culprits = {node.id for node in changed(tree)}
    return _update(
        (node, ERROR if node.id in culprits or node.provisioning == "PENDING_CREATE" else ACTIVE, node.operating)
        for node in tree.walk()
        if node.is_pending
    )


def observed(tree: Node, seen: Verdict) -> Update:
    """For a tree whose last change is still under way."""
    known = (node for node in tree.walk() if node.id in seen.operating and node.provisioning != "PENDING_CREATE")
    return _update((node, node.provisioning, seen.operating[node.id]) for node in known)


def in_batches(update: Update) -> Iterator[Update]:
    """octavia-lib gives a write up after 30 s. Repeating one that is still under way would free its quota twice."""
    batch: Update = {}
    size = 0
    for kind in WRITE_ORDER:
        for row in update.get(kind, []):
            batch.setdefault(kind, []).append(row)
            size += ROWS_PER_DELETION if row.get("provisioning_status") == DELETED else 1
            if size >= ROWS_PER_WRITE:
                yield batch
                batch, size = {}, 0
    if batch:
        yield batch
