"""Functions, arguments, results and marks, on their way to a worker process and back."""

import collections
import dataclasses
import gc
import operator
import os
import random
import sys
import threading
import types
from pathlib import Path

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor, ProcessExecutor
from executors.process import shared_empty
from taskgraph.device import DeviceError
from tests.executors.process.remote import PATIENCE, counters, error_of, value, wait_until
from tests.helpers import script
from tests.programs import Program

LARGE = 50_000


@pytest.mark.parametrize(
    "x",
    [0, -5, 2**63 - 1, 2**63, -(2**63), True, None, 1.5, float("inf"), "é", b"x" * 200_000, (1, [2]), np.float32(2)],
    ids=lambda x: repr(x)[:20],
)
def test_a_value_comes_back_as_it_was(rt, x):
    result = value(rt, lambda x: x, x)
    assert (type(result), result) == (type(x), x)


def test_closures_keywords_containers_and_items(rt):
    g, offset = tg.Graph(), 10
    pair = g.add(divmod, 7, 2, on="process")
    here = g.add(os.getpid)
    task = g.add(
        lambda parts, *, pid: (sum(parts) + offset, pid != os.getpid()),
        [pair[0], pair[1]],
        kwargs={"pid": here},
        on="process",
    )
    assert rt.run(g)[task] == (14, True)


def test_a_script_needs_no_guard_and_keeps_its_classes():
    printed = script("""
        import sys, taskgraph as tg
        print("started")
        scale = 2
        class Point:
            def scaled(self):
                return scale
        def make():
            print("in the worker")
            return Point(), scale, "numba" in sys.modules
        g = tg.Graph()
        task = g.add(make, on="process")
        sys.stdout.flush()
        tg.run(g)
        scale = 3
        point, seen, has_numba = tg.run(g)[task]
        scale = 4
        print(type(point) is Point, seen, point.scaled(), has_numba)
    """)
    assert printed.splitlines() == ["started", "in the worker", "in the worker", "True 3 4 False"]


def test_a_task_sees_the_present_folder_environment_path_and_errstate(rt, tmp_path, monkeypatch):
    value(rt, abs, 1)
    (tmp_path / "written_late.py").write_text("X = 5")
    with monkeypatch.context() as patch, np.errstate(divide="raise"):
        patch.chdir(tmp_path)
        patch.setenv("COLOUR", "red")
        patch.syspath_prepend(tmp_path)
        seen = value(rt, lambda: (Path.cwd(), os.environ["COLOUR"], __import__("written_late").X))
        assert seen == (tmp_path, "red", 5)
        assert type(error_of(rt, np.divide, 1, 0)) is FloatingPointError
    assert value(rt, os.getenv, "COLOUR") is None


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("dtype", ["f4", ">i2", "M8[s]", "U3", "i1,f8", object])
def test_arrays_keep_their_dtype_and_order(rt, size, dtype):
    x = np.asfortranarray(np.arange(2 * size).reshape(2, size).astype(dtype))
    result = value(rt, lambda x: {"x": x, "part": x[::-1, ::2]}, x)
    assert_array_equal(result["x"], x, strict=True)
    assert_array_equal(result["part"], x[::-1, ::2], strict=True)
    assert result["x"].flags.f_contiguous and result["x"].flags.writeable


def test_a_result_is_not_overwritten_by_the_next(rt):
    results = [value(rt, np.full, LARGE, number) for number in range(4)]
    assert [set(result) for result in results] == [{0}, {1}, {2}, {3}]


def test_an_argument_that_a_task_keeps_is_not_overwritten():
    with tg.Runtime(ProcessExecutor(1)) as rt:
        value(rt, lambda x: setattr(sys, "kept", x), np.ones(LARGE))
        assert value(rt, lambda x: sys.kept.sum(), np.zeros(LARGE)) == LARGE


@pytest.mark.parametrize("kinds", [("process",), ("process", "process", "cpu", "npu")], ids="-".join)
@pytest.mark.parametrize("shares", [False, True])
def test_random_programs_equal_a_plain_loop(kinds, shares, monkeypatch):
    with tg.Runtime(CPUExecutor(threads=2), NPUExecutor(), ProcessExecutor(1)) as rt:
        for seed in range(8):
            with monkeypatch.context() as patch:
                if shares:
                    patch.setattr(np, "zeros", shared_empty)
                program = Program(seed, kinds)
            program.check(rt)


