"""Failures of hosts. Host a is always the one to fail."""

import time

import pytest
from cloud import CONTROLLER, LAB, RUN, backend, frozen, kill, log_of, run, service, wait_for


def wait_until_served_by_b(cloud, lb):
    wait_for("its ports to move", lambda: {port["binding:host_id"] for port in cloud.ports(lb)} - {""} == {"b"})
    cloud.b.wait_for_role(lb, "active")
    cloud.wait_until_serving(lb)
    cloud.wait_for_status(lb, "ONLINE")


def assert_a_drops_it_and_takes_nothing_back(cloud, lb, log_before):
    wait_for("a to drop it", lambda: lb["id"] not in cloud.a.run("ls", cloud.a.records))
    assert lb["id"] not in cloud.a.balancers()
    since = log_of(cloud.a.agent).removeprefix(log_before)
    assert "repaired the network" not in since and "method=start" not in since
    assert cloud.hosts_of(lb) == "b"
    cloud.wait_until_serving(lb)


def test_a_host_that_dies_is_failed_over_and_takes_nothing_back_when_it_boots(cloud, lb):
    counted = wait_for("statistics", lambda: cloud.connections(lb))
    cloud.a.lose_power()
    log = log_of(cloud.a.agent)
    wait_until_served_by_b(cloud, lb)
    wait_for("the totals to go on", lambda: cloud.connections(lb) > counted)
    cloud.a.boot()
    assert_a_drops_it_and_takes_nothing_back(cloud, lb, log)


def test_a_host_whose_agent_alone_dies_is_fenced_by_the_deletion_of_its_ports(cloud, lb):
    (base,) = cloud.base_ports(lb)
    knock = ("ping", "-c1", "-W1", base["fixed_ips"][0]["ip_address"])
    cloud.guest.run(*knock)
    kill(cloud.a.agent)
    log = log_of(cloud.a.agent)
    wait_until_served_by_b(cloud, lb)
    wait_for(
        "the old copy to be cut off", lambda: " 0 received" in cloud.guest.run("sh", "-c", '"$@" || true', "-", *knock)
    )
    assert cloud.a.run("ip", "netns", "pids", f"qlbaas-{lb['id']}"), "the old haproxy should still be running"
    cloud.a.start()
    assert_a_drops_it_and_takes_nothing_back(cloud, lb, log)


@pytest.mark.backend("ovn")
def test_a_host_whose_broker_node_freezes_is_not_evacuated(cloud, lb):
    def uses_the_second_node():
        cloud.a.restart_with(usual.replace("5672/", f"5672,lab:lab@{CONTROLLER}:5673/"))
        # Of its connections, only the one that takes orders has queues that bear its name.
        return (
            "second@"
            in run(LAB, "rabbitmqctl", "list_consumers", "queue_name", "channel_pid")
            .partition("haproxy_ns_hosts.a")[2]
            .splitlines()[0]
        )

    usual, ports, log = cloud.a.settings.read_text(), cloud.base_ports(lb), log_of("driver-agent")
    service("start", "second-rabbitmq")
    wait_for("a to pick the second node", uses_the_second_node)
    with frozen("second-rabbitmq"):
        end = time.monotonic() + 12
        wait_for("a lapse", lambda: not cloud.a.is_in_contact())
        wait_for("the freeze to outlast the silence of a dead host", lambda: time.monotonic() > end)
        cloud.wait_until_serving(lb)
    cloud.a.restart_with(usual)
    service("stop", "second-rabbitmq")
    cloud.rename(lb, "after the freeze")
    assert "is dead" not in log_of("driver-agent").removeprefix(log)
    assert [port["id"] for port in cloud.base_ports(lb)] == [port["id"] for port in ports]


def test_a_host_that_loses_the_management_network_yields_to_the_new_copy(cloud, lb):
    if backend() == "openvswitch":
        # With l2population, a has a tunnel to b only while they share a network.
        neighbour, _ = cloud.server("neighbour", cloud.b, cloud.inner)
        # Its port is ACTIVE before a has made the tunnel.
        neighbour.wait_for_answer("8001", f"http://{lb['vip_address']}/")
    # Its L2 agent is cut off too, so Neutron cannot fence it.
    cloud.a.link("down", "eth0")
    wait_for("a to yield", lambda: lb["id"] not in cloud.a.balancers())
    log = log_of(cloud.a.agent)
    assert "another host has announced its address" in log
    wait_until_served_by_b(cloud, lb)
    cloud.a.link("up", "eth0")
    cloud.a.wait_for_contact()
    assert_a_drops_it_and_takes_nothing_back(cloud, lb, log)


@pytest.mark.once("openvswitch")
def test_a_host_whose_traffic_link_is_down_is_emptied_and_given_nothing(cloud, lb):
    cloud.a.link("down", "eth1")
    wait_until_served_by_b(cloud, lb)
    assert "the uplink eth1 has no carrier" in log_of(cloud.a.agent) and cloud.a.balancers() == set()
    with pytest.raises(RuntimeError, match="(?s)no other host can take it.*did not move"):
        cloud.b.command("drain", "--timeout", "5")
    cloud.a.link("up", "eth1")
    cloud.b.command("drain")
    cloud.b.command("drain", "--cancel")
    cloud.wait_until_serving(lb)


@pytest.mark.once("openvswitch")
def test_a_host_whose_l2_agent_is_dead_takes_nothing_and_is_emptied(cloud, lb):
    """Neutron takes 75 s to notice, and until then binds ports to the host."""
    other = cloud.serving()
    cloud.move_to(cloud.b, other)
    kill("l2-agent-a")
    cloud.fail_over(other)
    assert "stays on b, although a failover was asked for: the L2 agent on a has not" in log_of("driver-agent")
    cloud.wait_until_serving(other)
    cloud.delete(other)
    wait_until_served_by_b(cloud, lb)
    assert "because the L2 agent on a is dead" in log_of("driver-agent")
    service("start", "l2-agent-a")
    cloud.move_to(cloud.a, lb)


@pytest.mark.last(2)
@pytest.mark.backend("openvswitch")
def test_a_host_with_the_hybrid_firewall_serves_only_what_no_security_group_restricts(cloud, lb):
    cloud.move_to(cloud.b, lb)
    kill("l2-agent-a")
    settings = RUN / "l2-agent-a.ini"
    settings.write_text(settings.read_text().replace("driver = openvswitch\n\n", "driver = iptables_hybrid\n\n"))
    service("start", "l2-agent-a")
    agent = "agents?host=a&binary=neutron-openvswitch-agent"
    wait_for("Neutron to know", lambda: cloud.admin.get(agent)[0]["configurations"]["ovs_hybrid_plug"])
    group = cloud.demo.create("security-groups", "security_group", name="nobody")

    # Host a has fewer, so it is tried first.
    restricted = cloud.create(vip_sg_ids=[group["id"]])
    cloud.settle(restricted)
    assert cloud.hosts_of(restricted) == "b" and "passes a over: a uses the iptables_hybrid" in log_of("driver-agent")

    free = cloud.create(listeners=[cloud.http_listener()])
    cloud.settle(free)
    assert cloud.hosts_of(free) == "a"
    cloud.wait_until_serving(free)
    cloud.change(free, "PUT", f"loadbalancers/{free['id']}", {"loadbalancer": {"vip_sg_ids": [group["id"]]}})
    assert cloud.guest.curl(f"http://{free['vip_address']}/") is None
    cloud.wait_for_hosts(free, "b")
    cloud.wait_for_status(free, "ONLINE")
