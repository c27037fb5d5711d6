"""The host's tests run the same cases."""

import pytest
import trees
from octavia_haproxy_ns import database, driver, limits, release, sizes
from octavia_haproxy_ns.circles import Paths
from octavia_lib.api.drivers import data_models, exceptions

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


def sized(size):
    def many(name, usual, make):
        return [make(n) for n in range(size.get(name, usual))]

    def member(n):
        return {"id": f"m{n}", "subnet_id": f"s{n}" if n < size.get("networks", 0) else None}

    def pool(n):
        has_certificate = n + 1 < size.get("certificates", 0)
        return {"id": f"p{n}", "protocol": protocol, "tls_enabled": has_certificate, "tls_container_ref": "site"}

    def listener(n):
        timeouts = dict.fromkeys(("timeout_member_connect", "timeout_member_data"), n + 1 if "apart" in size else 0)
        return {"id": f"l{n}", "protocol": protocol, "default_pool_id": "p0", **timeouts}

    def policy(n):
        rules = [{"id": f"r{each}"} for each in range(n * 50, min(n * 50 + 50, size.get("rules", 0)))]
        return {"id": f"policy{n}", "action": "REJECT", "rules": rules}

    protocol = size.get("protocol", "HTTP")
    listeners, pools = many("listeners", 1, listener), many("pools", 1, pool)
    pools[0]["members"] = many("members", 1, member)
    listeners[0] |= {"allowed_cidrs": many("cidrs", 0, str), "l7policies": many("policies", 0, policy)}
    if "certificates" in size:
        listeners[0] |= {"protocol": "TERMINATED_HTTPS", "default_tls_container_ref": "site"}
    return {"id": "lb", "additional_vips": many("vips", 1, lambda _: {})[1:], "listeners": listeners, "pools": pools}


@pytest.mark.parametrize("size", TABLE["sizes"], ids=str)
def test_the_api_takes_as_much_as_hosts_and_refuses_one_more(size):
    sizes.check_new(sized(size))
    with pytest.raises(limits.Unsupported, match=size["refused"]):
        sizes.check_new(sized(size | {size["grow"]: size[size["grow"]] + 1}))


def test_each_call_is_counted_with_what_exists_and_only_growth_is_refused(monkeypatch):
    past = {"listeners": 2001, "pools": 5001, "members": 10001, "policies": 5001, "rules": 10001, "cidrs": 50001}
    tree = sizes.node("loadbalancers", sized(past) | {"vips": [{}]})
    monkeypatch.setattr(database, "read_around", lambda _: tree)
    monkeypatch.setattr(database, "pool_protocol_and_vips", lambda _: ("HTTP", ["192.0.2.10"]))
    monkeypatch.setattr(release, "check", lambda: "")
    api, models = driver.Driver(), data_models

    def member(id):
        return models.Member(member_id=id, pool_id="p0", address="192.0.2.21")

    def listener(id, **fields):
        return models.Listener(listener_id=id, loadbalancer_id="lb", protocol="HTTP", **fields)

    for words, call in {
        "2000 listeners": lambda: api.listener_create(listener("new")),
        "allowed_cidrs": lambda: api.listener_update(listener("l1"), listener("l1", allowed_cidrs=["10.0.0.0/8"])),
        "pools": lambda: api.pool_create(models.Pool(pool_id="new", loadbalancer_id="lb", protocol="HTTP")),
        "members": lambda: api.member_create(member("new")),
        "policies": lambda: api.l7policy_create(models.L7Policy(l7policy_id="new", listener_id="l1", action="REJECT")),
        "rules": lambda: api.l7rule_create(models.L7Rule(l7rule_id="new", l7policy_id="policy0")),
    }.items():
        with pytest.raises(exceptions.UnsupportedOptionError) as refusal:
            call()
        assert words in refusal.value.user_fault_string
    api.member_update(member("m1"), member("m1"))
    api.listener_update(listener("l1"), listener("l1", name="renamed"))
    api.member_batch_update("p0", [member("new")])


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
