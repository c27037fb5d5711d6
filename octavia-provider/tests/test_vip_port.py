"""A lent port, when the controller dies at any request and when its user interferes. The lab shows the rest."""

import contextlib
import copy
import itertools

import pytest
from fake_neutron import LENT, Crash, Neutron
from octavia_haproxy_ns import conversion
from octavia_haproxy_ns.marks import HOST, LENT_OWNER, PROFILE, VIP_OWNER
from octavia_haproxy_ns.needs import Needs
from octavia_haproxy_ns.vip_port import Taken, VipPorts

NEEDS = Needs("one", "shop", "front", "vip-port", (("front", "192.0.2.10"),), "gold", frozenset(), frozenset())


def borrow(neutron):
    held = VipPorts(neutron, lambda: "here").hold(NEEDS)
    # As OVN does, once an instance has announced the address.
    neutron.vip_port[PROFILE] = {}
    if held.old_groups:
        conversion.finish(neutron, held.port, held.old_groups, NEEDS)


def give_back(neutron, id="one"):
    VipPorts(neutron, lambda: "here").release(id, "vip-port")


def of_format_1(writes=-1, owner=LENT_OWNER, **note):
    fields = {"device_id": "lb-one", "device_owner": owner, "qos_policy_id": "gold", HOST: "a"}
    fields[PROFILE] = LENT[PROFILE] | ({"haproxy_ns": {"load_balancer": "one"} | note} if note else {})
    neutron = Neutron(writes, security_groups=["old"], **fields, **{"binding:vif_type": "ovs"})
    for id, name in [("old", "haproxy-ns-one"), ("web", "web")]:
        neutron.objects["security_group"][id] = {"id": id, "name": name, "project_id": "service"}
    return neutron


BEFORE = {key: LENT[key] for key in ("admin_state_up", "device_owner", "qos_policy_id", HOST)}


@pytest.mark.parametrize("is_retried", [True, False])
@pytest.mark.parametrize("is_old", [True, False])
def test_it_comes_back_as_it_was_after_a_crash_at_any_write(is_retried, is_old):
    for writes in itertools.count(1):
        neutron = of_format_1(writes, before=BEFORE | {"security_groups": ["web"]}) if is_old else Neutron(writes)
        for step in [borrow] * (1 + is_retried) + [give_back] * 2:
            with contextlib.suppress(Crash):
                step(neutron)
        assert neutron.vip_port == LENT | {"security_groups": ["web"] if is_old else []}
        assert "old" not in neutron.objects["security_group"] and len(neutron.objects["port"]) == 1
        if neutron.writes > 0:
            break
    assert writes == (6 if is_old else 5)


@pytest.mark.parametrize("edit", [{"device_id": ""}, {"device_id": "x", "device_owner": VIP_OWNER}, {"fixed_ips": []}])
def test_taking_it_again_keeps_what_it_was_at_first(edit):
    neutron = Neutron()
    borrow(neutron)
    neutron.vip_port.update(edit)
    borrow(neutron)
    give_back(neutron)
    assert neutron.vip_port == LENT


def test_what_it_can_no_longer_have_is_left_out():
    neutron = of_format_1(before=BEFORE | {"security_groups": ["deleted"]})
    neutron.policies = []
    borrow(neutron)
    give_back(neutron)
    assert neutron.vip_port == LENT | {"qos_policy_id": None}


def test_it_is_not_taken_from_a_server_that_its_user_has_given_it_to():
    neutron = Neutron()
    borrow(neutron)
    neutron.vip_port.update({"device_id": "vm", "device_owner": "compute:nova", HOST: "x", "binding:vif_type": "ovs"})
    before = copy.deepcopy(neutron.vip_port)
    with pytest.raises(Taken, match="in use by device vm"):
        borrow(neutron)
    give_back(neutron)
    assert neutron.vip_port == before


@pytest.mark.parametrize("owner", [VIP_OWNER, LENT_OWNER])
@pytest.mark.parametrize("note", [{}, {"deployment": "here"}])
def test_deleting_a_load_balancer_that_never_got_it_leaves_it_to_the_one_that_did(owner, note):
    neutron = of_format_1(owner=owner, **note)
    before = copy.deepcopy(neutron.objects)
    give_back(neutron, "two")
    assert neutron.objects == before


@pytest.mark.parametrize("owner", [VIP_OWNER, LENT_OWNER])
def test_a_port_of_format_1_with_no_note_is_converted_and_released(owner):
    neutron = of_format_1(owner=owner)
    borrow(neutron)
    assert (neutron.vip_port[HOST], neutron.vip_port["admin_state_up"]) == ("", False)
    give_back(neutron)
    assert neutron.vip_port == (LENT | {"device_owner": "", "qos_policy_id": None} if owner == LENT_OWNER else None)
