"""What a new instance still lacks before it may have the VIPs. It changes nothing."""

from typing import NamedTuple

from .closures import closed_listeners
from .crew import NEVER, Instance
from .hosts import Hosts
from .tree import SINGULAR, Node
from .turn import DEADLINE, PATIENCE, Turn


class Lack(NamedTuple):
    reason: str
    # For how long after its last progress that may last.
    patience: float = PATIENCE
    is_deafness: bool = False


def lack_of(new: Instance, turn: Turn, hosts: Hosts) -> Lack | None:
    crew, host = turn.crew, new.host
    if new.answer and new.answer.failure:
        return Lack(f"{host} cannot serve it: {new.answer.failure}", 0)
    if new is not crew.founder and (unfit := hosts.of(host).unfit):
        return Lack(unfit, 0)
    if not new.is_built:
        # A host that is given hundreds takes long over the last, but is seen to get on. In a cloud that is slow
        # everywhere, a later round gets through.
        patience = PATIENCE * (1 + crew.pardons) + min(max(0, hosts.last_wired_at(host) - new.since), DEADLINE)
        unwired = f"the L2 agent on {host} has not connected the ports"
        return Lack(unwired if new.is_current else f"{host} has not built it{new.trouble}", patience)
    if not (new.is_current and new.is_primed):
        waited_before = max(0, new.sent.first_at - new.since) if new.sent else turn.now - new.since
        return Lack(f"{host} has not applied the change{new.trouble}", waited_before + PATIENCE)
    if crew.is_understudy or turn.is_rehearsal:
        return _lack_beside_amphorae(new, turn)
    if new is crew.founder:
        return None
    # Unless it is to replace one that works, a standby that falls short is better than none.
    if left_out := crew.shortfall(new) or (crew.model and new.leaves_out(crew.model)):
        return Lack(f"{host} cannot serve {left_out}", 0 if crew.mover else NEVER)
    if new.role == "fault":
        return Lack(f"the instance on {host} does not hear its peer{new.trouble}", is_deafness=True)
    for pool in turn.tree.kept("pools"):
        members = [member.id for member in pool.kept("members")]
        if _reaches_any(crew.model, members) and not _reaches_any(new, members):
            return Lack(f"{host} reaches no member of pool {pool.id}", _time_to_check(pool) if crew.mover else NEVER)
    return None


def _lack_beside_amphorae(new: Instance, turn: Turn) -> Lack | None:
    """It must serve all that they do, as their statuses in Octavia tell it."""
    assert new.report
    refusals = new.report.refusals | closed_listeners(turn, new)
    # An object in ERROR is no exception: the amphorae may serve its last good version.
    for node in turn.tree.walk():
        if node.id in refusals:
            return Lack(f"{new.host} cannot serve {SINGULAR[node.kind]} {node.id}: {refusals[node.id]}", 0)
    for pool in turn.tree.kept("pools"):
        for member in pool.kept("members"):
            # A disabled object's last status can stay ONLINE.
            is_enabled = all(node.fields["admin_state_up"] for node in (turn.tree, pool, member))
            is_well = new.report.operating.get(member.id) in ("ONLINE", "NO_MONITOR", "DRAINING")
            if member.operating == "ONLINE" and is_enabled and not is_well:
                reason = f"member {member.id} passes the amphorae's checks, but not those from {new.host}"
                return Lack(reason, _time_to_check(pool))
    return None


def _time_to_check(pool: Node) -> float:
    """The first check may have begun before the port was connected."""
    return PATIENCE + sum(each.fields["delay"] + each.fields["timeout"] for each in pool.kept("healthmonitors"))


def is_to_blame(old: Instance, new: Instance, hosts: Hosts) -> bool:
    """Whether it is the old instance's fault, more likely than the new one's, that they cannot hear each other."""
    if old.failing_since < NEVER:
        # One that fails alike on every host would move for ever.
        return not new.serves_nothing
    return old.serves_nothing or hosts.of(old.host).is_impaired


def _reaches_any(instance: Instance | None, members: list[str]) -> bool:
    return bool(instance and instance.report and "ONLINE" in map(instance.report.operating.get, members))
