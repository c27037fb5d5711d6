#!/usr/bin/env python3
"""Measures the Octavia provider in a large cloud.

Keystone, Octavia's API, its stock driver agent, MariaDB and RabbitMQ are real. Hosts and Neutron are simulated.
"""

import argparse
import contextlib
import itertools
import os
import random
import re
import statistics
import sys
import threading
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "octavia"))

from cloud import CONTROLLER, LAB, RUN, Json, User, kill, log_of, pid_of, service, wait_for

if not (RUN / "octavia-lab").exists() and sys.argv[1:2] and not sys.argv[1].startswith("-"):
    # The imports below need the lab's environment.
    os.environ |= {"OCTAVIA_LAB_BACKEND": "none", "LAB_PATIENCE": "900"}
    os.execv(LAB, [LAB, "with", sys.argv[1], "python", __file__, *sys.argv[1:]])

import pymysql
from chart import Bar, bar_chart
from large_cloud_hosts import Hosts, stamp
from large_cloud_neutron import Neutron
from large_cloud_seed import BACK, FRONT, TABLES, add_subnet, seed

POLL = 0.01
METRICS_PORTS = {"driver-agent": 9877, "standby": 9878}
# A new leader takes no host for dead in this time.
GRACE = 30
MEMBER, CREATE, HEALTH = "Adding a member", "Creating", "A member's health"
FALLS = """CREATE TRIGGER note_falls BEFORE UPDATE ON listener_statistics FOR EACH ROW
    IF NEW.total_connections < OLD.total_connections THEN INSERT INTO falls VALUES (NEW.listener_id); END IF"""


class Database:
    """Polled in place of the API, which would take a core. Each thread has a connection."""

    def __init__(self) -> None:
        self._local = threading.local()

    @property
    def cursor(self) -> Any:
        if not hasattr(self._local, "cursor"):
            place = {"unix_socket": str(RUN / "db.sock"), "user": "root", "database": "octavia"}
            self._local.cursor = pymysql.connect(**place, autocommit=True).cursor()
        return self._local.cursor

    def rows(self, statement: str, *values: object) -> list[Any]:
        self.cursor.execute(statement, values or None)
        return list(self.cursor.fetchall())

    def wait_until(self, table: str, id: str, column: str, value: str) -> None:
        query = f"SELECT {column} FROM {table} WHERE id = %s"
        wait_for(f"{id} to be {value}", lambda: self.rows(query, id) == [(value,)], POLL)


def simulate(kind: type, *arguments: object) -> tuple[Any, int]:
    """Makes an object in a process of its own. Gives a proxy for it, and the process's id."""

    class Manager(BaseManager):
        pass

    Manager.register("make", kind)
    Manager.register("pid", lambda: [os.getpid()])
    manager: Any = Manager()
    manager.start()
    return manager.make(*arguments), manager.pid().pop()


def processes() -> Iterator[tuple[int, int, str, float]]:
    """The id, session, title and processor time of each, with that of the children that it has reaped."""
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            fields = (directory / "stat").read_text().rpartition(") ")[2].split()
            seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
            yield int(directory.name), int(fields[3]), (directory / "cmdline").read_text(), seconds


@dataclass
class Phase:
    name: str
    seconds: float = 0
    samples: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    oldest_statistics: float = 0
    # The leader's, at its highest so far.
    mebibytes: float = 0
    shares: dict[str, float] = field(default_factory=dict)


