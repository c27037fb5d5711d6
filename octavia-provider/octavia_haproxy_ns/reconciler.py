"""Takes one load balancer a step towards what Octavia's database says.

A step never waits for a host or an L2 agent: it sends what is missing and says when to look again.
"""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Protocol

from . import account, conversion, errands, metrics, neutron, statuses, verdict
from .account import Account
from .certificates import Secrets
from .crew import NEVER, Crew, Instance, Phase
from .delivery import Delivery, evict
from .errand import Errand
from .hosts import Hosts
from .leadership import Deposed
from .marks import DEVICE
from .needs import needs_of
from .placement import Placement
from .ports import Ports, Subnets, Wiring
from .preview import MustWrite, Preview, Reading
from .statuses import Report, Update, Verdict
from .takeover import AmphoraRecords, Takeover
from .totals import Counts
from .tree import PENDING_DELETE, Node, changed
from .turn import ANNOUNCING, DEADLINE, POLL, RESEND, SLOWEST_RETRY, Turn
from .vip_port import Taken, VipPorts

LOG = logging.getLogger(__name__)

EVENTS = {"PENDING_CREATE": "create", "PENDING_UPDATE": "update", PENDING_DELETE: "delete"}


class Octavia(AmphoraRecords, Protocol):
    def deployment(self) -> str: ...
    def read(self, ids: list[str]) -> dict[str, Node]: ...
    def write(self, update: Update) -> None: ...
    def count(self, totals: Counts) -> None: ...
    def replace_vip_port(self, id: str, port_id: str) -> None: ...
    def notify(self, event: str, tree: Node) -> None: ...


