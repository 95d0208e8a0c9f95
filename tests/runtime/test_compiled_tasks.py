"""`@njit` tasks give what calling them gives, whether a worker calls them directly or not."""

import ctypes

import numpy as np
import pytest
from numba import njit, prange
from numba.core.errors import TypingError
from numpy.testing import assert_array_equal

import taskgraph as tg
from taskgraph.core import state, trampoline
from tests.helpers import cpu, same, value

holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))


@njit
def identity(x):
    return x


@njit
def total(a):
    return float(a.sum())


def is_direct(g, task):
    return g._plan.programs[False].kinds[task._index] < state.LANE_JOIN


@pytest.mark.parametrize(
    "x", [0, -(2**63), 1.5, float("inf"), True, None, np.float32(0.1), np.int8(-3), np.uint64(2**63 - 1), 1j, "s"]
)
def test_scalars_pass_as_in_a_call(x):
    g = tg.Graph()
    first = g.add(identity, x, keep=True)
    second = g.add(identity, first, keep=True)
    third = g.add(same, second)
    run, expected = tg.run(g), identity(identity(x))
    assert [(type(run[t]), run[t]) for t in (second, third)] == [(type(expected), expected)] * 2
    assert is_direct(g, second) == (type(x) in (int, float, bool, type(None)))


def test_narrow_scalars_keep_their_type_on_the_way_in():
    square = njit(lambda x, n: np.float64(x * x) + n)
    g = tg.Graph()
    task = g.add(square, np.float32(0.1), np.int8(-3))
    assert tg.run(g)[task] == square(np.float32(0.1), np.int8(-3)) and is_direct(g, task)


def test_arrays_of_any_layout():
    a = np.arange(24.0).reshape(4, 6)
    views = [a, a.T, a[::-1, 1::2], a[:0], np.array(3.0), np.broadcast_to(a[0], (2, 6)), a.astype(np.int16)]
    g = tg.Graph()
    tasks = [g.add(total, view) for view in views]
    run = tg.run(g)
    assert [run[task] for task in tasks] == [view.sum() for view in views]
    assert all(is_direct(g, task) for task in tasks)


def test_no_call_holds_the_gil():
    probe = njit(lambda x, y=0: holds_gil())
    wide = njit(lambda x: np.int64(holds_gil()))
    g = tg.Graph()
    tasks = [g.add(wide, 1), g.add(wide, g.add(np.ones, 2)), g.add(probe, 1, kwargs={"y": 2}), g.add(probe, 1)]
    run = tg.run(g)
    assert [run[task] for task in tasks] == [0, 0, 0, 0] and wide(1) == 1
    assert value(tg, wide, 1, priority=1) == 0


def test_a_declared_signature_converts_its_arguments():
    assert value(tg, njit("float64(float32)")(lambda x: x), 0.1) == float(np.float32(0.1))


@pytest.mark.parametrize("options", [{}, {"priority": 1}, {"retries": 1}])
def test_exceptions_keep_their_type_and_message(options):
    @njit
    def refuse(n):
        if n > 0:
            raise KeyError("no room for", n)
        return 1 // n

    g = tg.Graph()
    dependent = g.add(identity, g.add(refuse, 3, name="three", **options))
    g.add(refuse, 0, **options)
    with pytest.raises(tg.RunError) as caught:
        tg.run(g, keep_going=True)
    errors = {type(error): error for error in caught.value.exceptions}
    assert errors.keys() == {KeyError, ZeroDivisionError} and errors[KeyError].args == ("no room for", 3)
    assert "'three'" in errors[KeyError].__notes__[0] and caught.value.run.state(dependent) == "skipped"


def test_a_function_that_does_not_compile_fails_its_task():
    with pytest.raises(tg.RunError) as caught:
        value(tg, njit(lambda x: x.missing), 1)
    assert isinstance(caught.value.exceptions[0], TypingError)


