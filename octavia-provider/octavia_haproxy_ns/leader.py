"""What a controller does for as long as it leads. All that it knows ends with its tenure."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from . import Json, database, neutron
from .certificates import Secrets
from .desk import Desk
from .fleet import BEAT, Condition, Fleet
from .hosts import Cast, Hosts
from .leadership import Deposed, Tenure
from .ledger import Ledger
from .reconciler import Reconciler
from .survey import Survey
from .work import Lane, Queue
from .workers import Workers

LOG = logging.getLogger(__name__)

PENDING_POLL = 0.1
STATISTICS_INTERVAL = 1.0


def repeat(interval: float, job: Callable[[], None], until: threading.Event) -> None:
    def loop() -> None:
        delay = 0.0
        while not until.wait(delay):
            delay = interval
            try:
                job()
            except Deposed:
                pass
            except Exception as error:
                LOG.warning("%s failed: %r", job.__name__, error)
                delay = max(interval, BEAT)

    threading.Thread(target=loop, daemon=True).start()


class Leader:
    def __init__(
        self,
        tenure: Tenure,
        fleet: Fleet,
        lock: threading.RLock,
        cast: Cast,
        notifier: Any,
        secrets: dict[str, Secrets],
    ) -> None:
        def order(host: str | None, method: str, arguments: Json) -> None:
            tenure.require()
            cast(host, method, arguments | {"term": tenure.term})

        self.tenure = tenure
        client = neutron.connect(before_writing=tenure.require)
        self._ledger = Ledger(tenure, notifier)
        self.hosts = Hosts(fleet, lock, order)
        self.reconciler = Reconciler(self._ledger, client, self.hosts, secrets)
        self.queue = Queue()
        self.workers = Workers(self.reconciler, self.queue)
        self._survey = Survey(client, self.reconciler, self.hosts, self.queue)
        self.desk = Desk(self.reconciler, self.hosts, self.queue, self._survey)
        # The latest from each host, until a thread gets to them.
        self.inventories: dict[str, dict[str, str]] = {}
        self._conditions: dict[str, Condition] = {}
        self._ended = threading.Event()

    def start(self, check_first: list[str], catch_up: Callable[[], bool]) -> None:
        for id in check_first:
            self.queue.add(id, Lane.CHECK)
        for interval, job in [
            (BEAT, self.hosts.call_roll),
            (PENDING_POLL, self._find_pending),
            (PENDING_POLL, self._check_inventories),
            (STATISTICS_INTERVAL, self._ledger.write_statistics),
            (BEAT, self._survey.run_if_due),
            (BEAT, self._offer_room),
            (BEAT, self.desk.forget_abandoned),
        ]:
            repeat(interval, job, self._ended)
        self.workers.start(catch_up)

    def stop(self) -> None:
        self._ended.set()
        self.queue.close()

    def note_conditions(self, conditions: dict[str, Condition]) -> None:
        before, self._conditions = self._conditions, conditions
        for host, now in conditions.items():
            # A host that is merely quiet calls for nothing, and a well one that is first seen for nothing urgent.
            well = Condition(takes_orders=True, takes_instances=True, capacity=now.capacity)
            if now in (before.get(host, well), Condition()):
                continue
            if now.down and not now.takes_orders:
                self.hosts.note_inventory(host, is_known=False)
            for id in self.hosts.placed_on(host) | (self.reconciler.wanting() if now.takes_instances else set()):
                self.queue.add(id, Lane.REPAIR)

    def _offer_room(self) -> None:
        if self.hosts.has_freed_room():
            for id in self.reconciler.wanting():
                self.queue.add(id, Lane.REPAIR)

    def _find_pending(self) -> None:
        for id in database.pending():
            if not self.reconciler.has_taken_up(id):
                self.queue.add(id, Lane.CHANGE)

    def _check_inventories(self) -> None:
        while self.inventories and self._survey.has_run:
            host, marks = self.inventories.popitem()
            placed = self.hosts.placed_on(host)
            urgent, outdated = self.reconciler.hear_inventory(host, marks, placed)
            if self.hosts.note_inventory(host, is_known=True):
                urgent |= self.reconciler.wanting()
            if self._conditions.get(host, Condition()).unfit:
                urgent |= placed
            self.hosts.order(
                host, "keep", ids=[id for id in placed & marks.keys() if self.reconciler.may_keep(id, host)]
            )
            for id in urgent:
                self.queue.add(id, Lane.REPAIR)
            for id in outdated:
                self.queue.add_background(id)
