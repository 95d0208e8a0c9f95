import dataclasses
import operator
import threading

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_array_equal

import taskgraph as tg
from tests.helpers import PATIENCE, cpu, nothing, single, throw, value
from tests.programs import Program

DTYPES = ["f2", "f4", "f8", ">f4", "c8", "c16", "?", "u1", "i2", "i4", "i8", "M8[s]", "O"]


@pytest.fixture(scope="module")
def rt():
    with cpu(check=7) as runtime:
        yield runtime


def race(rt, g, inputs=None):
    with pytest.raises(tg.RunError) as caught:
        rt.run(g, inputs, keep_going=True)
    (error,) = caught.value.exceptions
    assert isinstance(error, tg.RaceError) and "check=7" in caught.value.__notes__[0]
    return str(error)


def bump(step, counts):
    counts[0] += step


@dataclasses.dataclass
class Tally:
    n: int = 0


@pytest.mark.parametrize("fn", [bump, njit(bump)])
def test_an_undeclared_write_names_the_task_the_argument_and_the_fix(rt, fn):
    a, g = np.zeros(3), tg.Graph()
    for _ in range(5):
        g.add(np.sort, a)
    g.add(fn, 1, a, name="sloppy")
    assert race(rt, g) == (
        "task 'sloppy' changed its argument 2 ('counts'), which isn't marked for that; pass it as tg.update(...)"
    )


@pytest.mark.parametrize(
    ("datum", "change"),
    [
        ([1], lambda x: x.append(2)),
        ({"k": [np.zeros(2)]}, lambda x: x["k"][0].fill(-0.0)),
        ({"k": 1}, lambda x: x.update(k=2)),
        (set(), lambda x: x.add(1)),
        (bytearray(2), lambda x: x.__setitem__(0, 1)),
        (Tally(), lambda x: setattr(x, "n", 1)),
        (np.array([None]), lambda x: x.fill(1)),
    ],
)
def test_undeclared_writes_to_containers_and_records(rt, datum, change):
    assert "argument 'x'" in race(rt, single(change, kwargs={"x": datum})[0])


def test_a_write_that_strays_from_its_marked_part(rt):
    def spill(whole, part, stray):
        part[...] = 1
        whole[3] += stray

    a = np.full(4, 5.0)
    value(rt, spill, a, tg.write(a[:2]), 0)
    assert "argument 1 ('whole')" in race(rt, single(spill, a, tg.write(a[:2]), 1)[0])
    assert_array_equal(a, [1, 1, 5, 6])


