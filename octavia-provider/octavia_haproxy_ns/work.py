"""A queue of load balancer ids: each is worked on by one thread at a time, and requests for it merge."""

import heapq
import threading
import time


class Queue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[str, float] = {}
        # May hold entries that `_due` has since replaced.
        self._timers: list[tuple[float, str]] = []
        # Taken only when nothing is due.
        self._background: set[str] = set()
        self._running: set[str] = set()
        self._again: set[str] = set()
        self._is_closed = False

    def add(self, id: str, delay: float = 0) -> None:
        """The earliest of several requests wins. One that falls due during a step causes another."""
        due = time.monotonic() + delay
        with self._changed:
            if due < self._due.get(id, float("inf")):
                self._due[id] = due
                heapq.heappush(self._timers, (due, id))
                self._changed.notify_all()

    def add_background(self, id: str) -> None:
        with self._changed:
            self._background.add(id)
            self._changed.notify_all()

    def take(self, may_be_background: bool) -> str | None:
        """Waits for an id, which `finish` must give back. None once the queue is closed."""
        with self._changed:
            while not self._is_closed:
                id = self._next(may_be_background)
                if id is None:
                    self._changed.wait(self._timers[0][0] - time.monotonic() if self._timers else None)
                elif id in self._running:
                    self._again.add(id)
                else:
                    self._running.add(id)
                    return id
            return None

    def _next(self, may_be_background: bool) -> str | None:
        while self._timers and self._timers[0][0] <= time.monotonic():
            due, id = heapq.heappop(self._timers)
            if self._due.get(id) == due:
                del self._due[id]
                return id
        return self._background.pop() if may_be_background and self._background else None

    def finish(self, id: str, retry_after: float | None) -> None:
        with self._changed:
            self._running.remove(id)
            if id in self._again:
                self._again.remove(id)
                retry_after = 0
            if retry_after is not None:
                self.add(id, retry_after)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
