"""Orders of events that the lab cannot be made to show."""

import contextlib
import itertools

import pytest
from fake_neutron import Crash
from octavia_haproxy_ns import neutron
from octavia_haproxy_ns.marks import HOST, VIP_OWNER
from octavia_haproxy_ns.turn import DEADLINE, PATIENCE
from trees import balancer, listener, member, pool
from world import World

SERVING = ("ACTIVE", "ONLINE")


def new(topology="SINGLE", hosts="abc"):
    web = pool("web", member("one", subnet_id="back"))
    return World(
        balancer(listener("http", default_pool_id="web"), web, topology=topology, status="PENDING_CREATE"), hosts
    )


@pytest.fixture
def world(clock):
    world = new()
    world.run()
    assert (world.statuses(), world.neutron.hosts(), world.events) == (SERVING, "a", ["create"])
    return world


def change(world):
    world.tree.provisioning = world.tree.children[0].provisioning = "PENDING_UPDATE"
    world.tree.children[0].fields["protocol_port"] += 1


@pytest.mark.parametrize("stale", [{"version": 1}, {"digest": "other"}])
def test_only_a_report_on_this_snapshot_ends_a_change(world, stale):
    change(world)
    world.amendments["a"] = stale
    world.run()
    assert world.tree.provisioning == "PENDING_UPDATE"
    world.amendments.clear()
    world.run()
    assert world.statuses() == SERVING


def test_versions_overtake_those_of_a_controller_whose_clock_was_ahead(world):
    world.amendments["a"] = {"version": 2**62, "digest": "other"}
    world.run()
    assert world.copies["a"]["version"] > 2**62


@pytest.mark.parametrize("is_neutrons", [True, False])
def test_a_host_or_neutron_that_never_answers_ends_in_error_on_the_object_alone(world, is_neutrons):
    change(world)
    if is_neutrons:
        world.neutron.fault = neutron.Error(503, "", "down")
        world.reconciler.note_change_in_neutron("lb")
    else:
        world.stuck = {"a"}
    world.run(DEADLINE - 1)
    assert world.tree.provisioning == "PENDING_UPDATE"
    world.run()
    assert (world.statuses(), world.tree.children[0].provisioning) == (SERVING, "ERROR")
    assert {"front-a", "back-a"} <= world.neutron.objects["port"].keys()


def test_a_spare_port_is_deleted_only_once_its_host_has_let_go_of_it(world):
    world.amendments["a"] = {"leftover_ports": ["back-a"]}
    world.tree.children.pop()
    world.run()
    assert "back-a" in world.neutron.objects["port"]
    world.amendments.clear()
    world.run()
    assert "back-a" not in world.neutron.objects["port"]


def test_a_copy_of_an_unknown_load_balancer_is_removed_and_nothing_in_neutron(world):
    world.tree.provisioning = "DELETED"
    world.elect()
    world.run()
    assert (world.copies, world.neutron.hosts()) == ({}, "a")


@pytest.mark.parametrize("topology", ["SINGLE", "ACTIVE_STANDBY"])
def test_a_leader_may_die_at_any_write_or_step_of_a_move(clock, topology):
    def moved():
        world = new(topology)
        world.run(10)
        world.fail_over()
        return world

    def check(world):
        world.elect()
        world.run(30)
        assert world.statuses() == SERVING and not world.was_unserved and world.active != "a"
        assert world.neutron.hosts() == "".join(sorted(world.copies)) and len(world.copies) == 1 + (
            topology != "SINGLE"
        )
        assert all(copy["instance"]["standing"] == "willing" for copy in world.copies.values())

    for steps in range(20):
        world = moved()
        world.run(steps / 2)
        check(world)
    for writes in itertools.count(1):
        world = moved()
        world.neutron.writes = writes
        with contextlib.suppress(Crash):
            world.run(10)
        if world.neutron.writes > 0:
            break
        check(world)
    assert writes > 4


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda world: world.stuck.add("b"), "b has not built it"),
        (lambda world: world.deaf.add("b"), "on b does not hear its peer"),
        (lambda world: world.neutron.unwired.add("b"), "L2 agent on b has not connected"),
        (lambda world: world.neutron.unbindable.add(("b", "front")), "cannot bind a port of network front to b"),
        (
            lambda world: world.neutron.unbindable.add(("b", "back")),
            "b has no port on subnet back: the host does not reach",
        ),
        (lambda world: world.amendments.update(b={"failure": "no haproxy"}), "b cannot serve it: no haproxy"),
        (lambda world: world.amendments.update(b={"operating": {"one": "ERROR"}}), "b reaches no member of pool web"),
    ],
)
@pytest.mark.parametrize("has_spare", [True, False])
def test_a_broken_host_is_passed_over_for_another_or_else_the_old_instance_stays(world, fault, reason, has_spare):
    world.draining = set() if has_spare else {"c"}
    fault(world)
    world.fail_over()
    remarks = set()
    for _ in range(int(PATIENCE + 10) * 2):
        world.run(0.5)
        remarks |= {copy["remark"] for copy in world.copies.values()}
    assert (world.statuses(), world.neutron.hosts(), world.was_unserved) == (SERVING, "c" if has_spare else "a", False)
    assert has_spare or any(reason in remark for remark in remarks - {None})


def test_an_instance_with_no_other_host_shows_error_while_its_own_is_dead_and_is_kept(clock):
    world = new(hosts="ab")
    world.draining = {"b"}
    world.run()
    world.alive.remove("a")
    world.run(10)
    assert (world.statuses(), world.neutron.hosts()) == (("ACTIVE", "ERROR"), "a")
    world.alive.add("a")
    world.run()
    assert (world.statuses(), world.neutron.hosts()) == (SERVING, "a")


