"""Lists the provider's ports now and then, to find what tenants have changed and what nothing accounts for."""

import logging
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from . import Json, catalogue, conversion, database, marks, neutron, observations
from .hosts import Hosts
from .marks import BASE_OWNER, DEVICE, HOST, LENT_OWNER, LOAN_OWNER, MEMBER_OWNER, PROFILE, VIP_OWNER
from .reconciler import Reconciler
from .totals import Counts
from .work import Queue

LOG = logging.getLogger(__name__)

SHORTEST_PAUSE = 10.0
# The pause is this many times as long as a survey, so that those of a large cloud do not keep Neutron busy.
REST = 10
# The API makes a VIP port before it commits, so only what stays unaccounted for this long is a leak.
LEAK_AGE = 300.0
# In pages, because Neutron takes longer over tens of thousands of ports than a request may last.
LISTING: Json = {"fields": ["id", "device_id", "revision_number", HOST, "binding:vif_type", PROFILE], "limit": 1000}
L2_AGENTS = ("Open vSwitch agent", "Linux bridge agent", "OVN Controller agent", "OVN Controller Gateway agent")

# Each load balancer's VIP port, and its instances' ports.
Found = dict[str, tuple[Json | None, list[Json]]]


class Survey:
    def __init__(self, client: neutron.Client, reconciler: Reconciler, hosts: Hosts, queue: Queue) -> None:
        self._client, self._reconciler, self._hosts, self._queue = client, reconciler, hosts, queue
        self._due_at = 0.0
        # Each load balancer's ports, with their revisions. None before the first survey.
        self._seen: dict[str, set[tuple[str, int]]] | None = None
        self._orphaned_at: dict[str, float] = {}

    @property
    def has_run(self) -> bool:
        return self._seen is not None

    def run_if_due(self) -> None:
        began = time.monotonic()
        if began < self._due_at:
            return
        vip_port_ids = database.vip_ports()
        # Side by side, because a new leader replaces no instance and hears no statistics until this is done.
        with ThreadPoolExecutor() as threads:
            owners = [VIP_OWNER, LENT_OWNER, LOAN_OWNER]
            of_vips = threads.submit(self._client.find, "port", device_owner=owners, **LISTING)
            find = self._reconciler.ports.find
            of_instances = [threads.submit(find, device_owner=it, **LISTING) for it in (BASE_OWNER, MEMBER_OWNER)]
            entries = {} if all(map(self._reconciler.has_read, vip_port_ids)) else catalogue.ours()
            recorded = {} if self.has_run else observations.recorded_statistics()
        vip_ports = {port["id"]: port for port in of_vips.result()}
        others = [port for listing in of_instances for port in listing.result()]
        by_balancer = defaultdict(list)
        for port in others:
            by_balancer[port["device_id"].removeprefix(DEVICE)].append(port)
        found = {id: (vip_ports.get(port), by_balancer[id]) for id, port in vip_port_ids.items()}
        self._place_unread(found, entries, recorded)
        self._compare(found)
        accounted_for = vip_port_ids.keys() | self._reconciler.errands.copy().keys()
        self._sweep([port for port in [*vip_ports.values(), *others] if _owner(port) not in accounted_for])
        self._find_dead_agents()
        self._due_at = time.monotonic() + max(SHORTEST_PAUSE, REST * (time.monotonic() - began))

    def _place_unread(self, found: Found, entries: dict[str, catalogue.Entry], recorded: dict[str, Counts]) -> None:
        for id, (vip_port, ports) in found.items():
            if id in entries and not self._reconciler.has_read(id):
                named = [*(port[HOST] for port in ports), conversion.old_host(vip_port) if vip_port else None]
                hosts = {host for host in named if host}
                self._hosts.place(id, hosts, entries[id].size)
                if id in recorded:
                    self._reconciler.presume_instances(id, hosts, recorded[id])

    def _compare(self, found: Found) -> None:
        seen = {}
        for id, (vip_port, ports) in found.items():
            seen[id] = {(port["id"], port["revision_number"]) for port in [vip_port, *ports] if port}
            if self._seen is None:
                self._queue.add_background(id)
            elif seen[id] != self._seen.get(id):
                self._reconciler.note_change_in_neutron(id)
                self._queue.add_background(id)
        self._seen = seen

    def _sweep(self, orphans: list[Json]) -> None:
        """Another Octavia may share this Neutron, so being unknown to the database is not enough."""
        now = time.monotonic()
        deployment, deleted = (database.deployment(), database.deleted()) if orphans else (None, set())
        ours = [port for port in orphans if _owner(port) in deleted or marks.note(port).get("deployment") == deployment]
        self._orphaned_at = {id: self._orphaned_at.get(id, now) for id in map(_owner, ours)}
        for id, port_id in {_owner(port): port["id"] for port in reversed(ours)}.items():
            if now - self._orphaned_at[id] >= LEAK_AGE:
                LOG.info("Load balancer %s does not exist; removing what it has in Neutron", id)
                try:
                    self._reconciler.ports.release(id)
                    self._reconciler.vip_ports.release(id, port_id)
                except neutron.Error as error:
                    LOG.warning("Load balancer %s: %s", id, error)

    def _find_dead_agents(self) -> None:
        agents = [agent for agent in self._client.find("agent") if agent["agent_type"] in L2_AGENTS]
        with self._hosts.fleet() as fleet:
            fleet.unwired = {agent["host"] for agent in agents} - {agent["host"] for agent in agents if agent["alive"]}


def _owner(port: Json) -> str:
    """The tenant can rewrite a VIP port's device, but not its note."""
    return str(marks.note(port).get("load_balancer") or port["device_id"].removeprefix(DEVICE))
