"""What the provider made in Neutron in format 1: the VIP port is bound, and has a security group of its own."""

import json
import sys

import pytest
from cloud import HERE, User, backend, kill, run, service, wait_for


def take_back_to_format_1(cloud, lb, before):
    provider, path = User("service"), f"ports/{lb['vip_port_id']}"
    group = provider.create("security-groups", "security_group", name=f"haproxy-ns-{lb['id']}")
    rule = {"direction": "ingress", "protocol": "tcp", "port_range_min": 80, "port_range_max": 80}
    provider.create("security-group-rules", "security_group_rule", security_group_id=group["id"], **rule)
    (base,), (loan,) = cloud.base_ports(lb), [it for it in cloud.ports(lb) if not it["fixed_ips"]]
    for port in (base, loan):
        provider.call("DELETE", f"ports/{port['id']}")
    if backend() == "ovn":
        # Neutron empties the binding of a port that ceases to be virtual, a moment later.
        wait_for("Neutron to notice", lambda: not provider.get(path)["binding:vif_details"].get("parent_hostname"))
    (member,) = provider.get(f"ports?device_id=lb-{lb['id']}&device_owner=compute:haproxy_ns_member")
    provider.call("PUT", f"ports/{member['id']}", {"port": {"security_groups": [group["id"]]}})
    note = {
        "load_balancer": lb["id"],
        "deployment": loan["binding:profile"]["haproxy_ns"]["deployment"],
        "before": before,
    }
    bound = {
        "binding:host_id": base["binding:host_id"],
        "binding:profile": {"haproxy_ns": note},
        "admin_state_up": True,
    }
    vip = provider.call("PUT", path, {"port": bound | {"security_groups": [group["id"]]}})

    def plugged(port, subnet):
        address = {
            "cidr": f"{port['fixed_ips'][0]['ip_address']}/24",
            "gateway": subnet["gateway_ip"],
            "host_routes": [],
        }
        mtu = provider.get(f"networks/{subnet['network_id']}")["mtu"]
        return {"id": port["id"], "mac": port["mac_address"], "mtu": mtu, "addresses": [address]}

    instance = {"vip_port": plugged(vip, cloud.inner), "member_ports": [plugged(member, cloud.back)]}
    instance |= {"peers": [], "standing": "willing"}
    run(sys.executable, str(HERE / "format_1.py"), lb["id"], base["binding:host_id"], json.dumps(instance))


@pytest.mark.once("openvswitch")
def test_a_load_balancer_of_format_1_keeps_its_addresses_floating_ip_and_totals_and_gives_its_port_back(cloud):
    group = cloud.demo.create("security-groups", "security_group", name="earlier")
    port = cloud.demo.create("ports", "port", network_id=cloud.inner["network_id"], security_groups=[group["id"]])
    as_it_was = cloud.lasting_fields(port["id"])
    cloud.demo.call("PUT", f"ports/{port['id']}", {"port": {"security_groups": []}})
    lb = cloud.serving(vip_port_id=port["id"])
    host, counted = cloud.hosts_of(lb), wait_for("statistics", lambda: cloud.connections(lb))

    kill("driver-agent")
    before = ("admin_state_up", "device_owner", "qos_policy_id", "security_groups", "binding:host_id")
    take_back_to_format_1(cloud, lb, {key: as_it_was[key] for key in before})
    cloud.wait_until_serving(lb)
    service("start", "driver-agent")

    wait_for("the old group to go", lambda: not cloud.admin.get(f"security-groups?name=haproxy-ns-{lb['id']}"))
    cloud.wait_until_serving(lb)
    parked = cloud.admin.get(f"ports/{port['id']}")
    assert (parked["binding:vif_type"], parked["admin_state_up"], parked["security_groups"]) == ("unbound", False, [])
    assert cloud.hosts_of(lb) == host
    wait_for("the totals to go on", lambda: cloud.connections(lb) >= counted + 4)
    cloud.move_to(cloud.b if host == "a" else cloud.a, lb)
    cloud.wait_until_serving(lb)
    cloud.delete(lb)
    assert cloud.lasting_fields(port["id"]) == as_it_was
