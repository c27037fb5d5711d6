"""A queue of load balancer ids: each is worked on by one thread at a time, and requests for it merge."""

import heapq
import threading
import time
from enum import IntEnum
from typing import NamedTuple

_NEVER = float("inf")


class Lane(IntEnum):
    """Each has workers of its own, so that no kind of work waits for another."""

    # A user waits for it.
    CHANGE = 0
    # A host has reported something, such as a member's health.
    NEWS = 1
    # Failovers, moves and retries, which mostly wait for Neutron.
    REPAIR = 2
    # Nothing is known to be wrong. These are read in batches.
    CHECK = 3


class Batch(NamedTuple):
    ids: list[str]


class _Timetable:
    def __init__(self, lock: threading.Lock) -> None:
        self.changed = threading.Condition(lock)
        self.due: dict[str, float] = {}
        # May hold entries that `due` has since replaced.
        self._timers: list[tuple[float, str]] = []

    def add(self, id: str, due: float) -> None:
        if due < self.due.get(id, _NEVER):
            self.due[id] = due
            heapq.heappush(self._timers, (due, id))
            self.changed.notify()

    def pop(self) -> str | None:
        while self._timers and self._timers[0][0] <= time.monotonic():
            due, id = heapq.heappop(self._timers)
            if self.due.get(id) == due:
                del self.due[id]
                return id
        return None

    def wait(self) -> None:
        self.changed.wait(self._timers[0][0] - time.monotonic() if self._timers else None)


class Queue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lanes = {lane: _Timetable(self._lock) for lane in Lane}
        # Checks that are begun only when none that is under way is due.
        self._background: set[str] = set()
        self._reserved: dict[str, Batch] = {}
        self._running: set[str] = set()
        self._again: dict[str, Lane] = {}
        self.is_closed = False

    def add(self, id: str, lane: Lane, delay: float = 0) -> None:
        """The earliest of several requests wins. One that falls due during a step causes another."""
        with self._lock:
            self._lanes[lane].add(id, time.monotonic() + delay)

    def add_background(self, id: str) -> None:
        with self._lock:
            self._background.add(id)
            self._lanes[Lane.CHECK].changed.notify()

    def take(self, lane: Lane) -> str | None:
        """Waits for an id, which `finish` must give back. None once the queue is closed."""
        with self._lock:
            while not self.is_closed:
                if (id := self._next(lane)) is None:
                    self._lanes[lane].wait()
                    continue
                # This step reads all afresh, so it answers every earlier request.
                for timetable in self._lanes.values():
                    timetable.due.pop(id, None)
                self._background.discard(id)
                self._reserved.pop(id, None)
                self._running.add(id)
                # Another worker must now mind the timers.
                self._lanes[lane].changed.notify()
                return id
            return None

    def reserve(self, most: int) -> Batch | None:
        """Waits for checks to read ahead for. They hold up no other lane, so each must be claimed before its step."""
        batch = Batch([])
        with self._lock:
            while not self.is_closed:
                while len(batch.ids) < most and (id := self._next(Lane.CHECK)) is not None:
                    if self._reserved.get(id) is not batch:
                        self._reserved[id] = batch
                        self._background.discard(id)
                        batch.ids.append(id)
                if batch.ids:
                    self._lanes[Lane.CHECK].changed.notify()
                    return batch
                self._lanes[Lane.CHECK].wait()
            return None

    def claim(self, id: str, batch: Batch) -> bool:
        """False if another has had the id since it was reserved, which makes what was read ahead out of date."""
        with self._lock:
            if self.is_closed or self._reserved.get(id) is not batch:
                return False
            del self._reserved[id]
            self._running.add(id)
            return True

    def _next(self, lane: Lane) -> str | None:
        while True:
            id = self._lanes[lane].pop()
            if id is None and lane == Lane.CHECK and self._background:
                id = self._background.pop()
            if id is None or id not in self._running:
                return id
            self._again[id] = min(lane, self._again.get(id, lane))

    def finish(self, id: str, lane: Lane, retry_after: float | None) -> None:
        with self._lock:
            self._running.remove(id)
            if id in self._again:
                self._lanes[self._again.pop(id)].add(id, time.monotonic())
            if retry_after is not None:
                self._lanes[lane].add(id, time.monotonic() + retry_after)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            for timetable in self._lanes.values():
                timetable.changed.notify_all()