@pytest.mark.parametrize("make", [np.empty, shared_empty])
def test_marks_on_views_change_only_those(rt, make):
    a, g = make((300, 300)), tg.Graph()
    a[:] = 1
    for column in range(0, 300, 2):
        g.add(operator.iadd, tg.update(a[:, column]), column, on="process")
    g.add(np.add, a[:-1, 1], a[1:, 1], tg.write(a[1:, 1]), on="process")
    g.add(lambda part: part.__setitem__(0, 7), tg.write(a[:, 3]), on="process")
    expected = np.ones((300, 300))
    expected[:, ::2] += range(0, 300, 2)
    expected[1:, 1], expected[0, 3] = 2, 7
    rt.run(g)
    assert_array_equal(a, expected)


def test_arguments_that_overlap_still_do(rt):
    a = np.zeros(6)
    assert value(rt, lambda part, whole: (part.fill(1), whole["a"].sum())[1], tg.write(a[::2]), {"a": a}) == 3
    assert value(rt, operator.iadd, tg.update(a), 1) is a


@dataclasses.dataclass
class Tracker:
    history: list
    state: np.ndarray
    count: int = 0

    def step(self, x):
        self.history.append(x)
        self.state += x
        self.count += 1
        return self.history


def test_an_object_is_updated_in_place_with_all_that_it_holds(rt):
    history, state = [], np.zeros(2)
    tracker, g = Tracker(history, state), tg.Graph()
    steps = [g.add(Tracker.step, tg.update(tracker), x, on="process") for x in (1, 2, 3)]
    assert rt.run(g)[steps[-1]] is history is tracker.history
    assert (history, state.tolist(), tracker.count, tracker.state is state) == ([1, 2, 3], [6, 6], 3, True)


class Slotted:
    __slots__ = ("a", "b")


@pytest.mark.parametrize(
    ("make", "change", "look"),
    [
        (lambda: [1], lambda x: x.append(2), list),
        (lambda: [np.zeros(2)], lambda x: (x[0].fill(1), x.append(2)), repr),
        (lambda: {"a": [1]}, lambda x: (x["a"].append(2), x.update(b=1)), dict),
        (lambda: collections.OrderedDict(a=1, b=2, c=3), lambda x: (x.move_to_end("a"), x.pop("c")), repr),
        (lambda: {1}, lambda x: x.add(2), set),
        (lambda: collections.Counter("aab"), lambda x: x.update("bc"), dict),
        (lambda: collections.deque([1], 2), lambda x: x.extend([2, 3]), list),
        (lambda: bytearray(b"ab"), lambda x: x.reverse(), bytes),
        (types.SimpleNamespace, lambda x: setattr(x, "a", 1), repr),
        (Slotted, lambda x: setattr(x, "b", 1), lambda x: x.b),
        (lambda: np.array([1, "a"], object), lambda x: x.fill("b"), list),
        (lambda: np.ma.array([1, 2]), lambda x: x.__setitem__(0, np.ma.masked), repr),
        (lambda: np.random.default_rng(1), lambda x: x.random(), lambda x: x.random()),
        (lambda: random.Random(1), lambda x: x.random(), lambda x: x.random()),
    ],
)
def test_what_is_written_comes_back(rt, make, change, look):
    remote, local = make(), make()
    value(rt, change, tg.update(remote))
    change(local)
    assert look(remote) == look(local)


def test_an_iterator_inside_a_written_object_goes_on(rt):
    def draw(state):
        return next(state.ids), next(state.queues[0]), next(state.named["a"])

    state = types.SimpleNamespace(ids=iter(range(9)), queues=[iter("ab")], named={"a": iter([5, 6])})
    assert [value(rt, draw, tg.update(state)) for _ in range(2)] == [(0, "a", 5), (1, "b", 6)]
    stuck = error_of(rt, lambda held: next(held[0][0]), tg.update([(iter([1]),)]))
    assert "list_iterator inside a tuple" in str(stuck)


def test_another_librarys_array_is_written_in_place(rt):
    class Tensor:
        shape = (2,)
        __array_interface__ = property(lambda self: self.data.__array_interface__)

        def __init__(self, data):
            self.data = data

        def __reduce__(self):
            return Tensor, (self.data,)

    data = np.zeros(2)
    for target, find in (Tensor(data), lambda x: x), ([Tensor(data)], lambda x: x[0]):
        value(rt, lambda x, find: operator.iadd(find(x).data, 1).sum(), tg.update(target), find)
    assert data.tolist() == [2, 2]


