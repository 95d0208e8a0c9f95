"""The whole loop, from `start` to `retire`. Nothing here polls, so a missed wake-up is a deadlock."""

import pytest

from tests.core.checks import Check, each_bug, each_check
from tests.core.model_pool import ModelPool
from tests.core.scheduler import Failure
from tests.core.source import Core


def scenario(
    workers, *graphs, meeting="", failing="", asleep=True, in_turn=False, tick_ns=30_000, leaving="", first=False
):
    def run(core, execution):
        core.machine.tick_ns = tick_ns
        pool = ModelPool(core, execution, workers, meeting, asleep, leaving)
        runs = [pool.prepare(graph, failing) for graph in graphs]
        execution.explore()
        for each in runs:
            pool.submit(each, awaited=in_turn, first=first)
            if in_turn:
                pool.wait(each)
        pool.wait(*runs)
        execution.explore(False)
        pool.close()

    return run


def looping(workers, graph):
    def run(core, execution):
        pool = ModelPool(core, execution, workers, asleep=False)
        loop = pool.prepare(graph, passes=3)
        execution.explore()
        pool.submit(loop)
        pool.wait(loop)
        execution.explore(False)
        pool.close()

    return run


def claiming(graph):
    """The caller gives up its claim at any step of the worker's handing the end over. One of them must end the run."""

    def run(core, execution):
        pool = ModelPool(core, execution, 1, asleep=False)
        work = pool.prepare(graph)
        execution.explore()
        pool.submit(work, claiming=True)
        pool.wait(work)
        execution.explore(False)
        pool.close()

    return run


def late_arrival(first, second):
    """The second run comes while the first blocks a worker, at any step of the other worker's going to sleep."""

    def run(core, execution):
        pool = ModelPool(core, execution, 2, meeting=first + second, asleep=False)
        runs = [pool.prepare(first), pool.prepare(second)]
        pool.submit(runs[0])
        execution.wait(lambda: pool.present)
        execution.explore()
        execution.spawn("submitter", lambda: pool.submit(runs[1], awaited=True))
        pool.wait(*runs)
        execution.join(execution.threads[-1:])
        execution.explore(False)
        pool.close()

    return run


def retiring(graph):
    """The worker that was woken for a run is retired at any step. What it leaves must go to the other."""

    def run(core, execution):
        pool = ModelPool(core, execution, 2)
        work = pool.prepare(graph)
        pool.submit(work)
        execution.explore()
        retirer = execution.spawn("retirer", lambda: core.entry.retire(pool.workers[0]))
        execution.wait(lambda: work.ends and retirer.dead and pool.threads[0].dead)
        execution.explore(False)
        pool.close()

    return run


def closing_at_once(core, execution):
    pool = ModelPool(core, execution, 2, asleep=False)
    execution.explore()
    pool.close()


def frozen_worker(holds):
    """Calls `holds(pool, publisher)` when a worker is frozen and all other threads have come to rest."""

    def run(core, execution):
        pool = ModelPool(core, execution, 2, asleep=False)
        runs = [pool.prepare("A")]

        def publish():  # as a device's thread does: with no GIL
            for each in runs:
                core.entry.start(pool.struct, each.struct, core.entry.QUEUED)
                each.let_go()

        publisher = execution.spawn("publisher", publish)
        execution.while_frozen = lambda name: name == "publisher" or holds(pool, publisher)
        execution.explore()
        execution.wait(lambda: publisher.dead and all(each.ends for each in runs))
        execution.explore(False)
        pool.close()

    return run


def publishers_never_wait(pool, publisher):
    assert publisher.dead, "held up a publisher"


def searchers_delay_nothing(pool, publisher):
    searching = pool.struct.idlers.searching.value
    assert not (searching and pool.core.queue.is_waiting(pool.struct.inbox)), "delayed"


compiled_meets_sleep = Check(scenario(1, "A", asleep=False), preemptions=2)
python_meets_sleep = Check(scenario(1, "a", asleep=False), preemptions=2)
one_after_another = Check(scenario(1, "A", "b", "C", in_turn=True), preemptions=1)
claimed_compiled = Check(claiming("A"), preemptions=1, samples=100)
claimed_python = Check(claiming("a"), preemptions=1, samples=50)
compiled_loop = Check(looping(2, "A>B A>C"), samples=150)
mixed_loop = Check(looping(2, "A>b c>D"), samples=100)
python_loop = Check(looping(2, "a>b a>c"), samples=50)
buffered_loop = Check(compiled_loop.scenario, samples=50, buffered=True)
two_runs = Check(scenario(2, "A", "B", meeting="AB"), preemptions=1, samples=50)
stealing = Check(scenario(2, "A>B>D A>C>D", meeting="BC"), preemptions=1, samples=50)
stalled_lane = Check(scenario(2, "a b", meeting="ab"), preemptions=1, samples=50)
both_sides = Check(scenario(2, "A>b A>C", meeting="bC"), preemptions=1, samples=50)
both_sides_at_once = Check(scenario(2, "A b", meeting="Ab"), preemptions=1)
python_behind_python = Check(late_arrival("a", "b"), preemptions=1, samples=50)
python_behind_compiled = Check(late_arrival("A", "b"), preemptions=1, samples=50)
retiring_compiled = Check(retiring("A>B>C A>D"), preemptions=1, samples=50)
retiring_python = Check(retiring("a>b c"), preemptions=1, samples=50)
closing = Check(closing_at_once, preemptions=1)
frozen = Check(frozen_worker(publishers_never_wait), preemptions=0, freezes=1)
watched_lane = Check(scenario(3, "a>b>c>d>e a>f", "G>h", meeting="efh"), samples=150)
busy_lane = Check(scenario(3, "a b c d>e>f>g>h>i>j>k>l", "M N", meeting="ak", tick_ns=6_000), samples=50)
crowd = Check(scenario(4, "A>b>E A>C>E D>E F G>h", "i>J>l i>K>l X>y", meeting="bCJ", failing="X"), samples=100)
buffered_stealing = Check(scenario(2, "A>B A>C", meeting="BC", asleep=False), samples=300, buffered=True)
buffered_lane = Check(scenario(2, "a b", meeting="ab", asleep=False), samples=300, buffered=True)
buffered_crowd = Check(crowd.scenario, samples=50, buffered=True)


