"""Takes one load balancer a step towards what Octavia's database says.

A step never waits for a host or an L2 agent: it sends what is missing and says when to look again. `Progress` only
saves work. A controller that has lost it starts from the database and Neutron, and arrives at the same place.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from . import Json, neutron, sealing, snapshot, statuses
from .certificates import Secrets, needed_by
from .hosts import Hosts
from .needs import Wiring, needs_of, openings_of
from .network import HYBRID, BindingFailed, Network
from .statuses import Report, Update
from .tree import ERROR, PENDING_DELETE, Node, changed

LOG = logging.getLogger(__name__)

# A change that has not taken effect in this time is given ERROR. Attempts go on, and success clears the ERROR.
DEADLINE = 300.0
RESEND = 2.0
WIRING_POLL = 0.4
SLOWEST_RETRY = 60.0


class Waiting(Exception):
    """For something that should happen by itself."""

    def __init__(self, reason: str, retry_after: float = RESEND) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Rejected(Exception):
    """By the host, which would do so again."""


@dataclass
class Sent:
    host: str
    digest: str
    first_version: int
    last_at: float = float("-inf")


@dataclass
class Progress:
    wiring: Wiring | None = None
    sent: Sent | None = None
    report: Report | None = None
    secrets: Secrets = field(default_factory=Secrets)
    # Hosts that have a copy, perhaps one that they should not.
    holders: set[str] = field(default_factory=set)
    # Whether the host's copy is not what its last report said.
    is_in_doubt: bool = False
    pending_since: float | None = None
    unsettled_since: float | None = None
    retry_at: float = float("inf")


class Reconciler:
    def __init__(
        self, read: Callable[[str], Node | None], write: Callable[[Update], None], network: Network, hosts: Hosts
    ) -> None:
        self._read, self._write, self._network, self._hosts = read, write, network, hosts
        self._progress: dict[str, Progress] = {}

    def _of(self, id: str) -> Progress:
        return self._progress.setdefault(id, Progress())

    def forget_everything(self) -> None:
        self._progress.clear()
        self._hosts.forget_placements()

    def is_known(self, id: str) -> bool:
        return id in self._progress

    def has_taken_up(self, id: str) -> bool:
        """Whether the load balancer's PENDING status has been seen, so that its next step is arranged."""
        progress = self._progress.get(id)
        return progress is not None and progress.pending_since is not None

    def hear_report(self, report: Report) -> bool:
        """Says whether it calls for a step."""
        self._hosts.saw_version(report.version)
        if report.is_removed:
            progress = self._progress.get(report.id)
            if progress:
                progress.holders.discard(report.host)
                progress.is_in_doubt |= report.host == self._hosts.host_of(report.id)
            return progress is not None
        progress = self._of(report.id)
        last = progress.report
        if report.host != self._hosts.host_of(report.id):
            progress.holders.add(report.host)
        elif last and last.host == report.host and last.version > report.version:
            return False
        else:
            progress.report = report
        return True

    def hear_inventory(self, host: str, marks: dict[str, str], placed: set[str]) -> tuple[set[str], set[str]]:
        """Gives the load balancers that are missing or misplaced, and those whose last report may have been lost."""
        urgent, outdated = placed ^ marks.keys(), set()
        for id in marks.keys() & placed:
            report = self._of(id).report
            if report is None or (report.host, report.mark) != (host, marks[id]):
                outdated.add(id)
        for id in marks.keys() - placed:
            self._of(id).holders.add(host)
        for id in urgent | outdated:
            self._of(id).is_in_doubt = True
        return urgent, outdated

    def step(self, id: str) -> float | None:
        """Gives the seconds until the next step, if one is needed."""
        # Taken before the read, so that a later version never describes an earlier state.
        version = self._hosts.next_version()
        tree = self._read(id)
        progress, now = self._of(id), time.monotonic()
        if tree is None:
            self._hosts.place(id, None)
            if self._evict(id, progress, version, keep=None):
                return RESEND
            # What it has in Neutron is left to the audit, because the id may be another deployment's.
            self._forget(id)
            return None
        self._notice_changes(tree, progress, now)
        try:
            if tree.provisioning == PENDING_DELETE:
                self._delete(tree, progress, version)
                return None
            self._serve(tree, progress, version)
        except Exception as error:
            return self._handle_setback(tree, progress, error)
        progress.pending_since = progress.unsettled_since = None
        is_whole = progress.secrets.are_complete and not (progress.wiring and progress.wiring.unreachable)
        progress.retry_at = float("inf") if is_whole else min(progress.retry_at, now + SLOWEST_RETRY)
        if progress.holders:
            return RESEND
        return None if is_whole else progress.retry_at - now

    def _notice_changes(self, tree: Node, progress: Progress, now: float) -> None:
        if progress.is_in_doubt or now >= progress.retry_at:
            progress.is_in_doubt, progress.retry_at = False, float("inf")
            progress.wiring = progress.sent = None
        if progress.unsettled_since is None:
            progress.unsettled_since = now
        if not tree.is_pending:
            progress.pending_since = None
        elif progress.pending_since is None:
            progress.pending_since = progress.unsettled_since = now
            progress.sent = None
            for node in changed(tree):
                progress.secrets.forget(node)
                if node is tree:
                    progress.wiring = None

    def _handle_setback(self, tree: Node, progress: Progress, error: Exception) -> float:
        waited = time.monotonic() - (progress.unsettled_since or 0)
        is_final = isinstance(error, Rejected) or (isinstance(error, neutron.Error) and error.is_final)
        if not isinstance(error, Waiting):
            is_expected = isinstance(error, Rejected | BindingFailed | neutron.Error)
            LOG.warning("Load balancer %s: %s", tree.id, error, exc_info=not is_expected)
            progress.wiring = progress.sent = None
        if not is_final and waited < DEADLINE:
            return error.retry_after if isinstance(error, Waiting) else RESEND
        if tree.is_pending:
            LOG.error("Load balancer %s: the change failed: %s", tree.id, error)
            self._write(statuses.failed(tree))
            progress.pending_since = None
        progress.retry_at = time.monotonic() + SLOWEST_RETRY
        # A host that returns must not wait long for what was stranded.
        return 5 * RESEND if isinstance(error, Waiting) else SLOWEST_RETRY

    def _serve(self, tree: Node, progress: Progress, version: int) -> None:
        needs = needs_of(tree)
        if progress.wiring is None or progress.wiring.needs != needs:
            progress.wiring = self._network.prepare(needs)
            if self._leave_hybrid_host(tree, progress.wiring):
                progress.wiring = self._network.prepare(needs)
        wiring = progress.wiring
        self._network.open(wiring, openings_of(tree))
        host = self._place(tree, wiring, progress)
        self._evict(tree.id, progress, version, keep=host)
        for port in wiring.ports:
            self._network.bind(port, host)
        if wiring.asked_to_leave:
            self._network.forget_move(wiring)

        report = self._deliver(tree, snapshot.describe(tree, wiring), host, progress, version)
        if not all(port.is_wired for port in wiring.ports):
            self._network.refresh_wired(wiring)
            if not all(port.is_wired for port in wiring.ports):
                raise Waiting(f"the L2 agent on {host} has not connected the ports", WIRING_POLL)
            if beat := self._hosts.heartbeat(host):
                self._hosts.order(beat, "announce", id=tree.id)
        self._network.delete_spare_ports(wiring, in_use=report.leftover_ports)
        update = statuses.served(tree, report)
        for node in tree.walk():
            if node.id in report.refusals and node.is_pending:
                LOG.warning("Load balancer %s: %s refused %s: %s", tree.id, host, node.id, report.refusals[node.id])
        self._write(update)

    def _leave_hybrid_host(self, tree: Node, wiring: Wiring) -> bool:
        """Unbinds a load balancer that has yet to serve there, as after a crash while the host was being tried."""
        vip = wiring.ports[0]
        if not vip.is_on_hybrid_host:
            return False
        if tree.provisioning in ("PENDING_CREATE", ERROR) and not vip.is_wired:
            if wiring.must_be_filtered or wiring.unreachable:
                self._network.unbind(vip)
        elif wiring.must_be_filtered:
            LOG.warning("Load balancer %s is not filtered: %s %s. Fail it over", tree.id, vip.host, HYBRID)
        return vip.host is None

    def _place(self, tree: Node, wiring: Wiring, progress: Progress) -> str:
        """Binds the VIP port to another host if it has none, or should leave the one it has and can."""
        old, believed = wiring.host, self._hosts.host_of(tree.id)
        if believed and believed != old:
            progress.holders.add(believed)
        self._hosts.place(tree.id, old)
        with self._hosts.fleet() as fleet:
            is_dead = old is not None and fleet.is_dead(old)
            must_leave = old in fleet.to_vacate()
        if old and not must_leave and old != wiring.asked_to_leave:
            return old

        zone = tree.fields["availability_zone"].get("compute_zone")
        # A host that could not read the snapshot would take the ports and serve nothing.
        outdated = self._hosts.older_than(snapshot.SEALED_FORMAT) if needed_by(tree) else set()
        avoid = outdated | ({old} if old else set())
        while host := self._hosts.choose(tree.id, zone, avoid):
            try:
                self._network.bind(wiring.ports[0], host, wiring.must_be_filtered)
            except BindingFailed as error:
                LOG.warning("Load balancer %s: %s", tree.id, error)
                self._hosts.place(tree.id, old)
                avoid.add(host)
                continue
            finally:
                if old:
                    progress.holders.add(old)
            LOG.info("Load balancer %s is placed on %s%s", tree.id, host, f", from {old}" if old else "")
            progress.report = None
            return host

        if outdated:
            names = ", ".join(sorted(outdated))
            LOG.warning("Load balancer %s has keys that these hosts cannot open; upgrade them: %s", tree.id, names)
        if old and not is_dead:
            if old == wiring.asked_to_leave:
                LOG.warning("Load balancer %s stays on %s: no other host can take it", tree.id, old)
            return old
        if old:
            self._write(statuses.stranded(tree))
        raise Waiting(f"no live host{f' in zone {zone}' if zone else ''} can take it")

    def _deliver(self, tree: Node, description: Json, host: str, progress: Progress, version: int) -> Report:
        """Gives the host's report on this very description, sending it if there is none yet."""
        digest, sent, report = snapshot.digest(description), progress.sent, progress.report
        if sent is None or (sent.host, sent.digest) != (host, digest):
            sent = progress.sent = Sent(host, digest, version)
        if report and (report.host, report.digest) == (host, digest) and report.version >= sent.first_version:
            if report.failure:
                raise Rejected(f"{host} cannot serve it: {report.failure}")
            return report
        if time.monotonic() - sent.last_at >= RESEND:
            secrets = progress.secrets.collect(tree)
            beat = self._hosts.heartbeat(host)
            if beat is None:
                raise Waiting(f"{host} is silent", WIRING_POLL if tree.is_pending else RESEND)
            sealed = sealing.seal(secrets, beat.key, tree.id, version) if secrets else None
            self._hosts.order(beat, "apply", snapshot=snapshot.build(tree, description, version, sealed))
            sent.last_at = time.monotonic()
        raise Waiting(f"{host} has not applied the change; its log says why")

    def _evict(self, id: str, progress: Progress, version: int, keep: str | None) -> bool:
        """Says whether any host has yet to remove its copy. A dead one is found out by its next inventory."""
        with self._hosts.fleet() as fleet:
            progress.holders -= {host for host in progress.holders.copy() if host == keep or fleet.is_dead(host)}
        for host in progress.holders.copy():
            if beat := self._hosts.heartbeat(host):
                self._hosts.order(beat, "remove", id=id, version=version)
        return bool(progress.holders)

    def _delete(self, tree: Node, progress: Progress, version: int) -> None:
        if progress.sent is None or progress.sent.digest:
            for port in self._network.vip_ports(id=tree.fields["vip_port_id"]).values():
                self._hosts.learn({tree.id: port.host})
            host = self._hosts.host_of(tree.id)
            progress.holders.update([host] if host else [])
            progress.sent = Sent(host or "", "", version)
            self._hosts.place(tree.id, None)
        is_patient = time.monotonic() - (progress.pending_since or 0) < SLOWEST_RETRY
        if self._evict(tree.id, progress, version, keep=None) and is_patient:
            raise Waiting("a host has not removed it")
        self._network.release(tree.id, tree.fields["vip_port_id"])
        self._write(statuses.deleted(tree))
        self._forget(tree.id)

    def _forget(self, id: str) -> None:
        self._progress.pop(id, None)
        self._hosts.place(id, None)