class Cloud:
    def __init__(self, options: argparse.Namespace) -> None:
        self.names = [f"host-{number:03}" for number in range(options.hosts)]
        self.neutron: Neutron
        self.hosts: Hosts
        self.neutron, neutron = simulate(Neutron, CONTROLLER, User("service").project_id, options.neutron_workers)
        self.hosts, hosts = simulate(Hosts, CONTROLLER, self.names, options.periodic_interval, self.neutron)
        self._simulators = {neutron: "Neutron's stand-in", hosts: "Simulated hosts", os.getpid(): "The benchmark"}
        self.database, self.user, self.admin = Database(), User("demo"), User("admin")
        for name in self.names:
            self.neutron.create("agents", {"host": name})
        self._subnets: list[Json] = []
        self._numbers = itertools.count()
        self.leader = "driver-agent"
        self.made: list[Json] = []
        # Those whose members' health is changed.
        self.patients: list[str] = []
        self.phases: list[Phase] = []
        self._oldest_stamp: int | None = None

    def metric(self, name: str) -> float | None:
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{METRICS_PORTS[self.leader]}/metrics") as page,
        ):
            found = re.search(rf"^haproxy_ns_{name} (.*)", page.read().decode(), re.MULTILINE)
            return float(found[1]) if found else None
        return None

    def _change(self, path: str, kind: str, fields: Json, balancer: str | None = None) -> tuple[Json, float]:
        began = time.monotonic()
        made = self.user.create(f"lbaas/{path}", kind, **fields)
        self.database.wait_until("load_balancer", balancer or made["id"], "provisioning_status", "ACTIVE")
        return made, time.monotonic() - began

    def _member(self, port: int) -> Json:
        return {"address": f"{BACK}200", "protocol_port": port, "subnet_id": self._subnets[1]["id"]}

    def create(self) -> float:
        """One with two listeners, each with a monitored pool of two members on another subnet."""
        if len(self.made) % 50 == 0:
            self._subnets = [add_subnet(self.neutron, prefix, self.user.project_id) for prefix in (FRONT, BACK)]
        monitor = {"type": "HTTP", "delay": 5, "timeout": 3, "max_retries": 2}
        pool = {"protocol": "HTTP", "lb_algorithm": "ROUND_ROBIN", "healthmonitor": monitor}
        pool_of_two = pool | {"members": [self._member(port) for port in (8001, 8002)]}
        listeners = [
            {"protocol": "HTTP", "protocol_port": port, "default_pool": pool_of_two | {"name": str(port)}}
            for port in (80, 8080)
        ]
        fields = {"vip_subnet_id": self._subnets[0]["id"], "listeners": listeners}
        made, seconds = self._change("loadbalancers", "loadbalancer", fields)
        self.made.append(made)
        return seconds

    def add_member(self) -> float:
        balancer = self.made[-1]
        path = f"pools/{balancer['pools'][0]['id']}/members"
        return self._change(path, "member", self._member(9000 + next(self._numbers)), balancer["id"])[1]

    def change_health(self) -> float:
        """From a host's report until the API has answered with it."""
        id = random.choice(self.patients)
        query = "SELECT m.id, p.id, m.operating_status FROM member m JOIN pool p ON p.id = m.pool_id"
        member, pool, before = self.database.rows(f"{query} WHERE p.load_balancer_id = %s ORDER BY m.id", id)[0]
        status, above = ("ERROR", "DEGRADED") if before == "ONLINE" else ("ONLINE", "ONLINE")
        began = time.monotonic()
        self.hosts.set_health(id, {member: status, pool: above, id: above})
        self.database.wait_until("member", member, "operating_status", status)
        assert self.admin.get(f"lbaas/pools/{pool}/members/{member}")["operating_status"] == status
        return time.monotonic() - began

    def age_of_statistics(self) -> float:
        """Of the oldest listener's. A dead host's have no stamp, and count as old as the oldest was before."""
        oldest, unstamped = self.database.rows(
            "SELECT MIN(NULLIF(active_connections, 0)), SUM(active_connections = 0) FROM listener_statistics"
        )[0]
        if not (unstamped and self._oldest_stamp):
            self._oldest_stamp = oldest
        return (stamp(time.monotonic()) - min(oldest, self._oldest_stamp)) / stamp(1) if oldest else 0

    def _usage(self) -> tuple[dict[int, tuple[str, float]], float]:
        """Each process's party and processor time, and the most memory that the leader has had."""
        services = {"mariadb": "MariaDB", "rabbitmq": "RabbitMQ", "octavia-api": "Octavia's API"}
        services |= dict.fromkeys(METRICS_PORTS, "The other controller") | {self.leader: "Octavia's status writers"}
        sessions = {pid_of(name): party for name, party in services.items() if (RUN / "pid" / name).exists()}
        usage, mebibytes = {}, 0.0
        for pid, session, title, seconds in processes():
            if party := self._simulators.get(pid) or sessions.get(session):
                usage[pid] = party, seconds
            if "provider_agent" in title and session == pid_of(self.leader):
                usage[pid] = "The provider", seconds
                mebibytes = int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
        return usage, mebibytes

    @contextlib.contextmanager
    def phase(self, name: str, *probes: list[tuple[str, Callable[[], float]]]) -> Iterator[Phase]:
        """Each list of `probes` is gone through again and again, by a thread of its own, while the phase lasts."""
        phase, is_over = Phase(name), threading.Event()

        def probe(jobs: list[tuple[str, Callable[[], float]]]) -> None:
            for what, job in itertools.cycle(jobs):
                # At random, so that it falls anywhere in the provider's rhythms.
                if is_over.wait(random.uniform(0.2, 0.8) * (3 if what == HEALTH else 1)):
                    return
                phase.samples[what].append(job())

        def watch() -> None:
            while not is_over.wait(1):
                phase.oldest_statistics = max(phase.oldest_statistics, self.age_of_statistics())

        before, began = self._usage()[0], time.monotonic()
        with ThreadPoolExecutor() as threads:
            running = [threads.submit(watch), *(threads.submit(probe, jobs) for jobs in probes)]
            try:
                yield phase
                phase.seconds, (after, phase.mebibytes) = time.monotonic() - began, self._usage()
            finally:
                is_over.set()
        for each in running:
            each.result()
        for pid, (party, seconds) in after.items():
            phase.shares[party] = phase.shares.get(party, 0) + (seconds - before.get(pid, ("", 0))[1]) / phase.seconds
        self.phases.append(phase)
        print(f"{name}: {phase.seconds:.0f} s, {phase.mebibytes:.0f} MiB", file=sys.stderr, flush=True)

    def wait_until_checked(self, term: int, count: int) -> None:
        """A leader after that `term` has read each from Neutron, and has its host's word that it serves it as asked."""

        def is_done() -> bool:
            return (self.metric("load_balancers") or 0) >= count and self.metric("load_balancers_waiting") == 0

        wait_for("every report", lambda: self.hosts.reported_after(term) >= count, 1)
        wait_for("every check to end", is_done, 0.5)

    def written(self) -> object:
        """Changes with any write to Neutron, or to Octavia's objects."""
        requests = self.neutron.requests()
        return requests.total() - requests["GET"], self.database.rows(f"CHECKSUM TABLE {', '.join(TABLES)}")

    def wait_until_replaced(self, host: str, ids: list[str]) -> None:
        wait_for("the dead host's ports to go", lambda: not self.neutron.count_on(host), 0.5)
        query = "SELECT id FROM load_balancer WHERE id IN %s AND operating_status = 'ERROR'"
        wait_for("its load balancers to serve", lambda: not self.database.rows(query, ids), 0.5)
        wait_for("its counts to be handed on", lambda: self.hosts.have_inherited(ids), 0.5)

    def check_statistics(self, count: int) -> None:
        """A minute after traffic has stopped, at the latest, Octavia's totals are just what the hosts have sent."""
        self.hosts.stop_traffic()
        deadline = time.monotonic() + 60
        query = "SELECT listener_id, total_connections FROM listener_statistics"
        while wrong := set(self.database.rows(query)) ^ set(self.hosts.connections().items()):
            assert time.monotonic() < deadline, f"{len(wrong)} totals differ, such as {sorted(wrong)[:4]}"
            time.sleep(2)
        assert len(self.database.rows(query)) >= 2 * count
        assert not self.database.rows("SELECT * FROM falls"), "a total has fallen"


