"""Orders of events that the lab cannot be made to show."""

import base64
import time

import pytest
import trees
from octavia_haproxy_ns import certificates, neutron, reconciler
from octavia_haproxy_ns.fleet import Fleet, Heartbeat
from octavia_haproxy_ns.hosts import Hosts
from octavia_haproxy_ns.network import BindingFailed, Network
from octavia_haproxy_ns.statuses import Report
from trees import balancer, listener

KEY = base64.b64encode(bytes([9]) + bytes(31)).decode()


class World:
    """Stands in for the database, Neutron, the broker and the clock."""

    def __init__(self):
        self.now, self.tree, self.bound_to = 0.0, balancer(listener("http", status="PENDING_CREATE")), "a"
        self.tree.provisioning = "PENDING_UPDATE"
        self.orders, self.writes, self.unbindable, self.fault = [], [], set(), None
        self.spare_ports, self.hybrid, self.is_wired = set(), set(), True
        self.formats, self.draining = {"a": 2, "b": 2}, set()
        self.hosts = Hosts(Fleet("controller", 0), lambda *order: self.orders.append(order))
        self.reconciler = reconciler.Reconciler(lambda id: self.tree, self.writes.append, self, self.hosts)

    def prepare(self, needs):
        if self.fault:
            raise self.fault
        wiring = trees.wiring(self.tree, self.bound_to)
        wiring.spare_ports = set(self.spare_ports)
        wiring.ports[0].is_on_hybrid_host = self.bound_to in self.hybrid
        wiring.ports[0].is_wired &= self.is_wired
        return wiring

    def delete_spare_ports(self, wiring, in_use):
        Network(self, str).delete_spare_ports(wiring, in_use)

    def delete(self, kind, id):
        self.spare_ports.remove(id)

    def open(self, wiring, openings):
        pass

    def bind(self, port, host, must_filter=False):
        if host in self.unbindable or (must_filter and host in self.hybrid):
            raise BindingFailed(host)
        port.host = self.bound_to = host

    def unbind(self, port):
        port.host = self.bound_to = None

    def step(self, after=0):
        self.now += after
        with self.hosts.fleet() as fleet:
            for host in "ab":
                beat = Heartbeat(host, int(self.now), KEY, "zone", host in self.draining, False, self.formats[host])
                fleet.hear_host(beat, self.now)
        return self.reconciler.step("lb")

    def answer(self, **changes):
        host, _, arguments = self.orders[-1]
        fields = {"host": host, "mark": "", **{key: arguments["snapshot"][key] for key in ("id", "version", "digest")}}
        self.reconciler.hear_report(Report(**fields | changes))
        return self.step()

    def written(self):
        return {row["id"]: row["provisioning_status"] for rows in self.writes[-1].values() for row in rows}


@pytest.fixture
def world(monkeypatch):
    world = World()
    monkeypatch.setattr(time, "monotonic", lambda: world.now)
    return world


@pytest.mark.parametrize("stale", [{"version": 1}, {"digest": "other"}, {"host": "b"}])
def test_only_a_report_on_this_snapshot_from_its_host_ends_a_change(world, stale):
    world.step()
    world.answer(**stale)
    assert world.writes == []
    world.step(after=reconciler.RESEND)
    world.answer()
    assert world.written() == {"lb": "ACTIVE", "http": "ACTIVE"}


def test_a_spare_port_is_deleted_only_once_its_host_has_let_go_of_it(world):
    world.spare_ports = {"idle", "busy"}
    world.step()
    assert world.spare_ports == {"idle", "busy"}
    world.answer(leftover_ports=["busy"])
    assert world.spare_ports == {"busy"} and world.written()["lb"] == "ACTIVE"
    world.tree = balancer(listener("http"))
    world.answer()
    assert world.spare_ports == set()


def test_a_host_that_should_not_have_it_is_told_to_remove_it(world):
    world.step()
    world.answer(host="b")
    assert world.orders[-1][:2] == ("b", "remove")
    world.step(after=reconciler.RESEND)
    assert world.answer() == reconciler.RESEND and world.orders[-1][:2] == ("b", "remove")
    world.tree = balancer(listener("http"))
    world.reconciler.hear_report(Report("b", "lb", 1, "", "", is_removed=True))
    assert world.step() is None


def test_versions_overtake_those_of_a_controller_whose_clock_was_ahead(world):
    world.step()
    world.answer(version=2**62, digest="other")
    world.step(after=reconciler.RESEND)
    assert world.orders[-1][2]["snapshot"]["version"] > 2**62


@pytest.mark.parametrize("fault", [None, neutron.Error(503, "", "down")])
def test_a_host_or_neutron_that_never_answers_ends_in_error_on_the_object_alone(world, fault):
    world.fault = fault
    world.step()
    world.step(after=reconciler.DEADLINE - 1)
    assert world.writes == []
    assert world.step(after=1) is not None
    assert world.written() == {"lb": "ACTIVE", "http": "ERROR"}


def test_a_host_that_neutron_cannot_bind_to_is_passed_over(world):
    world.bound_to, world.unbindable = None, {"a"}
    world.step()
    assert [order[:2] for order in world.orders] == [("b", "apply")]


@pytest.mark.parametrize(
    ("status", "is_wired", "host"),
    [("PENDING_CREATE", False, "b"), ("ERROR", False, "b"), ("PENDING_CREATE", True, "a"), ("ACTIVE", False, "a")],
)
def test_a_port_found_on_a_hybrid_host_stays_only_if_it_has_served_there(world, caplog, status, is_wired, host):
    world.hybrid, world.tree.provisioning, world.is_wired = {"a"}, status, is_wired
    world.step()
    assert [order[0] for order in world.orders if order[1] == "apply"] == [host]
    assert ("is not filtered: a uses the iptables_hybrid" in caplog.text) == (host == "a")


def test_a_report_on_an_unknown_load_balancer_removes_the_copy_and_nothing_in_neutron(world):
    world.tree, released = None, []
    world.release = released.append
    world.reconciler.hear_report(Report("a", "lb", 1, "", ""))
    world.step()
    assert [order[:2] for order in world.orders] == [("a", "remove")]
    world.reconciler.hear_report(Report("a", "lb", 1, "", "", is_removed=True))
    assert world.step() is None and released == []


@pytest.fixture
def secure(world, monkeypatch):
    monkeypatch.setattr(certificates, "_fetch", lambda reference, project: "PEM")
    world.tree = balancer(listener("https", default_tls_container_ref="site"), project_id="shop")
    return world


def test_keys_are_not_moved_to_a_host_that_cannot_open_them(secure, caplog):
    secure.draining, secure.formats["b"] = {"a"}, 1
    secure.step()
    assert secure.bound_to == "a" and [order[:2] for order in secure.orders] == [("a", "apply")]
    assert "cannot open; upgrade them: b" in caplog.text
    secure.formats["b"] = 2
    secure.step(after=reconciler.RESEND)
    assert secure.bound_to == "b"


def test_a_load_balancer_without_keys_moves_to_a_host_that_awaits_an_upgrade(world):
    world.draining, world.formats["b"] = {"a"}, 1
    world.step()
    assert world.bound_to == "b"


def test_a_host_that_cannot_read_a_snapshot_keeps_its_copy_and_is_asked_again(secure, caplog):
    secure.formats["a"] = 1
    secure.step()
    delay = secure.answer(failure="upgrade the host")
    assert secure.writes == [] and "a cannot serve it: upgrade the host" in caplog.text
    secure.step(after=delay)
    assert [order[:2] for order in secure.orders] == [("a", "apply")] * 2
