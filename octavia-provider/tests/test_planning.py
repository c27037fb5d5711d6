import pytest
from octavia_haproxy_ns import limits, statuses
from octavia_haproxy_ns.needs import needs_of
from trees import balancer, listener, member, node, pool

UPDATE, DELETE = "PENDING_UPDATE", "PENDING_DELETE"


def provisioning(update):
    return {row["id"]: row.get("provisioning_status") for rows in update.values() for row in rows}


def report(operating=None, refusals=None):
    return statuses.Verdict(operating or {}, refusals or {})


def test_only_what_differs_is_written():
    tree = balancer(listener("http"), pool("web", member("one")))
    assert statuses.served(tree, report()) == {}
    update = statuses.served(tree, report(operating={"one": "ONLINE", "web": "OFFLINE"}))
    assert update == {"members": [{"id": "one", "operating_status": "ONLINE"}]}


def test_a_large_update_is_written_in_short_batches_with_the_load_balancer_last():
    policy = node("l7policies", "policy", node("l7rules", "rule"))
    web = pool("web", node("healthmonitors", "check"), *(member(f"m{n}") for n in range(20)))
    update = statuses.deleted(balancer(listener("http", policy), web, status=DELETE))
    batches = [list(provisioning(batch)) for batch in statuses.in_batches(update)]
    assert [len(batch) for batch in batches] == [10, 10, 6]
    assert batches[-1] == ["check", "web", "rule", "policy", "http", "lb"]
    assert list(statuses.in_batches({})) == []


def test_a_deletion_takes_the_children_and_a_refusal_spares_the_parents():
    doomed = pool("old", member("one"), node("healthmonitors", "check"), status=DELETE)
    tree = balancer(doomed, pool("web", member("bad", status="PENDING_CREATE"), status=UPDATE), status=UPDATE)
    assert provisioning(statuses.served(tree, report(refusals={"bad": "no"}))) == {
        **dict.fromkeys(["old", "one", "check"], "DELETED"),
        **{"bad": "ERROR", "web": "ACTIVE", "lb": "ACTIVE"},
    }


def test_a_failure_marks_what_the_user_changed_and_unlocks_the_rest():
    tree = balancer(listener("http", status=UPDATE), pool("web", member("one", status=DELETE), status=UPDATE))
    tree.provisioning = UPDATE
    assert provisioning(statuses.failed(tree)) == {"one": "ERROR", "web": "ACTIVE", "http": "ACTIVE", "lb": "ACTIVE"}
    new = balancer(listener("http", status="PENDING_CREATE"), status="PENDING_CREATE")
    assert provisioning(statuses.failed(new)) == {"http": "ERROR", "lb": "ERROR"}


def test_ports_are_needed_only_on_other_subnets_of_members_that_stay():
    members = [member(name, subnet_id=name) for name in ("front", "back")]
    tree = balancer(pool("web", *members, member("none"), member("old", subnet_id="old", status=DELETE)))
    assert needs_of(tree).member_subnets == {"back"}


UDP = {"protocol": "UDP", "lb_algorithm": "ROUND_ROBIN"}


@pytest.mark.parametrize(
    ("check", "arguments", "reason"),
    [
        (limits.flavor, [{"compute_flavor": "x"}], "not a flavor setting"),
        (limits.flavor, [{"threads": True}], "from 1 to 64"),
        (limits.flavor, [{"loadbalancer_topology": "ACTIVE_ACTIVE"}], "must be SINGLE or ACTIVE_STANDBY"),
        (limits.zone, [{"valid_vip_networks": "one"}], "must be a list"),
        (limits.listener, [{"protocol": "HTTP", "tls_versions": ["TLSv1.3", "TLSv1.1"]}], "may not skip"),
        (limits.listener, [{"protocol": "HTTP", "tls_ciphers": "A\nB"}], "OpenSSL's names"),
        (limits.listener, [{"protocol": "TCP", "l7policies": [{}]}], "cannot have L7 policies"),
        (limits.rule, [{"type": "COOKIE", "key": "a b", "value": "c"}], "HTTP token"),
        (limits.rule, [{"type": "PATH", "value": "/\r"}], "control character"),
        (limits.pool, [{"protocol": "HTTP", "session_persistence": {"cookie_name": "a;b"}}], "HTTP token"),
        (limits.pool, [UDP | {"session_persistence": {"persistence_granularity": "255.0.255.0"}}], "netmask"),
        (limits.member, [{"address": "::1"}, "UDP", ["192.0.2.1"]], "between IPv4 and IPv6"),
        (limits.member, [{"address": "0.0.0.0"}, "TCP", []], "one host"),
        (limits.monitor, [{"type": "TCP", "delay": 0, "timeout": 1}], "delay must be"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason(check, arguments, reason):
    with pytest.raises(limits.Unsupported, match=reason):
        check(*arguments)
