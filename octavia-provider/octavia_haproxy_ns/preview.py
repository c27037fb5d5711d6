"""What is read for a batch of load balancers at once, in a few requests, ahead of their steps."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from . import Json, conversion, neutron
from .amphorae import Amphora
from .marks import DEVICE
from .needs import Needs
from .tree import Node

# Neutron's servers take URLs of 8 kB.
VALUES_PER_REQUEST = 100
# The filters that are a plain comparison.
COMPARED = {"id", "name", "device_id", "device_owner", "project_id"}


class MustWrite(Exception):
    """A preview can show that all is well. What is not well is read again before it is changed."""


class Preview(neutron.Client):
    """Answers as Neutron did a moment ago, and asks it whatever was not foreseen."""

    def __init__(self, client: neutron.Client, all_needs: list[Needs]) -> None:
        self._client, self.project_id, self.began = client, client.project_id, time.monotonic()
        # All the objects of a kind that have this value under this key.
        self._known: dict[tuple[str, str, str], list[Json]] = {}
        ports = self._load("port", "device_id", (DEVICE + needs.id for needs in all_needs))
        vip_port_ids = {needs.vip_port_id for needs in all_needs}
        vip_ports = [port for port in ports if port["id"] in vip_port_ids]
        self._known |= {("port", "id", port["id"]): [port] for port in vip_ports}
        self._load("security_group", "name", (conversion.old_group_name(needs.id) for needs in all_needs))
        groups = [*(needs.own_groups for needs in all_needs), *(port["security_groups"] for port in vip_ports)]
        self._load("security_group", "id", (id for ids in groups for id in ids), fields=["id", "name", "stateful"])
        subnets = self._load("subnet", "id", (id for needs in all_needs for id in needs.subnets))
        self._load("network", "id", (subnet["network_id"] for subnet in subnets), fields=["id", "mtu"])

    def _load(self, kind: str, key: str, values: Iterable[str], **options: Any) -> list[Json]:
        wanted, found = sorted(set(values)), []
        for start in range(0, len(wanted), VALUES_PER_REQUEST):
            found += self._client.find(kind, **{key: wanted[start : start + VALUES_PER_REQUEST]}, **options)
        self._known |= {(kind, key, value): [] for value in wanted}
        for each in found:
            # Neutron's database ignores letter case, so it may give more than was asked for.
            self._known.get((kind, key, each[key]), []).append(each)
        return found

    def has(self, kind: str, id: str) -> bool:
        return bool(self._known.get((kind, "id", id)))

    def show(self, kind: str, id: str) -> Json:
        return self._known[kind, "id", id][0] if self.has(kind, id) else self._client.show(kind, id)

    def find(self, kind: str, **filters: Any) -> list[Json]:
        wanted = {key: it if isinstance(it, list) else [it] for key, it in filters.items() if key != "fields"}
        for key, values in wanted.items() if wanted.keys() <= COMPARED else ():
            if values and all((kind, key, value) in self._known for value in values):
                found = (each for value in values for each in self._known[kind, key, value])
                return [each for each in found if all(each[name] in wanted[name] for name in wanted)]
        return self._client.find(kind, **filters)

    def request(
        self, method: str, path: str, body: Json | None = None, revision: int | None = None, **query: Any
    ) -> Json:
        if method != "GET":
            raise MustWrite
        return self._client.request(method, path, **query)


class Reading(NamedTuple):
    # Taken before the rest was read.
    version: int
    trees: dict[str, Node]
    # These two are for those that must be read from Neutron, which are the keys.
    amphorae: dict[str, list[Amphora]]
    neutron: Preview
