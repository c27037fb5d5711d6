"""Writes what is only observed, operating statuses and statistics, straight to Octavia's database.

The rows are those that the driver interface would write. But that forks a process for each call, which spends a third
of a second setting up SQLAlchemy, and then two statements on each listener.
"""

from collections import defaultdict

import sqlalchemy as sa
from octavia.db import api, models
from oslo_config import cfg

from . import PROVIDER
from .database import BALANCER, LISTENER, POLICY, POOL
from .statuses import Update
from .totals import COUNTERS, Counts
from .tree import PENDING_DELETE

STATISTICS = models.ListenerStatistics.__table__
TABLES = {
    "loadbalancers": BALANCER,
    "listeners": LISTENER,
    "l7policies": POLICY,
    "l7rules": models.L7Rule.__table__,
    "pools": POOL,
    "members": models.Member.__table__,
    "healthmonitors": models.HealthMonitor.__table__,
}
# With no amphora, Octavia repeats the listener's id. The database's client makes one statement of many rows.
UPSERT = (
    f"INSERT INTO {STATISTICS.name} (listener_id, amphora_id, {', '.join(COUNTERS)})"
    f" VALUES (%s, %s{', %s' * len(COUNTERS)})"
    f" ON DUPLICATE KEY UPDATE {', '.join(f'{name} = VALUES({name})' for name in COUNTERS)}"
)


def is_observation(update: Update) -> bool:
    return not any("provisioning_status" in row for rows in update.values() for row in rows)


def write_operating_statuses(update: Update) -> None:
    """Each row is a transaction, as in Octavia, so that none can deadlock with the API's."""
    with api.get_engine().connect() as connection:
        for kind, rows in update.items():
            for row in rows:
                statement = TABLES[kind].update().where(TABLES[kind].c.id == row["id"])
                connection.execute(statement.values(operating_status=row["operating_status"]))
                connection.commit()


def may_write_statistics() -> bool:
    """Any other of Octavia's statistics drivers is reached only through the driver interface."""
    is_only_stored = cfg.CONF.controller_worker.statistics_drivers == ["stats_db"]
    return is_only_stored and api.get_engine().dialect.name in ("mysql", "mariadb")


def write_statistics(totals: Counts) -> None:
    rows = [(id, id, *(totals[id][name] for name in COUNTERS)) for id in sorted(totals)]
    with api.get_engine().begin() as connection:
        connection.exec_driver_sql(UPSERT, rows)


def recorded_statistics() -> dict[str, Counts]:
    """Of each of the provider's load balancers, as `database.read` gives them."""
    is_own = (STATISTICS.c.listener_id == LISTENER.c.id) & (STATISTICS.c.amphora_id == LISTENER.c.id)
    query = sa.select(BALANCER.c.id, LISTENER.c.id, *(STATISTICS.c[name] for name in COUNTERS))
    query = query.select_from(BALANCER.join(LISTENER).outerjoin(STATISTICS, is_own))
    query = query.where(BALANCER.c.provider == PROVIDER, LISTENER.c.provisioning_status != PENDING_DELETE)
    found: dict[str, Counts] = defaultdict(dict)
    with api.get_engine().connect() as connection:
        for id, listener, *counts in connection.execute(query):
            found[id][listener] = {name: count or 0 for name, count in zip(COUNTERS, counts, strict=True)}
    return found
