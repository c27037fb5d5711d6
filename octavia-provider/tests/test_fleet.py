from octavia_haproxy_ns.fleet import GRACE, QUIET, SILENCE, Fleet, Heartbeat
from octavia_haproxy_ns.snapshot import FORMAT


class World:
    def __init__(self, hosts="abc", percent=50):
        self.now, self.fleet, self.holders, self.faults = 0, Fleet(0, percent), set(hosts), {}
        self.run(GRACE + 10, hosts)

    def beat(self, host, **fields):
        usual = {"clock": self.now, "key": "key", "zone": "nova", "is_draining": False, "is_stopping": False}
        self.fleet.hear_host(Heartbeat(host, **usual | {"format": FORMAT} | fields), self.now)

    def run(self, seconds, hosts, is_broker_up=True):
        for _ in range(int(seconds)):
            self.now += 1
            for host in hosts:
                self.beat(host, fault=self.faults.get(host))
            if is_broker_up:
                self.fleet.echo = self.now
            self.fleet.tick(self.now, self.holders)
        return self.those("is_lost")

    def those(self, quality):
        return {host for host, condition in self.fleet.conditions(self.now).items() if getattr(condition, quality)}


def test_one_silent_host_is_dead_after_five_seconds_until_it_is_heard():
    world = World("ab")
    assert world.run(SILENCE - 1, "b") == set()
    assert world.run(1, "b") == {"a"}
    assert world.run(10, "", is_broker_up=False) == {"a"}
    assert world.run(1, "ab") == set()


def test_nothing_dies_while_every_host_is_silent_and_each_has_time_to_reconnect():
    for is_broker_up in (True, False):
        world = World()
        assert world.run(600, "", is_broker_up) == set()
        assert world.those("down") == (set("abc") if is_broker_up else set())
        assert world.run(GRACE - 5, "ab") == set()
        assert world.run(10, "ab") == {"c"}


def test_a_controller_that_was_frozen_blames_no_host():
    world = World()
    world.now += 20
    assert world.run(SILENCE * 2, "ab") == set()


def test_too_many_hosts_that_fail_together_are_shown_as_down_but_not_evacuated():
    world = World("abcde")
    assert world.run(600, "ab") == set() and world.those("down") == set("cde")
    # The rest may be about to return as well.
    assert world.run(GRACE - 1, "abc") == set()
    assert world.run(1, "abc") == set("de")
    assert World("abcde", percent=100).run(SILENCE, "a") == set("bcde")


def test_hosts_that_have_been_emptied_do_not_count_towards_that():
    world = World("abc")
    assert world.run(SILENCE, "ab") == {"c"}
    world.holders.remove("c")
    assert world.run(SILENCE, "a") == {"b", "c"}


def test_a_lost_uplink_counts_once_it_has_lasted_and_dead_l2_agents_unless_neutron_hears_none():
    world = World()
    world.faults["a"] = "no carrier"
    assert world.run(QUIET - 1, "abc") == set() and world.those("takes_instances") == set("bc")
    assert world.run(1, "abc") == world.those("down") == {"a"}
    world.faults, world.fleet.unwired = {}, set("abc")
    assert world.run(100, "abc") == world.those("unfit") - {"a"} == set()
    world.fleet.unwired = {"b"}
    assert world.run(GRACE, "abc") == set() and world.those("unfit") == {"b"}


def test_a_restarting_host_and_one_never_heard_get_the_longer_wait():
    world = World(percent=100)
    world.beat("c", is_stopping=True)
    world.fleet.expect("d", world.now)
    assert world.run(GRACE - 1, "ab") == set()
    assert world.run(1, "ab") == {"c", "d"}
