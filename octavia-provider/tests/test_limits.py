"""The host's tests run the same cases."""

import pytest
import trees
from octavia_haproxy_ns import limits

TABLE = trees.fixture("limits.json")


def check(case):
    own = {kind: usual | case.get(kind, {}) for kind, usual in TABLE["usual"].items()}
    listener = own["listener"] | {"l7policies": [own["l7policy"] | {"rules": [own["l7rule"]]}]}
    pool = own["pool"] | {"members": [own["member"]], "healthmonitor": own["healthmonitor"]}
    limits.flavor(own["flavor"])
    limits.load_balancer({"vip_address": "192.0.2.10", "listeners": [listener], "pools": [pool]})


@pytest.mark.parametrize("case", TABLE["cases"], ids=str)
def test_the_api_refuses_what_hosts_refuse_and_no_more(case):
    try:
        check(case)
    except limits.Unsupported as error:
        assert case["refused"] and case["refused"] in str(error)
    else:
        assert case["refused"] is None
