"""The checker itself: it tries what it says it tries, and its failures replay."""

import math

import pytest

from tests.core.history import ADD, EMPTY, OLDEST, Call, History
from tests.core.scheduler import Failure, exhaust, replay, sample
from tests.core.source import Core


def orders(search, **steps):
    seen = set()

    def scenario(execution):
        order = []

        def thread(name):
            return lambda: [(execution.step(), order.append(name)) for _ in range(steps[name])]

        execution.together(**{name: thread(name) for name in steps})
        seen.add("".join(order))

    search(scenario)
    return seen


def lost_update(execution):
    counter = [0]

    def increment():
        value = counter[0]
        execution.step()
        counter[0] = value + 1

    execution.together(a=increment, b=increment)
    assert counter == [2], "lost update"


def test_a_high_bound_gives_every_interleaving():
    assert len(orders(lambda scenario: exhaust(scenario, 8), a=4, b=4)) == math.comb(8, 4)
    assert len(orders(lambda scenario: exhaust(scenario, 6), a=2, b=2, c=1)) == 30


def test_the_bound_counts_preemptions():
    assert orders(lambda scenario: exhaust(scenario, 0), a=2, b=2) == {"aabb", "bbaa"}
    assert orders(lambda scenario: exhaust(scenario, 1), a=2, b=2) == {"aabb", "bbaa", "abba", "baab"}


def test_a_thread_is_frozen_at_every_step():
    seen = set()

    def scenario(execution):
        done = {"a": 0, "b": 0}

        def count(name):
            for done[name] in range(3):
                execution.step()
            done[name] = "all"

        execution.together(lambda name: seen.add((name, *done.values())), a=lambda: count("a"), b=lambda: count("b"))

    exhaust(scenario, 0, freezes=1)
    assert seen == {frozen for step in range(3) for frozen in (("a", step, "all"), ("b", "all", step))}


@pytest.mark.parametrize("search", [lambda scenario: exhaust(scenario, 1), lambda scenario: sample(scenario, 100)])
def test_a_failure_prints_a_schedule_that_replays(search):
    with pytest.raises(Failure, match="lost update") as found:
        search(lost_update)
    assert f"EXPLORE_SCHEDULE='{found.value.schedule}'" in str(found.value)
    replay(lost_update, "")
    with pytest.raises(Failure, match="lost update"):
        replay(lost_update, found.value.schedule)


def test_a_seeded_bug_whose_text_is_gone_is_an_error():
    with pytest.raises(LookupError, match="update this seeded bug"):
        Core(("deque", "no such text", ""))


@pytest.mark.parametrize("judge", [History.assert_linearizable, History.assert_nothing_was_passed_over])
@pytest.mark.parametrize("answer", [2, EMPTY])
def test_a_history_may_be_reordered_only_where_calls_overlap(judge, answer):
    history = History(None, None)
    rest = [Call(OLDEST, answer, 6, 7), Call(OLDEST, 1, 8, 9), Call(OLDEST, 2 if answer == EMPTY else EMPTY, 10, 11)]
    history.calls = [rest[0], Call(ADD, 1, 0, 7.3), Call(ADD, 2, 1, 7.6), *rest[1:]]
    judge(history)
    history.calls = [Call(ADD, 1, 0, 1), Call(ADD, 2, 2, 3), *rest]
    with pytest.raises(AssertionError, match="out of order"):
        judge(history)