def measure(cloud: Cloud, options: argparse.Namespace) -> None:
    for statement in ("CREATE TABLE falls (listener_id CHAR(36))", FALLS):
        cloud.database.rows(statement)
    changes = [(CREATE, cloud.create), *[(MEMBER, cloud.add_member)] * 3]
    probes = changes, [(HEALTH, cloud.change_health)]

    service("start", cloud.leader)
    wait_for("a leader", lambda: cloud.metric("load_balancers") is not None)
    # Services are slow on their first request of each kind. The first load balancer is the model for the seed.
    cloud.create()
    cloud.create()
    cloud.add_member()
    model, cloud.patients = cloud.made[0]["id"], [cloud.made[1]["id"]]
    cloud.change_health()
    with cloud.phase("Empty", *probes):
        time.sleep(options.seconds)

    service("stop", cloud.leader)
    ids = seed(cloud.database.cursor, cloud.neutron, cloud.hosts, model, cloud.names, options.count)
    before, term = cloud.written(), cloud.hosts.term()
    service("start", cloud.leader)
    # The hosts' copies have the model's digest, so each is sent again. Nothing else may change.
    with cloud.phase("A new leader sends every snapshot again"):
        wait_for("a leader", lambda: cloud.metric("leader"))
        service("start", "standby")
        cloud.wait_until_checked(term, len(ids) + len(cloud.made))
    assert cloud.written() == before, "the seed is not what the provider would have made"
    counted = "SELECT COUNT(*) FROM listener_statistics WHERE active_connections > 0"
    wait_for("every listener's statistics", lambda: cloud.database.rows(counted)[0][0] >= 2 * len(ids), 1)

    doomed = cloud.names[-1]
    cloud.patients = sorted(set(ids) - set(ids[len(cloud.names) - 1 :: len(cloud.names)]))
    with cloud.phase("Full", *probes):
        time.sleep(max(options.seconds, GRACE))
    with cloud.phase("A dead host is replaced", *probes):
        cloud.wait_until_replaced(doomed, cloud.hosts.kill(doomed))
    assert cloud.metric("steps_failed_total") == 0 and " leads" not in log_of("standby")

    term, old = cloud.hosts.term(), cloud.leader
    (cloud.leader,) = METRICS_PORTS.keys() - {old}
    with cloud.phase("A new leader checks everything", *probes):
        kill(old)
        cloud.wait_until_checked(term, len(ids) + len(cloud.made))
    cloud.check_statistics(len(ids))
    assert cloud.metric("steps_failed_total") == cloud.metric("instances_lost_total") == 0


