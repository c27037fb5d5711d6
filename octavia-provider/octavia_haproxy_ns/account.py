"""What a step found, for operators and for the tenant. An account is never changed, so any thread may read it."""

from dataclasses import dataclass

from . import Json, neutron
from .crew import NEVER, Instance, Phase
from .statuses import Verdict
from .tree import ACTIVE, ERROR, SINGULAR, Node
from .turn import PATIENCE, Turn

OPERATORS_MATTER = "the cloud cannot serve it as asked at present, and keeps trying; its operator can see why"
STAGES = {"joining": "trying an instance on", "leaving": "handing over from", "retiring": "removing the instance on"}
FAILING = {
    "members": "it fails its health monitor",
    "pools": "none of its members can take a client",
    "listeners": "no pool of it can take a client",
    "loadbalancers": "none of its listeners can take a client",
}


@dataclass(frozen=True)
class Account:
    instances: list[Json]
    waits_for: str | None
    # What is amiss although it serves, such as a missing standby.
    remarks: list[str]
    # Each object that is in ERROR, with the reason.
    errors: list[Json]
    refused: int
    lacks_standby: bool
    # Monotonic times, or NEVER.
    unserved_since: float
    pending_since: float

    @property
    def stage(self) -> str | None:
        """How far a move has got."""
        for state, words in STAGES.items():
            if hosts := [each["host"] for each in self.instances if each["state"] == state]:
                return f"{words} {' and '.join(hosts)}"
        return None

    @property
    def hindrance(self) -> str | None:
        troubles = (each["trouble"] for each in self.instances if each["state"] == "joining")
        return next(filter(None, troubles), self.waits_for)


def of(turn: Turn, seen: Verdict) -> Account:
    crew = turn.crew
    passed_over = [f"{host} was passed over: {reason}" for host, reason in crew.shunned.items()]
    standbys = [each for each in crew.admitted if each.role == "standby" and each.is_in_touch]
    return Account(
        instances=[_instance(turn, crew.instances[host]) for host in sorted(crew.instances)],
        waits_for=turn.obstacle or (f"it is moving from {crew.mover.host}" if crew.mover and not crew.remark else None),
        remarks=[*filter(None, [crew.remark, crew.leftover]), *passed_over],
        errors=[
            {"type": SINGULAR[node.kind], "id": node.id, "reason": reason}
            for node in turn.tree.walk()
            if (reason := _why_in_error(turn, seen, node))
        ],
        refused=len(seen.refusals),
        lacks_standby=turn.wanted > 1 and not standbys and not turn.is_rehearsal,
        unserved_since=crew.unserved_since if turn.wanted or crew.dispossession else NEVER,
        pending_since=NEVER if crew.pending_since is None or turn.is_rehearsal else crew.pending_since,
    )


def for_tenant(turn: Turn, seen: Verdict, has_failed: bool) -> list[str] | None:
    """Reasons that name no host. None if the last ones should stand, because this step knows no better."""
    nodes = list(turn.tree.walk())
    found = [f"{SINGULAR[node.kind]} {node.id}: {seen.refusals[node.id]}" for node in nodes if node.id in seen.refusals]
    if not turn.obstacle:
        return found
    # A failover has no time for it.
    is_unserved = turn.now - turn.crew.unserved_since >= PATIENCE
    if is_unserved or (has_failed and any(node.provisioning != ACTIVE for node in nodes)):
        return [turn.for_tenant or OPERATORS_MATTER, *found]
    return None


def _instance(turn: Turn, instance: Instance) -> Json:
    base = instance.wiring.base
    fixed = base and neutron.fixed_ip(base, turn.needs.vips[0][0])
    trouble = instance.report.trouble if instance.report and instance.is_in_touch else None
    return {
        "host": instance.host,
        # The last report of a host that is not heard may be untrue.
        "role": instance.role if instance.role and instance.is_in_touch else "unknown",
        "state": "lost" if instance.is_lost else instance.phase.name.lower(),
        "address": fixed["ip_address"] if fixed else None,
        "port_id": base["id"] if base else None,
        "trouble": instance.lack if instance.phase == Phase.JOINING else trouble,
    }


def _why_in_error(turn: Turn, seen: Verdict, node: Node) -> str | None:
    if node.id in seen.refusals:
        return seen.refusals[node.id]
    if turn.obstacle and (node.provisioning == ERROR or (turn.is_hopeless and node is turn.tree)):
        return turn.obstacle
    if seen.operating.get(node.id) != ERROR:
        return None
    if turn.crew.unserved_since < NEVER:
        return turn.obstacle
    if node.kind == "listeners" and (closers := [text for text in seen.refusals.values() if node.id in text]):
        return closers[0]
    trouble = turn.crew.model.report.trouble if turn.crew.model and turn.crew.model.report else None
    return (node.kind in ("loadbalancers", "listeners") and trouble) or FAILING.get(node.kind)
