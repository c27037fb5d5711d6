"""Which controller leads: the one that holds a tooz lock, and has lately made sure of that."""

import contextlib
import hashlib
import logging
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tooz import coordination
from tooz.drivers import mysql

LOG = logging.getLogger(__name__)

# A leader acts for this long after it last asked for proof of its lock, and a new one first waits as long.
LEASE = 3.0
# The back end frees the lock of a controller that has been silent for this many seconds.
EXPIRY = 6


class Deposed(Exception):
    """What was about to be done is another controller's business by now."""


class Lock:
    """tooz cannot say whether a lock is still held, except for Redis, so this asks through its connection."""

    def __init__(self, url: str | None, database: Any, member: str) -> None:
        """`database` is SQLAlchemy's URL of Octavia's."""
        self._is_held: Callable[[], bool]
        if url:
            checks = {"etcd3+http": self._has_lease, "etcd3+https": self._has_lease, "redis": self._has_token}
            scheme = url.partition(":")[0]
            if scheme not in checks:
                raise ValueError(f"coordination_url must start with one of {', '.join(checks)}")
            self._is_held, name = checks[scheme], f"{database.host} {database.port} {database.database}"
            timeouts = dict.fromkeys(("timeout", "lock_timeout", "socket_timeout"), EXPIRY)
            self._coordinator = coordination.get_coordinator(url, member.encode(), **timeouts)
        else:
            if database.get_backend_name() not in ("mysql", "mariadb"):
                raise ValueError("coordination_url must be set, because Octavia's database is not MySQL or MariaDB")
            self._is_held, name = self._has_session, database.database
            # Not as a URL, in which tooz would not decode the password.
            parts = {name: getattr(database, name) for name in ("port", "username", "password")}
            place = SimpleNamespace(hostname=database.host, path=f"/{database.database}", **parts)
            self._coordinator = mysql.MySQLDriver(member.encode(), place, dict(database.normalized_query))
        self._name = f"haproxy_ns-{hashlib.sha256(name.encode()).hexdigest()[:32]}".encode()
        self._lock: Any = None

    def acquire(self) -> bool:
        if not self._coordinator.is_started:
            self._coordinator.start()
        self._lock = self._coordinator.get_lock(self._name)
        if self._is_held == self._has_session:
            self._lock._conn._read_timeout = self._lock._conn._write_timeout = EXPIRY
        return bool(self._lock.acquire(blocking=False))

    def renew(self) -> bool:
        return self._is_held()

    def release(self) -> None:
        # A lock that cannot be given back expires.
        with contextlib.suppress(Exception):
            self._lock.release()

    def _has_session(self) -> bool:
        with self._lock._conn.cursor() as cursor:
            # The server would otherwise keep the session of a controller that has lost power for hours.
            cursor.execute("SET SESSION wait_timeout = %s", (EXPIRY,))
            cursor.execute("SELECT IS_USED_LOCK(%s) = CONNECTION_ID()", (self._name,))
            return bool(cursor.fetchone()[0])

    def _has_lease(self) -> bool:
        return bool(self._lock._lease.refresh() > 0)

    def _has_token(self) -> bool:
        return bool(self._lock.heartbeat())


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
