"""The leader's threads that take steps, and the lane that each step goes into."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from . import metrics
from .leadership import Deposed
from .preview import Reading
from .reconciler import Reconciler
from .statuses import Report
from .turn import RESEND
from .work import Batch, Lane, Queue

LOG = logging.getLogger(__name__)

# A repair makes its ports side by side. More at a time would fill a small Neutron, which users' requests need too.
WORKERS = {Lane.CHANGE: 8, Lane.NEWS: 4, Lane.REPAIR: 6, Lane.CHECK: 3}
# Their ids must fit into one of Neutron's URLs.
BATCH = 50
# No step begins on what was read ahead longer ago than this.
FRESH = 3.0


class Workers:
    def __init__(self, reconciler: Reconciler, queue: Queue) -> None:
        self._reconciler, self._queue = reconciler, queue
        # Those whose latest step was a check.
        self._in_check: set[str] = set()

    def start(self, catch_up: Callable[[], bool]) -> None:
        """`catch_up` waits until what hosts have sent has been heard, or says that it has not."""
        for lane, count in WORKERS.items():
            work = partial(self._work_on_checks, catch_up) if lane == Lane.CHECK else partial(self._work, lane)
            for _ in range(count):
                threading.Thread(target=work, daemon=True).start()

    def hear_report(self, report: Report) -> None:
        """The thousands of answers to a new leader's checks must not hold up news."""
        is_of_check = report.id in self._in_check and self._reconciler.is_answer(report)
        if self._reconciler.hear_report(report):
            self._queue.add(report.id, self._lane(report.id, Lane.CHECK if is_of_check else Lane.NEWS))

    def _lane(self, id: str, otherwise: Lane) -> Lane:
        if self._reconciler.has_taken_up(id):
            return Lane.CHANGE
        return Lane.REPAIR if self._reconciler.is_under_repair(id) else otherwise

    def _work(self, lane: Lane) -> None:
        while (id := self._queue.take(lane)) is not None:
            self._in_check.discard(id)
            self._step(id, None, Lane.REPAIR)

    def _work_on_checks(self, catch_up: Callable[[], bool]) -> None:
        while batch := self._queue.reserve(BATCH):
            self.check(batch)
            # Heartbeats wait behind the answers, so asking faster than they are heard would make hosts seem dead.
            while not (catch_up() or self._queue.is_closed):
                pass

    def check(self, batch: Batch) -> None:
        try:
            reading = self._reconciler.read_ahead(batch.ids)
        except Exception as error:
            # Each step then reads for itself, so one load balancer's fault does not spoil the others.
            LOG.warning("%d load balancers cannot be read together: %r", len(batch.ids), error)
            reading = None
        expiry = time.monotonic() + FRESH
        for id in batch.ids:
            if not self._queue.claim(id, batch):
                continue
            if time.monotonic() < expiry:
                self._in_check.add(id)
                self._step(id, reading, Lane.CHECK)
            else:
                self._queue.finish(id, Lane.CHECK, 0)

    def _step(self, id: str, reading: Reading | None, retry_in: Lane) -> None:
        retry_after: float | None = RESEND
        try:
            retry_after = self._reconciler.step(id, reading)
        except Deposed:
            pass
        except Exception:
            LOG.exception("Load balancer %s: the step failed", id)
            metrics.FAILED_STEPS.inc()
        if retry_after is None:
            self._in_check.discard(id)
        self._queue.finish(id, self._lane(id, retry_in), retry_after)
