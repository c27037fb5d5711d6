from collections import Counter

from octavia_haproxy_ns.fleet import GRACE, SILENCE, Fleet, Heartbeat


class World:
    def __init__(self, hosts="abc", controllers="x"):
        self.now = 0
        self.fleets = {name: Fleet(name, 0) for name in controllers}
        self.fleet = self.fleets[controllers[0]]
        self.run(GRACE + 10, hosts)

    def beat(self, host, **fields):
        usual = {"clock": self.now, "key": "key", "zone": f"zone-{host}", "is_draining": False, "is_stopping": False}
        for fleet in self.fleets.values():
            fleet.hear_host(Heartbeat(host, **usual | fields), self.now)

    def run(self, seconds, hosts, is_broker_up=True):
        for _ in range(int(seconds)):
            self.now += 1
            for host in hosts:
                self.beat(host)
            for fleet in self.fleets.values():
                for sender in self.fleets.values() if is_broker_up else []:
                    fleet.hear_controller(sender.name, self.now, sender.is_leading, self.now)
                fleet.tick(self.now)
        return self.fleet.to_vacate()

    def leaders(self):
        return [name for name, fleet in self.fleets.items() if fleet.is_leading]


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
        assert world.run(GRACE - 5, "a") == set()
        assert world.run(10, "ab") == {"c"}


def test_a_controller_that_was_frozen_blames_no_host():
    world = World()
    world.now += 20
    assert world.run(SILENCE * 2, "ab") == set()


def test_most_hosts_falling_silent_together_get_the_longer_wait():
    world = World()
    assert world.run(GRACE - 1, "a") == set()
    assert world.run(1, "a") == {"b", "c"}


def test_a_restarting_host_and_one_never_heard_get_the_longer_wait():
    world = World()
    world.beat("c", is_stopping=True)
    world.fleet.expect("d", world.now)
    assert world.run(GRACE - 1, "ab") == set()
    assert world.run(1, "ab") == {"c", "d"}


def test_candidates_are_live_undrained_and_in_the_zone_with_the_least_loaded_first():
    world = World("abcd")
    world.run(3, "abc")
    world.beat("c", is_draining=True)
    assert world.fleet.candidates(None, Counter(a=2, b=1), world.now) == ["b", "a"]
    assert world.fleet.candidates("zone-a", Counter(a=2), world.now) == ["a"]
    assert world.fleet.to_vacate() == {"c"}


def test_exactly_one_controller_leads_and_none_without_the_broker():
    world = World(controllers="yz")
    assert world.leaders() == ["y"]
    world.fleets["x"] = Fleet("x", world.now)
    world.run(10, "abc")
    assert world.leaders() == ["y"]
    del world.fleets["y"]
    world.run(4, "abc")
    assert world.leaders() == ["x"]
    world.run(4, "", is_broker_up=False)
    assert world.leaders() == []
    world.run(4, "abc")
    assert world.leaders() == ["x"]
