#!/usr/bin/env python3
"""Measures what haproxy's threads, buffers and tables cost and give. Prints a Markdown table."""

import argparse
import json
import re
import socket
import statistics
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from scale_rig import HOST, SCRATCH, Agent, balancer, enter_private_host, memory_mib, pss_mib, start_members, vip

CONNECTIONS = 500
LARGE_BYTES = 200_000
MEMBER_PORT = 8002

MEMBER = f"""
global
    maxconn {2 * CONNECTIONS}
    nbthread 1
    tune.bufsize {LARGE_BYTES + 10_000}
frontend member
    mode http
    timeout client 30s
    bind {HOST}:{MEMBER_PORT}
    http-request return status 200 content-type text/plain file {SCRATCH}/large if {{ path /large }}
    http-request return status 200 content-type text/plain string small
"""


@dataclass(frozen=True)
class Variant:
    title: str
    tuning: dict[str, int] = field(default_factory=dict)
    global_setting: str = ""
    sticky_clients: int = 0

    def file(self) -> str:
        # Otherwise it would gain threads part of the way through.
        tuning = {"threads": 1, **self.tuning}
        model = {**json.loads(balancer(0, first_port=MEMBER_PORT)), "tuning": tuning}
        if self.sticky_clients:
            model["pools"][0]["session_persistence"] = {"type": "SOURCE_IP"}
        return json.dumps(model)


VARIANTS = [
    Variant("The defaults, at 1 thread"),
    Variant("2 threads", tuning={"threads": 2}),
    Variant("8 threads", tuning={"threads": 8}),
    Variant("8,000 connections", tuning={"max_connections": 8_000}),
    Variant("8 KiB buffers", global_setting="tune.bufsize 8192"),
    Variant("32 KiB buffers", global_setting="tune.bufsize 32768"),
    Variant("10,000 sticky clients", sticky_clients=10_000),
]


def command(agent: Agent, line: str) -> str:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(agent.state / "v2/0/haproxy_stats.sock"))
        connection.sendall(f"{line}\n".encode())
        return connection.makefile().read()


def fill_table(agent: Agent, clients: int) -> None:
    table = command(agent, "show table").split()[2].rstrip(",")
    for n in range(clients):
        command(agent, f"set table {table} key 2001:db8::{n:x} data.server_id 1")
    assert f"used:{clients}" in command(agent, "show table"), "the table did not take every client"


def answers_a_second(path: str) -> float:
    def one_run() -> float:
        wrk = ["wrk", "-t1", f"-c{CONNECTIONS}", "-d3s", "--timeout", "10s", f"http://{vip(0)}{path}"]
        report = subprocess.run(wrk, check=True, capture_output=True, text=True).stdout
        assert not re.search("Non-2xx|Socket errors", report), report
        return float(report.partition("Requests/sec:")[2].split()[0])

    return statistics.median(one_run() for _ in range(3))


def measure(binary: Path, variant: Variant) -> list[str]:
    templates = SCRATCH / "templates"
    templates.mkdir(exist_ok=True)
    (templates / "global.j2").write_text(f"    {variant.global_setting}\n")
    (SCRATCH / "agent.conf").write_text(f"[haproxy]\ntemplate_dir = {templates}\n")
    with Agent(binary) as agent:
        agent.write(0, variant.file())
        agent.start("--config-file", SCRATCH / "agent.conf")
        agent.wait_for_changes(1)
        if variant.sticky_clients:
            fill_table(agent, variant.sticky_clients)
        agent.wait_until_quiet()
        idle = pss_mib(agent.haproxy(0))
        small, large = answers_a_second("/"), answers_a_second("/large")
        return [
            variant.title,
            f"{idle:.1f} MiB",
            f"{memory_mib(agent.haproxy(0), 'status', 'VmHWM'):.0f} MiB",
            f"{small:,.0f}",
            f"{large * LARGE_BYTES / 1e6:,.0f} MB/s",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=lambda text: Path(text).resolve())
    binary = parser.parse_args().binary
    enter_private_host()
    (SCRATCH / "large").write_bytes(b"x" * LARGE_BYTES)
    start_members("sized", MEMBER)
    print("| haproxy with | Idle (PSS) | Peak (RSS) | Small answers a second | Large answers |")
    print("|---|---|---|---|---|")
    for variant in VARIANTS:
        print(f"| {' | '.join(measure(binary, variant))} |", flush=True)


if __name__ == "__main__":
    main()
