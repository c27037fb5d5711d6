#!/usr/bin/env python3
"""Measures takeovers and handovers between two hosts from a client's side, and what pairs cost. Prints Markdown."""

import argparse
import asyncio
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scale_rig import (
    HOST,
    SCRATCH,
    Agent,
    balancer,
    cpu_seconds,
    enter_private_host,
    pss_mib,
    start_members,
    vip,
    wait_until,
)

HOST_INIT = "mount -t tmpfs tmpfs /run/netns; mount -t sysfs sysfs /sys; ip link set lo up; exec sleep infinity"
# Any client would have given up, or tried again.
FAILURE_SECONDS = 3
IDLE_SECONDS = 30
MEMBER_PORT = 8002
WRONG_MAC = "02:00:00:00:00:99"

MEMBER = f"""
global
    maxconn 4000
frontend member
    mode http
    timeout client 5s
    bind {HOST}:{MEMBER_PORT}
    http-request return status 200 content-type text/plain string served
"""


def sh(script: str) -> str:
    return subprocess.run(["sh", "-ec", script], check=True, capture_output=True, text=True).stdout


class Host(Agent):
    """An agent on a host of its own, whose bridge has a cable to the client's and the members'."""

    def __init__(self, binary: Path, name: str) -> None:
        super().__init__(binary)
        self.name = name
        self.holder = subprocess.Popen(["unshare", "--net", "--mount", "sh", "-ec", HOST_INIT])
        wait_until(lambda: Path(f"/proc/{self.holder.pid}/comm").read_text() == "sleep\n")
        self.prefix = ["nsenter", "--target", str(self.holder.pid), "--net", "--mount"]
        sh(f"ip link add to-{name} master br-lb up type veth peer name uplink netns {self.holder.pid}")
        sh(f"{' '.join(self.prefix)} sh -ec 'ip link add br-lb up type bridge; ip link set uplink master br-lb up'")
        # A thread of the kernel's takes frames on from the cable, or their sender would pay for the other host's work.
        sh(f"ethtool -K to-{name} gro on; {' '.join(self.prefix)} ethtool -K uplink tso off")
        sh(f"unshare --mount sh -ec 'mount -t sysfs sysfs /sys; echo 1 >/sys/class/net/to-{name}/threaded'")
        self.config = SCRATCH / f"{name}.conf"
        self.config.write_text(f"[DEFAULT]\nhost = {name}\n")
        self.launch()

    def __exit__(self, *_: object) -> None:
        self.delete(int(file.stem) for file in list(self.files.glob("*.json")))
        self.stop()
        self.home.cleanup()
        sh(f"ip link delete to-{self.name}")
        self.holder.kill()
        self.holder.wait()

    def launch(self) -> None:
        self.start("--config-file", self.config)
        self.wait_until_ready()

    def restart(self) -> None:
        self.stop()
        self.launch()

    def cli(self, arguments: str) -> str:
        return sh(f"{self.binary} {arguments} --state-dir {self.state}")

    def statuses(self) -> list[dict[str, Any]]:
        return list(json.loads(self.cli("status --json")))

    def plug(self, is_in: bool) -> None:
        sh(f"ip link set to-{self.name} {'master br-lb' if is_in else 'nomaster'}")

    def serve(self, count: int, file: Callable[[int], str]) -> None:
        for n in range(count):
            self.write(n, file(n))
        wait_until(lambda: self.changes >= count)
        wait_until(lambda: all(it["provisioning_status"] == "ACTIVE" for it in self.statuses()))

    def processes(self) -> list[int]:
        """The agent, and all that runs in its load balancers' namespaces."""
        inodes = {entry.stat().st_ino for entry in Path(f"/proc/{self.holder.pid}/root/run/netns").iterdir()}
        alive = [path for path in Path("/proc").glob("[0-9]*") if (path / "ns/net").exists()]
        return [self.pid, *(int(path.name) for path in alive if (path / "ns/net").stat().st_ino in inodes)]

    def memory_mib(self) -> float:
        return sum(map(pss_mib, self.processes()))


def pair(n: int, shift: int = 0) -> str:
    starts = {"a": 11 + shift, "b": 21 + shift}
    instances = [{"host": host, "address": f"10.9.{at + n // 250}.{1 + n % 250}"} for host, at in starts.items()]
    return json.dumps({**json.loads(balancer(n, MEMBER_PORT)), "instances": instances})