@each_check(globals())
def test_the_workers(case):
    case.holds()


def test_a_frozen_searcher_delays_work_until_it_thaws():
    """A known limit: nobody wakes a sleeper while a worker counts as searching. `frozen` shows that the work ends."""
    with pytest.raises(Failure, match="delayed"):
        Check(frozen_worker(searchers_delay_nothing), preemptions=0, freezes=1).search(Core())


LAST_LOOK = "if not _compiled_work_is_waiting(pool):"
HAND_ON = "if _compiled_work_is_waiting(pool) or (found != LANE and lane_has_work(pool.lane)):"
PUT, WAKE = "put(pool.inbox, item)", "wake_one(pool.idlers)"
ANNOUNCE = "parker.asleep.store(1, SEQ_CST)"
WATCH = "MONITOR_MICROSECONDS if monitoring else FOREVER"
GET_UP = "if not parker.asleep.compare_exchange(1, 0, SEQ_CST):\n        return False"
UNCLAIM = "run.end.compare_exchange(CLAIMED, UNCLAIMED, ACQ_REL)"
REWIND, PUBLISH = "rewind(run)", "publish_roots(pool, run, False, True)"
RETIRE = "leaver.retired.store(1, SEQ_CST)"


@each_bug(
    no_last_look=(compiled_meets_sleep, "worker", LAST_LOOK, "if True:", "deadlock"),
    no_last_look_at_the_lane=(
        python_meets_sleep,
        "worker",
        "if not lane_has_work(lane):\n            park",
        "if True:\n            park",
        "deadlock",
    ),
    wakes_before_publishing=(
        compiled_meets_sleep,
        "dependencies",
        f"{PUT}\n        {WAKE}",
        f"{WAKE}; {PUT}",
        "deadlock",
    ),
    waking_has_no_fence=(buffered_stealing, "parking", "fence(SEQ_CST)\n    if idlers", "if idlers", "deadlock"),
    the_backlog_has_no_fence=(buffered_lane, "lane", "        fence(SEQ_CST)\n", "", "deadlock"),
    the_finder_wakes_nobody=(two_runs, "worker", HAND_ON, "if False:", "deadlock"),
    the_finder_forgets_the_lane=(
        both_sides_at_once,
        "worker",
        HAND_ON,
        "if _compiled_work_is_waiting(pool):",
        "deadlock",
    ),
    sharing_wakes_nobody=(stealing, "compiled_tasks", "if shared:", "if False:", "deadlock"),
    the_server_wakes_no_monitor=(stalled_lane, "worker", "        _keep_lane_monitored(pool)\n", "", "deadlock"),
    nobody_joins_a_stall=(stalled_lane, "worker", "now - last_moved > STALL_NS", "False", "livelock"),
    the_monitor_never_wakes=(watched_lane, "worker", WATCH, "FOREVER", "deadlock"),
    the_watch_never_ends=(watched_lane, "worker", "lane.is_monitored.store(0, SEQ_CST)", "pass", "deadlock|miscounted"),
    both_get_the_sleeper_up=(two_runs, "parking", GET_UP, "parker.asleep.store(0, SEQ_CST)", "deadlock|miscounted"),
    sleeps_as_a_searcher=(two_runs, "parking", f"{ANNOUNCE}\n    stop_searching(idlers)", ANNOUNCE, "deadlock"),
    retires_after_waking=(closing, "entry", RETIRE, f"parking.unpark(leaver.parker); {RETIRE}; return", "deadlock"),
    the_claim_is_dropped_blindly=(claimed_compiled, "entry", UNCLAIM, "run.end.store(UNCLAIMED, SEQ_CST)", "deadlock"),
    the_claim_outlives_the_spin=(claimed_compiled, "entry", UNCLAIM, "pass", "deadlock"),
    publishes_before_rewinding=(
        mixed_loop,
        "runs",
        f"{REWIND}\n        if {PUBLISH}",
        f"if ({PUBLISH}, {REWIND})[0]",
        "deadlock|too early",
    ),
    ends_the_run_too_early=(
        stealing,
        "dependencies",
        "ACQ_REL) == finished",
        "ACQ_REL) <= finished + 2",
        "freed|doubled",
    ),
)
def test_a_seeded_bug_is_caught(case, bug):
    case.catches(*bug)
