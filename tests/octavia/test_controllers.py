"""Failures of controllers and the broker, and what a controller makes of its settings."""

import contextlib
import time
import uuid

import pytest
from cloud import RUN, Refused, User, frozen, kill, log_of, service, wait_for

pytestmark = pytest.mark.backend("ovn")


@contextlib.contextmanager
def configured(text, *services):
    def restart_with(content):
        settings.write_text(content)
        for action in ("stop", "start"):
            for name in services:
                service(action, name)

    settings = RUN / "octavia.conf"
    usual = settings.read_text()
    restart_with(f"{usual}\n{text}\n")
    yield
    restart_with(usual)


def state(cloud, lb):
    return [port["id"] for port in cloud.base_ports(lb)], cloud.a.run("ip", "netns", "pids", f"qlbaas-{lb['id']}")


def test_an_agent_restart_and_outages_of_the_broker_and_the_controller_move_nothing(cloud, lb):
    def change_while_hosts_are_out_of_contact(name):
        wait_for("a lapse", lambda: not cloud.a.is_in_contact() and not cloud.b.is_in_contact())
        cloud.demo.call("PUT", f"lbaas/loadbalancers/{lb['id']}", {"loadbalancer": {"name": name}})
        cloud.wait_until_serving(lb)

    before = state(cloud, lb)
    service("stop", cloud.a.agent)
    cloud.wait_until_serving(lb)
    cloud.a.start()
    cloud.rename(lb, "after a restart")
    assert state(cloud, lb) == before

    with frozen("rabbitmq"):
        # Longer than the silence that would have a lone host declared dead.
        end = time.monotonic() + 7
        change_while_hosts_are_out_of_contact("during an outage")
        wait_for("the outage to last", lambda: time.monotonic() > end)
    cloud.settle(lb)
    assert state(cloud, lb) == before

    kill("driver-agent")
    change_while_hosts_are_out_of_contact("without a controller")
    service("start", "driver-agent")
    cloud.settle(lb)
    assert state(cloud, lb) == before


def check_that_a_frozen_leader_is_succeeded_and_does_nothing_more(cloud, lb):
    cloud.rename(lb, "with one controller")
    earlier = log_of("standby")
    service("start", "standby")
    wait_for("the standby to hear the hosts", lambda: log_of("standby").removeprefix(earlier).count("is alive") >= 2)
    cloud.rename(lb, "with two controllers")
    assert " leads" not in log_of("standby").removeprefix(earlier)

    new = cloud.create(listeners=[cloud.http_listener()])
    wait_for("the leader to begin", lambda: cloud.base_ports(new), 0.05)
    with frozen("driver-agent"):
        cloud.settle(new)
        cloud.wait_until_serving(lb, new)
        cloud.delete(new)
        log = log_of("driver-agent")
    wait_for("the old leader to notice", lambda: "no longer leads" in log_of("driver-agent").removeprefix(log))
    cloud.rename(lb, "under the second")
    assert cloud.ports(new) == [] and new["id"] not in cloud.a.balancers() | cloud.b.balancers()
    assert " leads" not in log_of("driver-agent").removeprefix(log).replace("no longer leads", "")
    service("stop", "standby")
    cloud.rename(lb, "under the first again")


def test_a_lock_on_the_database_chooses_the_leader(cloud, lb):
    check_that_a_frozen_leader_is_succeeded_and_does_nothing_more(cloud, lb)


def test_a_lock_in_etcd_chooses_the_leader_and_octavias_own_settings_take_effect(cloud, lb):
    settings = """[haproxy_ns]\ncoordination_url = etcd3+http://127.0.0.1:2379
[haproxy_amphora]\ndefault_connection_limit = 77
[controller_worker]\nloadbalancer_topology = ACTIVE_STANDBY\nstatistics_drivers = stats_db,stats_logger"""
    service("start", "etcd")
    with configured(settings, "driver-agent", "octavia-api"):
        check_that_a_frozen_leader_is_succeeded_and_does_nothing_more(cloud, lb)
        assert "maxconn 77\n" in cloud.a.run("cat", f"{cloud.a.records}/{lb['id']}/haproxy.conf")
        cloud.wait_until_serving(lb)
        wait_for("the other statistics driver", lambda: "Logging listener stats" in log_of("driver-agent"))
        pair = cloud.create()
        cloud.settle(pair)
        assert cloud.hosts_of(pair) == "ab"
        cloud.delete(pair)
        log = log_of("driver-agent")
        service("stop", "etcd")
        wait_for("the leader to step down", lambda: "no longer leads" in log_of("driver-agent").removeprefix(log))


def test_what_a_dead_api_or_controller_left_in_neutron_is_swept_and_nothing_else(cloud, lb, monkeypatch):
    def leave(id, note):
        """What a load balancer has in Neutron."""
        marks = {"device_id": f"lb-{id}", "binding:profile": {"haproxy_ns": note} if note else {}}
        vip = marks | {"device_owner": "compute:haproxy_ns", "project_id": cloud.demo.project_id}
        provider.create("ports", "port", network_id=cloud.inner["network_id"], **vip)
        member = marks | {"device_owner": "compute:haproxy_ns_member"}
        provider.create("ports", "port", network_id=cloud.back["network_id"], **member)

    def everything():
        objects = cloud.admin.get("ports") + cloud.admin.get("security-groups")
        return {each["id"] for each in objects if each["name"] != "default"}

    provider, deleted = User("service"), cloud.create()
    cloud.settle(deleted)
    cloud.delete(deleted)
    service("stop", "driver-agent")
    note = cloud.base_ports(lb)[0]["binding:profile"]["haproxy_ns"]
    foreign, unmarked, purged = (str(uuid.uuid4()) for _ in range(3))
    leave(foreign, note | {"load_balancer": foreign, "deployment": "another"})
    leave(unmarked, None)
    provider.create("security-groups", "security_group", name="haproxy_ns open another")
    # Our mark on a port says nothing about another load balancer that its tenant names.
    renamed = {"device_id": f"lb-{foreign}", "device_owner": "compute:haproxy_ns"}
    provider.create(
        "ports", "port", network_id=lb["vip_network_id"], **renamed, **{"binding:profile": {"haproxy_ns": note}}
    )
    staying = everything()

    # Octavia finds this fault only after the VIP port is made, and rolls back without telling the driver.
    with pytest.raises(Refused, match="409"):
        cloud.create(listeners=[{"protocol": "TCP", "protocol_port": 80}] * 2)
    assert len(everything() - staying) == 1
    leave(deleted["id"], None)
    leave(purged, note | {"load_balancer": purged})

    with monkeypatch.context() as patch:
        patch.setenv("LAB_LEAK_AGE", "9")
        service("start", "driver-agent")
    wait_for("the leaks to go", lambda: everything() <= staying)
    cloud.wait_until_serving(lb)
    assert everything() == staying
    assert not any(id in log_of("driver-agent") for id in (foreign, unmarked))
