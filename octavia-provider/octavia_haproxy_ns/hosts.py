"""The hosts as the reconciler sees them: who is there, what is placed where, and how to send them orders."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

from .fleet import Fleet, Heartbeat

# Takes a host, or None for all of them, a method and its arguments.
Cast = Callable[[str | None, str, dict[str, Any]], None]


class Hosts:
    def __init__(self, fleet: Fleet, cast: Cast) -> None:
        self._fleet = fleet
        self._cast = cast
        self._lock = threading.RLock()
        # A copy of Neutron's bindings, for choosing by load and for finding a dead host's load balancers at once.
        self._placements: dict[str, str] = {}
        self._load: Counter[str] = Counter()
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

    def host_of(self, id: str) -> str | None:
        return self._placements.get(id)

    def placed_on(self, hosts: Container[str]) -> list[str]:
        with self._lock:
            return [id for id, host in self._placements.items() if host in hosts]

    def place(self, id: str, host: str | None) -> None:
        with self._lock:
            if old := self._placements.pop(id, None):
                self._load[old] -= 1
            if host:
                self._placements[id] = host
                self._load[host] += 1
                self._fleet.expect(host, time.monotonic())

    def learn(self, placements: dict[str, str]) -> None:
        """From a listing, which may be older than what is known."""
        for id, host in placements.items():
            with self._lock:
                if id not in self._placements:
                    self.place(id, host)

    def forget_placements(self) -> None:
        with self._lock:
            self._placements.clear()
            self._load.clear()

    def choose(self, id: str, zone: str | None, avoid: Container[str]) -> str | None:
        """Counts the choice at once, so that load balancers that move together spread out."""
        with self._lock:
            hosts = self._fleet.candidates(zone, self._load, time.monotonic())
            host = next((host for host in hosts if host not in avoid), None)
            if host:
                self.place(id, host)
            return host

    def older_than(self, format: int) -> set[str]:
        """The reachable hosts that cannot read a snapshot of this format."""
        with self._lock:
            return {host for host, beat in self._fleet.reachable(time.monotonic()).items() if beat.format < format}

    def heartbeat(self, host: str) -> Heartbeat | None:
        """None if the host cannot be reached now."""
        with self._lock:
            return self._fleet.reachable(time.monotonic()).get(host)

    def order(self, beat: Heartbeat, method: str, **arguments: Any) -> None:
        self._cast(beat.host, method, {"clock": beat.clock, **arguments})

    def call_roll(self) -> None:
        with self._lock:
            clocks = {host: beat.clock for host, beat in self._fleet.reachable(time.monotonic()).items()}
        self._cast(None, "roll_call", {"leader": f"{self._fleet.name} {self._fleet.term}", "clocks": clocks})
