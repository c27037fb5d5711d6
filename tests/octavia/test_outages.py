"""Failures of hosts, controllers and the broker. Host a is always the one to fail, because the member is on b."""

import os
import signal
import time
import uuid

import pytest
from cloud import PATIENCE, RUN, Refused, User, kill, log_of, pid_of, service, wait_for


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
    assert "ACTIVE" in cloud.a.command("resync", lb["id"])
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
    def leave(id, profile):
        """What a load balancer has in Neutron."""
        device = {"device_id": f"lb-{id}", "device_owner": "compute:haproxy_ns"}
        vip = device | {"binding:profile": profile, "project_id": cloud.demo.project_id}
        provider.create("ports", "port", network_id=cloud.front["network_id"], **vip)
        member = device | {"device_owner": "compute:haproxy_ns_member"}
        provider.create("ports", "port", network_id=cloud.back["network_id"], **member)
        provider.create("security-groups", "security_group", name=f"haproxy-ns-{id}")

    def everything():
        objects = cloud.admin.get("ports") + cloud.admin.get("security-groups")
        return {each["id"] for each in objects if each["name"] != "default"}

    provider, deleted = User("service"), cloud.create()
    cloud.settle(deleted)
    cloud.delete(deleted)
    for name in ("standby", "driver-agent"):
        service("stop", name)
    note = cloud.admin.get(f"ports/{lb['vip_port_id']}")["binding:profile"]["haproxy_ns"]
    foreign, unmarked, purged = (str(uuid.uuid4()) for _ in range(3))
    leave(foreign, {"haproxy_ns": {"load_balancer": foreign, "deployment": "another"}})
    leave(unmarked, {})
    cloud.demo.create("security-groups", "security_group", name=f"haproxy-ns-{deleted['id']}")
    # Our mark on a port says nothing about another load balancer that its tenant names.
    renamed = {"device_id": f"lb-{foreign}", "device_owner": "compute:haproxy_ns"}
    renamed["binding:profile"] = {"haproxy_ns": note}
    provider.create("ports", "port", network_id=cloud.front["network_id"], **renamed)
    staying = everything()

    # Octavia finds this fault only after the VIP port is made, and rolls back without telling the driver.
    with pytest.raises(Refused, match="409"):
        cloud.create(listeners=[{"protocol": "TCP", "protocol_port": 80}] * 2)
    assert len(everything() - staying) == 1
    leave(deleted["id"], {})
    leave(purged, {"haproxy_ns": note | {"load_balancer": purged}})

    monkeypatch.setenv("LAB_AUDIT_INTERVAL", "2")
    service("start", "driver-agent")
    wait_for("the leaks to go", lambda: everything() <= staying)
    cloud.wait_until_serving(lb)
    assert everything() == staying
    assert not any(id in log_of("driver-agent") for id in (foreign, unmarked))


def test_a_host_with_the_hybrid_firewall_gets_no_port_that_needs_filtering(cloud, lb):
    """It leaves host a with that firewall, so it comes last."""

    def bindings(lb):
        return [binding["host"] for binding in cloud.admin.get(f"ports/{lb['vip_port_id']}/bindings")]

    def refusals(lb):
        return log_of("driver-agent").count(f"{lb['id']}: a uses the iptables_hybrid firewall")

    cloud.move_to(cloud.b, lb)
    kill("l2-agent-a")
    settings = RUN / "l2-agent-a.ini"
    settings.write_text(settings.read_text().replace("driver = openvswitch", "driver = iptables_hybrid"))
    service("start", "l2-agent-a")
    wait_for("Neutron to know", lambda: cloud.admin.get("agents?host=a")[0]["configurations"]["ovs_hybrid_plug"])

    # Host a has fewer, so it is tried first.
    new = cloud.create()
    cloud.settle(new)
    assert bindings(new) == ["b"] and refusals(new) == 1
    cloud.admin.call("PUT", f"lbaas/loadbalancers/{lb['id']}/failover")
    cloud.settle(lb)
    assert bindings(lb) == ["b"] and refusals(lb) == 1
    cloud.wait_until_serving(lb)

    port = cloud.demo.create("ports", "port", network_id=cloud.front["network_id"], port_security_enabled=False)
    bare = cloud.create(vip_port_id=port["id"], listeners=[{"protocol": "HTTP", "protocol_port": 80}])
    cloud.settle(bare)
    assert bindings(bare) == ["a"]
    cloud.demo.call("PUT", f"ports/{port['id']}", {"port": {"port_security_enabled": True}})
    rename(cloud, bare, "as if it had been there before")
    assert f"{bare['id']} is not filtered: a uses" in log_of("driver-agent")
    pool = {"loadbalancer_id": bare["id"], "protocol": "HTTP", "lb_algorithm": "ROUND_ROBIN"}
    members = f"pools/{cloud.change(bare, 'POST', 'pools', {'pool': pool})['id']}/members"
    cloud.change(bare, "POST", members, {"member": cloud.member(8001)})
    assert [member["provisioning_status"] for member in cloud.demo.get(f"lbaas/{members}")] == ["ERROR"]
    assert len(cloud.ports(bare)) == 1
    wait_for("it to answer", lambda: "503" in (cloud.curl(f"http://{bare['vip_address']}/") or ""))
