"""Operators' moves, capacities and what tenants are told, in orders of events that the lab cannot be made to show."""

import pytest
from octavia_haproxy_ns import notice
from octavia_haproxy_ns.turn import DEADLINE, PATIENCE
from test_reconciler import SERVING, new


def serving(topology="SINGLE", hosts="abc", **capacities):
    world = new(topology, hosts)
    world.capacities = capacities
    world.run(10)
    assert world.statuses() == SERVING
    return world


def outcome(world, *wish, seconds=10):
    errand = world.ask(*wish)
    world.run(seconds)
    assert errand.is_over and not world.was_unserved and world.statuses() == SERVING
    return errand.failure


def test_a_move_goes_to_the_host_that_was_named_or_to_none(clock):
    world = serving()
    assert outcome(world, "a", "c") is None and world.neutron.hosts() == "c"
    world.deaf = {"b"}
    assert "does not hear its peer" in outcome(world, "c", "b", seconds=PATIENCE + 10)
    assert world.neutron.hosts() == "c" and world.events == ["create"]


def test_a_pair_changes_sides_only_if_that_was_asked_for(clock):
    world = serving("ACTIVE_STANDBY")
    assert outcome(world, "a", "b", True) is None and (world.active, world.neutron.hosts()) == ("b", "ab")
    world.draining = {"c"}
    assert outcome(world, "b", "c") == "it stays on b: c is draining" and world.active == "b"
    world.draining = set()
    assert outcome(world, "a") is None and (world.active, world.neutron.hosts()) == ("b", "bc")


@pytest.mark.parametrize("seconds", [0.5, 1, 1.5, 2, 2.5, 3, 3.5])
@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_move_outlasts_its_leader_if_it_is_repeated_and_else_leaves_one_instance(clock, seconds, is_repeated):
    world = serving()
    world.ask("a", "c")
    world.run(seconds)
    world.elect()
    if is_repeated:
        assert outcome(world, "a", "c") is None and world.neutron.hosts() == "c"
    world.run(10)
    assert list(world.copies) == [world.neutron.hosts()] == [world.active] and not world.was_unserved


def test_placement_takes_the_host_that_would_be_least_full_and_none_past_its_capacity(clock):
    world = new()
    world.tree.fields["flavor"], world.capacities = {"threads": 4}, {"a": 3, "b": 8, "c": 100}
    world.hosts.place("other", ["c"], 20)
    world.run()
    assert world.neutron.hosts() == "c"
    world.hosts.place("another", ["b"], 5)
    assert outcome(world, "c") == "it stays on c: no other host has room for a size of 4"
    assert outcome(world, "c", "a") == "it stays on c: a has a load of 0 of 3, and no room for 4 more"
    assert not world.hosts.has_freed_room()
    world.hosts.place("another", [])
    assert world.hosts.has_freed_room() and outcome(world, "c") is None and world.neutron.hosts() == "b"


def test_a_tenant_is_told_why_and_gets_a_lent_port_back_as_it_was(clock):
    world = new()
    world.neutron.vip_port["description"] = "mine"
    world.tree.fields["availability_zone"] = {"compute_zone": "elsewhere"}
    world.run(DEADLINE + 5)
    told = world.neutron.vip_port["description"]
    assert world.tree.provisioning == "ERROR" and told.startswith("mine [haproxy_ns: no host in its zone has room")
    (error, *_) = world.reconciler.accounts["lb"].errors
    assert error == {"type": "loadbalancer", "id": "lb", "reason": "no host in zone elsewhere can take it"}
    world.tree.provisioning = "PENDING_DELETE"
    world.run()
    assert world.neutron.vip_port["description"] == "mine"


def test_a_member_network_that_no_host_reaches_is_explained_without_their_names(clock):
    world = new(hosts="q")
    world.neutron.unbindable = {("q", "back")}
    world.run(10)
    reason = "no port on subnet back: the host does not reach that network"
    assert world.neutron.vip_port["description"] == f"[haproxy_ns: member one: {reason}]"


@pytest.mark.parametrize("own", ["", "mine", "a [b] c ", "x" * 200, "x" * 240, "x" * 255])
@pytest.mark.parametrize(
    "reasons", [["short"], ["a ]\n[haproxy_ns: \U0001f600  b", "other"], ["long " * 99], ["y" * 999]]
)
def test_a_notice_fits_can_be_repeated_and_comes_off_again(own, reasons):
    posted = notice.appended(own, reasons)
    assert posted.startswith(own) and len(posted) <= 255 and max(posted, default=" ") <= "\uffff"
    assert notice.appended(posted, reasons) == posted and notice.appended(posted, []) == own
    assert len(own) > 200 or reasons[0][0] in posted.removeprefix(own).partition(":")[2]


def test_ids_give_way_before_the_reason_does():
    posted = notice.appended("x" * 190, ["l7rule ab34f98a-169b-4e19-b130-83d0c1a2b3c4: the pattern is not valid"])
    assert posted.endswith(" [haproxy_ns: l7rule ab34f98a: the pattern is not valid]")


def test_a_move_whose_command_has_ended_hands_nothing_over(clock):
    world = serving()
    world.ask("a", "c")
    world.command_runs = False
    world.run(10)
    assert world.active == "a"
    world.reconciler.errands.clear()
    world.run()
    assert (world.active, world.neutron.hosts()) == ("a", "a")


def test_a_listener_that_a_rule_has_closed_is_explained_by_that_rule(clock):
    world, reason = serving(), "no pattern; listener http is closed until this is corrected"
    world.amendments["a"] = {"refusals": {"rule": reason}, "operating": {"lb": "ERROR", "http": "ERROR"}}
    world.run()
    assert {"type": "listener", "id": "http", "reason": reason} in world.reconciler.accounts["lb"].errors
