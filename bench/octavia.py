#!/usr/bin/env python3
"""Times the Octavia provider in the two-host lab: from a request to ACTIVE, and from a host's death to an answer."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "octavia"))

from cloud import LAB, RUN, Cloud, Json, wait_for

POLL = 0.1


def show(what: str, seconds: list[float]) -> None:
    print(f"| {what} | {len(seconds)} | {statistics.median(seconds):.1f} | {max(seconds):.1f} |", flush=True)


def time_to_active(cloud: Cloud, request: Callable[[], Json]) -> tuple[Json, float]:
    began = time.monotonic()
    lb = request()
    cloud.settle(lb, POLL)
    return lb, time.monotonic() - began


def add_member(cloud: Cloud, lb: Json) -> Json:
    # Of weight 0, so that the first member still gives every answer.
    cloud.demo.create(f"lbaas/pools/{lb['pools'][0]['id']}/members", "member", **cloud.member(8002), weight=0)
    return lb


def time_failover(cloud: Cloud, lbs: list[Json]) -> list[float]:
    def answers_after(lb: Json) -> float:
        wait_for("an answer", lambda: cloud.curl(f"http://{lb['vip_address']}/", timeout=0.3) == "8001", POLL)
        return time.monotonic() - died

    cloud.wait_until_serving(*lbs)
    died = time.monotonic()
    cloud.a.lose_power()
    with ThreadPoolExecutor(len(lbs)) as threads:
        return list(threads.map(answers_after, lbs))


def measure(count: int) -> None:
    cloud = Cloud()
    create = partial(cloud.create, listeners=[cloud.http_listener()])
    # OpenStack's services are slow on their first request of each kind.
    first, _ = time_to_active(cloud, create)
    cloud.move_to(cloud.b, first)
    cloud.delete(first)

    # So that they all start on a.
    cloud.b.command("drain")
    print("| Seconds from | Samples | Median | Longest |\n|---|---|---|---|")
    created = [time_to_active(cloud, create) for _ in range(count)]
    show("create, with a listener, a pool and a member on another subnet, to ACTIVE", [took for _, took in created])
    lbs = [lb for lb, _ in created]
    cloud.b.command("drain", "--cancel")
    show("adding a member to ACTIVE", [time_to_active(cloud, partial(add_member, cloud, lb))[1] for lb in lbs])
    cloud.move_to(cloud.a, *lbs)
    show(f"the death of a host with {count} of them to each one's first answer", time_failover(cloud, lbs))
    cloud.a.boot()
    wait_for("a to drop what has moved", lambda: not cloud.a.run("ls", cloud.a.records))
    cloud.move_to(cloud.a, lbs[0])
    show("the death of a host with one of them to its first answer", time_failover(cloud, lbs[:1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="lbaas-agent")
    parser.add_argument("--count", type=int, default=3, help="load balancers on the host that dies")
    options = parser.parse_args()
    if not (RUN / "octavia-lab").exists():
        os.execv(LAB, [LAB, "with", options.binary, "python", __file__, *sys.argv[1:]])
    measure(options.count)


if __name__ == "__main__":
    main()
