"""Stands in for Octavia, the broker and the hosts, around the real reconciler."""

import base64
import copy
import threading

from fake_neutron import Neutron
from octavia_haproxy_ns.errand import Errand, Wish
from octavia_haproxy_ns.fleet import GRACE, Fleet, Heartbeat
from octavia_haproxy_ns.hosts import Hosts
from octavia_haproxy_ns.reconciler import Reconciler
from octavia_haproxy_ns.snapshot import FORMAT
from octavia_haproxy_ns.statuses import Report

KEY = base64.b64encode(bytes([9]) + bytes(31)).decode()


class Clock:
    now = 0.0


class World:
    def __init__(self, tree, hosts="abc"):
        self.tree, self.neutron, self.fleet = tree, Neutron(), Fleet(Clock.now - GRACE, 50)
        self.fleet.echo = self.fleet._ticked_at = Clock.now
        self.alive, self.draining, self.formats = set(hosts), set(), {}
        # Hosts that answer no order, those that hear no peer, and what some add to their reports.
        self.stuck, self.deaf, self.amendments = set(), set(), {}
        # Each host's last snapshot, and the one that has the VIPs.
        self.copies, self.active = {}, None
        self.orders, self.events, self.counted, self.was_unserved = [], [], {}, False
        self.capacities, self.amphorae, self.servers, self.nova_fault = {}, [], set(), None
        self.command_runs = True
        self.elect()

    def elect(self):
        """A new leader, which knows nothing."""
        self.hosts = Hosts(self.fleet, threading.RLock(), lambda *order: self.orders.append(order))
        self.reconciler = Reconciler(self, self.neutron, self.hosts, {})
        for host in self.alive:
            self.hosts.note_inventory(host, is_known=True)
            self.reconciler.hear_inventory(host, {"lb": ""} if host in self.copies else {}, set())

    def deployment(self):
        return "here"

    def read(self, ids):
        return {} if self.tree.provisioning == "DELETED" else {"lb": copy.deepcopy(self.tree)}

    def write(self, update):
        rows = {row["id"]: row for rows in update.values() for row in rows}
        for node in self.tree.walk():
            node.provisioning = rows.get(node.id, {}).get("provisioning_status", node.provisioning)
            node.operating = rows.get(node.id, {}).get("operating_status", node.operating)
        for node in self.tree.walk():
            node.children = [child for child in node.children if child.provisioning != "DELETED"]

    def count(self, totals):
        self.counted |= totals

    def notify(self, event, tree):
        self.events.append(event)

    def amphorae_of(self, ids):
        return {"lb": list(self.amphorae)}

    def claim(self, id):
        self.tree.fields["provider"], self.tree.provisioning = "haproxy_ns", "PENDING_UPDATE"
        return True

    def delete_servers(self, id):
        if self.nova_fault:
            raise self.nova_fault
        self.servers = set()

    def forget_amphorae(self, id):
        self.amphorae = []

    def ask(self, *wish):
        """As a command does."""
        errand = self.reconciler.errands["lb"] = Errand(Wish(*wish), set())
        return errand

    def fail_over(self):
        self.reconciler.ports.ask_to_move("lb")
        self.tree.provisioning = "PENDING_UPDATE"

    def statuses(self):
        return self.tree.provisioning, self.tree.operating

    def run(self, seconds=5):
        for _ in range(int(seconds * 2)):
            Clock.now += 0.5
            for errand in self.reconciler.errands.values() if self.command_runs else ():
                errand.asked_at = Clock.now
            for host in self.alive:
                beat = (
                    host,
                    int(Clock.now * 2),
                    KEY,
                    "nova",
                    host in self.draining,
                    False,
                    self.formats.get(host, FORMAT),
                )
                self.fleet.hear_host(Heartbeat(*beat, capacity=self.capacities.get(host)), Clock.now)
            self.fleet.echo = Clock.now
            self.fleet.tick(Clock.now, self.hosts.holders())
            self.reconciler.step("lb")
            self.obey()

    def obey(self):
        orders, self.orders = self.orders, []
        for host, method, arguments in orders:
            if method == "apply" and host not in self.stuck:
                self.copies[host] = arguments["snapshot"]
            elif method == "remove":
                self.copies.pop(host, None)
            if method in ("remove", "ask") and host not in self.copies:
                self.reconciler.hear_report(Report(host, "lb", 0, "", "", is_removed=True))
        standing = {host: it["instance"]["standing"] for host, it in self.copies.items() if host in self.alive}
        willing = sorted(host for host in standing if standing[host] == "willing")
        if self.active and self.active not in self.copies and not willing:
            self.was_unserved = True
        if self.active not in standing or (standing[self.active] == "leaving" and willing):
            self.active = next(iter(willing), None)
        for host in standing:
            self.reconciler.hear_report(self._report(host))

    def _report(self, host):
        snapshot = self.copies[host]
        is_heard = (
            self.active and {host} <= {it["host"] for it in self.copies[self.active]["instance"]["peers"]} - self.deaf
        )
        fields = {
            "version": snapshot["version"],
            "digest": snapshot["digest"],
            "role": "active" if host == self.active else "standby" if is_heard else "fault",
            "standing": snapshot["instance"]["standing"],
            "operating": {node.id: "ONLINE" for node in self.tree.walk()},
        }
        members = [it for pool in snapshot["load_balancer"]["pools"] for it in pool["members"]]
        fields["refusals"] = {it["id"]: it["unreachable"] for it in members if it["unreachable"]}
        fields["operating"] = {id: "ONLINE" for id in fields["operating"] if id not in fields["refusals"]}
        return Report(host, "lb", mark="", **fields | self.amendments.get(host, {}))
