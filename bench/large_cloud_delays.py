#!/usr/bin/env python3
"""Times the lab's real Neutron, and prints the delays that `large_cloud.py` gives its stand-in.

Each is the median of single requests to an otherwise idle Neutron. A listing has a part for each object in it, which is
the slope between a listing of one and a listing of all. The output is `large_cloud_delays.json`.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "octavia"))

from cloud import LAB, RUN, Json, User, run, wait_for

SAMPLES = 7
PORTS, NETWORKS = 150, 20

T = TypeVar("T")


def median(request: Callable[[T], object], arguments: Iterable[T]) -> float:
    def timed(argument: T) -> float:
        began = time.monotonic()
        request(argument)
        return time.monotonic() - began

    return statistics.median(map(timed, arguments))


def measure() -> dict[str, float]:
    service, delays = User("service"), {}

    def get(path: str) -> float:
        return median(service.get, [path] * SAMPLES)

    def listing(kind: str, one: Json) -> None:
        single, count = get(f"{kind}?id={one['id']}"), len(service.get(kind))
        delays[f"each of {kind}"] = (get(kind) - single) / (count - 1)
        delays[f"list {kind}"] = single - delays[f"each of {kind}"]
        delays[f"show {kind}"] = get(f"{kind}/{one['id']}")

    networks = service.call("POST", "networks", {"networks": [{}] * NETWORKS})
    usual = {"ip_version": 4, "cidr": "10.0.0.0/24", "enable_dhcp": False}
    subnets = service.call("POST", "subnets", {"subnets": [usual | {"network_id": it["id"]} for it in networks]})
    groups = [service.create("security-groups", "security_group", name=f"group-{n}") for n in range(3)]
    # As an instance's base port is.
    port = {
        "network_id": networks[0]["id"],
        "fixed_ips": [{"subnet_id": subnets[0]["id"]}],
        "security_groups": [groups[0]["id"]],
        "allowed_address_pairs": [{"ip_address": "10.0.0.254"}],
        "device_owner": "compute:lab",
        "binding:host_id": "a",
    }
    ports: list[Json] = []
    delays["create"] = median(lambda _: ports.append(service.create("ports", "port", **port)), range(2 * SAMPLES))
    delays["update"] = median(lambda it: service.call("PUT", f"ports/{it['id']}", {"port": {"name": "a"}}), ports)

    def until_active(id: str) -> None:
        wait_for("the port", lambda: service.get(f"ports/{id}")["status"] == "ACTIVE", 0.02)

    def plugged(id: str) -> str:
        run(LAB, "plug", "a", id, id[:8])
        return id

    delays["connect"] = median(until_active, (plugged(it["id"]) for it in ports[:SAMPLES]))
    delays["delete"] = median(lambda it: service.call("DELETE", f"ports/{it['id']}"), ports[:SAMPLES])
    ports = service.call("POST", "ports", {"ports": [port | {"fixed_ips": [{"subnet_id": subnets[0]["id"]}]}] * PORTS})
    for kind, objects in {"ports": ports, "networks": networks, "subnets": subnets, "security-groups": groups}.items():
        listing(kind, objects[0])
    listing("agents", service.get("agents")[0])
    few = get("ports?fields=id&fields=revision_number") - delays["list ports"]
    delays["each of ports, with fields"] = few / len(service.get("ports?fields=id"))
    return {name: round(max(0, seconds), 5) for name, seconds in sorted(delays.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="lbaas-agent")
    options = parser.parse_args()
    if not (RUN / "octavia-lab").exists():
        os.execv(LAB, [LAB, "with", options.binary, "python", __file__, *sys.argv[1:]])
    print(json.dumps(measure(), indent=2))


if __name__ == "__main__":
    main()
