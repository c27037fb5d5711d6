from octavia_haproxy_ns.totals import COUNTERS, Totals


def counts(total, active=0):
    return {"http": dict.fromkeys(COUNTERS, 0) | {"total_connections": total, "active_connections": active}}


def test_instances_add_up_and_one_that_goes_is_neither_lost_nor_counted_twice_by_any_leader():
    totals = Totals()
    totals.expect({"a", "b"}, set(), counts(0))
    assert totals.hear("a", counts(10, 2), {}) == {}
    assert totals.hear("b", counts(5, 1), {}) == counts(15, 3)
    assert totals.expect({"a", "b"}, {"a"}, counts(0)) == counts(15, 1)
    assert totals.expect({"b"}, set(), counts(15)) == totals.hear("a", counts(11), {}) == {}
    assert totals.inherited() == counts(10)
    assert totals.hear("b", counts(6), {}) == counts(16)

    # The host's word keeps what came in between leaders. Without it, the sum still does not fall.
    for inherited, expected in [(counts(10), counts(19)), ({}, {})]:
        successor = Totals()
        successor.hear("b", counts(9), inherited)
        assert successor.expect({"b"}, set(), counts(16)) == expected
        assert successor.hear("b", counts(9, 1), inherited) == counts(19 if inherited else 16, 1)


def test_a_host_that_has_lost_its_counts_goes_on_from_the_sum():
    totals = Totals()
    totals.expect({"a"}, set(), counts(0))
    assert [totals.hear("a", counts(own), {}) for own in (7, 0, 2)] == [counts(7), {}, counts(9)]


def test_a_new_leader_counts_before_its_first_step_but_never_against_one():
    totals = Totals()
    totals.presume({"a", "b"}, counts(16))
    assert totals.hear("a", counts(5), counts(10)) == totals.hear("stray", counts(99), {}) == {}
    assert totals.hear("b", counts(3), counts(10)) == counts(18)
    assert totals.expect({"a", "b"}, set(), counts(16)) == {}

    totals.presume({"a"}, counts(16))
    assert totals.hear("b", counts(4), counts(10)) == counts(19)
