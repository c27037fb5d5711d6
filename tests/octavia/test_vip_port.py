"""What a tenant can do to the VIP port, which is the tenant's own."""

import pytest
from cloud import CLIENT_ADDRESS, Refused, wait_for


def edit(cloud, lb, **fields):
    cloud.demo.call("PUT", f"ports/{lb['vip_port_id']}", {"port": fields})


@pytest.mark.once("ovn")
def test_edits_stop_neither_traffic_nor_a_move_and_deleted_ports_are_made_again(cloud):
    lb = cloud.serving()
    pair = {"allowed_address_pairs": [{"ip_address": lb["vip_address"]}]}
    other = cloud.demo.create("ports", "port", network_id=lb["vip_network_id"], **pair)
    edit(cloud, lb, admin_state_up=True, device_id="mine", device_owner="mine")
    cloud.wait_until_serving(lb)
    cloud.move_to(cloud.b if cloud.a.is_active(lb) else cloud.a, lb)
    cloud.wait_until_serving(lb)
    port = cloud.demo.get(f"ports/{lb['vip_port_id']}")
    assert (port["admin_state_up"], port["device_id"]) == (False, f"lb-{lb['id']}")

    # Nothing tells the provider of these.
    for id in (cloud.base_ports(lb)[0]["id"], other["id"], lb["vip_port_id"]):
        cloud.admin.call("DELETE", f"ports/{id}")
    wait_for("a new VIP port", lambda: cloud.show(lb)["vip_port_id"] != lb["vip_port_id"])
    again = cloud.show(lb)
    assert cloud.demo.get(f"ports/{again['vip_port_id']}")["fixed_ips"] == port["fixed_ips"]
    cloud.add_floating_ip(again)
    cloud.wait_until_serving(again)
    cloud.delete(lb)
    assert cloud.ports(lb) == []


@pytest.mark.once("openvswitch")
def test_an_address_that_another_port_has_taken_is_given_up_with_an_error_until_it_is_free(cloud):
    lb = cloud.create(listeners=[cloud.http_listener()])
    cloud.settle(lb)

    def take():
        edit(cloud, lb, fixed_ips=[])
        try:
            fixed_ips = [{"ip_address": lb["vip_address"]}]
            return cloud.demo.create("ports", "port", network_id=lb["vip_network_id"], fixed_ips=fixed_ips)
        except Refused:
            return None

    thief = wait_for("the address to be taken before it is put back", take)
    cloud.wait_for_status(lb, "ERROR")
    cloud.wait_for_hosts(lb, "")
    cloud.demo.call("DELETE", f"ports/{thief['id']}")
    cloud.fail_over(lb)
    cloud.wait_until_serving(lb)
    cloud.wait_for_status(lb, "ONLINE")
    cloud.delete(lb)


@pytest.mark.once("openvswitch")
def test_groups_on_it_restrict_traffic_across_a_move_but_the_default_group_alone_does_not(cloud):
    (default,) = cloud.demo.get("security-groups?name=default")
    group = cloud.demo.create("security-groups", "security_group", name="outsiders")
    rule = {"direction": "ingress", "protocol": "tcp", "remote_ip_prefix": f"{CLIENT_ADDRESS}/32"}
    cloud.demo.create("security-group-rules", "security_group_rule", security_group_id=group["id"], **rule)
    lb = cloud.serving()

    def answers():
        return [machine.curl(f"http://{address}/") for machine, address in cloud.ways_to(lb)]

    edit(cloud, lb, security_groups=[group["id"]])
    wait_for("the guest to be shut out", lambda: answers() == [None, "8001"])
    cloud.move_to(cloud.b if cloud.a.is_active(lb) else cloud.a, lb)
    wait_for("the same after a move", lambda: answers() == [None, "8001"])
    assert cloud.demo.get(f"ports/{lb['vip_port_id']}")["security_groups"] == [group["id"]]

    stateless = cloud.demo.create("security-groups", "security_group", name="stateless", stateful=False)
    with pytest.raises(Refused, match="501.*is stateless"):
        cloud.create(vip_sg_ids=[stateless["id"]])
    edit(cloud, lb, security_groups=[stateless["id"]])
    cloud.wait_for_status(lb, "ERROR")
    assert answers() == [None, None]

    edit(cloud, lb, security_groups=[default["id"]])
    cloud.wait_until_serving(lb)
    cloud.wait_for_status(lb, "ONLINE")
    cloud.delete(lb)
    for each in (group, stateless):
        cloud.demo.call("DELETE", f"security-groups/{each['id']}")
