"""Taking a load balancer over from amphorae, with the leader dying at each of its writes."""

import contextlib
import copy
import itertools

import pytest
from fake_neutron import Crash
from octavia_haproxy_ns.amphorae import Amphora
from octavia_haproxy_ns.turn import PATIENCE, SLOWEST_RETRY
from test_reconciler import SERVING, new


def on_an_amphora(topology="SINGLE", hosts="abc"):
    world = new(topology, hosts)
    world.tree.fields["provider"], world.tree.provisioning = "amphora", "ACTIVE"
    for node in world.tree.walk():
        node.operating = "ONLINE"
    world.amphorae, world.servers = [Amphora("old", "server", "front-")], {"server"}
    world.neutron.create("security_group", {"name": "lb-lb"})
    marks = {"device_owner": "Octavia", "device_id": "lb-lb", "admin_state_up": False, "security_groups": ["lb-lb"]}
    world.neutron.vip_port.update(marks)
    port = {"name": "", "network_id": "front", "fixed_ips": [{"subnet_id": "front"}], "device_owner": "compute:nova"}
    world.neutron.create(
        "port", port | {"device_id": "server", "allowed_address_pairs": [{"ip_address": "192.0.2.10"}]}
    )
    return world


def run_watched(world, seconds):
    """Either the amphora or an instance has the VIP, and no instance has it while it is the amphora provider's."""
    for _ in range(int(seconds * 2)):
        world.run(0.5)
        assert world.active or ("front-" in world.neutron.objects["port"] and world.servers)
        assert not (world.active and world.tree.fields["provider"] == "amphora")
        assert world.tree.operating != "ERROR"


def check_that_it_is_ours(world, hosts):
    assert (world.tree.fields["provider"], world.statuses(), world.neutron.hosts()) == ("haproxy_ns", SERVING, hosts)
    assert not (world.amphorae or world.servers or world.neutron.vip_port["security_groups"])
    assert "lb-lb" not in world.neutron.objects["security_group"] and "front-" not in world.neutron.objects["port"]
    assert world.neutron.vip_port["device_owner"] == "compute:haproxy_ns"


@pytest.mark.parametrize(("topology", "hosts"), [("SINGLE", "a"), ("ACTIVE_STANDBY", "ab")])
def test_it_can_be_repeated_after_a_crash_at_any_write(clock, topology, hosts):
    for writes in itertools.count(1):
        world = on_an_amphora(topology)
        world.neutron.writes = writes
        world.ask()
        with contextlib.suppress(Crash):
            run_watched(world, 15)
            break
        world.elect()
        errand = world.ask()
        run_watched(world, 15)
        assert errand.is_over and not errand.failure
        check_that_it_is_ours(world, hosts)
    check_that_it_is_ours(world, hosts)
    assert writes > 8


@pytest.mark.parametrize(
    ("amendment", "reason"),
    [({"refusals": {"http": "no"}}, "cannot serve listener http: no"), ({"operating": {}}, "member one passes the")],
)
def test_instances_that_serve_less_are_removed_and_nothing_else_has_changed(clock, amendment, reason):
    world = on_an_amphora()
    world.tree.children[0].provisioning = "ERROR"
    before = copy.deepcopy((world.tree, world.neutron.objects["port"]))
    world.amendments = dict.fromkeys("abc", amendment)
    errand = world.ask()
    run_watched(world, 3 * PATIENCE + 20)
    assert reason in errand.failure and (world.tree, world.neutron.objects["port"]) == before
    assert not (world.copies or world.counted or world.events or world.reconciler.accounts)


def test_a_pair_is_not_made_a_lone_instance(clock):
    world = on_an_amphora("ACTIVE_STANDBY", hosts="a")
    errand = world.ask()
    run_watched(world, 10)
    assert errand.failure == "no other host can take it" and world.tree.fields["provider"] == "amphora"


def test_servers_that_cannot_be_deleted_hold_nothing_up_and_go_later(clock):
    world = on_an_amphora()
    world.nova_fault = RuntimeError("Nova is down")
    errand = world.ask()
    run_watched(world, 15)
    assert "Nova is down" in errand.failure and world.statuses() == SERVING
    (base,) = world.neutron.find("port", device_owner="compute:haproxy_ns_instance")
    assert base["security_groups"] == ["haproxy_ns open here"]
    world.nova_fault = None
    run_watched(world, SLOWEST_RETRY + 5)
    check_that_it_is_ours(world, "a")


def test_one_that_its_tenant_deletes_meanwhile_is_left_to_the_amphora_provider(clock):
    world = on_an_amphora()
    errand = world.ask()
    world.run(0.5)
    world.tree.provisioning = "PENDING_DELETE"
    run_watched(world, 5)
    assert errand.failure == "it is being deleted" and world.tree.provisioning == "PENDING_DELETE"
    assert not world.copies and world.neutron.vip_port and world.servers


def test_nothing_is_taken_over_for_a_command_that_has_ended(clock):
    world = on_an_amphora()
    world.ask()
    world.command_runs = False
    run_watched(world, 10)
    assert world.copies and world.tree.fields["provider"] == "amphora"