def settle(active: Host, standby: Host) -> None:
    def agrees(host: Host, role: str, of_peer: str) -> bool:
        return all((it["role"], it["peers"][0]["role"]) == (role, of_peer) for it in host.statuses())

    wait_until(lambda: agrees(active, "active", "standby") and agrees(standby, "standby", "active"))
    # The agents look at each other more often for some seconds after a change of role.
    time.sleep(6)


@contextmanager
def pairs(binary: Path, count: int) -> Iterator[tuple[Host, Host]]:
    with Host(binary, "a") as a, Host(binary, "b") as b:
        a.serve(count, pair)
        b.serve(count, pair)
        settle(a, b)
        yield a, b


async def request(n: int) -> float | None:
    """When a request on a new connection was answered."""
    try:
        async with asyncio.timeout(FAILURE_SECONDS):
            reader, writer = await asyncio.open_connection(vip(n), 80)
            writer.write(b"GET / HTTP/1.0\r\n\r\n")
            answer = await reader.read()
            writer.close()
    except OSError:
        return None
    return time.monotonic() if answer.endswith(b"served") else None


async def takeover(count: int, host: Host) -> float:
    """From just before the cut until the last VIP answers. Each is tried without waiting for earlier tries."""
    pause = 0.005 if count == 1 else 0.1

    async def first_answer(n: int) -> float:
        await asyncio.sleep(pause * n / count)
        tries: list[asyncio.Task[float | None]] = []
        while not (answers := [at for it in tries if it.done() and (at := it.result())]):
            if time.monotonic() > began + 60:
                raise TimeoutError(f"{vip(n)} never answered")
            tries.append(asyncio.create_task(request(n)))
            await asyncio.sleep(pause)
        return min(answers)

    if not all(await asyncio.gather(*map(request, range(count)))):
        raise RuntimeError("a VIP did not answer before the cut")
    began = time.monotonic()
    host.plug(False)
    return max(await asyncio.gather(*map(first_answer, range(count)))) - began


async def under_traffic(count: int, event: Callable[[], object]) -> tuple[float, int, int]:
    """The first VIP's longest time between answers, and the failed and all requests. It gets every other request."""
    tries: list[tuple[int, asyncio.Task[float | None]]] = []

    async def act() -> None:
        await asyncio.sleep(0.5)
        await asyncio.to_thread(event)
        await asyncio.sleep(1)

    acting = asyncio.create_task(act())
    for other in itertools.takewhile(lambda _: not acting.done(), itertools.cycle(range(count))):
        tries += [(n, asyncio.create_task(request(n))) for n in {0, other}]
        await asyncio.sleep(0.005)
    await acting
    answers = [(n, await it) for n, it in tries]
    times = sorted(at for n, at in answers if n == 0 and at)
    return max(b - a for a, b in itertools.pairwise(times)), sum(not at for _, at in answers), len(answers)


def takeovers(*hosts: Host) -> int:
    return sum(it["takeovers"] for host in hosts for it in host.statuses())


def row(title: str, result: str) -> None:
    print(f"| {title} | {result} |", flush=True)


def spread(gaps: list[float]) -> str:
    return f"{statistics.median(gaps):.3f} s ({max(gaps):.3f})"


def with_failures(runs: list[tuple[float, int, int]]) -> str:
    gaps, failed, made = zip(*runs, strict=True)
    return f"{spread(list(gaps))}; {sum(failed)} of {sum(made):,} connections failed"


def gaps(active: Host, standby: Host, count: int, rounds: int) -> None:
    cuts, handovers = [], []
    for _ in range(rounds):
        cuts.append(asyncio.run(takeover(count, active)))
        active.plug(True)
        settle(standby, active)
        handovers.append(asyncio.run(under_traffic(count, lambda: standby.cli("drain"))))
        standby.cli("drain --cancel")
        settle(active, standby)
    row(f"The active host is cut off, with {count}", spread(cuts))
    row(f"A planned handover, with {count}", with_failures(handovers))
    before = takeovers(active, standby)
    restarts = [asyncio.run(under_traffic(count, host.restart)) for host in (active, standby)]
    row(
        f"Either agent restarts, with {count}",
        f"{with_failures(restarts)}; {takeovers(active, standby) - before} takeovers",
    )


