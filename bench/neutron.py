#!/usr/bin/env python3
"""Measures this agent and the Python one at its fastest, each in a fresh Neutron lab. Prints Markdown tables."""

import argparse
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from chart import Bar, bar_chart

HERE = Path(__file__).resolve().parent
LAB = HERE.parent / "tests/neutron/lab"

Figures = dict[str, float]


@dataclass(frozen=True)
class Row:
    label: str
    key: str
    unit: str = ""
    # The figure that shows the server's own share.
    floor: str | None = None
    # The Python agent's figure, where it is not measured twice.
    against: str | None = None
    is_charted: bool = False


ROWS = [
    Row("First listener, from cast to listening", "listening", "ms", "fetch", is_charted=True),
    Row("First listener, from cast to first answer", "first_answer", "ms"),
    Row("Adding a member, time not spent waiting for the server", "member_share", "ms", is_charted=True),
    Row("Adding a member, from cast to ACTIVE", "member_active", "ms", "change"),
    Row("Cold start until all listen", "cold_listening", "s", "fetch_all", is_charted=True),
    Row("Cold start until all answer", "cold_answering", "s", "fetch_all", is_charted=True),
    Row("Cold start with its state directory, until all listen", "reboot_listening", "s", "list", "cold_listening"),
    Row("Cold start with its state directory, until all answer", "reboot_answering", "s", "list", "cold_answering"),
    Row("Killed haproxy until it serves", "respawn", "ms", is_charted=True),
    Row("Agent's memory (PSS)", "agent_pss", "MiB", is_charted=True),
    Row("Memory for each haproxy (PSS)", "haproxy_pss", "MiB", is_charted=True),
    Row("Calls to the server in 30 idle seconds", "idle_calls", is_charted=True),
    Row("haproxies replaced by an agent restart", "replaced"),
    Row("Failed requests in {changes} changes under load", "failed_requests"),
]


def measure(name: str, arguments: list[str]) -> Figures:
    """Each agent gets an empty cloud, so that neither meets the other's leftovers."""
    environment = {"LAB_NAME": f"bench-{name}", **os.environ, "PYTHONPATH": str(LAB), "PYTHONDONTWRITEBYTECODE": "1"}

    def lab(*command: str) -> str:
        done = subprocess.run([LAB / "neutron-lab", *command], env=environment, stdout=subprocess.PIPE, check=True)
        return done.stdout.decode()

    lab("install")
    lab("down")
    lab("up")
    try:
        python = Path(environment.get("LAB_HOME", "/var/tmp/neutron-lab")) / "venv/bin/python"
        figures: Figures = json.loads(lab("exec", str(python), str(HERE / "neutron_measure.py"), *arguments))
        return figures
    finally:
        lab("down")


def show(value: float, unit: str = "") -> str:
    """Times are measured in seconds."""
    value *= 1000 if unit == "ms" else 1
    digits = 0 if value >= 100 or value == int(value) else 1 if value >= 10 else 2
    return f"{value:,.{digits}f} {unit}".strip()


def times(larger: float, smaller: float) -> str:
    return f"{show(larger / smaller)}×" if smaller else ""


def table(*rows: list[str]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def tables(ours: Figures, python: Figures) -> str:
    compared = [["Figure", "Python agent", "lbaas-agent", "Better by", "The server alone"]]
    for row in ROWS:
        mine, theirs = ours[row.key], python[row.against or row.key]
        floor = show(ours["floor_" + row.floor], row.unit) if row.floor else ""
        label = row.label.format(changes=show(ours["changes"]))
        compared.append([label, show(theirs, row.unit), show(mine, row.unit), times(theirs, mine), floor])

    traffic = [["Through", "Requests a second", "p99 latency"]]
    for label, figures, prefix in [
        ("The Python agent's VIP", python, "vip"),
        ("haproxy with no namespace, in that lab", python, "bare"),
        ("lbaas-agent's VIP", ours, "vip"),
        ("haproxy with no namespace, in that lab", ours, "bare"),
    ]:
        traffic.append([label, show(figures[prefix + "_rate"]), show(figures[prefix + "_p99"], "ms")])

    replays = [["Replayed model", "Agent's CPU time", "Its memory before (RSS)", "At the peak", "Afterwards"]]
    for size in 2, 20:
        memory = [show(ours[f"replay_{size}_{when}"], "MiB") for when in ("before", "peak", "after")]
        replays.append([f"{size} MB", show(ours[f"replay_{size}_cpu"], "ms"), *memory])
    return "\n\n".join(table(*rows) for rows in (compared, traffic, replays))


def chart(ours: Figures, python: Figures, count: int) -> str:
    """One pair of bars for each figure, with the Python agent's as the full width."""
    groups = [
        (row.label, [Bar(figures[row.key], show(figures[row.key], row.unit)) for figures in (python, ours)])
        for row in ROWS
        if row.is_charted
    ]
    series = ["Python agent at its fastest", "lbaas-agent"]
    return bar_chart(f"{count} load balancers; shorter is better", series, groups, ours=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of lbaas-agent")
    parser.add_argument("--count", type=int, default=20, help="load balancers (20)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also write a chart here")
    options = parser.parse_args()

    ours = measure("ours", [str(options.count), str(options.binary.resolve(strict=True))])
    python = measure("python", [str(options.count)])
    if options.json:
        options.json.write_text(json.dumps({"count": options.count, "lbaas-agent": ours, "python": python}, indent=1))
    if options.svg:
        options.svg.write_text(chart(ours, python, options.count))
    print(tables(ours, python))


if __name__ == "__main__":
    main()
