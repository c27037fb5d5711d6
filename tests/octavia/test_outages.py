"""Failures of hosts, controllers and the broker. Host a is always the one to fail, because the member is on b."""

import os
import signal
import time
import uuid

import pytest
from cloud import PATIENCE, User, kill, log_of, pid_of, service, wait_for


@pytest.fixture(scope="module")
def balancer(cloud):
    lb = cloud.create(listeners=[cloud.http_listener()])
    cloud.settle(lb)
    yield lb
    cloud.delete(lb)


@pytest.fixture
def lb(cloud, balancer):
    """A load balancer that serves from host a."""
    cloud.move_to(cloud.a, balancer)
    cloud.wait_until_serving(balancer)
    wait_for("b to let go", lambda: balancer["id"] not in cloud.b.balancers())
    return balancer


def wait_until_served_by_b(cloud, lb):
    def b_has_answered():
        cloud.curl(f"http://{lb['vip_address']}/")
        return lb["id"] in cloud.b.balancers() and cloud.b.has_answered(lb)

    wait_for("b to serve it", b_has_answered)
    wait_for("its ports to move", lambda: {port["binding:host_id"] for port in cloud.ports(lb)} == {"b"})
    cloud.wait_until_serving(lb)


def assert_a_drops_it_and_takes_nothing_back(cloud, lb, log_before):
    wait_for("a to drop it", lambda: lb["id"] not in cloud.a.run("ls", cloud.a.records))
    assert lb["id"] not in cloud.a.balancers()
    assert not any(cloud.a.has_plugged(port["id"]) for port in cloud.ports(lb))
    since = log_of(cloud.a.agent).removeprefix(log_before)
    assert "repaired the network" not in since and "method=start" not in since
    assert cloud.host_of(lb) == "b"
    cloud.wait_until_serving(lb)


def rename(cloud, lb, name):
    """A change that is only ACTIVE once a leader and the load balancer's host have both done their part."""
    cloud.change(lb, "PUT", f"loadbalancers/{lb['id']}", {"loadbalancer": {"name": name}})


def placements(lb):
    return log_of("driver-agent").count(f"{lb['id']} is placed on")


def test_a_host_that_dies_is_failed_over_and_takes_nothing_back_when_it_boots(cloud, lb):
    cloud.a.lose_power()
    log = log_of(cloud.a.agent)
    wait_until_served_by_b(cloud, lb)
    cloud.a.boot()
    assert_a_drops_it_and_takes_nothing_back(cloud, lb, log)


def test_a_host_whose_agent_alone_dies_is_fenced_by_its_l2_agent(cloud, lb):
    kill(cloud.a.agent)
    log = log_of(cloud.a.agent)
    wait_until_served_by_b(cloud, lb)
    wait_for("a's ports to be unplugged", lambda: not any(cloud.a.has_plugged(port["id"]) for port in cloud.ports(lb)))
    assert cloud.a.run("ip", "netns", "pids", f"qlbaas-{lb['id']}"), "the old haproxy should still be running"
    service("start", cloud.a.agent)
    assert_a_drops_it_and_takes_nothing_back(cloud, lb, log)


def test_a_host_that_loses_the_broker_but_carries_traffic_yields_to_the_new_copy(cloud, lb):
    # Its L2 agent is cut off too, so Neutron cannot fence it.
    cloud.a.link("down", "eth0")
    wait_for("a to yield", lambda: lb["id"] not in cloud.a.balancers())
    log = log_of(cloud.a.agent)
    assert "another host has announced its address" in log
    wait_until_served_by_b(cloud, lb)
    cloud.a.link("up", "eth0")
    assert_a_drops_it_and_takes_nothing_back(cloud, lb, log)


