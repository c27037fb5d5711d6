#!/usr/bin/env python3
"""Measures standalone mode with many load balancers, and with very large ones. Prints Markdown tables."""

import argparse
import os
import re
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from chart import Bar, bar_chart
from scale_rig import (
    SCRATCH,
    Agent,
    add_bridges,
    ask,
    balancer,
    cpu_seconds,
    enter_private_host,
    memory_mib,
    pss_mib,
    vip,
    wait_until,
)

# Two periodic intervals, so that each load balancer is polled twice.
IDLE_SECONDS = 20
# Enough to last several seconds, so that one slow moment of the machine does not move the median.
FLEET_ROUNDS = 201

EACH, EACH_BARE = "Cold start for each load balancer", "For each bare haproxy"

Row = dict[str, str]


def seconds_for(*actions: Callable[[], object]) -> float:
    began = time.perf_counter()
    for action in actions:
        action()
    return time.perf_counter() - began


def bare_start(binary: Path, count: int) -> float:
    """Starts haproxies with the agent's configuration, on loopback, with no namespace and no chroot."""
    sample = SCRATCH / "sample.json"
    sample.write_text(balancer(0))
    config = subprocess.run([binary, "render", sample], check=True, capture_output=True, text=True).stdout
    config = re.sub(r"(?m)^ *(chroot|server-state-file|load-server-state-from-file) .*\n", "", config)
    homes = [SCRATCH / "bare" / str(n) for n in range(count)]
    for n, home in enumerate(homes):
        home.mkdir(parents=True, exist_ok=True)
        (home / "haproxy.conf").write_text(config.replace(vip(0), vip(n).replace("10.", "127.", 1)))
    command = ["xargs", f"-P{2 * (os.cpu_count() or 1)}", "-I@"]
    command += ["haproxy", "-q", "-D", "-C", "@", "-p", "haproxy.pid", "-f", "haproxy.conf"]
    taken = seconds_for(lambda: subprocess.run(command, input="\n".join(map(str, homes)), text=True, check=True))
    pids = [int((home / "haproxy.pid").read_text()) for home in homes]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))
    return taken


def member_change(agent: Agent, n: int, rounds: int = 21) -> list[float]:
    """Milliseconds from saving a file that names another member until that member answers through the VIP."""

    times = []
    for turn in range(rounds):
        port = 8001 if ask(n) == "8000" else 8000
        began = time.perf_counter()
        agent.write(n, balancer(n, first_port=port))
        while ask(n) != str(port):
            pass
        times.append(1000 * (time.perf_counter() - began))
        time.sleep(0.02 + turn % 3 / 100)
    return times


def spread(milliseconds: list[float]) -> str:
    return f"{statistics.median(milliseconds):.1f} ms ({max(milliseconds):.0f})"


def respawn(agent: Agent, n: int) -> float:
    old = agent.haproxy(n)
    began = time.perf_counter()
    os.kill(old, signal.SIGKILL)
    while Path(f"/proc/{old}/fd/0").exists() or ask(n) is None:
        time.sleep(0.001)
    return 1000 * (time.perf_counter() - began)


def percent_of_a_core(agent: Agent) -> float:
    before = cpu_seconds(agent.pid)
    time.sleep(IDLE_SECONDS)
    return 100 * (cpu_seconds(agent.pid) - before) / IDLE_SECONDS


