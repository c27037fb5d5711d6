"""Reads what Octavia's database says of many load balancers at once."""

import json
from typing import Any, NamedTuple

import sqlalchemy as sa
from octavia.db import api, models

from . import AMPHORA_PROVIDERS, PROVIDER
from .database import BALANCER
from .limits import size_of
from .tree import DELETED

FLAVOR, FLAVOR_PROFILE = models.Flavor.__table__, models.FlavorProfile.__table__
ZONE, ZONE_PROFILE = models.AvailabilityZone.__table__, models.AvailabilityZoneProfile.__table__

_ENTRIES = (
    sa.select(BALANCER, FLAVOR_PROFILE.c.flavor_data, ZONE_PROFILE.c.availability_zone_data)
    .outerjoin(FLAVOR, FLAVOR.c.id == BALANCER.c.flavor_id)
    .outerjoin(FLAVOR_PROFILE, FLAVOR_PROFILE.c.id == FLAVOR.c.flavor_profile_id)
    .outerjoin(ZONE, ZONE.c.name == BALANCER.c.availability_zone)
    .outerjoin(ZONE_PROFILE, ZONE_PROFILE.c.id == ZONE.c.availability_zone_profile_id)
    .where(BALANCER.c.provisioning_status != DELETED)
)


class Entry(NamedTuple):
    id: str
    name: str
    provider: str = PROVIDER
    size: int = 1
    # That of the hosts which may have it.
    zone: str | None = None
    is_pair: bool = False

    @property
    def is_amphora(self) -> bool:
        return self.provider in AMPHORA_PROVIDERS


def _entries(condition: Any) -> list[Entry]:
    with api.get_engine().connect() as connection:
        rows = connection.execute(_ENTRIES.where(condition)).all()
    return [
        Entry(
            row.id,
            row.name or "",
            row.provider,
            size_of(json.loads(row.flavor_data or "{}")),
            json.loads(row.availability_zone_data or "{}").get("compute_zone"),
            row.topology == "ACTIVE_STANDBY",
        )
        for row in rows
    ]


def ours() -> dict[str, Entry]:
    return {entry.id: entry for entry in _entries(BALANCER.c.provider == PROVIDER)}


def called(id_or_name: str) -> list[Entry]:
    """Of any provider."""
    if by_id := _entries(BALANCER.c.id == id_or_name):
        return by_id
    # The database ignores letter case.
    return [entry for entry in _entries(BALANCER.c.name == id_or_name) if entry.name == id_or_name]
