"""What a load balancer's instances say together about its objects."""

import json

from .certificates import references
from .crew import NEVER, Instance
from .delivery import closed_listeners
from .hosts import Hosts
from .snapshot import own_fields
from .statuses import Verdict
from .tree import ERROR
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
    speaker = max((each for each in working if each.role == "active"), key=lambda each: each.heard_at, default=None)
    # Nothing is known until Neutron has been read and the hosts have answered.
    is_unknown = any(each.report is None and each.is_admitted for each in working) or not (crew.needs or crew.instances)
    crew.unserved_since = NEVER if speaker or is_unknown else min(crew.unserved_since, turn.now)
    if speaker is None or speaker.report is None:
        if turn.wanted:
            turn.wait("no instance has the VIPs", HANDOVER if turn.now - crew.unserved_since < HANDOVER else PATIENCE)
        may_be_handover = len(working) > 1 or any(each.role == "standby" for each in working)
        is_out = turn.now - crew.unserved_since >= (HANDOVER if may_be_handover else 0)
        enabled = [tree, *tree.kept("listeners")] if is_out and tree.fields["admin_state_up"] else []
        return Verdict({node.id: ERROR for node in enabled if node.fields["admin_state_up"]}, {})

    operating, refusals = dict(speaker.report.operating), closed_listeners(turn, speaker)
    operating |= dict.fromkeys(refusals, ERROR)
    if refusals and operating.get(tree.id) != "OFFLINE":
        operating[tree.id] = ERROR if len(refusals) == len(tree.kept("listeners")) else "DEGRADED"
    for each in [*crew.admitted, speaker]:
        refusals |= _refusals(turn, each)
    has_standby = any(each.role == "standby" and each in crew.admitted for each in working)
    if turn.wanted > 1 and not has_standby and operating.get(tree.id) == "ONLINE":
        operating[tree.id] = "DEGRADED"
    return Verdict(operating, refusals)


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
