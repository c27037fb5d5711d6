"""The lab has the real locks."""

import sys

import pytest
from octavia_haproxy_ns import neutron
from octavia_haproxy_ns.leadership import LEASE, Deposed, Leadership, Lock
from sqlalchemy import make_url


class HeldLock:
    is_held = True

    def acquire(self):
        return self.is_held

    renew = acquire

    def release(self):
        pass


def leading(clock, lock):
    leadership = Leadership(lock)
    leadership.tend(True, 0)
    # Its predecessor may believe in the lock for that long.
    assert not leadership.tenure.is_current
    clock.now += LEASE
    leadership.tend(True, 0)
    assert leadership.tenure.is_current
    return leadership


class Adapter:
    def __getattr__(self, name):
        return lambda *arguments, **options: pytest.fail("it was sent") if name == "request" else ""


@pytest.mark.parametrize("cause", ["frozen", "lock lost", "deaf"])
def test_a_deposed_leader_writes_nothing(clock, cause):
    lock = HeldLock()
    leadership = leading(clock, lock)
    client = neutron.Client(Adapter(), leadership.tenure.require)
    if cause == "frozen":
        clock.now += LEASE
    else:
        lock.is_held = cause != "lock lost"
        leadership.tend(cause != "deaf", 0)
    with pytest.raises(Deposed):
        client.delete("port", "id")


def test_a_leader_passes_the_term_of_one_whose_clock_was_ahead_only_while_it_has_the_lock(clock):
    lock = HeldLock()
    leadership = leading(clock, lock)
    tenure = leadership.tenure
    leadership.tend(True, 2**62)
    assert tenure.term == 2**62 + 1
    lock.is_held = False
    leadership.tend(True, 2**63)
    assert tenure.term == 2**62 + 1


@pytest.mark.parametrize(("url", "reason"), [("file:///tmp", "must start with one of"), (None, "must be set")])
def test_a_back_end_that_cannot_prove_its_lock_is_refused(url, reason):
    with pytest.raises(ValueError, match=reason):
        Lock(url, make_url("postgresql://db/octavia"), "me")


def test_a_back_end_whose_libraries_are_missing_names_them(monkeypatch: pytest.MonkeyPatch) -> None:
    for package in ("tooz", "etcd3gw"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ValueError, match="needs tooz and etcd3gw in Octavia's"):
        Lock("etcd3+http://etcd:2379", make_url("mysql+pymysql://db/octavia"), "me")
