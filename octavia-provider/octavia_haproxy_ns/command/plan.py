"""Which instances to move, and where to. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple

from .. import Json
from ..catalogue import Entry
from ..errand import Wish
from ..hosts import fullness, lack_of_room

# By load balancer and host: "active", "standby", a word for one that is neither, or None if that is not known yet.
Roles = dict[str, dict[str, str | None]]


class Step(NamedTuple):
    entry: Entry
    wish: Wish
    # Why it cannot be done.
    obstacle: str | None = None


class Board:
    """The hosts' loads as they would be after the steps so far."""

    def __init__(self, hosts: list[Json], roles: Roles) -> None:
        self.hosts, self._roles = {host["name"]: dict(host) for host in hosts}, roles
        self._capacities = {host["capacity"] for host in hosts}

    def fullness(self, name: str, more: int = 0) -> float:
        return fullness(self.hosts[name]["load"] + more, self.hosts[name]["capacity"], self._capacities)

    def objection(self, name: str, entry: Entry) -> str | None:
        host = self.hosts[name]
        if host["state"] != "up":
            return f"{name} is {host['state']}: {host['reason']}"
        if host["draining"]:
            return f"{name} is draining"
        if entry.zone not in (None, host["zone"]):
            return f"{name} is not in zone {entry.zone}"
        if name in self._roles.get(entry.id, ()):
            return f"{name} has an instance of it already"
        return lack_of_room(name, host["load"], host["capacity"], entry.size)

    def emptiest(self, entry: Entry, names: Iterable[str]) -> str | None:
        able = (name for name in names if not self.objection(name, entry))
        return min(able, key=lambda name: (self.fullness(name, entry.size), name), default=None)

    def step(self, entry: Entry, source: str, target: str | None = None) -> Step:
        """With no `target`, to the host that placement would try first."""
        target = target or self.emptiest(entry, self.hosts)
        if target is None:
            zone = f" in zone {entry.zone}" if entry.zone else ""
            return Step(entry, Wish(source), f"no other host{zone} is up, not draining, and has room for it")
        if obstacle := self.objection(target, entry):
            return Step(entry, Wish(source, target), obstacle)
        self.hosts[source]["load"] -= entry.size
        self.hosts[target]["load"] += entry.size
        return Step(entry, Wish(source, target))


def drain(hosts: list[Json], roles: Roles, entries: dict[str, Entry], host: str) -> list[Step]:
    board = Board(hosts, roles)
    here = [entries[id] for id in sorted(roles.keys() & entries.keys()) if host in roles[id]]
    return [board.step(entry, host) for entry in sorted(here, key=lambda entry: -entry.size)]


def rebalance(hosts: list[Json], roles: Roles, entries: dict[str, Entry]) -> list[Step]:
    """Each step leaves its target emptier than its source was, so a second run undoes none."""
    board = Board(hosts, roles)
    movable: dict[str, list[Entry]] = {name: [] for name, host in board.hosts.items() if host["state"] == "up"}
    is_settled = (
        id for id in sorted(roles.keys() & entries.keys()) if {*roles[id].values()} <= {"active", "standby", None}
    )
    for id in is_settled:
        for name in roles[id].keys() & movable.keys():
            movable[name].append(entries[id])
    for name, here in movable.items():
        # The last is tried first. Moving a standby ends no connection, and a large one saves several moves.
        here.sort(key=lambda entry: (roles[entry.id][name] == "standby", entry.size))

    steps: dict[str, Step] = {}
    # No host both gives and takes, so the steps can run in any order.
    targets = set(movable)
    while sources := [name for name, here in movable.items() if here]:
        source = max(sources, key=lambda name: (board.fullness(name), name))
        entry = movable[source].pop()
        target = None if entry.id in steps else board.emptiest(entry, targets)
        if target and board.fullness(target, entry.size) < board.fullness(source):
            steps[entry.id] = board.step(entry, source, target)
            targets.discard(source)
            movable[target] = []
    return list(steps.values())
