"""What a load balancer's instances say together about its objects."""

import json

from .certificates import references
from .closures import closed_listeners
from .crew import NEVER, Instance
from .hosts import Hosts
from .snapshot import own_fields
from .statuses import Verdict
from .tree import ERROR, Node
from .turn import PATIENCE, Turn

# The reports of a handover's two sides do not arrive together.
HANDOVER = 3.0


def of(turn: Turn, hosts: Hosts) -> Verdict:
    tree, crew = turn.tree, turn.crew

    def works(instance: Instance) -> bool:
        is_unplugged = (base := instance.wiring.base) and base["status"] == "DOWN"
        is_cut_off = is_unplugged and (not instance.is_built or turn.now - instance.failing_since >= PATIENCE / 4)
        return not (hosts.of(instance.host).down or is_cut_off)

    working = [each for each in crew.instances.values() if works(each)]
    speaker = max(
        (each for each in working if each.role == "active"), key=lambda each: (each.claim, each.heard_at), default=None
    )
    # Nothing is known until Neutron has been read and the hosts have answered, nor of what amphorae serve.
    is_unknown = any(each.report is None and each.is_admitted for each in working) or not (crew.needs or crew.instances)
    is_unknown |= bool(crew.legacy.holders) or turn.is_rehearsal
    crew.unserved_since = NEVER if speaker or is_unknown else min(crew.unserved_since, turn.now)
    if speaker is None or speaker.report is None:
        if turn.wanted:
            turn.wait("no instance has the VIPs", HANDOVER if turn.now - crew.unserved_since < HANDOVER else PATIENCE)
        may_be_handover = len(working) > 1 or any(each.role == "standby" for each in working)
        is_out = turn.now - crew.unserved_since >= (HANDOVER if may_be_handover else 0)
        enabled = [tree, *tree.kept("listeners")] if is_out and tree.fields["admin_state_up"] else []
        return Verdict({node.id: ERROR for node in enabled if node.fields["admin_state_up"]}, {})

    refusals = closed_listeners(turn, speaker)
    operating = _with_what_is_left_out(
        tree, speaker.report.operating | dict.fromkeys(refusals, ERROR), speaker.report.refusals
    )
    for each in [*crew.admitted, speaker]:
        refusals |= _refusals(turn, each)
    has_standby = any(each.role == "standby" and each in crew.admitted for each in working)
    if turn.wanted > 1 and not has_standby and operating.get(tree.id) == "ONLINE":
        operating[tree.id] = "DEGRADED"
    return Verdict(operating, refusals)


def _with_what_is_left_out(tree: Node, served: dict[str, str], refusals: dict[str, str]) -> dict[str, str]:
    """A host rolls up only what it serves, in which a pool whose members were all refused looks merely empty."""

    def is_new(node: Node) -> bool:
        return node.id not in served and node.id not in refusals

    def enabled(parent: Node, kind: str) -> list[Node]:
        return [node for node in parent.kept(kind) if node.fields["admin_state_up"] and not is_new(node)]

    def is_hollow(pool: Node) -> bool:
        has_none = not any(member.id in served for member in pool.kept("members"))
        return served.get(pool.id) == "ONLINE" and bool(enabled(pool, "members")) and has_none

    operating = served | {pool.id: ERROR for pool in tree.kept("pools") if is_hollow(pool)}
    for listener in tree.kept("listeners"):
        if served.get(listener.id) == "ONLINE" and operating.get(listener.fields["default_pool_id"]) == ERROR:
            operating[listener.id] = ERROR
    failed = [node for node in enabled(tree, "listeners") if operating.get(node.id, ERROR) == ERROR]
    if failed and tree.fields["admin_state_up"] and operating.get(tree.id) != ERROR:
        works = any(operating.get(node.id) in ("ONLINE", "DEGRADED") for node in tree.kept("listeners"))
        operating[tree.id] = "DEGRADED" if works else ERROR
    return operating


def _refusals(turn: Turn, instance: Instance) -> dict[str, str]:
    """Not of an object that is served as written, with a certificate that merely cannot be fetched again."""
    if not instance.report:
        return {}
    refusals, stand_ins = dict(instance.report.refusals), instance.report.stand_ins
    for node in turn.tree.children:
        if node.id in instance.report.operating and turn.crew.secrets.missing & set(references(node.fields)):
            if node.id not in stand_ins or json.loads(stand_ins[node.id]) == own_fields(turn.tree, node):
                refusals.pop(node.id, None)
    return refusals
