"""Everything that a leader reads from Octavia and tells it."""

import logging
from typing import Any

from octavia_lib.api.drivers import driver_lib
from oslo_config import cfg
from oslo_context import context

from . import amphorae, database, observations, options
from .leadership import Tenure
from .statuses import Update, in_batches
from .totals import Counts
from .tree import Node

LOG = logging.getLogger(__name__)

STATISTICS_BATCH = 500


class Ledger:
    def __init__(self, tenure: Tenure, notifier: Any) -> None:
        self._tenure, self._notifier = tenure, notifier
        paths = cfg.CONF.driver_agent
        self._library = driver_lib.DriverLibrary(
            paths.status_socket_path, paths.stats_socket_path, paths.get_socket_path
        )
        self._connection_limit = options.default_connection_limit()
        self._deployment = database.deployment()
        # The latest of each listener, until they are written.
        self._statistics: Counts = {}

    def deployment(self) -> str:
        return self._deployment

    def read(self, ids: list[str]) -> dict[str, Node]:
        trees = database.read_all(ids)
        for tree in trees.values() if self._connection_limit else ():
            for listener in tree.kept("listeners"):
                if listener.fields["protocol"] != "UDP" and (listener.fields["connection_limit"] or 0) <= 0:
                    listener.fields["connection_limit"] = self._connection_limit
        return trees

    def write(self, update: Update) -> None:
        for batch in in_batches(update):
            self._tenure.require()
            if observations.is_observation(batch):
                observations.write_operating_statuses(batch)
            else:
                self._library.update_loadbalancer_status(batch)

    def count(self, totals: Counts) -> None:
        self._statistics.update(totals)

    def write_statistics(self) -> None:
        """Those that have waited longest go first, so that under overload all grow stale alike."""
        waiting = list(self._statistics)
        for start in range(0, len(waiting), STATISTICS_BATCH):
            batch = {id: self._statistics.pop(id) for id in waiting[start : start + STATISTICS_BATCH]}
            try:
                self._tenure.require()
                if observations.may_write_statistics():
                    observations.write_statistics(batch)
                else:
                    self._library.update_listener_statistics({"listeners": [{**batch[id], "id": id} for id in batch]})
            except Exception:
                for id, counters in batch.items():
                    self._statistics.setdefault(id, counters)
                raise

    def replace_vip_port(self, id: str, port_id: str) -> None:
        self._tenure.require()
        database.replace_vip_port(id, port_id)

    def amphorae_of(self, ids: list[str]) -> dict[str, list[amphorae.Amphora]]:
        return amphorae.read_all(ids)

    def claim(self, id: str) -> bool:
        self._tenure.require()
        return amphorae.claim(id)

    def delete_servers(self, id: str) -> None:
        self._tenure.require()
        amphorae.delete_servers(id)

    def forget_amphorae(self, id: str) -> None:
        self._tenure.require()
        amphorae.forget(id)

    def notify(self, event: str, tree: Node) -> None:
        """With the amphora's event types and keys."""
        if not cfg.CONF.controller_worker.event_notifications:
            return
        fields, (vip, *additional) = tree.fields, tree.fields["vips"]
        same = "admin_state_up description name project_id vip_network_id vip_port_id vip_qos_policy_id vip_sg_ids"
        payload = {name: fields[name] for name in same.split()} | {
            "loadbalancer_id": tree.id,
            "vip_address": vip["ip_address"],
            "vip_subnet_id": vip["subnet_id"],
            "additional_vips": additional,
            "flavor": fields["flavor"],
            "availability_zone": fields["availability_zone"],
        }
        request = context.RequestContext(project_id=fields["project_id"], overwrite=False)
        self._notifier.info(request, f"octavia.loadbalancer.{event}.end", payload)