def fleet(binary: Path, count: int) -> Row:
    add_bridges(count)
    bare = bare_start(binary, count)
    with Agent(binary) as agent:
        for n in range(count):
            agent.write(n, balancer(n))
        cold = seconds_for(agent.start, lambda: agent.wait_for_changes(count))
        # Builds end in bunches, so a rate needs many of them.
        tenth = count // 10 if count >= 1000 else 0
        last = agent.changed_at[count - 1] - agent.changed_at[count - 1 - tenth]
        # Asking all of them would overflow the neighbour table, which every namespace shares.
        sample = range(0, count, max(1, count // 50))
        assert all(ask(n) == "8000" for n in sample), "a load balancer does not answer"
        agent.wait_until_quiet()

        settling = percent_of_a_core(agent)
        memory, peak = pss_mib(agent.pid), memory_mib(agent.pid, "status", "VmHWM")
        each = statistics.median(pss_mib(agent.haproxy(n)) for n in sample)
        changes = member_change(agent, count // 2, FLEET_ROUNDS)
        respawns = [respawn(agent, n) for n in range(5)]
        agent.wait_until_quiet()

        pids = [agent.haproxy(n) for n in range(count)]
        agent.stop()
        restart = seconds_for(agent.start, agent.wait_until_ready)
        assert pids == [agent.haproxy(n) for n in range(count)], "the restart replaced a haproxy"
        # An agent that adopts has no address to announce, so this is the steady state.
        agent.wait_until_quiet()
        idle = percent_of_a_core(agent)
        adopter = pss_mib(agent.pid)
        steady_changes = member_change(agent, count // 2, FLEET_ROUNDS)
    return {
        "Load balancers": f"{count:,}",
        "Cold start until all listen": f"{cold:.2f} s",
        "As many bare haproxies": f"{bare:.2f} s",
        "Ratio": f"{cold / bare:.2f}",
        EACH: f"{1000 * cold / count:.1f} ms",
        "The same, over the last tenth": f"{1000 * last / tenth:.1f} ms" if tenth else "",
        EACH_BARE: f"{1000 * bare / count:.1f} ms",
        "Member change after the cold start, median (worst)": spread(changes),
        "Member change after the restart, median (worst)": spread(steady_changes),
        "Killed haproxy until it serves, median (worst)": spread(respawns),
        "Restart until all are adopted and checked": f"{restart:.2f} s",
        "Agent's memory (PSS)": f"{memory:.1f} MiB",
        "The same after the restart": f"{adopter:.1f} MiB",
        "Its peak in the cold start (RSS)": f"{peak:.1f} MiB",
        "Each haproxy's memory (PSS)": f"{each:.1f} MiB",
        "Agent's share of a core in the 20 s after the cold start": f"{settling:.2f}%",
        "Agent's share of a core, idle": f"{idle:.2f}%",
    }


def large(binary: Path, members: int, listeners: int, protocol: str = "HTTP") -> Row:
    with Agent(binary) as agent:
        agent.start()
        agent.wait_until_ready()

        def save(first_port: int) -> float:
            text, target = balancer(0, first_port, members, listeners, protocol), agent.changes + 1
            taken = seconds_for(lambda: agent.write(0, text), lambda: agent.wait_for_changes(target))
            agent.wait_until_quiet()
            return 1000 * taken

        build = save(8000)
        change = statistics.median(save(port) for port in (8001, 8000, 8001))
        return {
            "Members, listeners": f"{members:,}, {listeners}" + (" UDP" if protocol == "UDP" else ""),
            "Build": f"{build:.0f} ms",
            "Member change": f"{change:.0f} ms",
            "Agent's memory (PSS)": f"{pss_mib(agent.pid):.1f} MiB",
            "haproxy's memory (PSS)": "" if protocol == "UDP" else f"{pss_mib(agent.haproxy(0)):.1f} MiB",
        }


def storm_and_churn(binary: Path) -> Row:
    with Agent(binary) as agent:
        for n in range(2):
            agent.write(n, balancer(n))
        agent.start()
        agent.wait_for_changes(2)
        calm = member_change(agent, 1)

        def rage() -> None:
            for turn in range(1000):
                agent.write(0, balancer(0, members=1 + turn % 7))
                time.sleep(0.001)

        storm = threading.Thread(target=rage)
        storm.start()
        stormy = member_change(agent, 1)
        storm.join()

        memory = []
        for _ in range(10):
            agent.wait_until_quiet()
            target = agent.changes + 100
            for n in range(2, 102):
                agent.write(n, balancer(n))
            agent.wait_for_changes(target)
            agent.delete(range(2, 102))
            memory.append(pss_mib(agent.pid))
    return {
        "Figure": "Result",
        "Member change, median (worst)": spread(calm),
        "The same during 1,000 changes to another": spread(stormy),
        "Agent's memory after 200, 600 and 1,000 deletions": ", ".join(f"{mib:.1f}" for mib in memory[1::4]) + " MiB",
    }


def print_table(columns: Iterable[Row]) -> list[Row]:
    results = []
    for column in columns:
        print(*column.values(), sep=", ", file=sys.stderr)
        results.append(column)
    for line, title in enumerate(results[0]):
        print(f"| {title} | {' | '.join(column[title] for column in results)} |")
        if line == 0:
            print("|---" * (len(results) + 1) + "|")
    print(flush=True)
    return results


def chart(fleets: list[Row]) -> str:
    def bars(fleet: Row) -> list[Bar]:
        return [Bar(float(fleet[title].removesuffix(" ms")), fleet[title]) for title in (EACH, EACH_BARE)]

    groups = [(f"{fleet['Load balancers']} load balancers", bars(fleet)) for fleet in fleets]
    return bar_chart("Cold start: time for each", ["lbaas-agent", "Bare haproxies"], groups, one_scale=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=lambda text: Path(text).resolve())
    parser.add_argument("--counts", type=int, nargs="+", default=[10, 100, 1000, 3000])
    parser.add_argument("--fleet-only", action="store_true", help="leave out the large, storm and churn parts")
    parser.add_argument("--svg", type=Path, help="draw the cold starts there")
    arguments = parser.parse_args()
    enter_private_host()
    fleets = print_table(fleet(arguments.binary, count) for count in arguments.counts)
    if arguments.svg:
        arguments.svg.write_text(chart(fleets))
    if not arguments.fleet_only:
        sizes = [(*size, "HTTP") for size in [(1, 1), (500, 1), (2000, 1), (1, 50), (1, 200)]] + [(2000, 1, "UDP")]
        print_table(large(arguments.binary, *size) for size in sizes)
        print_table([storm_and_churn(arguments.binary)])


if __name__ == "__main__":
    main()
