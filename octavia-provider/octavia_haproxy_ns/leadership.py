"""Which controller leads: the one that holds the lock, and has lately made sure of that."""

import contextlib
import hashlib
import logging
import time
from typing import Any

from .locks import SessionLock, ToozLock

LOG = logging.getLogger(__name__)

# A leader acts for this long after it last asked for proof of its lock, and a new one first waits as long.
LEASE = 3.0


class Deposed(Exception):
    """What was about to be done is another controller's business by now."""


class Lock:
    """One for each Octavia deployment: at `url`, or else in its database."""

    def __init__(self, url: str | None, database: Any, member: str) -> None:
        """`database` is SQLAlchemy's URL of Octavia's."""
        scope = f"{database.host} {database.port} {database.database}" if url else str(database.database)
        name = f"haproxy_ns-{hashlib.sha256(scope.encode()).hexdigest()[:32]}"
        self._lock = ToozLock(url, name, member) if url else SessionLock(database, name)

    def acquire(self) -> bool:
        return self._lock.acquire()

    def renew(self) -> bool:
        return self._lock.renew()

    def release(self) -> None:
        # A lock that cannot be given back expires.
        with contextlib.suppress(Exception):
            self._lock.release()


class Tenure:
    """One unbroken time with the lock."""

    def __init__(self) -> None:
        # Hosts refuse orders of a lower term than the highest that they have seen.
        self.term = time.time_ns() // 1000
        self.began = time.monotonic()
        self.proven_at = float("-inf")

    @property
    def is_current(self) -> bool:
        now = time.monotonic()
        return self.began + LEASE <= now < self.proven_at + LEASE

    def require(self) -> None:
        if not self.is_current:
            raise Deposed


class Leadership:
    def __init__(self, lock: Lock) -> None:
        self._lock = lock
        self.tenure: Tenure | None = None

    def tend(self, is_able: bool, highest_term: int) -> None:
        """`highest_term` is what hosts had seen before this call."""
        if not is_able:
            return self.resign()
        asked_at = time.monotonic()
        if self.tenure is None and self._lock.acquire():
            self.tenure = Tenure()
        if tenure := self.tenure:
            try:
                is_held = self._lock.renew()
            except Exception as error:
                LOG.warning("The leader's lock cannot be renewed: %r", error)
                is_held = False
            if not is_held:
                return self.resign()
            tenure.proven_at = asked_at
            if highest_term > tenure.term:
                tenure.term = highest_term + 1

    def resign(self) -> None:
        if tenure := self.tenure:
            tenure.proven_at, self.tenure = float("-inf"), None
            self._lock.release()
