from octavia_haproxy_ns.work import Lane, Queue


def test_requests_merge_and_wait_for_a_running_step():
    queue = Queue()
    for id in ("one", "one", "two"):
        queue.add(id, Lane.CHANGE)
    assert queue.take(Lane.CHANGE) == "one"
    queue.add("one", Lane.CHANGE)
    queue.add("three", Lane.CHANGE)
    assert [queue.take(Lane.CHANGE), queue.take(Lane.CHANGE)] == ["two", "three"]
    queue.finish("one", Lane.REPAIR, retry_after=3600)
    assert queue.take(Lane.CHANGE) == "one"


def test_a_lane_waits_for_no_other_and_its_step_answers_their_requests():
    queue = Queue()
    for id in ("changed", "lost"):
        queue.add(id, Lane.REPAIR)
    queue.add("changed", Lane.CHANGE)
    assert queue.take(Lane.CHANGE) == "changed"
    queue.finish("changed", Lane.CHANGE, retry_after=None)
    assert queue.take(Lane.REPAIR) == "lost"


def test_checks_that_are_under_way_go_before_new_ones():
    queue = Queue()
    for id in ("new", "newer"):
        queue.add_background(id)
    queue.add("answered", Lane.CHECK)
    first, second = queue.reserve(2).ids, queue.reserve(2).ids
    assert first[0] == "answered" and sorted(first[1:] + second) == ["new", "newer"]


def test_a_batch_holds_up_no_change_and_loses_what_another_has_had_meanwhile():
    queue = Queue()
    for id in ("changed", "checked", "idle"):
        queue.add_background(id)
    batch = queue.reserve(3)
    queue.add("changed", Lane.CHANGE)
    queue.finish(queue.take(Lane.CHANGE), Lane.CHANGE, retry_after=None)
    queue.add_background("checked")
    assert queue.claim("checked", queue.reserve(3))
    queue.add("idle", Lane.CHANGE)
    assert [id for id in batch.ids if queue.claim(id, batch)] == ["idle"]

    # What was read ahead is older than that request.
    queue.finish("idle", Lane.CHECK, retry_after=None)
    assert queue.take(Lane.CHANGE) == "idle"
