from tests.core.checks import Check, each_bug, each_check
from tests.core.history import NEWEST, History


def scenario(capacity, before, **scripts):
    def run(core, execution):
        code = core.deque
        deque = code.new_deque(capacity)
        history = History(lambda item: code.push(deque, item), lambda: code.steal(deque), lambda: code.pop(deque))

        def while_frozen(name):
            if name != "owner":
                history.add(3)
                assert history.remove(NEWEST) == history.added()[-1], "held up by a frozen thief"
            history.drain()
            assert len(set(history.added()) - set(history.removed())) <= 1, "held up more than the item in its hands"

        history.script(before)()
        execution.together(while_frozen, **{name: history.script(letters) for name, letters in scripts.items()})
        assert code.has_items(deque) == (len(history.added()) > len(history.removed())), "lost or doubled"
        history.drain()
        history.assert_each_item_came_out_once()
        if not core.machine.buffered:  # where a push that has returned may not show yet
            history.assert_linearizable()
        code.free_deque(deque)
        core.machine.heap.assert_all_freed()

    return run


last_item = Check(scenario(2, "+", owner="n+n", a="o", b="o"), preemptions=2)
both_ends = Check(scenario(2, "++", owner="nn+", a="oo"), preemptions=3)
two_thieves = Check(scenario(2, "++", a="o", b="oo"), preemptions=4)
wrapping = Check(scenario(2, "+o++", owner="+n++", a="ooo"), preemptions=2)
growing = Check(scenario(1, "+o+", owner="+++n", a="oo"), preemptions=2)
store_buffers = Check(scenario(1, "++", owner="nn++", a="ooo"), preemptions=2, buffered=True)
frozen = Check(scenario(1, "+", owner="+nn", a="o", b="o"), preemptions=1, freezes=1)
crowd = Check(scenario(1, "", owner="++n+++nn++++nnn+n", a="oooo", b="ooo", c="ooo"), samples=300)


@each_check(globals())
def test_the_deque(case):
    case.holds()


STEAL = "if deque.top.compare_exchange(top, top + 1, SEQ_CST):\n            return item"
WRITE = "buffer.items[bottom & buffer.mask].store(item, RELAXED)"
PUBLISH = "deque.buffer.store(address_of(new), RELEASE)"
COPY = "for position in range(top, bottom):"
LOOK = "top = deque.top.load(ACQUIRE)\n        fence(SEQ_CST)"


@each_bug(
    pop_does_not_race=(last_item, "deque", "if top < bottom:", "if top <= bottom:", "lost or doubled"),
    pop_does_not_claim=(both_ends, "deque", "deque.bottom.store(bottom, RELAXED)", "pass", "lost or doubled"),
    pop_has_no_fence=(store_buffers, "deque", "fence(SEQ_CST)  # either", "# either", "lost or doubled"),
    steal_stores=(last_item, "deque", STEAL, "deque.top.store(top + 1, SEQ_CST)\n        return item", "doubled"),
    steal_gives_up=(two_thieves, "deque", STEAL, STEAL + "\n        return EMPTY", "out of order"),
    push_publishes_first=(wrapping, "deque", WRITE, f"deque.bottom.store(bottom + 1, RELAXED); {WRITE}", "doubled"),
    grows_late=(wrapping, "deque", "top > buffer.mask:", "top > buffer.mask + 1:", "lost or doubled"),
    publishes_before_copying=(growing, "deque", COPY, f"{PUBLISH}\n    {COPY}", "lost or doubled"),
    frees_the_old_buffer=(growing, "deque", PUBLISH, f"{PUBLISH}; new.outgrown = 0; free(address_of(old))", "freed"),
    leaks_the_old_buffer=(growing, "deque", "buffer.outgrown = outgrown", "pass", "leaked"),
    steal_waits_for_pop=(
        frozen,
        "deque",
        LOOK,
        LOOK + "\n        if top > deque.bottom.load(ACQUIRE):\n            continue",
        "livelock",
    ),
)
def test_a_seeded_bug_is_caught(case, bug):
    case.catches(*bug)