def show(phases: list[Phase]) -> None:
    def row(what: str, cell: Callable[[Phase], str]) -> None:
        print(f"| {what} | {' | '.join(map(cell, phases))} |")

    def spread(seconds: list[float]) -> str:
        return f"{statistics.median(seconds):.2f} ({max(seconds):.2f}; {len(seconds)})" if seconds else ""

    row("", lambda phase: phase.name)
    print("|---" * (len(phases) + 1) + "|")
    row("Lasts, s", lambda phase: f"{phase.seconds:.0f}")
    for what in (MEMBER, CREATE, HEALTH):
        print(f"| {what}, s: median (longest; samples) | {' | '.join(spread(it.samples[what]) for it in phases)} |")
    row("The oldest statistics, s", lambda phase: f"{phase.oldest_statistics:.0f}")
    row("The provider's peak memory, MiB", lambda phase: f"{phase.mebibytes:.0f}")
    for party in sorted({party for phase in phases for party in phase.shares}):
        print(f"| {party}, % of a core | {' | '.join(f'{it.shares.get(party, 0) * 100:.0f}' for it in phases)} |")


def draw(phases: list[Phase], options: argparse.Namespace) -> str:
    probed = [phase for phase in phases if phase.samples[MEMBER]]
    medians = {what: [statistics.median(phase.samples[what]) for phase in probed] for what in (MEMBER, CREATE, HEALTH)}
    groups = [(what, [Bar(seconds, f"{seconds:.2f} s") for seconds in row]) for what, row in medians.items()]
    title = f"Median times with {options.count:,} load balancers on {options.hosts} hosts"
    return bar_chart(title, [phase.name for phase in probed], groups, ours=1, one_scale=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="lbaas-agent, which the lab wants although no host runs it")
    parser.add_argument("--count", type=int, default=10_000, help="load balancers")
    parser.add_argument("--hosts", type=int, default=100)
    parser.add_argument("--periodic-interval", type=float, default=10, help="seconds between a host's statistics")
    parser.add_argument("--neutron-workers", type=int, default=16, help="requests that Neutron serves at a time")
    parser.add_argument("--seconds", type=float, default=45, help="for the empty cloud, and for the full one at rest")
    parser.add_argument("--svg", type=Path, help="draw the times of changes there")
    options = parser.parse_args()
    cloud = Cloud(options)
    try:
        measure(cloud, options)
    finally:
        show(cloud.phases)
    if options.svg:
        options.svg.write_text(draw(cloud.phases, options))


if __name__ == "__main__":
    main()
