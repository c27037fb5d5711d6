"""The amphora provider's rows in Octavia's database, and its servers. The driver interface has no call for either."""

import functools
from typing import Any, NamedTuple

import sqlalchemy as sa
from octavia.db import api, models
from oslo_config import cfg
from stevedore import driver

from . import AMPHORA_PROVIDERS, PROVIDER
from .database import BALANCER
from .tree import ACTIVE, DELETED, ERROR

AMPHORA, HEALTH = models.Amphora.__table__, models.AmphoraHealth.__table__
VRRP_GROUP = models.VRRPGroup.__table__


class Amphora(NamedTuple):
    id: str
    server_id: str | None
    port_id: str | None


def _of(id: str) -> Any:
    return (AMPHORA.c.load_balancer_id == id) & (AMPHORA.c.status != DELETED)


def _is_their_health(id: str) -> Any:
    return HEALTH.c.amphora_id.in_(sa.select(AMPHORA.c.id).where(_of(id)))


def read(id: str) -> list[Amphora]:
    return read_all([id])[id]


def read_all(ids: list[str]) -> dict[str, list[Amphora]]:
    query = sa.select(AMPHORA.c.load_balancer_id, AMPHORA.c.id, AMPHORA.c.compute_id, AMPHORA.c.vrrp_port_id)
    query = query.where(AMPHORA.c.load_balancer_id.in_(ids), AMPHORA.c.status != DELETED).order_by(AMPHORA.c.id)
    found: dict[str, list[Amphora]] = {id: [] for id in ids}
    with api.get_engine().connect() as connection:
        for id, *fields in connection.execute(query):
            found[id].append(Amphora(*fields))
    return found


def claim(id: str) -> bool:
    """Makes the load balancer this provider's and locks it, unless someone is changing it."""
    is_free = BALANCER.c.provider.in_(AMPHORA_PROVIDERS) & BALANCER.c.provisioning_status.in_((ACTIVE, ERROR))
    ours = {"provider": PROVIDER, "provisioning_status": "PENDING_UPDATE"}
    with api.get_engine().begin() as connection:
        if not connection.execute(BALANCER.update().where(BALANCER.c.id == id, is_free).values(ours)).rowcount:
            return False
        # Or the health manager would build new ones when these fall silent.
        connection.execute(HEALTH.delete().where(_is_their_health(id)))
        connection.execute(AMPHORA.update().where(_of(id)).values(status="PENDING_DELETE"))
    return True


@functools.cache
def _compute() -> Any:
    name = cfg.CONF.controller_worker.compute_driver
    return driver.DriverManager(namespace="octavia.compute.drivers", name=name, invoke_on_load=True).driver


def delete_servers(id: str) -> None:
    for amphora in read(id):
        if amphora.server_id:
            _compute().delete(amphora.server_id)
    with api.get_engine().connect() as connection:
        group = connection.scalar(sa.select(BALANCER.c.server_group_id).where(BALANCER.c.id == id))
    if group:
        _compute().delete_server_group(group)


def forget(id: str) -> None:
    """Their statistics stay, and Octavia goes on adding them to this provider's."""
    with api.get_engine().begin() as connection:
        connection.execute(HEALTH.delete().where(_is_their_health(id)))
        connection.execute(AMPHORA.update().where(_of(id)).values(status=DELETED))
        connection.execute(VRRP_GROUP.delete().where(VRRP_GROUP.c.load_balancer_id == id))
        connection.execute(BALANCER.update().where(BALANCER.c.id == id).values(server_group_id=None))