def test_a_wavefront_of_compiled_tasks_counts_its_paths():
    @njit
    def cell(i, paths):
        row, column = divmod(i, paths.shape[1] - 1)
        paths[row + 1, column + 1] = (paths[row, column + 1] + paths[row + 1, column]) % 1_000_003

    side = 200
    paths, expected = np.ones((2, side + 1, side + 1), np.int64)
    for i in range(side * side):
        cell(i, expected)
    index, g = np.arange(side * side).reshape(side, side), tg.Graph()
    before = np.concatenate([index[:-1].ravel(), index[:, :-1].ravel()])
    after = np.concatenate([index[1:].ravel(), index[:, 1:].ravel()])
    g.add_many(cell, side * side, tg.update(paths), edges=(before, after))
    with cpu(6) as rt:
        for _ in range(20):
            paths[1:, 1:] = -1
            rt.run(g)
            assert_array_equal(paths, expected)


def test_parallel_functions_take_turns():
    @njit(parallel=True)
    def spread(a):
        result = 0.0
        for i in prange(a.size):
            result += a[i]
        return result

    caller, g = njit(lambda a: spread(a)), tg.Graph()
    tasks = [g.add(function, np.ones(100_000)) for function in (spread, caller) * 20]
    with cpu(4) as rt:
        run = rt.run(g)
    assert {run[task] for task in tasks} == {100_000} and not any(is_direct(g, task) for task in tasks)


def test_ordinary_calls_stand_in_if_the_self_test_fails(monkeypatch):
    monkeypatch.setattr(trampoline, "_self_test_passes", lambda: False)
    g = tg.Graph()
    task = g.add(identity, g.add(identity, 4))
    assert tg.run(g)[task] == 4 and not is_direct(g, task)


@pytest.mark.parametrize("seed", range(3))
def test_a_large_graph_of_every_sort_of_call_gives_what_the_calls_give(seed):
    """Calls that are alike are prepared together, and must not be taken for those that only look alike."""
    random, grid = np.random.default_rng(seed), np.arange(12.0).reshape(3, 4)
    g, expected = tg.Graph(), {}
    for count in range(600):
        earlier = list(expected)[random.integers(len(expected))] if expected else 0
        function, argument, options = [
            (identity, count, {}),
            (identity, count / 2, {}),
            (identity, count, {"retries": 1}),
            (identity, earlier, {}),
            (same, count, {}),
            (total, grid[count % 3], {}),
            (total, grid[:, count % 4], {}),
            (identity, np.float32(count), {}),
        ][random.integers(8)]
        by_keyword = function is identity and random.random() < 0.1
        arguments = {"kwargs": {"x": argument}} if by_keyword else {}
        task = g.add(function, *[argument][by_keyword:], keep=True, **options, **arguments)
        expected[task] = function(expected[argument] if isinstance(argument, tg.Task) else argument)
    group = g.add_many(identity, 3)
    run = tg.run(g)
    assert [(type(run[task]), run[task]) for task in expected] == [(type(each), each) for each in expected.values()]
    assert run[group] == [0, 1, 2]
    assert sum(is_direct(g, task) for task in expected) > 250


def test_another_tasks_broadcast_array_causes_no_warning():
    g = tg.Graph()
    g.add(identity, 1)
    task = g.add(np.sum, np.broadcast_arrays(np.ones(3), np.ones((2, 3)))[0])
    assert tg.run(g)[task] == 6


@pytest.mark.parametrize("options", [{}, {"inline": "always"}, {"nogil": True}])
def test_a_graph_runs_the_new_code_after_recompile(options):
    gain = 1
    amplify = njit(**options)(lambda x: x * gain)
    graphs = [tg.Graph(), tg.Graph()]
    tasks = [graphs[0].add(amplify, graphs[0].add(abs, 10)), graphs[1].add(amplify, 10)]  # from Python; directly
    with cpu() as rt:
        for gain in (1, 5, 0.5):  # the last changes the result's type too
            amplify.recompile()
            assert [rt.run(g)[task] for g, task in zip(graphs, tasks, strict=True)] == [10 * gain] * 2
        plan = graphs[1]._plan
        amplify(np.ones(1))  # another overload is no reason to plan again
        rt.run(graphs[1])
        assert graphs[1]._plan is plan
