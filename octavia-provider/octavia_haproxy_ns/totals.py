"""A load balancer's traffic, summed over its instances and carried on past those that have gone. No I/O."""

import threading

from . import Json

GAUGE = "active_connections"
GROWING = ("total_connections", "bytes_in", "bytes_out", "request_errors")
COUNTERS = (GAUGE, *GROWING)

# Counters by listener.
Counts = dict[str, Json]


class Totals:
    """The sum never falls: whatever it would lose becomes `inherited`, which hosts store for the next leader."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._own: dict[str, Counts] = {}
        self._inherited: Counts = {}
        self._sum: Counts = {}
        # None until the instances are known.
        self._hosts: set[str] | None = None
        self._down: set[str] = set()

    def begin(self, host: str) -> None:
        """For an instance that is new, and so need not be heard first."""
        with self._lock:
            self._own[host] = {}
            if self._hosts is not None:
                self._hosts.add(host)

    def presume(self, hosts: set[str], recorded: Counts) -> None:
        """Lets a new leader count on Neutron's word, until a step knows better."""
        with self._lock:
            if hosts and self._hosts is None and not self._own:
                self._hosts, self._sum = hosts, recorded

    def expect(self, hosts: set[str], down: set[str], recorded: Counts) -> Counts:
        """Gives the sums that have changed. `recorded` is what Octavia has for each listener."""
        with self._lock:
            self._hosts, self._down = hosts, down
            self._own = {host: own for host, own in self._own.items() if host in hosts}
            self._sum = {listener: self._sum.get(listener, counters) for listener, counters in recorded.items()}
            return self._add_up()

    def hear(self, host: str, own: Counts, inherited: Counts) -> Counts:
        with self._lock:
            if self._hosts is not None and host not in self._hosts:
                return {}
            self._own[host] = own
            for listener, counters in inherited.items():
                self._raise_inherited(listener, counters)
            return self._add_up()

    def inherited(self) -> Counts:
        with self._lock:
            nothing = dict.fromkeys(COUNTERS, 0)
            return {listener: nothing | self._inherited.get(listener, {}) for listener in self._sum}

    def _raise_inherited(self, listener: str, least: Json) -> Json:
        before = self._inherited.get(listener, {})
        self._inherited[listener] = {name: max(before.get(name, 0), least[name]) for name in GROWING}
        return self._inherited[listener]

    def _add_up(self) -> Counts:
        if self._hosts is None or self._hosts - self._own.keys():
            return {}
        changed = {}
        for listener, before in self._sum.items():
            shares = {host: own[listener] for host, own in self._own.items() if listener in own}
            counted = {name: sum(share[name] for share in shares.values()) for name in GROWING}
            inherited = self._raise_inherited(listener, {name: before[name] - counted[name] for name in GROWING})
            now = {name: counted[name] + inherited[name] for name in GROWING}
            now[GAUGE] = sum(share[GAUGE] for host, share in shares.items() if host not in self._down)
            if now != before:
                changed[listener] = now
        self._sum |= changed
        return changed
