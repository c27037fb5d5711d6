"""Which hosts are alive and well. No I/O: the caller gives the time, in monotonic seconds."""

import logging
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from .snapshot import FORMAT

LOG = logging.getLogger(__name__)

# Hosts and controllers each send one message in this time.
BEAT = 1.0
# After this long without one, something is wrong with the sender or with the way to it.
QUIET = 3.0
# A host that is silent for this long, while others are heard, is dead. Hosts stop trusting their orders sooner.
SILENCE = 5.0
# Allowed instead to a host that said it is restarting, and to all of them after an outage, to reconnect.
GRACE = 30.0


@dataclass(frozen=True)
class Heartbeat:
    host: str
    # The host's own clock. Orders repeat it, which lets the host refuse those that were delayed.
    clock: int
    # For sealing; new with each start of the agent.
    key: str
    zone: str
    is_draining: bool
    is_stopping: bool
    # The snapshot format that it reads.
    format: int = 1
    # The highest that it has seen.
    term: int = 0
    # Why traffic may not reach it.
    fault: str | None = None
    version: str | None = None
    # The most load that it takes, if there is a limit.
    capacity: int | None = None


class Condition(NamedTuple):
    """What follows from a host's heartbeats. The texts are reasons."""

    # It must be taken to serve nothing.
    down: str | None = None
    # Its instances are replaced without its help.
    is_lost: bool = False
    # Its instances should move.
    unfit: str | None = None
    # It may be unable to hear a new instance.
    is_impaired: bool = False
    takes_orders: bool = False
    takes_instances: bool = False
    capacity: int | None = None


@dataclass
class Host:
    heard_at: float
    # None for one that Neutron names but that this controller has never heard.
    beat: Heartbeat | None = None
    faultless_at: float = 0.0
    is_dead: bool = False
    is_evacuated: bool = False


class Fleet:
    def __init__(self, now: float, max_evacuated_percent: int) -> None:
        self._most_evacuated = max_evacuated_percent / 100
        self._hosts: dict[str, Host] = {}
        # Those whose L2 agent Neutron takes for dead.
        self.unwired: Container[str] = ()
        # When the last of our own beacons to come back was sent. It shares a queue with the heartbeats.
        self.echo = float("-inf")
        self._deaf_at = self._outage_at = self._ticked_at = now
        self.is_capped = False

    def hear_host(self, beat: Heartbeat, now: float) -> None:
        host = self._hosts.setdefault(beat.host, Host(now, faultless_at=now))
        if host.beat is None or host.is_dead:
            LOG.info("Host %s is alive in zone %s", beat.host, beat.zone)
        elif host.beat.key == beat.key and host.beat.clock > beat.clock:
            return
        if beat.fault is None:
            host.faultless_at = now
        host.heard_at, host.beat, host.is_dead = now, beat, False

    def expect(self, host: str, now: float) -> None:
        self._hosts.setdefault(host, Host(now, faultless_at=now))

    def highest_term(self) -> int:
        return max((host.beat.term for host in self._hosts.values() if host.beat), default=0)

    def tick(self, now: float, holders: Container[str] | None) -> None:
        """`holders` are the hosts that have instances, if that is known."""
        if now - self.echo >= QUIET or now - self._ticked_at >= QUIET:
            self._deaf_at = now
        self._ticked_at = now

        quiet = {name for name, host in self._hosts.items() if now - host.heard_at >= QUIET}
        ailing = {name for name in self._hosts if name in quiet or self._fault(name) or name in self.unwired}
        failed = [name for name in ailing if (name in holders if holders else not self._hosts[name].is_evacuated)]
        most = max(1, self._most_evacuated * (len(self._hosts) - len(ailing) + len(failed)))
        is_capped = len(failed) > most and self._deaf_at < now
        if is_capped and not self.is_capped:
            LOG.error("%d hosts have failed, over max_evacuated_percent: none is evacuated", len(failed))
        self.is_capped = is_capped
        if self._deaf_at == now or is_capped or len(quiet) == len(self._hosts):
            self._outage_at = now

        is_calm = now - self._outage_at >= GRACE
        for name, host in self._hosts.items():
            is_excused = host.beat is None or host.beat.is_stopping
            if is_calm and not host.is_dead and now - host.heard_at >= (GRACE if is_excused else SILENCE):
                LOG.warning("Host %s is dead: silent for %.0f s", name, now - host.heard_at)
                host.is_dead = True
            is_failing = host.is_dead or bool(self._fault(name)) or name in self.unwired
            host.is_evacuated = is_failing and (is_calm or host.is_evacuated)

    def _fault(self, name: str) -> str | None:
        """Not one that passes in a moment."""
        host = self._hosts[name]
        return host.beat.fault if host.beat and host.heard_at - host.faultless_at >= QUIET else None

    def reachable(self, now: float) -> dict[str, Heartbeat]:
        return {name: beat for name in self._hosts if (beat := self.heartbeat(name, now))}

    def heartbeat(self, name: str, now: float) -> Heartbeat | None:
        """None if the host can be given no order now."""
        host = self._hosts.get(name)
        if host and host.beat and not host.beat.is_stopping and host.beat.format == FORMAT:
            return host.beat if now - host.heard_at < QUIET else None
        return None

    def why_no_orders(self, name: str) -> str:
        beat = self._hosts[name].beat if name in self._hosts else None
        if beat is None or beat.format == FORMAT:
            return f"{name} is silent"
        return f"{name} is of another release: upgrade the {'host' if beat.format < FORMAT else 'provider'}"

    def last_heartbeats(self) -> dict[str, Heartbeat | None]:
        return {name: host.beat for name, host in self._hosts.items()}

    def state(self, name: str, now: float) -> tuple[str, str | None]:
        """In a word, and the reason if that is not "up"."""
        host, condition = self._hosts[name], self.condition(name, now)
        silence = f"silent for {now - host.heard_at:.0f} s" if host.beat else "never heard by this leader"
        if host.beat and host.beat.is_stopping:
            return "stopped", f"its agent was stopped, and has been {silence}"
        if host.beat is None or now - host.heard_at >= QUIET:
            return "down" if condition.down else "silent", silence
        if not condition.takes_orders:
            return "incompatible", self.why_no_orders(name)
        fault = host.beat.fault or ("Neutron takes its L2 agent for dead" if name in self.unwired else None)
        return ("faulty", fault) if fault else ("up", None)

    def conditions(self, now: float) -> dict[str, Condition]:
        return {name: self.condition(name, now) for name in self._hosts}

    def condition(self, name: str, now: float) -> Condition:
        self.expect(name, now)
        host, beat = self._hosts[name], self.heartbeat(name, now)
        is_silent = host.is_dead or now - max(host.heard_at, self._deaf_at) >= GRACE
        down = f"{name} is silent" if is_silent else (fault := self._fault(name)) and f"on {name}, {fault}"
        is_impaired, is_draining = host.is_evacuated and name in self.unwired, bool(host.beat and host.beat.is_draining)
        return Condition(
            down=down,
            is_lost=host.is_evacuated and (host.is_dead or bool(self._fault(name))),
            unfit=f"the L2 agent on {name} is dead" if is_impaired else f"{name} is draining" if is_draining else None,
            is_impaired=is_impaired,
            takes_orders=beat is not None,
            takes_instances=beat is not None and not (is_draining or beat.fault or name in self.unwired),
            capacity=beat.capacity if beat else None,
        )
