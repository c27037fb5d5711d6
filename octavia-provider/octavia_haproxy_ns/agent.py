"""The part that runs in octavia-driver-agent: threads and messaging around the reconciler.

Every controller hears all hosts, and only the leader acts. Hosts send heartbeats, reports, inventories and statistics
to the fanout topic CONTROLLERS; the leader sends a roll call to all hosts, and orders to each, on HOSTS.
"""

import logging
import socket
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import fields
from typing import Any, Protocol, TypeVar

import oslo_messaging as messaging
from octavia_lib.api.drivers import driver_lib
from oslo_config import cfg

from . import Json, broker, database, neutron, work
from .fleet import BEAT, Fleet, Heartbeat
from .hosts import Hosts
from .network import Network
from .reconciler import RESEND, Reconciler
from .statuses import Report, Update, in_batches

LOG = logging.getLogger(__name__)

CONTROLLERS = "haproxy_ns_controllers"
HOSTS = "haproxy_ns_hosts"
WORKERS = 8
# The rest stay free for users' changes and for failovers.
BACKGROUND_WORKERS = 3
PENDING_POLL = 0.1
AUDIT_INTERVAL = 300.0
STATISTICS_INTERVAL = 2.0
STATISTICS_BATCH = 500

Message = TypeVar("Message", Heartbeat, Report)


class Event(Protocol):
    def wait(self, timeout: float | None = None) -> bool: ...


def parse(kind: type[Message], arguments: Json) -> Message:
    """Ignores what a later host may add."""
    return kind(**{field.name: arguments[field.name] for field in fields(kind) if field.name in arguments})


