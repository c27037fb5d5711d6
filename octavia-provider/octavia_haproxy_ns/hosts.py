"""The hosts as a leader sees them: who is there, what is placed where, and how to send them orders."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .fleet import Condition, Fleet, Heartbeat

# Takes a host, or None for all of them, a method and its arguments.
Cast = Callable[[str | None, str, dict[str, Any]], None]
# For how long a host that has failed to connect a port is the last choice.
DISGRACE = 300.0


class Hosts:
    def __init__(self, fleet: Fleet, lock: threading.RLock, cast: Cast) -> None:
        """`lock` guards the fleet, which outlives a leader's term."""
        self._fleet, self._lock, self._cast = fleet, lock, cast
        # A copy of Neutron's bindings, for choosing by load and for finding a dead host's load balancers at once.
        self._hosts_of: dict[str, set[str]] = {}
        self._placed_on: dict[str, set[str]] = defaultdict(set)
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

    def place(self, id: str, hosts: Iterable[str]) -> None:
        with self._lock:
            for host in self._hosts_of.pop(id, ()):
                self._placed_on[host].discard(id)
            for host in hosts:
                self._hosts_of.setdefault(id, set()).add(host)
                self._placed_on[host].add(id)
                self._fleet.expect(host, time.monotonic())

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

    def candidates(self, zone: str | None, avoid: Container[str]) -> list[str]:
        """The hosts that can take an instance, the best first."""

        def rank(host: str) -> tuple[bool, bool, int, str]:
            is_in_disgrace = self._disgraced_at.get(host, float("-inf")) > max(now - DISGRACE, self.last_wired_at(host))
            return host not in self._searched, is_in_disgrace, len(self._placed_on[host]), host

        with self._lock:
            now = time.monotonic()
            in_zone = (host for host, beat in self._fleet.reachable(now).items() if zone in (None, beat.zone))
            return sorted((host for host in in_zone if host not in avoid and self.of(host).takes_instances), key=rank)

    def claim(self, id: str, zone: str | None, avoid: Container[str]) -> str | None:
        """Counts the choice at once, so that load balancers that move together spread out."""
        with self._lock:
            host = next((host for host in self.candidates(zone, avoid) if host in self._searched), None)
            if host:
                self.place(id, self._hosts_of.get(id, set()) | {host})
            return host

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