class Reconciler:
    def __init__(self, octavia: Octavia, client: neutron.Client, hosts: Hosts, secrets: dict[str, Secrets]) -> None:
        self._octavia, self._client, self._hosts, self._secrets = octavia, client, hosts, secrets
        self.ports, self.vip_ports = Ports(client, octavia.deployment), VipPorts(client, octavia.deployment)
        self._crews: dict[str, Crew] = {}
        self.errands: dict[str, Errand] = {}
        self.accounts: dict[str, Account] = {}

    def _of(self, id: str) -> Crew:
        if crew := self._crews.get(id):
            return crew
        return self._crews.setdefault(id, Crew(Subnets(self._client), self._secrets.setdefault(id, Secrets())))

    def _those(self, are: Callable[[Crew], bool]) -> set[str]:
        return {id for id, crew in self._crews.copy().items() if are(crew)}

    def wanting(self) -> set[str]:
        return self._those(lambda crew: crew.is_wanting)

    def has_read(self, id: str) -> bool:
        """Whether it knows the instances better than a listing of Neutron's ports would."""
        return id in self._crews and self._crews[id].reservation is not None

    def has_taken_up(self, id: str) -> bool:
        """Whether the load balancer's PENDING status has been seen, so that its next step is arranged."""
        return (crew := self._crews.get(id)) is not None and crew.pending_since is not None

    def is_under_repair(self, id: str) -> bool:
        """Whether instances are coming or going."""
        crew = self._crews.get(id)
        if crew is None:
            return False
        is_unsettled = any(each.is_lost or not each.is_admitted for each in crew.instances.copy().values())
        return is_unsettled or crew.is_wanting or crew.mover is not None

    def is_answer(self, report: Report) -> bool:
        """Whether it is the first, or is on another snapshot than the last. Ask before it is heard."""
        instance = crew.instances.get(report.host) if (crew := self._crews.get(report.id)) else None
        return instance is not None and (instance.report is None or instance.report.version != report.version)

    def may_keep(self, id: str, host: str) -> bool:
        instance = self._of(id).instances.get(host)
        return not (instance and (instance.is_lost or instance.phase == Phase.RETIRING))

    def note_change_in_neutron(self, id: str) -> None:
        crew = self._of(id)
        # In this order, because a step that has cleared the second looks at the first.
        crew.changed_at, crew.is_stale = time.monotonic(), True

    def presume_instances(self, id: str, hosts: set[str], recorded: Counts) -> None:
        """Statistics need not wait for the load balancer's first step."""
        self._of(id).totals.presume(hosts, recorded)

    def hear_report(self, report: Report) -> bool:
        """Says whether it calls for a step."""
        self._hosts.saw_version(report.version)
        if report.is_removed and report.id not in self._crews:
            return False
        crew = self._of(report.id)
        instance = crew.instances.get(report.host)
        if report.is_removed:
            crew.strays.discard(report.host)
        elif instance is None:
            crew.strays.add(report.host)
        if instance:
            if not report.is_removed and instance.report and instance.report.version > report.version:
                return False
            instance.report, instance.heard_at = report, time.monotonic()
        return True

    def hear_share(self, id: str, host: str, own: Counts, inherited: Counts) -> None:
        if id in self._crews:
            self._octavia.count(self._crews[id].totals.hear(host, own, inherited))

    def hear_inventory(self, host: str, marks: dict[str, str], placed: set[str]) -> tuple[set[str], set[str]]:
        """Gives the load balancers that are missing or misplaced, and those whose last report may have been lost."""
        urgent, outdated = placed ^ marks.keys(), set()
        for id in marks.keys() & placed:
            instance = self._of(id).instances.get(host)
            if instance is None or instance.report is None or instance.report.mark != marks[id]:
                outdated.add(id)
        for id in marks.keys() - placed:
            self._of(id).strays.add(host)
        for id in urgent | outdated:
            crew = self._of(id)
            instance = crew.instances.get(host)
            # One that has yet to be asked will tell. With no mark, the host wants the snapshot again.
            if id in urgent or not marks[id] or (instance and instance.report):
                crew.is_in_doubt = True
        return urgent, outdated

    def read_ahead(self, ids: list[str]) -> Reading:
        # Taken before the read, so that a later version never describes an earlier state.
        version = self._hosts.next_version()
        trees, now = self._octavia.read(ids), time.monotonic()
        unread = [
            needs
            for needs in map(needs_of, trees.values())
            if not (crew := self._crews.get(needs.id)) or crew.is_stale or crew.needs != needs or now >= crew.retry_at
        ]
        amphorae = self._octavia.amphorae_of([needs.id for needs in unread]) if unread else {}
        return Reading(version, trees, amphorae, Preview(self._client, unread))

    def step(self, id: str, reading: Reading | None = None) -> float | None:
        """Gives the seconds until the next step, if one is needed. A `reading` must be newer than the last step."""
        version = reading.version if reading else self._hosts.next_version()
        tree, crew = (reading.trees if reading else self._octavia.read([id])).get(id), self._of(id)
        if tree is None:
            # What it has in Neutron is left to the survey, because the id may be another deployment's.
            crew.instances.clear()
            if evict(id, crew, version, self._hosts):
                return RESEND
            self._forget(id)
            if errand := self.errands.get(id):
                errand.end(None if errand.wish.source else "it has been deleted")
            return None
        errand = self.errands.get(id)
        turn = Turn(tree, crew, version, errand if errand and not errand.is_over else None)
        self._notice_changes(turn)
        errands.begin(turn)
        try:
            self._converge(turn, reading)
            if tree.provisioning == PENDING_DELETE and not (turn.obstacle or turn.is_rehearsal):
                self._delete(tree)
                return None
        except Deposed:
            raise
        except Exception as error:
            LOG.warning("Load balancer %s: %s", id, error, exc_info=not isinstance(error, neutron.Error))
            metrics.FAILED_STEPS.inc()
            crew.is_stale = True
            if isinstance(error, neutron.Error) and error.is_final:
                # A quota or a right that is lacking is the service's own.
                turn.fail(str(error), for_tenant=str(error) if error.kind == "IpAddressGenerationFailure" else None)
            else:
                turn.wait(str(error))
        if crew.reservation or crew.instances:
            self._hosts.place(id, crew.instances, turn.size)
        seen = verdict.of(turn, self._hosts)
        if not turn.is_rehearsal:
            self._conclude(turn, seen)
        self.accounts[id] = account.of(turn, seen)
        errands.conclude(turn)
        if turn.is_rehearsal and not (turn.errand or turn.obstacle or crew.instances or crew.strays):
            self._forget(id)
        return turn.next_after if turn.next_after < NEVER else None

    def _notice_changes(self, turn: Turn) -> None:
        tree, crew = turn.tree, turn.crew
        if turn.now >= crew.retry_at:
            crew.is_stale, crew.is_in_doubt, crew.retry_at = True, True, NEVER
            crew.secrets.try_again()
        if crew.unsettled_since is None:
            crew.unsettled_since = turn.now
        if not tree.is_pending:
            crew.pending_since = None
        elif crew.pending_since is None:
            crew.pending_since = crew.unsettled_since = turn.now
            crew.is_in_doubt, crew.event = True, None
            for node in changed(tree):
                crew.secrets.outdate(node.fields)
                if node is tree:
                    crew.is_stale, crew.event = True, EVENTS[tree.provisioning]
                    crew.pardon()
                    crew.secrets.try_again()
            if tree.provisioning != "PENDING_UPDATE":
                crew.event = EVENTS[tree.provisioning]
        if crew.is_in_doubt:
            crew.is_in_doubt, crew.was_in_doubt = False, True
            for each in crew.instances.values():
                each.sent = None

    def _converge(self, turn: Turn, reading: Reading | None) -> None:
        crew = turn.crew
        placement, delivery = Placement(turn, self.ports, self._hosts), Delivery(turn, self.ports, self._hosts)
        takeover = Takeover(turn, self._octavia, self._client, self._hosts)
        if crew.is_stale or crew.needs != turn.needs:
            self._read_neutron(turn, takeover, reading)
        placement.note_losses()
        if turn.wanted and not delivery.ask_those_found():
            return
        delivery.observe()
        try:
            placement.arrange()
        finally:
            # Those that exist need their orders even if no more can be made.
            self._add_up(turn)
            delivery.deliver()
            if evict(turn.tree.id, crew, turn.version, self._hosts):
                turn.again()
        self._finish_conversion(turn)
        takeover.advance()
        placement.clear_away()
        delivery.steer_routers()
        if crew.dispossession and turn.tree.provisioning != PENDING_DELETE:
            turn.fail(crew.dispossession)
        if crew.is_stale:
            turn.again(POLL)

    def _read_neutron(self, turn: Turn, takeover: Takeover, reading: Reading | None) -> None:
        crew, id = turn.crew, turn.tree.id
        if crew.is_stale:
            crew.subnets = Subnets(self._client)
        crew.is_stale, crew.needs = False, None
        if reading and id in reading.amphorae and crew.changed_at < reading.neutron.began and not turn.errand:
            takeover.read(reading.amphorae[id])
            with contextlib.suppress(MustWrite):
                for subnet in turn.needs.subnets:
                    if reading.neutron.has("subnet", subnet):
                        crew.subnets.read(subnet, reading.neutron)
                return self._read_ports(turn, reading.neutron)
        takeover.read(self._octavia.amphorae_of([id])[id])
        self._read_ports(turn, self._client)

    def _read_ports(self, turn: Turn, source: neutron.Client) -> None:
        crew, id, ports = turn.crew, turn.tree.id, Ports(source, self._octavia.deployment)
        found = ports.by_host(id)
        ports.delete(Wiring("", found.pop("", [])), keep=[])
        if turn.tree.provisioning != PENDING_DELETE:
            self._hold_addresses(turn, VipPorts(source, self._octavia.deployment))
        for port in [crew.reservation.port] if crew.reservation else source.find("port", id=turn.needs.vip_port_id):
            if port["device_id"] == DEVICE + id and not turn.is_rehearsal and (host := conversion.old_host(port)):
                found.setdefault(host, [])
        for host in found.keys() - crew.instances.keys():
            crew.instances[host] = Instance(Wiring(host), Phase.FOUND, peers=set(found))
        for host, instance in crew.instances.items():
            instance.wiring.ports, instance.wiring.fitted_for = found.get(host, []), None
        if any(each.wiring.is_asked_to_move for each in crew.instances.values()) and crew.event == "update":
            crew.event = None
        crew.needs = turn.needs

    def _hold_addresses(self, turn: Turn, vip_ports: VipPorts) -> None:
        crew, id = turn.crew, turn.tree.id
        try:
            reserve = vip_ports.inspect if turn.is_rehearsal or crew.legacy.holders else vip_ports.hold
            crew.reservation, crew.dispossession = reserve(turn.needs, crew.legacy.groups), None
        except Taken as error:
            LOG.error("Load balancer %s cannot be served: %s", id, error)
            crew.dispossession = str(error)
            return
        if crew.reservation.port["id"] != turn.needs.vip_port_id:
            LOG.warning("Load balancer %s: its VIP port was deleted, and is now %s", id, crew.reservation.port["id"])
            self._octavia.replace_vip_port(id, crew.reservation.port["id"])
        if crew.reservation.has_changed:
            crew.announce_until = time.monotonic() + ANNOUNCING

    def _finish_conversion(self, turn: Turn) -> None:
        crew = turn.crew
        if not (turn.wanted and crew.reservation and crew.reservation.old_groups):
            return
        if any(each.is_current for each in crew.live):
            # The old group cannot go while a lost instance's ports are in it.
            for each in crew.instances.values():
                if each.is_lost:
                    self.ports.delete(each.wiring, keep=[])
            conversion.finish(self._client, crew.reservation.port, crew.reservation.old_groups, turn.needs)
            LOG.info("Load balancer %s is converted", turn.tree.id)
            crew.is_stale, crew.announce_until = True, time.monotonic() + ANNOUNCING

    def _add_up(self, turn: Turn) -> None:
        if turn.is_rehearsal:
            return
        instances = turn.crew.instances.values()
        down = {each.host for each in instances if self._hosts.of(each.host).down}
        recorded = {listener.id: listener.fields["totals"] for listener in turn.tree.kept("listeners")}
        self._octavia.count(turn.crew.totals.expect({each.host for each in instances}, down, recorded))

    def _tell_tenant(self, turn: Turn, reasons: list[str] | None) -> None:
        crew = turn.crew
        if reasons is None or not crew.reservation or crew.dispossession or turn.tree.provisioning == PENDING_DELETE:
            return
        try:
            if self.vip_ports.post(crew.reservation.port, reasons):
                crew.announce_until = time.monotonic() + ANNOUNCING
                turn.again(0)
        except neutron.Error as error:
            LOG.warning("Load balancer %s: the VIP port's description is out of date: %s", turn.tree.id, error)
            crew.retry_at = min(crew.retry_at, turn.now + (SLOWEST_RETRY if error.is_final else 5 * RESEND))

    def _conclude(self, turn: Turn, seen: Verdict) -> None:
        tree, crew = turn.tree, turn.crew
        is_overdue = turn.now - (crew.unsettled_since or turn.now) >= DEADLINE
        has_failed = bool(turn.obstacle) and (turn.is_hopeless or is_overdue)
        # First, so that the reason is there when the status is.
        self._tell_tenant(turn, account.for_tenant(turn, seen, has_failed))
        if not turn.obstacle:
            for node in tree.walk():
                if node.id in seen.refusals and node.is_pending:
                    LOG.warning("Load balancer %s: %s is refused: %s", tree.id, node.id, seen.refusals[node.id])
            self._octavia.write(statuses.served(tree, seen))
            if tree.is_pending and crew.event:
                self._octavia.notify(crew.event, tree)
            crew.pending_since = crew.unsettled_since = None
        else:
            self._octavia.write(statuses.observed(tree, seen))
            if has_failed:
                if tree.is_pending:
                    LOG.error("Load balancer %s: the change failed: %s", tree.id, turn.obstacle)
                    self._octavia.write(statuses.failed(tree))
                    metrics.FAILED_CHANGES.inc()
                    # For the account, which tells ERROR from the database.
                    turn.again()
                    crew.pending_since = None
                crew.retry_at = min(crew.retry_at, turn.now + SLOWEST_RETRY)
        if crew.secrets.missing or any(each.wiring.unreachable for each in crew.live):
            crew.retry_at = min(crew.retry_at, turn.now + SLOWEST_RETRY)
        turn.again(crew.retry_at - turn.now)

    def _delete(self, tree: Node) -> None:
        self.vip_ports.release(tree.id, tree.fields["vip_port_id"])
        self._octavia.write(statuses.deleted(tree))
        self._octavia.notify("delete", tree)
        self._forget(tree.id)
        if errand := self.errands.get(tree.id):
            errand.end()

    def _forget(self, id: str) -> None:
        self._crews.pop(id, None)
        self._secrets.pop(id, None)
        self.accounts.pop(id, None)
        self._hosts.place(id, [])