def membership(a: Host, b: Host, rounds: int) -> None:
    """Changes `instances` of the one load balancer."""

    def has_settled(file: str) -> bool:
        (one,), (other,) = a.statuses(), b.statuses()
        known = {peer["address"] for it in (one, other) for peer in it["peers"]}
        listed = {instance["address"] for instance in json.loads(file)["instances"]}
        return {one["role"], other["role"]} == {"active", "standby"} and known == listed

    def give(file: str, *hosts: Host) -> None:
        changes = [host.changes for host in hosts]
        for host in hosts:
            host.write(0, file)
        for host, before in zip(hosts, changes, strict=True):
            host.wait_for_changes(before + 1)

    def give_both(file: str) -> None:
        give(file, a, b)
        wait_until(lambda: has_settled(file))

    def part() -> None:
        b.delete([0])
        give(balancer(0, MEMBER_PORT), a)
        wait_until(lambda: not a.statuses()[0]["peers"])

    events: dict[str, Callable[[], None]] = {
        "Both hosts change their `address` at once": lambda: give_both(pair(0, shift=20)),
        "`instances` is removed": part,
        "`instances` is added": lambda: give_both(pair(0)),
    }
    runs = [[asyncio.run(under_traffic(1, event)) for event in events.values()] for _ in range(rounds)]
    for title, results in zip(events, zip(*runs, strict=True), strict=True):
        row(title, with_failures(list(results)))


def misdirection(rounds: int) -> list[float]:
    """How long a client that has missed an announcement goes on with a wrong MAC."""
    waits = []
    for turn in range(rounds):
        # Each round meets the announcements at another moment.
        time.sleep(turn / rounds)
        sh(f"ip neighbour replace {vip(0)} lladdr {WRONG_MAC} dev br-lb nud reachable")
        began = time.monotonic()
        wait_until(lambda: WRONG_MAC not in sh(f"ip neighbour show {vip(0)}"))
        waits.append(time.monotonic() - began)
    return waits


def idle_share(hosts: tuple[Host, Host]) -> list[float]:
    def used(pids: list[int]) -> float:
        # The agent has threads that come and go. For the rest, whole ticks would be too coarse.
        return cpu_seconds(pids[0]) + sum(
            int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9 for pid in pids[1:]
        )

    processes = [host.processes() for host in hosts]
    before = [used(pids) for pids in processes]
    time.sleep(IDLE_SECONDS)
    return [(used(pids) - earlier) / IDLE_SECONDS for pids, earlier in zip(processes, before, strict=True)]


def false_takeovers(standby: Host, seconds: int) -> int:
    """Counts the standby's advertisements, which also shows a takeover too short for any agent to see."""
    chain = "add table netdev watch; add chain netdev watch in { type filter hook ingress device to-%s priority 0; }"
    sh(f"nft '{chain % standby.name}; add rule netdev watch in ip protocol 112 counter'")
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2 * (os.cpu_count() or 1))]
    time.sleep(seconds)
    for loop in loops:
        loop.kill()
        loop.wait()
    return int(sh("nft list table netdev watch; nft delete table netdev watch").partition("packets ")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=lambda text: Path(text).resolve())
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--busy-seconds", type=int, default=600)
    arguments = parser.parse_args()
    binary, count = arguments.binary, arguments.count
    enter_private_host()
    start_members("member", MEMBER)
    Path("/run/netns").mkdir(exist_ok=True)
    print("| Figure | Median (worst) |\n|---|---|")
    with pairs(binary, 1) as (a, b):
        gaps(a, b, 1, arguments.rounds)
        row("A client that missed an announcement is put right", spread(misdirection(arguments.rounds)))
        membership(a, b, arguments.rounds)
    # On both hosts, so that as many processes share the programs' pages.
    with Host(binary, "a") as a, Host(binary, "b") as b:
        a.serve(count, balancer)
        b.serve(count, lambda n: balancer(count + n))
        lone = a.memory_mib() / count
    with pairs(binary, count) as (a, b):
        row("Memory of an instance beyond a lone one's (PSS)", f"{a.memory_mib() / count - lone:.2f} MiB")
        active, standby = idle_share((a, b))
        row(f"{count} idle pairs' share of a core", f"{active:.1%} on the active host, {standby:.1%} on the standby")
        gaps(a, b, count, arguments.rounds)
        print("keeping every core busy", file=sys.stderr)
        heard = false_takeovers(b, arguments.busy_seconds)
        row(f"Advertisements from {count} standbys in {arguments.busy_seconds} s with every core busy", str(heard))


if __name__ == "__main__":
    main()