@pytest.mark.parametrize("order", "CF")
def test_a_new_view_of_a_written_array_is_still_a_view(rt, order):
    def advance(ring):
        ring.rest = ring.rest[1:]
        ring.rest += 1

    whole = np.zeros((3, 2), order=order)
    ring = types.SimpleNamespace(whole=whole, rest=whole)
    for _ in range(2):
        value(rt, advance, tg.update(ring))
    assert whole[:, 1].tolist() == [0, 1, 2]


def test_a_child_that_a_task_forks_doesnt_answer_for_it(rt):
    def forking():
        if not (pid := os.fork()):
            sys.exit(3)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert value(rt, forking) == 3


def test_a_write_that_cannot_come_back_is_refused_or_stays_here(rt):
    assert "writes to a list_iterator" in str(error_of(rt, next, tg.update(iter([1]))))
    g = tg.Graph()
    task = g.add(lambda x: (next(x), os.getpid()), tg.update(iter([1])), on=("process", "cpu"))
    run = rt.run(g)
    assert run[task] == (1, os.getpid())
    assert "can't be copied back from a process" in run.explain(task)


def test_compiled_functions_go_where_they_are_told():
    double, g = numba.njit(lambda x: 2 * x), tg.Graph()
    tasks = [g.add(double, i, on="process" if i == 700 else None) for i in range(1000)]
    total = g.add(operator.add, tasks[1], tasks[700], on="process")
    with tg.Runtime(ProcessExecutor(1), trace=True) as rt:
        run = rt.run(g)
    assert run[total] == 1402 and sum(span.device == "process:0" for span in run.trace.spans) == 2


def test_accumulating_and_resources():
    total, g = np.zeros(2), tg.Graph()
    for number in range(20):
        g.add(operator.iadd, tg.accumulate(total), number, on="process", needs={"db": 1})
    with tg.Runtime(ProcessExecutor(2), resources={"db": 1}) as rt:
        rt.run(g)
    assert_array_equal(total, [190, 190])


def test_a_shared_array_is_never_copied(rt):
    a = shared_empty((4, 6), np.int32)
    a[:] = 0
    assert type(a) is np.ndarray
    back = value(rt, lambda part: (part.fill(3), part[1:])[1], a.T[::-2])  # with no mark, a copy would stay there
    assert a[0].tolist() == [0, 3, 0, 3, 0, 3]
    assert np.shares_memory(back, a) and back.strides == a.T[::-2].strides
    assert value(rt, np.sum, [counters() + 1 for _ in range(3)] + [counters() for _ in range(210)]) == 3
    assert value(rt, np.shape, shared_empty((0, 2))) == (0, 2)
    assert value(rt, lambda: counters(LARGE)).sum() == 0


def test_bad_shared_arrays_are_refused():
    with pytest.raises(TypeError, match="can't share"):
        shared_empty(3, object)
    with pytest.raises(ValueError, match="negative"):
        shared_empty(-1)


@pytest.mark.skipif(not hasattr(os, "memfd_create") or sys.platform != "linux", reason="looks for memfds in /proc")
def test_idle_workers_let_go_of_shared_memory_and_none_is_in_dev_shm():
    def maps():
        return Path(f"/proc/{pid}/maps").read_text()

    with tg.Runtime(ProcessExecutor(1)) as rt:
        pid, busy = value(rt, lambda *_: (os.getpid(), Path("/proc/self/maps").read_text()), counters(), np.ones(LARGE))
        assert busy.count("memfd:taskgraph") >= 4 and "/dev/shm" not in busy
        gc.collect()
        wait_until(lambda: maps().count("memfd:taskgraph") == 1)  # its board
        assert value(rt, np.sum, np.ones(LARGE)) == LARGE


class Homesick:
    def __init__(self, parent, array):
        self.parent, self.array = parent, array

    def __setstate__(self, state):
        assert os.getpid() != state["parent"], "came home"
        vars(self).update(state)


@pytest.mark.parametrize("size", [2, LARGE])
def test_a_value_that_only_process_tasks_use_does_not_come_home(rt, size):
    g = tg.Graph()
    made = [g.add(lambda pid, n: Homesick(pid, np.full(size, n)), os.getpid(), n, on="process") for n in range(12)]
    total = g.add(lambda parts: sum(part.array.sum() for part in parts), made, on="process")
    for _ in range(3):
        assert rt.run(g)[total] == 66 * size
    g.add(id, made[0])
    with pytest.raises(tg.RunError) as caught:
        rt.run(g)
    assert caught.group_contains(DeviceError, match="result can't be unpickled.*came home")


