"""Prometheus metrics. Only the leader reports on hosts and load balancers, so that nothing is counted twice."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import prometheus_client
from prometheus_client.core import GaugeMetricFamily

from . import Json
from .account import Account
from .crew import NEVER

REGISTRY = prometheus_client.CollectorRegistry()


def _counter(name: str, meaning: str) -> Any:
    return prometheus_client.Counter(f"haproxy_ns_{name}", meaning, registry=REGISTRY)


MOVES = _counter("moves", "Planned moves that were completed")
LOSSES = _counter("instances_lost", "Instances that were replaced without their help")
FAILED_CHANGES = _counter("changes_failed", "Changes that ended in ERROR because they could not take effect")
FAILED_STEPS = _counter("steps_failed", "Steps that Neutron, the database or a fault of the provider's broke off")

HOST_GAUGES: dict[str, tuple[str, Callable[[Json], float | None]]] = {
    "up": ("Whether it is heard and can carry traffic", lambda host: host["state"] == "up"),
    "draining": ("Whether it is draining", lambda host: host["draining"]),
    "instances": ("The instances on it", lambda host: host["instances"]),
    "load": ("The sum of its instances' sizes", lambda host: host["load"]),
    "capacity": ("The most load that it takes", lambda host: host["capacity"]),
}


class Reading(NamedTuple):
    hears_broker: bool
    knows_schema: bool
    leads: bool
    # As `Hosts.overview` gives it, once the leader knows.
    fleet: Json | None
    accounts: dict[str, Account]


def _gauge(name: str, meaning: str, labels: list[str], samples: dict[tuple[str, ...], float | None]) -> Any:
    family = GaugeMetricFamily(f"haproxy_ns_{name}", meaning, labels=labels)
    for values, sample in samples.items():
        if sample is not None:
            family.add_metric(values, sample)
    return family


def families(reading: Reading) -> Iterator[Any]:
    def single(name: str, meaning: str, value: float) -> Any:
        return _gauge(name, meaning, [], {(): value})

    def by_balancer(name: str, meaning: str, value: Callable[[Account], float]) -> Any:
        """A healthy one has no series."""
        samples = {(id,): value(account) or None for id, account in reading.accounts.items()}
        return _gauge(f"load_balancer_{name}", meaning, ["lb_id"], dict(samples.items()))

    def age(since: float) -> float:
        return 0 if since == NEVER else time.monotonic() - since

    yield single("leader", "Whether this controller leads", reading.leads)
    yield single("broker_up", "Whether this controller hears its own messages", reading.hears_broker)
    yield single("schema_known", "Whether it knows the schema of Octavia's database", reading.knows_schema)
    if reading.fleet is None:
        return
    hosts = reading.fleet["hosts"]
    yield single("evacuation_held", "Whether more hosts have failed than may be evacuated", reading.fleet["is_capped"])
    for name, (meaning, value) in HOST_GAUGES.items():
        samples: dict[tuple[str, ...], float | None] = {(it["name"], it["zone"] or ""): value(it) for it in hosts}
        yield _gauge(f"host_{name}", meaning, ["host", "zone"], samples)
    versions: dict[tuple[str, ...], float | None] = {(it["name"], it["version"] or ""): 1 for it in hosts}
    yield _gauge("host_info", "The version of its agent", ["host", "version"], versions)
    yield single("load_balancers", "The load balancers that the leader has checked", len(reading.accounts))
    waiting = sum(account.waits_for is not None for account in reading.accounts.values())
    yield single("load_balancers_waiting", "Those of them that wait for something, such as a host's answer", waiting)
    yield by_balancer(
        "unserved_seconds", "For how long no instance has had the VIPs", lambda it: age(it.unserved_since)
    )
    yield by_balancer("pending_seconds", "For how long a change has been under way", lambda it: age(it.pending_since))
    yield by_balancer("without_standby", "Whether a pair lacks its standby", lambda it: it.lacks_standby)
    yield by_balancer("refused_objects", "Its objects that are not served as written", lambda it: it.refused)


class Exporter:
    def __init__(self, address: str, read: Callable[[], Reading]) -> None:
        self._read = read
        place = urlsplit(f"//{address}")
        if not (place.hostname and place.port):
            raise ValueError(f"{address!r} is not ADDRESS:PORT")
        self._server, _ = prometheus_client.start_http_server(place.port, place.hostname, REGISTRY)
        REGISTRY.register(self)

    def collect(self) -> Iterator[Any]:
        return families(self._read())

    def close(self) -> None:
        REGISTRY.unregister(self)
        self._server.shutdown()
        self._server.server_close()
