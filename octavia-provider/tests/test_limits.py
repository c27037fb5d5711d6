"""The host's tests run the same cases."""

import pytest
import trees
from octavia_haproxy_ns import limits
from octavia_haproxy_ns.circles import Paths

TABLE = trees.fixture("limits.json")


def check(case):
    own = {kind: usual | case.get(kind, {}) for kind, usual in TABLE["usual"].items()}
    listener = own["listener"] | {"l7policies": [own["l7policy"] | {"rules": [own["l7rule"]]}]}
    pool = own["pool"] | {"members": [own["member"]], "healthmonitor": own["healthmonitor"]}
    limits.flavor(own["flavor"])
    limits.protections(listener)
    limits.load_balancer({"vip_address": "192.0.2.10", "listeners": [listener], "pools": [pool]})


@pytest.mark.parametrize("case", TABLE["cases"], ids=str)
def test_the_api_refuses_what_hosts_refuse_and_no_more(case):
    try:
        check(case)
    except limits.Unsupported as error:
        assert case["refused"] and case["refused"] in str(error)
    else:
        assert case["refused"] is None


def test_a_chain_of_listeners_is_a_circle_only_once_it_closes():
    paths = Paths(["192.0.2.10", "2001:db8::10"])
    paths.set_listener("outer", {"protocol": "TCP", "protocol_port": 80, "default_pool_id": "inward"})
    paths.set_listener("inner", {"protocol": "HTTP", "protocol_port": 81})
    paths.add_members("inward", [{"address": "2001:db8:0::10", "protocol_port": 81}])
    paths.add_members("outward", [{"address": "192.0.2.10", "protocol_port": 80}])
    assert paths.circles() == set()
    paths.set_policy("policy", "inner", {"action": "REDIRECT_TO_POOL", "redirect_pool_id": "outward"})
    assert paths.circles() == {("inward", 81), ("outward", 80)}
    paths.set_policy("policy", "inner", {"action": "REJECT", "redirect_pool_id": "outward"})
    assert paths.circles() == set()
