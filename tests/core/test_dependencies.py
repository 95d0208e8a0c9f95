"""Several predecessors of one task end at once."""

from tests.core.checks import Check, each_bug, each_check


def scenario(*outcomes):
    def run(core, execution):
        code, state, heap = core.dependencies, core.state, core.machine.heap
        shared = heap.new(state.Run, progress=heap.allocate(4), stop=heap.new(state.StopFlag))
        shared.progress[0].value, shared.remaining.value = len(outcomes), len(outcomes) + 1
        told, begun, ended, returned = [], [], [], []

        def finish(outcome):
            told.append(outcome)
            finished = 1
            if code.is_last_predecessor(shared, 0, getattr(state, outcome)):
                assert len(told) == len(outcomes), "started too early"
                begun.append(code.begin_task(shared, 0))
                finished += 1
            if code.ends_run(shared, finished):
                ended.append(outcome)
                heap.free(shared.progress._address)
                heap.free(shared._address)
            returned.append(outcome)

        def while_frozen(name):
            assert len(returned) == len(outcomes) - 1, "held up another thread"

        threads = {f"p{number}": lambda outcome=outcome: finish(outcome) for number, outcome in enumerate(outcomes)}
        execution.together(while_frozen, **threads)
        assert len(begun) == len(ended) == 1, f"lost or doubled: began {len(begun)} times, ended {len(ended)} times"
        assert begun == [state.RUNNING if set(outcomes) == {"DONE"} else state.SKIPPED], "in the wrong state"

    return run


two_succeed = Check(scenario("DONE", "DONE"), preemptions=20)  # more than their steps: every interleaving
one_fails = Check(scenario("DONE", "FAILED"), preemptions=20)
three = Check(scenario("DONE", "SKIPPED", "DONE"), preemptions=3)
store_buffers = Check(scenario("DONE", "FAILED"), preemptions=20, buffered=True)
frozen = Check(scenario("DONE", "FAILED", "DONE"), preemptions=1, freezes=1)


@each_check(globals())
def test_the_counters(case):
    case.holds()


SUBTRACT = "return progress.fetch_add(-1, ACQ_REL) & ~POISONED == 1"
POISON = "progress.fetch_or(POISONED, RELAXED)"
END = "return run.remaining.fetch_add(-finished, ACQ_REL) == finished"


@each_bug(
    subtracts_by_storing=(two_succeed, "dependencies", SUBTRACT, "progress.store(word - 1, RELAXED)", "lost"),
    poisons_by_storing=(one_fails, "dependencies", POISON, "progress.store(progress.load(0) | POISONED, 0)", "lost"),
    poison_hides_the_last=(one_fails, "dependencies", SUBTRACT, SUBTRACT.replace(" & ~POISONED", ""), "lost"),
    the_shortcut_drops_poison=(one_fails, "dependencies", "store(word - 1,", "store(0,", "wrong state"),
    skipping_does_not_poison=(three, "dependencies", " or outcome == SKIPPED:", ":", "wrong state"),
    looks_after_subtracting=(
        two_succeed,
        "dependencies",
        END,
        f"{END[7:]}; return run.remaining.load(0) == 0",
        "freed",
    ),
)
def test_a_seeded_bug_is_caught(case, bug):
    case.catches(*bug)