@pytest.mark.parametrize("dtype", DTYPES)
def test_unwritten_elements_are_found_and_keep_their_values(rt, dtype):
    def all_but_a_column(out):
        out[:, :-1] = np.zeros((), out.dtype)

    a = np.ones((40, 60), dtype)[::2].T
    message = race(rt, single(all_but_a_column, tg.write(a))[0])
    assert "argument 1 ('out') unwritten" in message and "tg.update" in message
    assert_array_equal(a[:, -1], np.ones(60, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_whole_writes_of_any_values_pass(rt, dtype):
    for seed in range(5):
        source = np.random.default_rng(seed).integers(0, 256, 20_000).astype(dtype)
        out = np.empty_like(source)
        value(rt, np.copyto, tg.write(out), source)
        assert_array_equal(out, source)


def test_reading_what_is_marked_as_overwritten(rt):
    assert "1 of the 1 elements" in race(rt, single(operator.iadd, tg.write(np.zeros(1)), 1)[0])


def test_a_task_that_fails_leaves_no_poison(rt):
    a = np.arange(9.0)
    with pytest.raises(tg.RunError):
        value(rt, throw, OSError, tg.write(a))
    assert_array_equal(a, np.arange(9.0))


def test_an_operator_is_told_to_change_its_annotation(rt):
    @tg.op
    def half_done(x: tg.In, out: tg.Out):
        out[:1] = x[:1]

    assert "tg.InOut" in race(rt, single(half_done, np.ones(2), np.ones(2))[0])


@pytest.mark.parametrize("source", ["captured", "input", "value"])
@pytest.mark.parametrize("written", ["argument", "result", None])
def test_a_returned_view_is_a_race_only_if_written_later(rt, source, written):
    g = tg.Graph()
    a = {"captured": lambda: np.zeros(4), "input": lambda: g.input("x"), "value": lambda: g.add(np.zeros, 4)}[source]()
    inputs = {"x": np.zeros(4)} if source == "input" else None
    g.add(bump, 1, tg.update(a))
    view = g.add(lambda x: {"half": x[:2]}, a, name="viewer")
    g.add(nothing, view)
    g.add(bump, 1, tg.update({"argument": a[1:], "result": view["half"], None: a[2:]}[written]), name="writer")
    if written is None:
        assert rt.run(g, inputs).done()
    else:
        assert race(rt, g, inputs).startswith(
            "task 'viewer' returned its argument 1 ('x'), or a view of it, which task 'writer'"
        )


def test_a_continuation_may_write_only_what_its_task_may(rt):
    def delegate(a):
        return tg.Graph().add(np.copyto, tg.write(a), 1, name="inner")

    a = np.zeros(3)
    assert "'inner' writes to its argument 1 ('a')" in race(rt, single(delegate, a)[0])
    value(rt, delegate, tg.write(a))
    assert_array_equal(a, 1)


def test_a_group_overwrites_an_array_together(rt):
    a, g = np.zeros(5), tg.Graph()
    g.add_many(lambda i, out: out.__setitem__(i, i), 5, tg.write(a))
    rt.run(g)
    assert_array_equal(a, np.arange(5))


def test_readers_that_wait_for_each_other_still_finish(rt):
    barrier, a, g = threading.Barrier(2), np.zeros(2), tg.Graph()
    tasks = [g.add(lambda a: barrier.wait(PATIENCE), a) for _ in range(2)]
    run = rt.run(g)
    assert {run[task] for task in tasks} == {0, 1}


def test_correct_programs_pass_and_give_the_same_results():
    with tg.Runtime(check=3) as runtime:
        for seed in range(10):
            Program(seed, kinds=("cpu", "npu")).check(runtime)


def test_the_printed_seed_repeats_the_shuffled_order(capsys):
    def order(check):
        log, g = [], tg.Graph()
        g.add_many(log.append, 30)
        with cpu(1, check=check) as runtime:
            runtime.run(g)
        return log

    first = order(True)
    seed = int(capsys.readouterr().err.split("check=")[1].split()[0])
    assert first == order(seed) != order(seed + 1) and first != sorted(first) == order(False)


@pytest.mark.parametrize(
    "returned",
    [lambda g: [g.add(abs, 1), g.add(abs, 2)], lambda g: {"k": g.add(abs, 1)[0]}, lambda g: g.add_many(abs, 2)],
)
def test_returned_tasks_that_never_run_are_warned_of(returned):
    with cpu(check=2) as rt, pytest.warns(RuntimeWarning, match="'lambda#0' returned.*'inner' never runs") as caught:
        value(rt, lambda: returned(tg.Graph("inner")))
    assert caught[0].filename.endswith("helpers.py")  # where the task was added


def test_tasks_that_come_with_their_graph_or_have_run_are_not():
    def built():
        g = tg.Graph()
        return g, g.add(abs, -1)

    def ran():
        g, task = built()
        return [task, tg.run(g)[task]]

    with cpu(check=2) as rt:
        g, task = value(rt, built)
        assert rt.run(g)[task] == value(rt, ran)[1] == len(value(rt, lambda: built()[0])) == 1


class Settings:
    def __init__(self, size):
        self.size = size


@pytest.mark.parametrize("hide", [Settings, lambda task: np.array([task], object), lambda task: iter([task])])
def test_a_task_that_arrives_in_place_of_its_value_is_warned_of(hide):
    g = tg.Graph()
    g.add(id, hide(g.add(abs, 1)))
    with cpu(check=2) as rt, pytest.warns(RuntimeWarning, match="gets <Task 'abs#0'> itself, not its value"):
        rt.run(g)


@pytest.mark.parametrize("rows", [lambda a: (x for x in a), lambda a: map(float, a[:]), lambda a: a.flat])
def test_an_iterator_over_an_argument_that_is_written_later(rt, rows):
    def build(ordered):
        a, g = np.ones(4), tg.Graph()
        total = g.add(sum, g.add(rows, a))
        g.add(np.copyto, tg.write(a), 100, after=[total] * ordered)
        return g, total

    assert "goes on reading its argument 1" in race(rt, build(False)[0])
    g, total = build(True)
    assert rt.run(g)[total] == 4
