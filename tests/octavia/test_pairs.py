"""ACTIVE_STANDBY. Host c has an lbaas-agent only where a test starts it."""

import pytest
from cloud import control_plane, frozen, log_of, service, wait_for


@pytest.fixture(scope="module")
def shared_pair(cloud, pair_flavor):
    lb = cloud.serving(flavor_id=pair_flavor)
    assert (cloud.hosts_of(lb), cloud.show(lb)["operating_status"]) == ("ab", "ONLINE")
    yield lb
    cloud.delete(lb)
    assert cloud.ports(lb) == []


@pytest.fixture
def pair(cloud, shared_pair):
    """Active on a, and standing by on b."""
    cloud.wait_for_hosts(shared_pair, "ab")
    cloud.wait_for_status(shared_pair, "ONLINE")
    cloud.move_to(cloud.a, shared_pair)
    cloud.wait_until_serving(shared_pair)
    return shared_pair


def count_some(cloud, lb):
    """Gives the total once it has grown by what is asked here."""
    before = cloud.connections(lb)
    for _ in range(5):
        cloud.wait_until_serving(lb)
    return wait_for("statistics", lambda: (count := cloud.connections(lb)) >= before + 10 and count)


@pytest.mark.once("openvswitch")
def test_a_lost_instance_is_replaced_in_the_background_and_a_failover_moves_the_active_one(cloud, pair):
    cloud.c.start()
    counted, by_a = count_some(cloud, pair), cloud.a.status(pair)["stats"]["total_connections"]
    cloud.a.lose_power()
    cloud.wait_until_serving(pair)
    cloud.b.wait_for_role(pair, "active")
    cloud.wait_for_hosts(pair, "bc")
    cloud.wait_for_status(pair, "ONLINE")
    cloud.c.wait_for_role(pair, "standby")
    assert counted + 10 <= count_some(cloud, pair) <= by_a + cloud.b.status(pair)["stats"]["total_connections"]

    cloud.a.boot()
    cloud.fail_over(pair)
    assert cloud.hosts_of(pair) == "ac"
    cloud.c.command("drain")
    service("stop", cloud.c.agent)
    cloud.wait_for_hosts(pair, "ab")
    cloud.wait_until_serving(pair)


def test_an_active_instance_that_loses_the_management_network_gives_way_to_its_peer(cloud, pair):
    cloud.a.link("down", "eth0")
    wait_for("a to yield", lambda: pair["id"] not in cloud.a.balancers())
    assert "a peer says that it has been replaced" in log_of(cloud.a.agent)
    cloud.wait_for_hosts(pair, "b")
    cloud.wait_for_status(pair, "DEGRADED")
    cloud.rename(pair, "alone")
    cloud.wait_until_serving(pair)
    cloud.a.link("up", "eth0")
    cloud.a.wait_for_contact()


def test_a_takeover_needs_neither_neutron_nor_the_broker_nor_a_controller(cloud, pair):
    counted = count_some(cloud, pair)
    with frozen(*control_plane()):
        cloud.a.lose_power()
        cloud.wait_until_serving(pair)
        cloud.b.wait_for_role(pair, "active")
    cloud.a.boot()
    cloud.a.wait_for_role(pair, "standby")
    cloud.wait_for_status(pair, "ONLINE")
    assert count_some(cloud, pair) >= counted + 10 and cloud.b.is_active(pair)
