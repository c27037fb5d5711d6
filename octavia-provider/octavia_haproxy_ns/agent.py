"""The part that runs in octavia-driver-agent: it hears the hosts, contends for the lock, and leads while it has that.

Hosts send heartbeats, reports, inventories and statistics to the fanout topic CONTROLLERS; the leader sends a roll call
to all hosts, and orders to each, on HOSTS. Commands put their questions on CONTROLLERS, and listen on ANSWERS.
"""

import contextlib
import gc
import logging
import socket
import sys
import threading
import time
import uuid
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from importlib import metadata
from typing import Any, Protocol, TypeVar

import oslo_messaging as messaging
from oslo_config import cfg

from . import Json, broker, database, metrics, options, release
from .certificates import Secrets
from .fleet import BEAT, QUIET, SILENCE, Fleet, Heartbeat
from .leader import Leader, repeat
from .leadership import Leadership, Lock
from .statuses import Report
from .topics import ANSWERS, CONTROLLERS, HOSTS

LOG = logging.getLogger(__name__)

# What hosts have reported in this time before a controller leads may have been heard by no leader.
INTERREGNUM = 30.0

Message = TypeVar("Message", Heartbeat, Report)


class Event(Protocol):
    def wait(self, timeout: float | None = None) -> bool: ...


def parse(kind: type[Message], arguments: Json) -> Message:
    """Ignores what a later host may add."""
    return kind(**{field.name: arguments[field.name] for field in fields(kind) if field.name in arguments})


class Agent:
    def __init__(self, transport: Any, notifier: Any) -> None:
        self._to_controllers = messaging.get_rpc_client(transport, messaging.Target(topic=CONTROLLERS), retry=0)
        self._to_hosts = messaging.get_rpc_client(transport, messaging.Target(topic=HOSTS), retry=0)
        self._to_commands = messaging.get_rpc_client(transport, messaging.Target(topic=ANSWERS), retry=0)
        self._notifier, settings = notifier, options.load()
        self.name = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        self.fleet, self.fleet_lock = Fleet(time.monotonic(), settings.max_evacuated_percent), threading.RLock()
        self._echoed = threading.Condition(self.fleet_lock)
        self._leadership = Leadership(Lock(settings.coordination_url, database.url(), self.name))
        self.leader: Leader | None = None
        # They outlast a break in leadership, unless another controller has led and may have fetched newer ones.
        self._secrets: dict[str, Secrets] = {}
        self._last_term = 0
        # When hosts last reported, and on what, while it did not lead.
        self.overheard: deque[tuple[float, str]] = deque(maxlen=1000)
        self._stopped = threading.Event()
        # When each was last heard, and its version.
        self.controllers: dict[str, tuple[float, str | None]] = {}
        self._version = metadata.version("octavia-haproxy-ns")
        # Why it must not work with this Octavia.
        self._mismatch: str | None = "it has not read the database's schema yet"
        self.answering = ThreadPoolExecutor(1)
        self._exporter: metrics.Exporter | None = None

    def start(self) -> None:
        if address := options.load().metrics_address:
            try:
                self._exporter = metrics.Exporter(address, self._reading)
            except (OSError, ValueError) as error:
                # Failovers matter more, and a scrape that fails raises an alert.
                LOG.error("Metrics cannot be served at metrics_address: %s", error)
        repeat(2 * BEAT, self._check_schema, self._stopped)
        repeat(BEAT, self._send_beacon, self._stopped)
        repeat(BEAT / 2, self._contend, self._stopped)
        repeat(BEAT / 4, self._tick, self._stopped)

    def stop(self) -> None:
        self._stopped.set()
        if self.leader:
            self.leader.stop()
        self._leadership.resign()
        self.answering.shutdown(wait=False, cancel_futures=True)
        if self._exporter:
            self._exporter.close()

    def _check_schema(self) -> None:
        try:
            release.check()
            self._mismatch = None
        except release.Unsupported as error:
            if str(error) != self._mismatch:
                LOG.error("Controller %s does not lead: %s", self.name, error)
            self._mismatch = str(error)

    def _reading(self) -> metrics.Reading:
        leader = self._current_leader()
        return metrics.Reading(
            hears_broker=time.monotonic() - self.fleet.echo < QUIET,
            knows_schema=self._mismatch is None,
            leads=leader is not None,
            fleet=leader.desk.answer(self.name, "hosts", {}) if leader else None,
            accounts=leader.reconciler.accounts.copy() if leader else {},
        )

    def _current_leader(self) -> Leader | None:
        leader = self.leader
        return leader if leader and leader.tenure.is_current else None

    def answer(self, asker: str, number: int, subject: str, arguments: Json) -> None:
        """Every controller says that it is there, so that the command can tell why nobody leads."""
        leader, now = self._current_leader(), time.monotonic()
        reply: Json = {"controller": self.name, "leads": leader is not None, "fault": self._mismatch}
        heard = self.controllers.copy().items()
        reply["controllers"] = {name: version for name, (at, version) in heard if now - at < QUIET}
        try:
            reply["answer"] = leader.desk.answer(asker, subject, arguments) if leader else None
        except Exception as error:
            LOG.exception("The question %r failed", subject)
            reply["error"] = str(error)
        self._to_commands.prepare(fanout=True).cast({}, "reply", asker=asker, number=number, reply=reply)

    def _cast(self, host: str | None, method: str, arguments: Json) -> None:
        client = self._to_hosts.prepare(server=host) if host else self._to_hosts.prepare(fanout=True)
        client.cast({}, method, **arguments)

    def _send_beacon(self) -> None:
        beacon = {"name": self.name, "sent_at": time.monotonic(), "version": self._version}
        self._to_controllers.prepare(fanout=True).cast({}, "beacon", **beacon)

    def hear_echo(self, sent_at: float) -> None:
        with self._echoed:
            self.fleet.echo = max(self.fleet.echo, sent_at)
            self._echoed.notify_all()

    def _catch_up(self) -> bool:
        """Waits for a beacon to come back, behind all that hosts have sent so far. Says whether it did in time."""
        now = time.monotonic()
        # The regular beacons log it.
        with contextlib.suppress(Exception):
            self._send_beacon()
        with self._echoed:
            return self._echoed.wait_for(lambda: self.fleet.echo >= now, QUIET)

    def _contend(self) -> None:
        """A controller that does not hear its own beacons makes way for one that does."""
        with self.fleet_lock:
            is_able, highest_term = time.monotonic() - self.fleet.echo < 2 * SILENCE, self.fleet.highest_term()
        self._leadership.tend(is_able and not self._mismatch, highest_term)
        tenure = self._leadership.tenure
        if self.leader and self.leader.tenure is not tenure:
            LOG.warning("Controller %s no longer leads", self.name)
            self.leader.stop()
            self._last_term, self.leader = self.leader.tenure.term, None
        if self.leader is None and tenure and tenure.is_current:
            if highest_term > self._last_term:
                self._secrets = {}
            try:
                self.leader = Leader(tenure, self.fleet, self.fleet_lock, self._cast, self._notifier, self._secrets)
            except Exception:
                self._leadership.resign()
                raise
            LOG.info("Controller %s leads", self.name)
            recent = [id for at, id in self.overheard.copy() if time.monotonic() - at < INTERREGNUM]
            self.leader.start(recent, self._catch_up)

    def _tick(self) -> None:
        leader = self.leader
        with self.fleet_lock:
            now = time.monotonic()
            self.fleet.tick(now, leader.hosts.holders() if leader else None)
            conditions = self.fleet.conditions(now)
        if leader:
            leader.note_conditions(conditions)


