from tests.core.checks import Check, each_bug, each_check
from tests.core.history import EMPTY, History


def scenario(capacity, before, **scripts):
    """A `+` is skipped when it could take the ring past its capacity."""

    def run(core, execution):
        code = core.scq
        ring = code.new_index_ring(capacity)
        unused, items = list(range(capacity)), {}

        def add(item):
            index = unused.pop(0)
            items[index] = item
            code.enqueue(ring, index)

        def remove():
            index = code.dequeue(ring)
            if index == EMPTY:
                return EMPTY
            assert index in items, f"lost or doubled: index {index} isn't in the ring"
            unused.append(index)
            return items.pop(index)

        def script(letters):
            return lambda: [history.script(letter)() for letter in letters if letter != "+" or unused]

        def while_frozen(name):
            history.drain()
            for _ in range(2 * capacity + 2):  # a whole lap, past the frozen thread's entry
                assert len(unused) >= capacity - 1, "held up more than the index that its ticket names"
                history.add()
                history.drain()

        history = History(add, remove)
        script(before)()
        execution.together(while_frozen, **{name: script(letters) for name, letters in scripts.items()})
        history.drain()
        history.assert_each_item_came_out_once()
        history.assert_linearizable()

    return run


handing_over = Check(scenario(2, "+o", a="++", b="ooo"), preemptions=3)
both_do_both = Check(scenario(2, "+o+o+", a="o+o", b="+oo"), preemptions=2)
lapped = Check(scenario(2, "+", a="o", b="+o+o+o+o+o"), preemptions=2)
overtaken = Check(scenario(4, "+o", a="+", b="+", c="oo"), preemptions=2)
frozen = Check(scenario(2, "+o", a="+o", b="o+o"), preemptions=1, freezes=1)
long_pair = Check(scenario(2, "", a="+o" * 8, b="o+o" * 6), samples=300)
crowd = Check(scenario(4, "", a="++o+" * 3, b="o+" * 5, c="oo+" * 3, d="o" * 8), samples=150)


def lapped_twice(core, execution):
    """The case for the unsafe bit: an entry's old consumer, new producer and new consumer are all under way."""
    code = core.scq
    ring = code.new_index_ring(4)
    taken = []
    code.enqueue(ring, 0)

    def lap_then_take():
        for _ in range(7):
            code.enqueue(ring, 1)
            taken.append(code.dequeue(ring))
        execution.explore()
        execution.spawn("producer", lambda: code.enqueue(ring, 2))
        taken.append(code.dequeue(ring))

    slow = execution.spawn("slow", lambda: taken.append(code._take_or_spoil(ring, ticket)))
    ticket = ring.head.fetch_add(1, core.atomics.SEQ_CST)  # the first half of the slow consumer's dequeue
    lap_then_take()
    execution.join([slow, execution.threads[-1]])
    execution.explore(False)
    taken += [code.dequeue(ring), code.dequeue(ring)]
    assert sorted(index for index in taken if index != EMPTY) == [0, *[1] * 7, 2], f"lost or doubled: {taken}"


unsafe_entry = Check(lapped_twice, preemptions=2)


@each_check(globals())
def test_the_index_ring(case):
    case.holds()


SPOIL = "if slot.compare_exchange(entry, spoiled, SEQ_CST):"
FILL = "if slot.compare_exchange(entry, cycle | (index + 1), SEQ_CST):"


@each_bug(
    does_not_spoil=(handing_over, "scq", SPOIL, "if True:", "lost or doubled"),
    spoils_by_storing=(handing_over, "scq", SPOIL, "if not slot.store(spoiled, SEQ_CST):", "lost or doubled"),
    fills_by_storing=(handing_over, "scq", FILL, "if not slot.store(cycle | (index + 1), SEQ_CST):", "lost"),
    fills_a_spoiled_entry=(handing_over, "scq", "entry) >= cycle or", "entry) > cycle or", "lost or doubled"),
    overwrites_an_earlier_lap=(lapped, "scq", " or entry & index_bits != 0:", ":", "lost or doubled"),
    ignores_the_unsafe_bit=(unsafe_entry, "scq", "if entry & unsafe_bit != 0 and", "if False and", "lost"),
    never_marks_unsafe=(unsafe_entry, "scq", "spoiled = entry | unsafe_bit if", "spoiled = entry if", "lost"),
    threshold_too_low=(overtaken, "scq", "limit = 3 * (ring.size >> 1) - 1", "limit = 0", "lost|out of order"),
    stops_at_a_gap=(overtaken, "scq", "if tail <= ticket + 1:", "if True:", "lost|out of order"),
    waits_for_the_producer=(frozen, "scq", SPOIL, "if ring.tail.load(SEQ_CST) <= ticket and " + SPOIL[3:], "livelock"),
)
def test_a_seeded_bug_is_caught(case, bug):
    case.catches(*bug)
