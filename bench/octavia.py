#!/usr/bin/env python3
"""Times the Octavia provider in the lab: from a request to ACTIVE, and the gaps of moves, takeovers and failovers."""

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

from cloud import LAB, RUN, Cloud, Json, control_plane, frozen, wait_for

POLL = 0.1


def show(what: str, seconds: list[float]) -> None:
    print(f"| {what} | {len(seconds)} | {statistics.median(seconds):.2f} | {max(seconds):.2f} |", flush=True)


def show_gaps(what: str, samples: list[list[float]]) -> None:
    for way, gaps in zip(("on the subnet", "through a floating IP"), zip(*samples, strict=True), strict=True):
        show(f"gap {what}, {way}", list(gaps))


def time_to_active(cloud: Cloud, request: Callable[[], Json]) -> tuple[Json, float]:
    began = time.monotonic()
    lb = request()
    cloud.settle(lb, POLL)
    return lb, time.monotonic() - began


def add_member(cloud: Cloud, lb: Json) -> Json:
    # Of weight 0, so that the first member still gives every answer.
    cloud.demo.create(f"lbaas/pools/{lb['pools'][0]['id']}/members", "member", **cloud.member(8002), weight=0)
    return lb


def gaps_of_move(cloud: Cloud, lb: Json) -> list[float]:
    with cloud.gaps(lb) as gaps:
        cloud.move_to(cloud.b if cloud.a.is_active(lb) else cloud.a, lb)
    return gaps


def gaps_of_takeover(cloud: Cloud, pair: Json) -> list[float]:
    cloud.move_to(cloud.a, pair)
    with frozen(*control_plane()), cloud.gaps(pair) as gaps:
        cloud.a.lose_power()
    cloud.a.boot()
    wait_for("a to stand by", lambda: pair["id"] in cloud.a.balancers() and cloud.a.status(pair)["role"] == "standby")
    cloud.wait_for_status(pair, "ONLINE")
    return gaps


def time_failover(cloud: Cloud, lbs: list[Json]) -> list[float]:
    def answers_after(lb: Json) -> float:
        wait_for("an answer", lambda: cloud.guest.curl(f"http://{lb['vip_address']}/", timeout=0.3) == "8001", POLL)
        return time.monotonic() - died

    cloud.move_to(cloud.a, *lbs)
    cloud.wait_until_serving(*lbs)
    died = time.monotonic()
    cloud.a.lose_power()
    with ThreadPoolExecutor(len(lbs)) as threads:
        seconds = list(threads.map(answers_after, lbs))
    for lb in lbs:
        cloud.wait_for_hosts(lb, "b")
    cloud.a.boot()
    wait_for("a to drop what has moved", lambda: not cloud.a.run("ls", cloud.a.records))
    return seconds


def measure(count: int, rounds: int) -> None:
    cloud = Cloud()
    # OpenStack's services are slow on their first request of each kind.
    first = cloud.serving()
    cloud.fail_over(first)
    print("| Seconds | Samples | Median | Longest |\n|---|---|---|---|")
    show_gaps("of a planned move", [gaps_of_move(cloud, first) for _ in range(rounds)])
    cloud.delete(first)

    created = [time_to_active(cloud, partial(cloud.create, listeners=[cloud.http_listener()])) for _ in range(count)]
    show("create, with a listener, a pool and a member on another subnet, to ACTIVE", [took for _, took in created])
    lbs = [lb for lb, _ in created]
    show("adding a member to ACTIVE", [time_to_active(cloud, partial(add_member, cloud, lb))[1] for lb in lbs])
    show(f"the death of a host with {count} of them to each one's first answer", time_failover(cloud, lbs))
    alone = [time_failover(cloud, lbs[:1])[0] for _ in range(rounds)]
    show("the death of a host with one of them to its first answer", alone)
    for lb in lbs:
        cloud.delete(lb)

    pair = cloud.serving(flavor_id=cloud.offer("flavor", "pair", loadbalancer_topology="ACTIVE_STANDBY")["id"])
    show_gaps("as a pair changes sides", [gaps_of_move(cloud, pair) for _ in range(rounds)])
    show_gaps("as a pair's active host loses power", [gaps_of_takeover(cloud, pair) for _ in range(rounds)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="lbaas-agent")
    parser.add_argument("--count", type=int, default=3, help="load balancers on the host that dies")
    parser.add_argument("--rounds", type=int, default=5, help="samples of each gap")
    options = parser.parse_args()
    if not (RUN / "octavia-lab").exists():
        os.execv(LAB, [LAB, "with", options.binary, "python", __file__, *sys.argv[1:]])
    measure(options.count, options.rounds)


if __name__ == "__main__":
    main()
