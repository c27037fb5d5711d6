"""The hosts as a leader sees them: who is there, what is placed where, and how to send them orders."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from . import Json
from .fleet import Condition, Fleet, Heartbeat

# Takes a host, or None for all of them, a method and its arguments.
Cast = Callable[[str | None, str, dict[str, Any]], None]
# For how long a host that has failed to connect a port is the last choice.
DISGRACE = 300.0


class Demand(NamedTuple):
    """What a new instance asks of a host."""

    zone: str | None
    size: int
    avoid: Container[str] = ()
    only: str | None = None


def fullness(load: int, capacity: int | None, capacities: Iterable[int | None]) -> float:
    """A host with no limit counts as one of the largest."""
    return load / (capacity or max(filter(None, capacities), default=1))


def lack_of_room(host: str, load: int, capacity: int | None, size: int) -> str | None:
    if capacity is None or load + size <= capacity:
        return None
    return f"{host} has a load of {load} of {capacity}, and no room for {size} more"


class Hosts:
    def __init__(self, fleet: Fleet, lock: threading.RLock, cast: Cast) -> None:
        """`lock` guards the fleet, which outlives a leader's term."""
        self._fleet, self._lock, self._cast = fleet, lock, cast
        # A copy of Neutron's bindings, for choosing by load and for finding a dead host's load balancers at once.
        self._hosts_of: dict[str, set[str]] = {}
        self._placed_on: dict[str, set[str]] = defaultdict(set)
        self._sizes: dict[str, int] = {}
        self._load: Counter[str] = Counter()
        self._has_freed_room = False
        # Those whose inventory is known. Another may still have an old copy, with counts that are in the totals.
        self._searched: set[str] = set()
        self._wired_at: dict[str, float] = {}
        self._disgraced_at: dict[str, float] = {}
        self._version = 0

    @contextmanager
    def fleet(self) -> Iterator[Fleet]:
        with self._lock:
            yield self._fleet

    def next_version(self) -> int:
        """Microseconds of the wall clock, or more if another controller's clock has been seen to be ahead."""
        with self._lock:
            self._version = max(self._version + 1, time.time_ns() // 1000)
            return self._version

    def saw_version(self, version: int) -> None:
        with self._lock:
            self._version = max(self._version, version)

    def placed_on(self, host: str) -> set[str]:
        with self._lock:
            return set(self._placed_on[host])

    def holders(self) -> set[str]:
        with self._lock:
            return {host for host, ids in self._placed_on.items() if ids}

    def placements(self) -> dict[str, set[str]]:
        with self._lock:
            return {id: set(hosts) for id, hosts in self._hosts_of.items()}

    def place(self, id: str, hosts: Iterable[str], size: int = 1) -> None:
        with self._lock:
            before, size_before, now = self._hosts_of.pop(id, set()), self._sizes.pop(id, 0), set(hosts)
            for host in before:
                self._placed_on[host].discard(id)
                self._load[host] -= size_before
            for host in now:
                self._hosts_of[id], self._sizes[id] = now, size
                self._placed_on[host].add(id)
                self._load[host] += size
                self._fleet.expect(host, time.monotonic())
            self._has_freed_room |= any(self.of(host).capacity for host in before - now)

    def has_freed_room(self) -> bool:
        """Since the last call, on a host with a capacity."""
        with self._lock:
            has_freed, self._has_freed_room = self._has_freed_room, False
            return has_freed

    def note_inventory(self, host: str, is_known: bool) -> bool:
        """Says whether that is news."""
        with self._lock:
            was_known = host in self._searched
            (self._searched.add if is_known else self._searched.discard)(host)
            return was_known != is_known

    def note_wiring(self, host: str, has_worked: bool) -> None:
        (self._wired_at if has_worked else self._disgraced_at)[host] = time.monotonic()

    def last_wired_at(self, host: str) -> float:
        return self._wired_at.get(host, float("-inf"))

    def objection(self, host: str, demand: Demand) -> str | None:
        """Why the host cannot take the instance."""
        with self._lock:
            beat, condition = self.heartbeat(host), self.of(host)
            if beat is None:
                return self._fleet.why_no_orders(host)
            if demand.zone not in (None, beat.zone):
                return f"{host} is not in zone {demand.zone}"
            if not condition.takes_instances:
                return condition.unfit or f"on {host}, {self._fleet.state(host, time.monotonic())[1]}"
            return self._lack_of_room(beat, demand)

    def _lack_of_room(self, beat: Heartbeat, demand: Demand) -> str | None:
        return lack_of_room(beat.host, self._load[beat.host], beat.capacity, demand.size)

    def _considered(self, demand: Demand) -> list[Heartbeat]:
        beats = self._fleet.reachable(time.monotonic()).values()
        return [beat for beat in beats if beat.host not in demand.avoid and demand.only in (None, beat.host)]

    def is_any_full(self, demand: Demand) -> bool:
        with self._lock:
            return any(
                demand.zone in (None, it.zone) and self._lack_of_room(it, demand) for it in self._considered(demand)
            )

    def candidates(self, demand: Demand) -> list[str]:
        """The hosts that can take an instance, the best first."""

        def rank(beat: Heartbeat) -> tuple[bool, bool, float, str]:
            host = beat.host
            is_in_disgrace = self._disgraced_at.get(host, float("-inf")) > max(now - DISGRACE, self.last_wired_at(host))
            share = fullness(self._load[host] + demand.size, beat.capacity, capacities)
            return host not in self._searched, is_in_disgrace, share, host

        with self._lock:
            now = time.monotonic()
            able = [beat for beat in self._considered(demand) if not self.objection(beat.host, demand)]
            capacities = {beat.capacity for beat in able}
            return [beat.host for beat in sorted(able, key=rank)]

    def claim(self, id: str, demand: Demand) -> str | None:
        """Counts the choice at once, so that load balancers that move together spread out."""
        with self._lock:
            host = next((host for host in self.candidates(demand) if host in self._searched), None)
            if host:
                self.place(id, self._hosts_of.get(id, set()) | {host}, demand.size)
            return host

    def overview(self) -> Json:
        def describe(name: str, beat: Heartbeat | None) -> Json:
            state, reason = self._fleet.state(name, time.monotonic())
            return {
                "name": name,
                "zone": beat and beat.zone,
                "state": state,
                "version": beat and beat.version,
                "instances": len(self._placed_on[name]),
                "load": self._load[name],
                "capacity": beat and beat.capacity,
                "draining": bool(beat and beat.is_draining),
                "reason": reason,
            }

        with self._lock:
            hosts = [describe(*each) for each in sorted(self._fleet.last_heartbeats().items())]
            return {"hosts": hosts, "is_capped": self._fleet.is_capped}

    def of(self, host: str) -> Condition:
        with self._lock:
            return self._fleet.condition(host, time.monotonic())

    def heartbeat(self, host: str) -> Heartbeat | None:
        with self._lock:
            return self._fleet.heartbeat(host, time.monotonic())

    def order(self, host: str, method: str, **arguments: Any) -> None:
        """It is left unsent if the host cannot be reached now."""
        if beat := self.heartbeat(host):
            self._cast(host, method, {"clock": beat.clock, **arguments})

    def call_roll(self) -> None:
        with self._lock:
            clocks = {host: beat.clock for host, beat in self._fleet.reachable(time.monotonic()).items()}
        self._cast(None, "roll_call", {"clocks": clocks})