def test_an_agent_restart_and_outages_of_the_broker_and_the_controller_move_nothing(cloud, lb):
    def state():
        return placements(lb), cloud.host_of(lb), cloud.a.run("ip", "netns", "pids", f"qlbaas-{lb['id']}")

    def wait_until_hosts_are_out_of_contact():
        for host in (cloud.a, cloud.b):
            wait_for(
                "a lapse", lambda host=host: "out of contact" in log_of(host.agent).rpartition("in contact with")[2]
            )

    before = state()
    service("stop", cloud.a.agent)
    cloud.wait_until_serving(lb)
    service("start", cloud.a.agent)
    rename(cloud, lb, "after a restart")
    assert state() == before

    # A frozen broker is the harder case: nobody is told that it has gone.
    os.killpg(pid_of("rabbitmq"), signal.SIGSTOP)
    try:
        wait_until_hosts_are_out_of_contact()
        cloud.demo.call("PUT", f"lbaas/loadbalancers/{lb['id']}", {"loadbalancer": {"name": "during an outage"}})
        cloud.wait_until_serving(lb)
        # Longer than the silence that would have a lone host declared dead.
        end = time.monotonic() + 6
        wait_for("the outage to last", lambda: time.monotonic() > end)
    finally:
        os.killpg(pid_of("rabbitmq"), signal.SIGCONT)
    cloud.settle(lb)
    assert state() == before

    kill("driver-agent")
    wait_until_hosts_are_out_of_contact()
    cloud.demo.call("PUT", f"lbaas/loadbalancers/{lb['id']}", {"loadbalancer": {"name": "without a controller"}})
    cloud.wait_until_serving(lb)
    service("start", "driver-agent")
    cloud.settle(lb)
    assert state() == before


def test_a_second_controller_stands_by_and_finishes_what_the_first_began(cloud, lb):
    service("start", "standby")
    wait_for("the standby to hear the hosts", lambda: log_of("standby").count("is alive") >= 2)
    rename(cloud, lb, "with two controllers")
    new = cloud.create(listeners=[cloud.http_listener()])
    wait_for("the leader to begin", lambda: cloud.admin.get(f"security-groups?name=haproxy-ns-{new['id']}"), 0.05)
    kill("driver-agent")
    cloud.settle(new)
    cloud.wait_until_serving(lb, new)
    cloud.delete(new)
    assert cloud.ports(new) == cloud.admin.get(f"security-groups?name=haproxy-ns-{new['id']}") == []


def test_a_drained_host_is_emptied_and_given_nothing_until_it_is_put_back(cloud, lb):
    assert "This host is empty" in cloud.a.command("drain", "--timeout", str(PATIENCE))
    assert cloud.a.balancers() == set()
    wait_until_served_by_b(cloud, lb)
    new = cloud.create()
    cloud.settle(new)
    assert cloud.host_of(new) == "b"
    cloud.a.command("drain", "--cancel")
    cloud.move_to(cloud.a, new)
    cloud.delete(new)


def test_what_a_dead_api_or_controller_left_in_neutron_is_swept_and_nothing_else(cloud, lb, monkeypatch):
    def port(user, subnet, owner, id):
        return user.create("ports", "port", network_id=subnet["network_id"], device_owner=owner, device_id=f"lb-{id}")

    def everything():
        return {each["id"] for kind in ("ports", "security-groups") for each in cloud.admin.get(kind)}

    for name in ("standby", "driver-agent"):
        service("stop", name)
    provider, uncommitted, half_deleted = User("service"), uuid.uuid4(), uuid.uuid4()
    before = everything()
    port(cloud.admin, cloud.front, "compute:haproxy_ns", uncommitted)
    port(provider, cloud.back, "compute:haproxy_ns_member", half_deleted)
    provider.create("security-groups", "security_group", name=f"haproxy-ns-{half_deleted}")
    lookalike = cloud.demo.create("security-groups", "security_group", name=f"haproxy-ns-{half_deleted}")
    defaults = {group["id"] for group in cloud.admin.get("security-groups?name=default")}

    monkeypatch.setenv("LAB_AUDIT_INTERVAL", "2")
    service("start", "driver-agent")
    wait_for("the leaks to go", lambda: everything() == before | defaults | {lookalike["id"]})
    cloud.wait_until_serving(lb)
