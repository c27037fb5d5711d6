"""Locks that can prove that they are still held, and that are freed when their holder falls silent."""

from importlib import util
from typing import Any

import sqlalchemy as sa

# The back end frees the lock of a controller that has been silent for this many seconds.
EXPIRY = 6
# The schemes of coordination_url, and the client that tooz needs for each.
CLIENTS = {"etcd3+http": "etcd3gw", "etcd3+https": "etcd3gw", "redis": "redis"}


class SessionLock:
    """MySQL's named lock, which lasts as long as its connection. Unlike tooz's, it needs nothing that Octavia lacks."""

    def __init__(self, database: Any, name: str) -> None:
        if database.get_backend_name() not in ("mysql", "mariadb"):
            raise ValueError("coordination_url must be set, because Octavia's database is not MySQL or MariaDB")
        timeouts = dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), EXPIRY)
        # With no pool, closing a connection ends its session.
        self._engine = sa.create_engine(
            database, poolclass=sa.NullPool, connect_args=timeouts, isolation_level="AUTOCOMMIT"
        )
        self._name = name
        self._connection: Any = None

    def acquire(self) -> bool:
        self._connection, is_held = self._engine.connect(), False
        try:
            # The server would otherwise keep the session of a controller that has lost power for hours.
            self._connection.execute(sa.text(f"SET SESSION wait_timeout = {EXPIRY}"))
            is_held = self._ask("SELECT GET_LOCK(:name, 0)")
        finally:
            if not is_held:
                self.release()
        return is_held

    def renew(self) -> bool:
        # A connection that has silently been made again has another id.
        return self._ask("SELECT IS_USED_LOCK(:name) = CONNECTION_ID()")

    def release(self) -> None:
        self._connection.close()

    def _ask(self, question: str) -> bool:
        return bool(self._connection.scalar(sa.text(question), {"name": self._name}))


class ToozLock:
    """In etcd or Redis."""

    def __init__(self, url: str, name: str, member: str) -> None:
        client = CLIENTS.get(url.partition(":")[0])
        if client is None:
            raise ValueError(f"coordination_url must start with one of {', '.join(CLIENTS)}")
        if missing := [package for package in ("tooz", client) if not util.find_spec(package)]:
            raise ValueError(f"coordination_url needs {' and '.join(missing)} in Octavia's Python environment")
        # Not at the top, because Octavia does not bring it.
        from tooz import coordination

        timeouts = dict.fromkeys(("timeout", "lock_timeout", "socket_timeout"), EXPIRY)
        self._coordinator = coordination.get_coordinator(url, member.encode(), **timeouts)
        self._is_etcd, self._name = client == "etcd3gw", name.encode()
        self._lock: Any = None

    def acquire(self) -> bool:
        if not self._coordinator.is_started:
            self._coordinator.start()
        self._lock = self._coordinator.get_lock(self._name)
        return bool(self._lock.acquire(blocking=False))

    def renew(self) -> bool:
        # For etcd, tooz's heartbeat succeeds even when the lease has run out.
        return bool(self._lock._lease.refresh() > 0 if self._is_etcd else self._lock.heartbeat())

    def release(self) -> None:
        self._lock.release()
