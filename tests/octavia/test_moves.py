"""Planned moves, which make before they break."""

import pytest
from cloud import PATIENCE, kill, log_of, service, wait_for
from command import fleet


def provisioning(cloud, path):
    return cloud.demo.get(f"lbaas/{path}")["provisioning_status"]


@pytest.mark.once("openvswitch")
def test_a_drained_host_is_emptied_and_given_nothing_until_it_is_put_back(cloud, lb):
    assert "ACTIVE" in cloud.a.command("resync", lb["id"])
    assert "This host is empty" in cloud.a.command("drain", "--timeout", str(PATIENCE))
    assert cloud.a.balancers() == set() and cloud.b.is_active(lb)
    cloud.wait_until_serving(lb)
    new = cloud.create()
    cloud.settle(new)
    assert cloud.hosts_of(new) == "b"
    cloud.a.command("drain", "--cancel")
    cloud.move_to(cloud.a, new)
    cloud.delete(new)


@pytest.mark.backend("ovn")
def test_the_last_good_version_of_a_refused_object_moves_along(cloud):
    rule = {"type": "PATH", "compare_type": "REGEX", "value": "^/private"}
    lb = cloud.serving(listeners=[cloud.http_listener() | {"l7policies": [{"action": "REJECT", "rules": [rule]}]}])
    (policy,) = cloud.demo.get(f"lbaas/l7policies?listener_id={lb['listeners'][0]['id']}")
    path = f"l7policies/{policy['id']}/rules/{policy['rules'][0]['id']}"
    # Python, which the API asks, takes this. haproxy's PCRE2 does not.
    vip_port = f"ports/{lb['vip_port_id']}"
    cloud.demo.call("PUT", vip_port, {"port": {"description": "mine"}})
    with cloud.gaps(lb) as gaps:
        cloud.change(lb, "PUT", path, {"rule": {"value": "(?u)x"}})
        assert provisioning(cloud, path) == "ERROR"
        told = cloud.demo.get(vip_port)["description"]
        (error,) = fleet("show", lb["id"])["errors"]
    print(f"gaps while the VIP port was updated: {gaps}")
    assert told == f"mine [haproxy_ns: l7rule {error['id']}: {error['reason']}]" and error["id"] in path
    cloud.move_to(cloud.b if cloud.a.is_active(lb) else cloud.a, lb)
    cloud.wait_until_serving(lb)
    assert "403" in cloud.guest.curl(f"http://{lb['vip_address']}/private", timeout=30)
    assert provisioning(cloud, path) == "ERROR"
    cloud.change(lb, "PUT", path, {"rule": {"value": "^/secret"}})
    assert cloud.demo.get(vip_port)["description"] == "mine"
    cloud.delete(lb)


@pytest.mark.once("openvswitch")
def test_a_host_that_does_not_reach_a_network_is_passed_over_or_left(cloud, lb):
    island = cloud.subnet("10.4.0.0/24", {"provider:network_type": "flat", "provider:physical_network": "island"})
    member = {"address": "10.4.0.9", "protocol_port": 80, "weight": 0, "subnet_id": island["id"]}
    members = f"pools/{lb['pools'][0]['id']}/members"
    path = f"{members}/{cloud.change(lb, 'POST', members, {'member': member})['id']}"
    assert cloud.b.is_active(lb) and provisioning(cloud, path) == "ACTIVE"
    cloud.wait_for_hosts(lb, "b")
    cloud.fail_over(lb)
    assert cloud.hosts_of(lb) == "b" and "stays on b, although a failover was asked for" in log_of("driver-agent")

    # Host a has fewer, so it is tried first.
    new = cloud.create(vip_subnet_id=island["id"])
    cloud.settle(new)
    assert cloud.hosts_of(new) == "b" and f"{new['id']} passes a over: Neutron cannot bind" in log_of("driver-agent")
    cloud.delete(new)
    cloud.change(lb, "DELETE", path)


@pytest.mark.backend("ovn")
def test_https_outlasts_barbican_and_a_deleted_secret_and_stays_where_it_could_not_move(cloud):
    reference = cloud.store_certificate("kept.example")
    secure = {"protocol": "TERMINATED_HTTPS", "protocol_port": 443, "default_tls_container_ref": reference}
    lb = cloud.create(listeners=[cloud.http_listener() | secure])
    cloud.settle(lb)
    listener, (here, there) = f"listeners/{lb['listeners'][0]['id']}", (cloud.a, cloud.b)
    cloud.move_to(here, lb)

    service("stop", "barbican")
    kill("driver-agent")
    service("start", "driver-agent")
    cloud.rename(lb, "without Barbican")
    assert provisioning(cloud, listener) == "ACTIVE"
    there.wait_for_contact()
    cloud.fail_over(lb)
    assert f"stays on a, although a failover was asked for: b cannot serve {listener[10:]}" in log_of("driver-agent")
    wait_for("the trial to be cleared away", lambda: cloud.hosts_of(lb) == "a")
    cloud.wait_for_https(lb, "kept.example")
    assert (provisioning(cloud, listener), cloud.show(lb)["operating_status"]) == ("ACTIVE", "ONLINE")

    service("start", "barbican")
    cloud.move_to(there, lb)
    cloud.demo.call("DELETE", f"secrets/{reference.rpartition('/')[2]}")
    cloud.move_to(here, lb)
    cloud.wait_for_https(lb, "kept.example")
    assert provisioning(cloud, listener) == "ACTIVE"
    cloud.delete(lb)