def test_a_load_balancer_whose_port_a_server_has_taken_can_be_deleted(world):
    world.neutron.vip_port.update(device_id="server", device_owner="compute:nova")
    world.reconciler.note_change_in_neutron("lb")
    world.run()
    assert (world.statuses(), world.copies) == (("ACTIVE", "ERROR"), {})
    world.tree.provisioning = "PENDING_DELETE"
    world.run()
    assert (world.tree.provisioning, list(world.neutron.objects["port"])) == ("DELETED", ["vip-port"])


@pytest.mark.parametrize(("broken", "hosts"), [("a", "b"), ("abc", "a")])
def test_an_instance_that_cannot_serve_moves_unless_it_cannot_anywhere(world, broken, hosts):
    world.amendments = dict.fromkeys(broken, {"role": "fault", "operating": {"lb": "ERROR"}})
    world.deaf, seen = set("bc"), set()
    for _ in range(400):
        world.run(0.5)
        seen |= {host for host, copy in world.copies.items() if copy["instance"]["standing"] == "willing"}
    assert seen == {"a", hosts} and world.tree.operating == ("ONLINE" if hosts == "b" else "ERROR")


def test_a_lost_instance_is_taken_back_if_its_host_returns_before_another_is_built(world):
    world.draining, world.neutron.unwired = {"c"}, {"b"}
    world.alive.remove("a")
    world.run(30)
    assert world.statuses() == ("ACTIVE", "ERROR")
    world.alive.add("a")
    world.run()
    assert (world.statuses(), world.neutron.hosts()) == (SERVING, "a")


@pytest.mark.parametrize(("lacking", "active"), [("bc", "a"), ("ac", "b")])
def test_an_instance_without_a_members_port_stands_by_as_a_last_resort_and_is_kept(clock, lacking, active):
    world = new("ACTIVE_STANDBY")
    world.run(10)
    world.neutron.full = {(host, "back") for host in lacking}
    world.neutron.delete("port", f"back-{lacking[0]}")
    world.reconciler.note_change_in_neutron("lb")
    world.run(10)
    for _ in range(400):
        world.run(0.5)
        assert (world.statuses(), world.neutron.hosts(), world.active) == (("ACTIVE", "DEGRADED"), "ab", active)
    world.fail_over()
    world.run(10)
    assert (world.statuses(), world.active) == (("ACTIVE", "DEGRADED"), active)
    world.neutron.full.clear()
    world.run(70)
    assert world.statuses() == SERVING


def test_a_load_balancer_whose_only_member_is_refused_is_not_online(clock):
    world = new()
    world.neutron.full = {"back"}
    world.run()
    assert world.tree.provisioning == "ACTIVE" and {node.operating for node in world.tree.walk()} == {"ERROR"}


@pytest.mark.parametrize("sign", [{"is_isolated": True}, {"operating": {"lb": "ERROR"}}])
@pytest.mark.parametrize("is_asked", [True, False])
def test_the_cut_off_half_of_a_split_pair_does_not_speak_for_it_and_is_replaced(clock, sign, is_asked):
    world = new("ACTIVE_STANDBY")
    world.run(10)
    world.amendments["b"] = {"role": "active"} | sign
    world.run(2)
    assert world.statuses() == ("ACTIVE", "DEGRADED")
    if is_asked:
        world.fail_over()
    world.run(10 if is_asked else PATIENCE + 10)
    assert (world.statuses(), world.neutron.hosts(), world.active) == (SERVING, "ac", "a")


def test_the_last_word_of_a_silent_host_does_not_outdo_the_instance_that_took_over(clock):
    world = new("ACTIVE_STANDBY")
    world.run(10)
    # As after an outage, when no host is taken for dead for a while.
    world.fleet._outage_at = clock.now + 1000
    world.alive.remove("a")
    world.amendments["b"] = {"is_isolated": True}
    world.run(3 * PATIENCE)
    assert (world.statuses(), world.neutron.hosts(), world.active) == (("ACTIVE", "DEGRADED"), "ab", "b")


def test_a_lost_instance_gives_up_its_ports_first_if_there_is_no_room_for_more(world):
    world.neutron.port_quota = len(world.neutron.objects["port"])
    world.alive.remove("a")
    world.run(10)
    assert (world.statuses(), world.neutron.hosts()) == (SERVING, "b")


def test_a_failover_moves_an_instance_from_a_host_that_the_cap_protects(clock):
    world = new("ACTIVE_STANDBY")
    world.run(10)
    world.alive = {"c"}
    world.run(60)
    assert (world.statuses(), world.neutron.hosts()) == (("ACTIVE", "ERROR"), "ab")
    world.fail_over()
    world.run(10)
    assert (world.statuses(), world.neutron.hosts()) == (("ACTIVE", "DEGRADED"), "c")


def test_a_load_balancer_of_format_1_is_left_alone_until_its_host_is_upgraded(clock):
    world = new()
    world.tree.provisioning, world.tree.operating, world.formats["a"] = "ACTIVE", "ONLINE", 2
    old = {"device_id": "lb-lb", "device_owner": VIP_OWNER, HOST: "a", "binding:vif_type": "ovs", "status": "ACTIVE"}
    world.neutron.vip_port.update(old)
    world.neutron.create("security_group", {"name": "haproxy-ns-lb"})
    before = dict(world.neutron.vip_port)
    world.run(DEADLINE + 60)
    assert (world.statuses(), world.neutron.objects["port"], world.copies) == (SERVING, {"vip-port": before}, {})
    world.formats.clear()
    world.run()
    assert (world.statuses(), world.neutron.hosts(), world.neutron.vip_port[HOST]) == (SERVING, "a", "")
