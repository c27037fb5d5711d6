"""Checks, which work from what was read ahead for a batch."""

import copy

import pytest
from octavia_haproxy_ns import neutron
from octavia_haproxy_ns.marks import HOST
from octavia_haproxy_ns.reconciler import Reconciler
from octavia_haproxy_ns.work import Lane, Queue
from octavia_haproxy_ns.workers import FRESH, Workers
from trees import balancer, listener, member, pool
from world import World


@pytest.fixture
def world(clock):
    """A load balancer that serves, under a leader that has yet to look at it."""
    web = pool("web", member("one", subnet_id="back"))
    world = World(balancer(listener("http", default_pool_id="web"), web, status="PENDING_CREATE"))
    world.neutron.create("security_group", {"name": "mine"})
    world.neutron.vip_port["security_groups"] = ["mine"]
    world.run()
    succeed(world)
    return world


def succeed(world):
    world.reconciler = Reconciler(world, world.neutron, world.hosts, {})
    world.reconciler.hear_inventory("a", {"lb": "mark"}, {"lb"})


def check(world):
    world.reconciler.step("lb", world.reconciler.read_ahead(["lb"]))
    world.obey()


def test_a_check_asks_neutron_nothing_for_itself_and_sends_no_snapshot_that_the_host_serves(world):
    before, objects = world.copies["a"], copy.deepcopy(world.neutron.objects)
    reading = world.reconciler.read_ahead(["lb"])
    world.neutron.reads.clear()
    world.reconciler.step("lb", reading)
    assert world.reconciler.accounts["lb"].waits_for == "a has not said what it has"
    world.obey()
    check(world)
    assert world.reconciler.accounts["lb"].waits_for is None and world.copies["a"] is before
    # The group that all instances share is looked up once by each leader.
    assert (world.neutron.reads, world.neutron.objects) == (["security_group"], objects)


@pytest.mark.parametrize(
    "cause",
    [
        lambda world: world.tree.children[0].fields.update(protocol_port=81),
        lambda world: world.amendments.update(a={"trouble": "haproxy has ended"}),
        lambda world: world.amendments.update(a={"refusals": {"http": "no room"}}),
        lambda world: world.reconciler.hear_inventory("a", {"lb": ""}, {"lb"}),
        lambda world: setattr(world.tree, "provisioning", "PENDING_UPDATE"),
    ],
)
def test_a_snapshot_that_differs_or_is_in_any_doubt_is_sent_again(world, cause):
    before = world.copies["a"]
    cause(world)
    check(world)
    check(world)
    assert world.copies["a"]["version"] > before["version"]


def test_a_snapshot_with_secrets_is_sent_again(world):
    world.tree.children[0].fields["default_tls_container_ref"] = "site"
    world.run()
    before = world.copies["a"]
    succeed(world)
    world.run()
    assert world.copies["a"]["digest"] == before["digest"] and world.copies["a"]["version"] > before["version"]


def test_a_check_mends_what_is_wrong(world):
    world.neutron.vip_port["admin_state_up"] = True
    world.neutron.delete("port", "back-a")
    for _ in range(3):
        check(world)
    assert not world.neutron.vip_port["admin_state_up"] and "back-a" in world.neutron.objects["port"]


def test_no_port_is_changed_on_the_word_of_what_was_read_ahead(world):
    world.neutron.vip_port["admin_state_up"] = True
    reading = world.reconciler.read_ahead(["lb"])
    taken = {"device_id": "server", "device_owner": "compute:nova", HOST: "c", "admin_state_up": True}
    world.neutron.vip_port.update(taken)
    world.reconciler.step("lb", reading)
    assert taken.items() <= world.neutron.vip_port.items()


def test_a_change_in_neutron_that_is_noticed_after_the_reading_is_not_lost(world):
    reading = world.reconciler.read_ahead(["lb"])
    world.neutron.vip_port["admin_state_up"] = True
    world.reconciler.note_change_in_neutron("lb")
    world.reconciler.step("lb", reading)
    assert not world.neutron.vip_port["admin_state_up"]


def test_a_batch_that_cannot_be_read_is_checked_one_by_one(world, monkeypatch):
    def fail(ids):
        raise neutron.Error(414, "", "too long")

    queue = Queue()
    queue.add_background("lb")
    monkeypatch.setattr(world.reconciler, "read_ahead", fail)
    Workers(world.reconciler, queue).check(queue.reserve(1))
    assert world.reconciler.has_read("lb")


def test_the_rest_of_a_batch_is_read_again_after_a_slow_step(world, clock, monkeypatch):
    def slow(id, reading):
        clock.now += FRESH
        stepped.append(id)

    queue, stepped = Queue(), []
    for id in ("slow", "lb"):
        queue.add(id, Lane.CHECK, -len(id))
    monkeypatch.setattr(world.reconciler, "step", slow)
    Workers(world.reconciler, queue).check(queue.reserve(2))
    assert (stepped, queue.reserve(2).ids) == (["slow"], ["lb"])