def test_more_values_than_can_stay_in_shared_memory(rt):
    g = tg.Graph()
    made = [g.add(np.full, LARGE, 0, on="process")]
    for _ in range(100):
        made.append(g.add(np.add, made[-1], 1, on="process"))
    last = g.add(lambda parts: [int(part[-1]) for part in parts], made, on="process")
    assert rt.run(g)[last] == list(range(101))


def test_many_small_tasks_of_mixed_results(rt):
    def mixed(i):
        return [i, i / 2, None, str(i), np.int8(1)][i % 5]

    g = tg.Graph()
    tasks = [g.add(mixed, i, on="process") for i in range(6000)]
    for _ in range(2):
        run = rt.run(g)
        assert [run[task] for task in tasks] == [*map(mixed, range(6000))]


def test_a_slow_task_holds_up_none_of_its_batch(rt):
    def step(flags, i, slow):
        flags[i] = 1
        if i == 100 and slow[0]:
            wait_until(flags.all)

    flags, slow, g = counters(401), counters(), tg.Graph()
    tasks = [g.add(step, flags, i, slow, on="process") for i in range(400)]
    g.add(step, flags, 400, slow, after=[tasks[99]])
    for slow[0] in 0, 0, 1:  # it learns that they are tiny
        flags[:] = 0
        rt.submit(g).wait(PATIENCE)
    assert flags.all()


def test_priorities_order_the_tasks_of_one_worker():
    def note(log, number):
        log[0] += 1
        log[log[0]] = number

    log, g = counters(6), tg.Graph()
    for number in 2, 5, 1, 4, 3:
        g.add(note, log, number, on="process", priority=number)
    with tg.Runtime(ProcessExecutor(1)) as rt:
        rt.run(g)
    assert log[1:].tolist() == [5, 4, 3, 2, 1]


def test_loops_streams_and_threads(rt):
    x, g = np.zeros(3), tg.Graph()
    updated = g.add(operator.iadd, tg.update(x), 1, on="process")
    done = g.add(lambda x: x[0] >= 7, updated, on="process")
    g.add(operator.not_, done, on="process")
    assert (rt.run(g, repeat=3).passes, rt.run(g, until=done).passes, x[0]) == (3, 4, 7)

    g = tg.Graph()
    task = g.add(operator.add, g.add(abs, g.input("x"), on="process"), g.add(abs, -1, on="process"), on="process")
    assert [run[task] for run in rt.stream(g, ({"x": -x} for x in range(20)))] == list(range(1, 21))
    results = collections.Counter()
    threads = [
        threading.Thread(target=lambda x=x: results.update({x: sum(rt.run(g, {"x": x})[task] for _ in range(50))}))
        for x in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert results == {0: 50, 1: 100, 2: 150, 3: 200}


def test_continuations_both_ways_and_included_graphs(rt):
    def child(on):
        return tg.Graph().add(os.getpid, on=on)

    inner, g = tg.Graph(), tg.Graph()
    negated = inner.add(operator.neg, inner.input("x"), on="process")
    tasks = g.add(child, "process"), g.add(child, None, on="process"), g.include(inner, {"x": 4})[negated]
    run = rt.run(g)
    assert os.getpid() not in (run[tasks[0]], run[tasks[1]]) and run[tasks[2]] == -4


def test_processes_are_never_chosen_unless_named(rt):
    g = tg.Graph()
    task = g.add(os.getpid)
    assert rt.run(g)[task] == os.getpid()


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="at least 1"):
        ProcessExecutor(0)
    with pytest.raises(TypeError, match="whole number"):
        ProcessExecutor(1.5)
    with pytest.raises(ValueError, match="one ProcessExecutor"):
        tg.Runtime(ProcessExecutor(), ProcessExecutor())
    with tg.Runtime(CPUExecutor()) as rt, pytest.raises(tg.GraphError, match=r"'abs#0'.*add a ProcessExecutor"):
        value(rt, abs, 1)
    g = tg.Graph()
    g.add(abs, 1, on="process:1")
    with pytest.raises(tg.GraphError, match="one device"):
        tg.run(g)
