import pytest

from tests.core.checks import Check, each_bug, each_check
from tests.core.history import EMPTY, History
from tests.core.scheduler import Failure
from tests.core.source import Core


def scenario(capacity, before, strict=False, **scripts):
    def run(core, execution):
        code = core.queue
        queue = code.new_queue(capacity)

        def take():  # asks first, as the workers do, so that a wrong "no" counts as passing an item over
            return code.take(queue) if code.is_waiting(queue) else EMPTY

        def while_frozen(name):
            history.add(2)
            history.drain()
            assert len(set(history.added()) - set(history.removed())) <= 1, "held up more than the item in its hands"

        history = History(lambda item: code.put(queue, item), take)
        history.script(before)()
        execution.together(while_frozen, **{name: history.script(letters) for name, letters in scripts.items()})
        history.drain()
        history.assert_each_item_came_out_once()
        history.assert_nothing_was_passed_over()
        if strict:
            history.assert_linearizable()
        code.free_queue(queue)
        core.machine.heap.assert_all_freed()

    return run


reusing_cells = Check(scenario(2, "+o+o+", strict=True, a="oo", b="+"), preemptions=2)
both_link = Check(scenario(2, "++", a="+", b="+"), preemptions=2)
linking_while_taking = Check(scenario(2, "++", a="++", b="oo"), preemptions=2)
frozen = Check(scenario(2, "+", a="++o", b="o+o"), preemptions=0, freezes=1)
crowd = Check(scenario(4, "++", a="++++o" * 2, b="+++o+++", c="o+oo++o", d="o" * 6), samples=200)


@each_check(globals())
def test_the_queue(case):
    case.holds()


def late_put(core, execution):
    queue, taken = core.queue.new_queue(2), []
    core.queue.put(queue, 1)
    execution.together(
        a=lambda: [core.queue.put(queue, item) for item in (10, 11)],
        b=lambda: [core.queue.put(queue, 2), taken.extend(core.queue.take(queue) for _ in range(4))],
    )
    assert [item for item in taken if item >= 10][:1] != [11], "overtaken"


def test_a_put_that_overlaps_a_link_can_be_overtaken():
    """A known limit: a `take` that has left a segment doesn't go back for an item that lands there late."""
    with pytest.raises(Failure, match="overtaken"):
        Check(late_put, preemptions=2).search(Core())


LINK = "if not segment.next.compare_exchange(0, address_of(larger), SEQ_CST):"
WRITE, ENQUEUE = "segment.cells[cell] = item", "enqueue(segment.filled, cell)"
READ, VACATE = "item = segment.cells[cell]", "enqueue(segment.vacated, cell)"
THEN = "\n            "


@each_bug(
    links_by_storing=(both_link, "queue", LINK, "if segment.next.store(address_of(larger), SEQ_CST):", "lost|leaked"),
    the_loser_leaks=(both_link, "queue", "free_queue(larger)", "pass", "leaked"),
    the_winner_frees=(both_link, "queue", LINK, LINK.replace("not ", ""), "freed"),
    one_cell_too_many=(both_link, "queue", "cell < segment.capacity", "cell <= segment.capacity", "out of bounds"),
    publishes_before_writing=(reusing_cells, "queue", WRITE + THEN + ENQUEUE, ENQUEUE + THEN + WRITE, "doubled"),
    vacates_before_reading=(crowd, "queue", READ + THEN + VACATE, VACATE + THEN + READ, "doubled"),
    refills_old_segments=(
        crowd,
        "queue",
        "if following != 0:",
        "if following != 0 and not has_indices(segment.vacated):",
        "out of order",
    ),
    looks_at_one_segment=(
        linking_while_taking,
        "queue",
        "if following == 0:\n            return False",
        "if True:\n            return False",
        "lost",
    ),
)
def test_a_seeded_bug_is_caught(case, bug):
    case.catches(*bug)
