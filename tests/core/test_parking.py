"""A `Parker` alone, as the coordinator's doorbell. test_worker.py has it with `Idlers`."""

from tests.core.checks import Check, each_bug, each_check


def scenario(timeout, ringers, rings):
    def run(core, execution):
        code = core.parking
        parker = code.new_parker()
        news, returned = [], []

        def ring():
            for _ in range(rings):
                execution.step()
                news.append(None)
                code.unpark(parker)
            returned.append(execution.running.name)

        def listen():
            code.park(parker, timeout)
            while execution.step() or len(news) < ringers * rings:
                code.park(parker, core.system.FOREVER)

        def while_frozen(name):
            assert set(threads) - {name} <= set(returned), "held up a ringer"

        threads = {f"r{number}": ring for number in range(ringers)}
        execution.together(while_frozen, listener=listen, **threads)
        code.free_parker(parker)
        core.machine.heap.assert_all_freed()

    return run


one_ringer = Check(scenario(-1, ringers=1, rings=3), preemptions=5)
timing_out = Check(scenario(500, ringers=2, rings=1), preemptions=3)
frozen = Check(scenario(500, ringers=2, rings=1), preemptions=1, freezes=1)
crowd = Check(scenario(500, ringers=4, rings=4), samples=200)


@each_check(globals())
def test_the_parker(case):
    case.holds()


PARK = "if acquire_lock(parker.lock, microseconds, 0) == 0:"
POST = "if parker.posted.exchange(1, SEQ_CST) == 0:"


@each_bug(
    always_releases=(one_ringer, "parking", POST, "if True:", "wasn't held"),
    posts_in_two_steps=(
        timing_out,
        "parking",
        POST,
        "if not parker.posted.load(SEQ_CST) and not parker.posted.store(1, SEQ_CST):",
        "wasn't held",
    ),
    never_clears=(one_ringer, "parking", "parker.posted.exchange(0, SEQ_CST)", "pass", "deadlock"),
    clears_after_a_timeout=(timing_out, "parking", PARK, PARK.replace("==", "<"), "wasn't held"),
    waits_for_the_listener=(
        frozen,
        "parking",
        POST,
        f"while parker.posted.load(SEQ_CST):\n        pass\n    {POST}",
        "livelock",
    ),
)
def test_a_seeded_bug_is_caught(case, bug):
    case.catches(*bug)