class Endpoint:
    """What arrives on CONTROLLERS. Heartbeats share these threads, so nothing here may wait."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def beacon(self, context: Json, name: str, sent_at: float, version: str | None = None, **later: Any) -> None:
        self._agent.controllers[name] = time.monotonic(), version
        if name == self._agent.name:
            self._agent.hear_echo(sent_at)

    def question(self, context: Json, asker: str, number: int, subject: str, arguments: Json, **later: Any) -> None:
        self._agent.answering.submit(self._agent.answer, asker, number, subject, arguments)

    def heartbeat(self, context: Json, **arguments: Any) -> None:
        with self._agent.fleet_lock:
            self._agent.fleet.hear_host(parse(Heartbeat, arguments), time.monotonic())

    def report(self, context: Json, **arguments: Any) -> None:
        if leader := self._agent.leader:
            leader.workers.hear_report(parse(Report, arguments))
        else:
            self._agent.overheard.append((time.monotonic(), arguments["id"]))

    def inventory(self, context: Json, host: str, marks: dict[str, str], **later: Any) -> None:
        if leader := self._agent.leader:
            leader.inventories[host] = marks

    def statistics(self, context: Json, host: str, shares: dict[str, Json], **later: Any) -> None:
        if leader := self._agent.leader:
            for id, share in shares.items():
                leader.reconciler.hear_share(id, host, share["own"], share["inherited"])


def run(exit_event: Event) -> None:
    # A thread that reads a message or a row waits this long for a busy one, after each of a dozen system calls.
    sys.setswitchinterval(0.0005)
    # A full collection stops every thread, for most of a second in a large cloud. This makes one rare.
    gc.set_threshold(10_000)
    # This process was forked, so it cannot share its parent's connections.
    transport = broker.connect(cfg.CONF)
    try:
        agent = Agent(transport, messaging.Notifier(messaging.get_notification_transport(cfg.CONF)))
        target = messaging.Target(topic=CONTROLLERS, server=socket.gethostname())
        server = messaging.get_rpc_server(transport, target, [Endpoint(agent)])
        server.start()
        agent.start()
        exit_event.wait()
        agent.stop()
        server.stop()
        server.wait()
    finally:
        transport.cleanup()
