"""Simulated hosts. They speak as `src/source/octavia` does, with its leases and timers, but build nothing.

Each has its own queues on the real broker. They share one connection and one thread, to leave the cores to the rest.
"""

import base64
import contextlib
import functools
import json
import queue
import threading
import time
import uuid
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import amqp

Json = dict[str, Any]

LEASE = 4.0
TICK = 0.05
POLL_SLOTS = 20
KEY = base64.b64encode(bytes([9]) + bytes(31)).decode()
GROWING = ("total_connections", "bytes_in", "bytes_out", "request_errors")


def stamp(at: float) -> int:
    """A listener's `active_connections` is the time of its reading, so that its age shows in Octavia's database."""
    return int(at * 10)


@dataclass
class Copy:
    """A load balancer on a host."""

    listeners: list[str]
    operating: dict[str, str]
    ports: list[str]
    version: int = 1
    digest: str = ""
    standing: str = "willing"
    inherited: dict[str, Json] = field(default_factory=dict)
    # What each of its listeners has counted.
    connections: int = 0
    # That of the leader that it was last reported to.
    term: int = 0

    @property
    def mark(self) -> str:
        return str(zlib.crc32(repr((self.version, self.digest, self.operating)).encode()))


class Host:
    def __init__(self, name: str, hosts: "Hosts") -> None:
        self.name, self._hosts = name, hosts
        self.copies: dict[str, Copy] = {}
        self.is_alive, self.term = True, 0
        self._confirmed: set[str] = set()
        self._heard_at = self._inventory_due = 0.0

    def _send(self, method: str, **arguments: Any) -> None:
        self._hosts.send(method, {"host": self.name, **arguments})

    def _renew(self, clock: int) -> bool:
        if time.monotonic() - clock / 1000 >= LEASE:
            return False
        if not self._is_in_contact():
            self._confirmed, self._inventory_due = set(), 0
        self._heard_at = max(self._heard_at, clock / 1000)
        return True

    def _is_in_contact(self) -> bool:
        return time.monotonic() - self._heard_at < LEASE

    def obey(self, method: str, arguments: Json) -> None:
        if not self.is_alive or arguments["term"] < self.term:
            return
        if arguments["term"] > self.term:
            self.term, self._inventory_due = arguments["term"], 0
        match method:
            case "roll_call" if self.name in arguments["clocks"]:
                self._renew(arguments["clocks"][self.name])
            case "keep" if self._renew(arguments["clock"]):
                self._confirmed |= self.copies.keys() & arguments["ids"]
                self._inventory_due = time.monotonic() + 300
            case "apply" if self._renew(arguments["clock"]):
                self._apply(arguments["snapshot"])
            case "remove":
                self.copies.pop(arguments["id"], None)
                self.report(arguments["id"], arguments["version"])
            case "ask":
                self.report(arguments["id"])

    def _apply(self, snapshot: Json) -> None:
        id, balancer, instance = snapshot["id"], snapshot["load_balancer"], snapshot["instance"]
        copy = self.copies.setdefault(id, Copy([], {}, []))
        if snapshot["version"] >= copy.version:
            ports = [port["id"] for port in [instance["vip_port"], *instance["member_ports"]]]
            if new := [port for port in ports if port not in copy.ports]:
                self._hosts.plug(id, new)
            pools = balancer["pools"]
            children = [it for pool in pools for it in [*pool["members"], pool["healthmonitor"]] if it]
            ids = [id, *(it["id"] for it in balancer["listeners"] + pools + children)]
            copy.operating = {each: copy.operating.get(each, "ONLINE") for each in ids}
            copy.listeners, copy.ports = [it["id"] for it in balancer["listeners"]], ports
            copy.version, copy.digest, copy.standing = snapshot["version"], snapshot["digest"], instance["standing"]
            copy.inherited = {
                listener: {name: max(n, copy.inherited.get(listener, {}).get(name, 0)) for name, n in counts.items()}
                for listener, counts in snapshot["inherited"].items()
            }
            self._confirmed.add(id)
        self.report(id)

    def report(self, id: str, removed_by: int = 0) -> None:
        if copy := self.copies.get(id):
            copy.term = self.term
            role = "active" if copy.standing == "willing" else "standby"
            said = {"digest": copy.digest, "mark": copy.mark, "role": role, "standing": copy.standing}
            self._send("report", id=id, version=copy.version, operating=copy.operating, **said)
        else:
            self._send("report", id=id, version=removed_by, digest="", mark="", is_removed=True)

    def beat(self) -> None:
        now = time.monotonic()
        fixed = {"key": KEY, "format": 3, "version": "0", "zone": "nova", "is_draining": False, "is_stopping": False}
        self._send("heartbeat", clock=int(now * 1000), term=self.term, capacity=None, fault=None, **fixed)
        if self._is_in_contact() and now >= self._inventory_due:
            self._inventory_due = now + 5
            self._send("inventory", marks={id: copy.mark for id, copy in self.copies.items()})

    def send_statistics(self, interval: float, has_traffic: bool) -> None:
        now, shares = time.monotonic(), []
        for number, (id, copy) in enumerate(self.copies.items()):
            copy.connections += has_traffic
            if id in self._confirmed and self._is_in_contact():
                # A host sends what it read at each load balancer's last poll.
                read_at = now - interval * (number % POLL_SLOTS) / POLL_SLOTS
                counts = dict.fromkeys(GROWING, copy.connections) | {"active_connections": stamp(read_at)}
                shares.append((id, {"own": dict.fromkeys(copy.listeners, counts), "inherited": copy.inherited}))
                self._hosts.sent[self.name, id] = copy.listeners, copy.connections
        for start in range(0, len(shares), 200):
            self._send("statistics", shares=dict(shares[start : start + 200]))


