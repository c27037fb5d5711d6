"""The command's plans, and its verdicts on what it is told."""

import random
from types import SimpleNamespace

import pytest
from octavia_haproxy_ns.catalogue import Entry
from octavia_haproxy_ns.command import doctor, eligibility, follow, moves, plan
from octavia_haproxy_ns.command.base import Failure
from octavia_haproxy_ns.desk import Desk
from octavia_haproxy_ns.errand import Wish
from octavia_haproxy_ns.work import Queue
from test_errands import serving
from trees import balancer, listener, member, pool, shop


def host(name, load=0, **fields):
    usual = {"zone": "east", "state": "up", "capacity": None, "draining": False, "reason": None, "instances": load}
    return usual | {"name": name, "load": load} | fields


def with_loads(hosts, roles, entries):
    return [each | {"load": sum(entries[id].size for id in roles if each["name"] in roles[id])} for each in hosts]


@pytest.mark.parametrize("seed", range(40))
def test_a_rebalance_breaks_no_rule_in_any_order_and_repeating_it_comes_to_an_end(seed):
    draw = random.Random(seed)
    hosts = {
        name: host(name, zone=draw.choice("xy"), capacity=draw.choice([None, 20, 60]), draining=draw.random() < 0.15)
        for name in "abcdef"
    }
    entries, roles = {}, {}
    for id in map(str, range(40)):
        homes = draw.sample("abc", draw.choice([1, 2]))
        entries[id] = Entry(id, "", size=draw.choice([1, 1, 4]), zone=draw.choice([None, hosts[homes[0]]["zone"]]))
        roles[id] = dict(zip(homes, ["active", "standby"], strict=False))
    for _ in range(8):
        steps = plan.rebalance(with_loads(hosts.values(), roles, entries), roles, entries)
        for entry, (source, target, _), obstacle in draw.sample(steps, len(steps)):
            assert not (obstacle or target in roles[entry.id] or hosts[target]["draining"])
            roles[entry.id][target] = roles[entry.id].pop(source)
            (now,) = with_loads([hosts[target]], roles, entries)
            assert entry.zone in (None, now["zone"]) and now["load"] <= (now["capacity"] or now["load"])
    assert steps == []


def test_a_rebalance_evens_out_with_the_fewest_moves_and_takes_standbys_first():
    roles = {str(n): {"a": "standby" if n in (2, 4) else "active"} for n in range(6)} | {"moving": {"a": "leaving"}}
    steps = plan.rebalance([host("a", 7), host("b", 2)], roles, {id: Entry(id, "") for id in roles})
    assert sorted((step.entry.id, step.wish.target) for step in steps) == [("2", "b"), ("4", "b")]


def test_a_drain_is_forecast_with_the_room_that_earlier_moves_take():
    entries = {id: Entry(id, "", size=size) for id, size in {"small": 1, "large": 3, "medium": 2}.items()}
    steps = plan.drain([host("a", 6), host("b", capacity=4)], {id: {"a": "active"} for id in entries}, entries, "a")
    assert [(step.entry.id, step.wish.target) for step in steps] == [("large", "b"), ("medium", None), ("small", "b")]


def test_doctor_finds_a_misnamed_host_a_dead_one_and_a_zone_without_spare_room():
    hosts = [host("a", 5, capacity=6), host("b", 4, capacity=6), host("typo", zone="west")]
    hosts += [host("dead", 1, state="down", reason="silent"), host("retired", state="down", draining=True)]
    findings = list(doctor.of_hosts({"hosts": hosts, "is_capped": False}, {"a", "b", "dead", "retired"}))
    assert [result for result, _ in findings] == ["ok", "failed", "failed", "warning"]
    assert all(word in detail for word, (_, detail) in zip(["3 of 5", "typo", "dead", "east"], findings, strict=True))


def test_everything_that_a_migration_would_lose_is_named_in_one_run():
    assert list(eligibility.unsupported(shop())) == []
    udp = pool("dns", member("far", address="2001:db8::1"), protocol="UDP", lb_algorithm="LEAST_CONNECTIONS")
    tree = balancer(listener("odd", protocol="SCTP"), udp, flavor={"sriov_vip": True})
    named = [reason.partition(":")[0] for reason in eligibility.unsupported(tree)]
    assert named[:3] == ["listener odd", "pool dns", "member far"] and "sriov_vip" in named[3]


def test_a_wrong_column_is_refused_before_anything_moves():
    command = moves.Move(None, None)
    with pytest.raises(Failure, match="no column 'status'"):
        command.take_action(command.get_parser("move").parse_args(["lb", "-c", "id", "-c", "status"]))


def asking(world, asker, *wish):
    desk = Desk(world.reconciler, world.hosts, Queue(), SimpleNamespace(has_run=True))
    return desk.answer(asker, "errands", {"wishes": {"lb": wish}})["lb"]


def test_a_drain_joins_a_move_from_its_host_and_another_move_is_refused(clock):
    world = serving()
    asking(world, "move", "a", "c")
    assert not asking(world, "drain", "a")["is_over"]
    assert asking(world, "other", "a", "b")["failure"] == "another command is moving it"
    world.run(10)
    for news in (asking(world, "move", "a", "c"), asking(world, "drain", "a")):
        assert (news["is_over"], news["failure"], news["hosts"]) == (True, None, ["c"])


def test_a_good_move_tells_of_no_fault_and_a_deleted_one_is_not_said_to_have_arrived(clock, capsys):
    world, watch = serving(), follow.Watch(plan.Step(Entry("lb", ""), Wish("a", "c")))
    while not (news := asking(world, "move", "a", "c"))["is_over"]:
        watch.hear(news)
        world.run(0.5)
    stages = ["trying an instance on c", "handing over from a", "removing the instance on a"]
    assert capsys.readouterr().err.splitlines() == [f"lb: {stage}" for stage in stages]
    asking(world, "again", "c", "a")
    world.tree.provisioning = "PENDING_DELETE"
    world.run()
    result = watch.result(asking(world, "again", "c", "a"))
    assert (result["to"], result["reason"]) == (None, "it has been deleted")