class Agent:
    def __init__(self, transport: Any) -> None:
        self._to_controllers = messaging.get_rpc_client(transport, messaging.Target(topic=CONTROLLERS), retry=0)
        self._to_hosts = messaging.get_rpc_client(transport, messaging.Target(topic=HOSTS), retry=0)
        paths = cfg.CONF.driver_agent
        self._octavia = driver_lib.DriverLibrary(
            paths.status_socket_path, paths.stats_socket_path, paths.get_socket_path
        )
        self._network = Network(neutron.connect(), database.deployment)
        self.name = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        self.hosts = Hosts(Fleet(self.name, time.monotonic()), self._cast)
        self.reconciler = Reconciler(database.read, self._write, self._network, self.hosts)
        self.queue = work.Queue()
        self.is_leading = False
        # The latest from each host, and of each listener, until a thread gets to them.
        self.inventories: dict[str, dict[str, str]] = {}
        self.statistics: dict[str, Json] = {}
        self._stopped = threading.Event()
        self._vacating: tuple[set[str], set[str]] = (set(), set())
        self._audit_at = 0.0
        self._suspects: set[str] = set()

    def start(self) -> None:
        self._every(BEAT, self._send_beacon)
        self._every(BEAT / 4, self._tick)
        for interval, job in [
            (BEAT, self.hosts.call_roll),
            (PENDING_POLL, self._find_pending),
            (PENDING_POLL, self._check_inventories),
            (STATISTICS_INTERVAL, self._write_statistics),
            (BEAT, self._audit),
        ]:
            self._every(interval, job, only_leading=True)
        for number in range(WORKERS):
            threading.Thread(target=self._work, args=(number < BACKGROUND_WORKERS,), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self.queue.close()

    def _every(self, interval: float, job: Callable[[], None], only_leading: bool = False) -> None:
        def repeat() -> None:
            delay = 0.0
            while not self._stopped.wait(delay):
                delay = interval
                try:
                    if self.is_leading or not only_leading:
                        job()
                except Exception as error:
                    LOG.warning("%s failed: %r", job.__name__, error)
                    delay = max(interval, BEAT)

        threading.Thread(target=repeat, daemon=True).start()

    def _cast(self, host: str | None, method: str, arguments: Json) -> None:
        client = self._to_hosts.prepare(server=host) if host else self._to_hosts.prepare(fanout=True)
        client.cast({}, method, **arguments)

    def _write(self, update: Update) -> None:
        for batch in in_batches(update):
            self._octavia.update_loadbalancer_status(batch)

    def _send_beacon(self) -> None:
        arguments = {"name": self.name, "sent_at": time.monotonic(), "is_leading": self.is_leading}
        self._to_controllers.prepare(fanout=True).cast({}, "beacon", **arguments)

    def _tick(self) -> None:
        now = time.monotonic()
        with self.hosts.fleet() as fleet:
            fleet.tick(now)
            is_leading, has_other_leader = fleet.is_leading, fleet.has_other_leader()
            unfit = fleet.to_vacate()
            fit = fleet.reachable(now).keys() - unfit
        if has_other_leader and not is_leading:
            self.reconciler.forget_everything()
            self._audit_at = 0.0
        if is_leading != self.is_leading:
            LOG.info("Controller %s %s", self.name, "leads" if is_leading else "no longer leads")
            self.is_leading = is_leading
        if is_leading and (unfit, fit) != self._vacating:
            self._vacating = (unfit, fit)
            for id in self.hosts.placed_on(unfit):
                self.queue.add(id)

    def _work(self, may_be_background: bool) -> None:
        while (id := self.queue.take(may_be_background)) is not None:
            retry_after: float | None = RESEND
            try:
                if self.is_leading:
                    retry_after = self.reconciler.step(id)
                elif not self.reconciler.is_known(id):
                    retry_after = None
            except Exception:
                LOG.exception("Load balancer %s: the step failed", id)
            self.queue.finish(id, retry_after)

    def _find_pending(self) -> None:
        for id in database.pending():
            if not self.reconciler.has_taken_up(id):
                self.queue.add(id)

    def _check_inventories(self) -> None:
        while self.inventories:
            host, marks = self.inventories.popitem()
            placed = set(database.vip_ports(among=self._network.vip_ports_on(host)))
            self.hosts.learn(dict.fromkeys(placed, host))
            urgent, outdated = self.reconciler.hear_inventory(host, marks, placed)
            for id in urgent:
                self.queue.add(id)
            for id in outdated:
                self.queue.add_background(id)
            if beat := self.hosts.heartbeat(host):
                # Some may have begun to move while Neutron answered.
                staying = [id for id in marks if id in placed and self.hosts.host_of(id) == host]
                self.hosts.order(beat, "keep", ids=staying)

    def _write_statistics(self) -> None:
        """Those that have waited longest go first, so that under overload all grow stale alike."""
        waiting = list(self.statistics)
        for start in range(0, len(waiting), STATISTICS_BATCH):
            batch = {id: self.statistics.pop(id) for id in waiting[start : start + STATISTICS_BATCH]}
            try:
                self._octavia.update_listener_statistics({"listeners": [{**batch[id], "id": id} for id in batch]})
            except Exception:
                for id, counters in batch.items():
                    self.statistics.setdefault(id, counters)
                raise

    def _audit(self) -> None:
        """Finds what no host's inventory shows: load balancers on absent hosts or on none, and leaks in Neutron."""
        if time.monotonic() < self._audit_at:
            return
        ports = self._network.vip_ports()
        in_neutron = {port.claimed_for for port in ports.values()} | self._network.with_groups()
        placements = {id: ports[port].host if port in ports else "" for id, port in database.vip_ports().items()}
        self.hosts.learn(placements)
        self._vacating = (set(), set())
        for id, host in placements.items():
            if not host:
                self.queue.add_background(id)
        # Another Octavia may share this Neutron, so being unknown to the database is not enough.
        deployment = database.deployment()
        ours = database.deleted() | {port.claimed_for for port in ports.values() if port.deployment == deployment}
        orphans = (in_neutron & ours) - placements.keys()
        # The API makes a VIP port before it commits, so only what two audits in a row find is a leak.
        leaks, self._suspects = orphans & self._suspects, orphans
        self._audit_at = time.monotonic() + AUDIT_INTERVAL
        for id in leaks:
            LOG.info("Load balancer %s does not exist; removing what it has in Neutron", id)
            try:
                self._network.release(id)
            except neutron.Error as error:
                LOG.warning("Load balancer %s: %s", id, error)


class Endpoint:
    """What arrives on CONTROLLERS. Heartbeats share these threads, so nothing here may wait."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def beacon(self, context: Json, name: str, sent_at: float, is_leading: bool, **later: Any) -> None:
        with self._agent.hosts.fleet() as fleet:
            fleet.hear_controller(name, sent_at, is_leading, time.monotonic())

    def heartbeat(self, context: Json, **arguments: Any) -> None:
        with self._agent.hosts.fleet() as fleet:
            fleet.hear_host(parse(Heartbeat, arguments), time.monotonic())

    def report(self, context: Json, **arguments: Any) -> None:
        report = parse(Report, arguments)
        if self._agent.is_leading and self._agent.reconciler.hear_report(report):
            self._agent.queue.add(report.id)

    def inventory(self, context: Json, host: str, marks: dict[str, str], **later: Any) -> None:
        if self._agent.is_leading:
            self._agent.inventories[host] = marks

    def statistics(self, context: Json, host: str, load_balancers: dict[str, Json], **later: Any) -> None:
        for id, listeners in load_balancers.items():
            if self._agent.is_leading and self._agent.hosts.host_of(id) == host:
                self._agent.statistics.update(listeners)


def run(exit_event: Event) -> None:
    # This process was forked, so it cannot share its parent's connections.
    transport = broker.connect(cfg.CONF)
    try:
        agent = Agent(transport)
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
