"""Distributed routers under ML2/Open vSwitch, and distributed floating IPs under OVN."""

import pytest
from cloud import RUN, backend, service


@pytest.fixture(scope="module")
def site(cloud):
    """A subnet for VIPs, and a guest on another subnet of the same router."""
    if backend() == "ovn":
        with (RUN / "neutron.conf").open("a") as settings:
            settings.write("enable_distributed_floating_ip = true\n")
        service("stop", "neutron-api")
        service("start", "neutron-api")
    else:
        for host in "ab":
            service("start", f"l3-agent-{host}")
    fields = {"project_id": cloud.demo.project_id, "external_gateway_info": {"network_id": cloud.front["network_id"]}}
    router = cloud.admin.create("routers", "router", **fields, **{} if backend() == "ovn" else {"distributed": True})
    near, far = cloud.subnet("10.5.0.0/24"), cloud.subnet("10.6.0.0/24")
    for subnet in (near, far):
        cloud.demo.call("PUT", f"routers/{router['id']}/add_router_interface", {"subnet_id": subnet["id"]})
    guest, _ = cloud.server("far", cloud.c, far)
    guest.run("ip", "route", "add", "default", "via", far["gateway_ip"])
    return near, guest


@pytest.mark.last(1)
@pytest.mark.once("ovn")
def test_routed_clients_follow_a_move_and_the_death_of_a_host(cloud, site, pair_flavor):
    def wait_until_serving(*lbs):
        for lb in lbs:
            guest.wait_for_answer("8001", f"http://{lb['vip_address']}/")
            cloud.client.wait_for_answer("8001", f"http://{lb['floating_ip']}/")

    subnet, guest = site
    fields = {"vip_subnet_id": subnet["id"], "listeners": [cloud.http_listener()]}
    pair, lone = cloud.create(**fields, flavor_id=pair_flavor), cloud.create(**fields)
    for lb in (pair, lone):
        cloud.add_floating_ip(lb)
        cloud.settle(lb)
    for host in (cloud.b, cloud.a):
        cloud.move_to(host, pair, lone)
        wait_until_serving(pair, lone)

    cloud.a.lose_power()
    wait_until_serving(pair, lone)
    for lb in (pair, lone):
        cloud.wait_for_hosts(lb, "b")
    wait_until_serving(pair, lone)
    cloud.a.boot()
    for lb in (pair, lone):
        cloud.delete(lb)
