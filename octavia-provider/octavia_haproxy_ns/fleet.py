"""Which hosts are alive, and which controller leads. No I/O: the caller gives the time, in monotonic seconds."""

import logging
from collections import Counter
from dataclasses import dataclass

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
    # The newest snapshot format that it reads.
    format: int = 1


@dataclass
class Host:
    heard_at: float
    # None for one that Neutron names but that this controller has never heard.
    beat: Heartbeat | None = None
    is_dead: bool = False


class Fleet:
    def __init__(self, name: str, now: float) -> None:
        self.name = name
        self.is_leading = False
        # Counts the times that it has begun to lead. Reports are dropped in between, so hosts must notice each.
        self.term = 0
        self._hosts: dict[str, Host] = {}
        # When each other controller was heard, and whether it led.
        self._peers: dict[str, tuple[float, bool]] = {}
        # When the last of our own beacons to come back was sent. It shares a queue with the heartbeats.
        self._echo = now - QUIET
        self._deaf_at = self._outage_at = self._ticked_at = now

    def hear_host(self, beat: Heartbeat, now: float) -> None:
        known = self._hosts.get(beat.host)
        if known is None or known.beat is None or known.is_dead:
            LOG.info("Host %s is alive in zone %s", beat.host, beat.zone)
        elif known.beat.key == beat.key and known.beat.clock > beat.clock:
            return
        self._hosts[beat.host] = Host(now, beat)

    def hear_controller(self, name: str, sent_at: float, is_leading: bool, now: float) -> None:
        if name == self.name:
            self._echo = max(self._echo, sent_at)
        else:
            self._peers[name] = (now, is_leading)

    def expect(self, host: str, now: float) -> None:
        self._hosts.setdefault(host, Host(now))

    def tick(self, now: float) -> None:
        if now - self._echo >= QUIET or now - self._ticked_at >= QUIET:
            self._deaf_at = now
        self._ticked_at = now
        self._elect(now)

        living = [host for host in self._hosts.values() if not host.is_dead]
        quiet = sum(now - host.heard_at >= QUIET for host in living)
        if self._deaf_at == now or quiet == len(living):
            self._outage_at = now
        if now - self._outage_at < GRACE:
            return
        # Many hosts at once suggests a broker node or a switch, which they may yet get round.
        is_widespread = quiet * 2 > len(living)
        for name, host in self._hosts.items():
            is_excused = is_widespread or host.beat is None or host.beat.is_stopping
            if not host.is_dead and now - host.heard_at >= (GRACE if is_excused else SILENCE):
                LOG.warning("Host %s is dead: silent for %.0f s", name, now - host.heard_at)
                host.is_dead = True

    def _elect(self, now: float) -> None:
        """A leader stays one until it falls silent. Among equals, the lowest name wins."""
        self._peers = {name: peer for name, peer in self._peers.items() if now - peer[0] < QUIET}
        leaders = [name for name, (_, is_leading) in self._peers.items() if is_leading]
        if now - self._deaf_at < 2 * BEAT:
            self.is_leading = False
        elif self.is_leading:
            self.is_leading = all(self.name < name for name in leaders)
        else:
            self.is_leading = not leaders and all(self.name < name for name in self._peers)
            self.term += self.is_leading

    def has_other_leader(self) -> bool:
        return any(is_leading for _, is_leading in self._peers.values())

    def reachable(self, now: float) -> dict[str, Heartbeat]:
        return {
            name: host.beat
            for name, host in self._hosts.items()
            if host.beat and not host.beat.is_stopping and now - host.heard_at < QUIET
        }

    def is_dead(self, name: str) -> bool:
        return name in self._hosts and self._hosts[name].is_dead

    def to_vacate(self) -> set[str]:
        return {name for name, host in self._hosts.items() if host.is_dead or (host.beat and host.beat.is_draining)}

    def candidates(self, zone: str | None, load: Counter[str], now: float) -> list[str]:
        """The hosts that can take a load balancer, the least loaded first."""
        fit = (name for name, beat in self.reachable(now).items() if not beat.is_draining and zone in (None, beat.zone))
        return sorted(fit, key=lambda name: (load[name], name))
