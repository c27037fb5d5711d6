"""A lent port, when the controller dies at any request and when its user interferes. The lab shows the rest."""

import contextlib
import copy
import itertools

import pytest
from octavia_haproxy_ns.needs import Needs
from octavia_haproxy_ns.network import HOST, LENT_OWNER, PROFILE, VIP_OWNER, Network

PORT = {
    "id": "port",
    "network_id": "net",
    "mac_address": "fa:16:3e:00:00:01",
    "fixed_ips": [],
    "status": "DOWN",
    "device_id": "",
    "device_owner": "mine",
    "admin_state_up": False,
    "qos_policy_id": "silver",
    "security_groups": ["web"],
    HOST: "",
    PROFILE: {"rack": "7"},
}


class Crash(Exception):
    pass


class Neutron:
    """Has one port. A write takes effect, and then the caller dies if its time has come."""

    project_id = "service"

    def __init__(self, writes=-1, **port):
        self.port, self.groups, self.policies = copy.deepcopy(PORT) | port, ["web"], ["silver"]
        self.writes = writes

    def _wrote(self):
        self.writes -= 1
        if self.writes == 0:
            raise Crash

    def show(self, kind, id):
        return copy.deepcopy(self.port) if kind == "port" else {}

    def find(self, kind, fields=None, **filters):
        if kind == "port":
            return [self.show(kind, "port")] if self.port and filters.items() <= self.port.items() else []
        wanted = filters.get("id") or [filters["name"]]
        return [{"id": id, "description": "", "created_at": ""} for id in self.groups if id in wanted]

    def request(self, method, path, **query):
        return {"bindings": [], "policies": self.policies}

    def create(self, kind, fields):
        self.groups.append(fields["name"])
        self._wrote()
        return self.find(kind, name=fields["name"])[0]

    def update(self, kind, id, fields):
        self.port |= copy.deepcopy(fields)
        self._wrote()
        return self.show(kind, id)

    def delete(self, kind, id):
        if kind == "port":
            self.port = None
        else:
            self.groups.remove(id)
        self._wrote()


def borrow(neutron, id="one"):
    Network(neutron, lambda: "here").prepare(Needs(id, "port", (), "gold", frozenset(), frozenset()))


def give_back(neutron, id="one"):
    Network(neutron, lambda: "here").release(id, "port")


@pytest.mark.parametrize("is_retried", [True, False])
def test_it_comes_back_as_it_was_after_a_crash_at_any_write(is_retried):
    for writes in itertools.count(1):
        neutron = Neutron(writes)
        for step in [borrow] * (1 + is_retried) + [give_back] * 2:
            with contextlib.suppress(Crash):
                step(neutron)
        assert (neutron.port, neutron.groups) == (PORT, ["web"])
        if neutron.writes > 0:
            break
    assert writes == 5


@pytest.mark.parametrize("edit", [{"device_id": ""}, {"device_id": "", "device_owner": ""}])
def test_taking_it_again_keeps_what_it_was_at_first(edit):
    neutron = Neutron()
    borrow(neutron)
    neutron.port |= edit
    borrow(neutron)
    give_back(neutron)
    assert neutron.port == PORT


def test_what_it_can_no_longer_have_is_left_out():
    neutron = Neutron()
    borrow(neutron)
    neutron.policies, no_security = [], {"port_security_enabled": False, "security_groups": []}
    neutron.port |= no_security
    give_back(neutron)
    assert neutron.port == PORT | no_security | {"qos_policy_id": None}


def test_it_is_not_taken_from_a_server_that_its_user_has_given_it_to():
    neutron, server = Neutron(), {"device_id": "server", "device_owner": "compute:nova", HOST: "compute-1"}
    borrow(neutron)
    neutron.port |= server
    give_back(neutron)
    assert server.items() <= neutron.port.items() and neutron.port["admin_state_up"]


@pytest.mark.parametrize("owner", [VIP_OWNER, LENT_OWNER])
@pytest.mark.parametrize("profile", [{}, {"haproxy_ns": {"load_balancer": "one"}}])
def test_deleting_a_load_balancer_that_never_got_it_leaves_it_to_the_one_that_did(owner, profile):
    neutron = Neutron(device_id="lb-one", device_owner=owner, **{PROFILE: profile})
    before = copy.deepcopy(neutron.port)
    give_back(neutron, "two")
    assert neutron.port == before


@pytest.mark.parametrize("owner", [VIP_OWNER, LENT_OWNER])
def test_a_port_of_the_first_release_is_served_without_a_new_binding_and_released(owner):
    neutron = Neutron(device_id="lb-one", device_owner=owner)
    borrow(neutron)
    assert neutron.port[PROFILE] == PORT[PROFILE]
    give_back(neutron)
    free = {"device_owner": "", "admin_state_up": True, "qos_policy_id": "gold", "security_groups": []}
    assert neutron.port == (PORT | free if owner == LENT_OWNER else None)