@functools.lru_cache(maxsize=4)
def _decode(body: str | bytes) -> Json:
    """Every host gets the same roll call."""
    return dict(json.loads(json.loads(body)["oslo.message"]))


class Hosts:
    def __init__(self, broker: str, names: list[str], interval: float, neutron: Any) -> None:
        """`interval` is their `periodic_interval`."""
        self._interval, self._has_traffic, self.plug = interval, True, neutron.plug
        self._hosts = {name: Host(name, self) for name in names}
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # The listeners and the count that each instance last sent, by host and load balancer.
        self.sent: dict[tuple[str, str], tuple[list[str], int]] = {}
        self._connection = amqp.Connection(broker, "lab", "lab")
        self._connection.connect()
        self._channel = channel = self._connection.channel()
        channel.exchange_declare("octavia", "topic", auto_delete=False)
        channel.exchange_declare("haproxy_ns_hosts_fanout", "fanout")
        # Bound to another, the controllers' exchange outlasts them, so that publishing never closes the channel.
        for exchange in ("haproxy_ns_controllers_fanout", "nobody"):
            channel.exchange_declare(exchange, "fanout")
        channel.exchange_bind("nobody", "haproxy_ns_controllers_fanout")
        for host in self._hosts.values():
            for exchange in ("octavia", "haproxy_ns_hosts_fanout"):
                name = channel.queue_declare(exclusive=True).queue
                channel.queue_bind(name, exchange, f"haproxy_ns_hosts.{host.name}")
                channel.basic_consume(name, callback=functools.partial(self._deliver, host), no_ack=True)
        threading.Thread(target=self._run, daemon=True).start()

    def _deliver(self, host: Host, message: Any) -> None:
        order = _decode(message.body)
        host.obey(order["method"], order["args"])

    def send(self, method: str, arguments: Json) -> None:
        inner = {"method": method, "args": arguments, "version": "1.0", "_unique_id": uuid.uuid4().hex}
        body = json.dumps({"oslo.version": "2.0", "oslo.message": json.dumps(inner)})
        life = "3000" if method == "heartbeat" else "30000"
        message = amqp.Message(body, content_type="application/json", content_encoding="utf-8", expiration=life)
        self._channel.basic_publish(message, "haproxy_ns_controllers_fanout")

    def _run(self) -> None:
        began, hosts = time.monotonic(), list(self._hosts.values())
        beats = readings = 0
        while True:
            with contextlib.suppress(TimeoutError):
                self._connection.drain_events(TICK / 5)
            while not self._jobs.empty():
                self._jobs.get()()
            # The hosts take turns, evenly spread over each interval.
            turns = (time.monotonic() - began) // TICK * TICK * len(hosts)
            while beats < turns:
                if (host := hosts[(beats := beats + 1) % len(hosts)]).is_alive:
                    host.beat()
            while readings < turns / self._interval:
                if (host := hosts[(readings := readings + 1) % len(hosts)]).is_alive:
                    host.send_statistics(self._interval, self._has_traffic)

    def _holder(self, id: str) -> Host:
        return next(host for host in self._hosts.values() if host.is_alive and id in host.copies)

    def copy_of(self, id: str) -> Copy:
        return self._holder(id).copies[id]

    def load(self, host: str, copies: dict[str, Copy]) -> None:
        self._jobs.put(lambda: self._hosts[host].copies.update(copies))

    def set_health(self, id: str, statuses: dict[str, str]) -> None:
        def report() -> None:
            self.copy_of(id).operating.update(statuses)
            self._holder(id).report(id)

        self._jobs.put(report)

    def kill(self, name: str) -> list[str]:
        """Gives the load balancers that it had."""
        self._hosts[name].is_alive = False
        return list(self._hosts[name].copies)

    def have_inherited(self, ids: list[str]) -> bool:
        """Whether their new instances have been told what the old ones counted, which is a replacement's last step."""
        return all(counts["total_connections"] for id in ids for counts in self.copy_of(id).inherited.values())

    def term(self) -> int:
        return max(host.term for host in self._hosts.values())

    def reported_after(self, term: int) -> int:
        """How many instances have been reported to a later leader than this."""
        alive = (host for host in self._hosts.values() if host.is_alive)
        return sum(copy.term > term for host in alive for copy in list(host.copies.values()))

    def stop_traffic(self) -> None:
        self._has_traffic = False

    def connections(self) -> dict[str, int]:
        """Each listener's, as all its instances have reported them."""
        sums: dict[str, int] = {}
        for listeners, count in list(self.sent.values()):
            for listener in listeners:
                sums[listener] = sums.get(listener, 0) + count
        return sums
