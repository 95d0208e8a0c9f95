"""Functions that bring data of their own, hide an operator, or return before their body has run."""

import asyncio
import dataclasses
import functools
import itertools
import operator
import sys
from functools import partial

import numba
import numpy as np
import pytest

import taskgraph as tg
from executors import NPUExecutor, npu
from taskgraph.device import Access
from tests.helpers import cpu, edges, inc, nothing, same, value


@tg.op
def bump(x: tg.InOut, by: float = 1.0):
    x += by


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def labelled(function):
    @functools.wraps(function)
    def wrapper(label, *args):
        return function(*args)

    return wrapper


class Timed:
    def __init__(self, function):
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args, **kwargs):
        return self.__wrapped__(*args, **kwargs)


BUMPS = {
    "partial": lambda g, a: g.add(partial(bump, by=1), a),
    "partial that binds the array": lambda g, a: g.add(partial(bump, a)),
    "partial that binds it by name": lambda g, a: g.add(partial(bump, x=a), kwargs={"by": 1}),
    "partial that binds a Task": lambda g, a: g.add(partial(bump, by=g.add(inc, 0)), a),
    "__call__": lambda g, a: g.add(bump.__call__, a),
    "wrapper": lambda g, a: g.add(logged(bump), a),
    "wrapper, by name": lambda g, a: g.add(logged(bump), kwargs={"x": a}),
    "wrapper, marked": lambda g, a: g.add(logged(bump), tg.update(a)),
    "two wrappers": lambda g, a: g.add(logged(Timed(bump)), a),
    "object": lambda g, a: g.add(Timed(bump), a),
    "wrapper with other parameters": lambda g, a: g.add(labelled(bump), "label", a),
    "partial of a wrapper": lambda g, a: g.add(partial(logged(bump), a)),
    "wrapper of a partial": lambda g, a: g.add(logged(partial(bump, by=1)), a),
    "wrapper with an output": lambda g, a: g.add(logged(tg.ops.add), np.zeros(3), 1, a, retries=1),
    "group": lambda g, a: g.add_many(partial(bump, a), 2, edges=([0], [1]))[1],
    "partial that binds a mark": lambda g, a: g.add(partial(operator.iadd, tg.update(a)), 1),
}


@pytest.mark.parametrize("check", [False, 2])
@pytest.mark.parametrize("add", BUMPS.values(), ids=BUMPS)
def test_marks_are_seen_through_partials_and_wrappers(add, check):
    a, g = np.zeros(3), tg.Graph()
    writer = add(g, a)
    total = g.add(np.sum, a)
    assert (writer, total) in edges(g)
    with cpu(check=check) as rt:
        assert rt.run(g)[total] == 3


def test_a_partial_of_an_operator_goes_to_a_device():
    with tg.Runtime(NPUExecutor()) as rt:
        assert value(rt, partial(tg.ops.axpy, 2), np.float32([1]), np.float32([3]), on="npu") == 5


def test_a_wrapper_still_runs_and_its_readers_stay_apart():
    x, calls, g = np.ones(2), [], tg.Graph()
    counted = functools.wraps(tg.ops.relu)(lambda *args: calls.append(1) or tg.ops.relu(*args))
    for _ in range(2):
        g.add(counted, x, np.empty(2))
    tg.run(g)
    assert (calls, edges(g)) == ([1, 1], set())


def test_the_value_of_a_wrapped_operator_stands_for_what_it_wrote():
    a, g = np.zeros(3), tg.Graph()
    last = a
    for _ in range(50):
        last = g.add(logged(bump), last)
    total, later = g.add(np.sum, last), g.add(bump, a)
    assert (total, later) in edges(g)
    assert len(g._table.operands) < 3 * len(g)  # a chain doesn't pile up its predecessors
    with cpu(check=2) as rt:
        assert rt.run(g)[total] == 150


def test_an_array_that_a_wrapper_hides_is_refused():
    with pytest.raises(tg.GraphError, match="'x' is bound by a partial inside a wrapper"):
        tg.Graph().add(logged(partial(bump, np.zeros(3))))


@dataclasses.dataclass(frozen=True)
class Scale:
    by: object

    def __call__(self, x):
        return self.by * x


def test_a_function_may_hold_tasks():
    g = tg.Graph()
    two = g.add(inc, 1)
    named = functools.update_wrapper(partial(operator.mul, two), inc)
    tasks = [g.add(function, 3) for function in (partial(operator.mul, two), named, Scale(two), partial(Scale(two)))]
    group = g.add_many(partial(pow, two), 3)
    run = tg.run(g)
    assert ([run[task] for task in tasks], run[group]) == ([6] * 4, [1, 2, 4])
    assert [task.name for task in tasks[:3]] == ["mul#1", "inc#2", "Scale#3"]


def test_an_array_that_a_partial_binds_is_read():
    a, g = np.zeros(3), tg.Graph()
    writer, reader = g.add(bump, a), g.add(partial(np.sum, a))
    assert (writer, reader) in edges(g)


def test_odd_callables_run_as_before():
    class Remote:
        __hash__ = None

        def __getattr__(self, name):
            return self if name == "__wrapped__" else {}[name]

        def __call__(self, x):
            return 2 * x

    other = tg.Graph().add(nothing)
    for function in Remote(), operator.methodcaller("__mul__", 2), functools.cache(lambda x: 2 * x), (2).__mul__:
        assert value(tg, function, 3) == 6
    assert value(tg, partial(operator.is_, other), None) is False


# Operators that would never run their bodies.


async def coroutine(x: tg.In, out: tg.Out):
    out[...] = x


def generator(x: tg.In, out: tg.Out):
    yield


async def async_generator(x: tg.In, out: tg.Out):
    yield


class AsyncCallable:
    async def __call__(self, x: tg.In, out: tg.Out):
        pass


@pytest.mark.parametrize("body", [coroutine, generator, async_generator, partial(coroutine), AsyncCallable()])
def test_an_operator_that_would_not_run_is_refused(body):
    with pytest.raises(TypeError, match="would never run its body"):
        tg.op(body)
    with pytest.raises(TypeError, match="would never run its body"):
        tg.op(bump.reference).register("cpu", body)


def test_a_wrapper_must_run_an_async_body_to_its_end():
    with pytest.raises(TypeError, match="would never run its body"):
        tg.execute(tg.op(logged(coroutine), out=same), np.ones(2))
    blocking = functools.wraps(coroutine)(lambda *args: asyncio.run(coroutine(*args)))
    assert tg.execute(tg.op(blocking, out=same), np.ones(2)).tolist() == [1, 1]


# Values that go on using their arguments.


def rows(a):
    yield from a


@numba.njit
def compiled_rows(a):
    yield a.sum()


async def total_later(a):
    return a.sum()


class Reader:
    def rows(self, a):
        yield from a


def through_include(g, a):
    part = tg.Graph()
    total = part.add(sum, part.input("rows"))
    return g.include(part, {"rows": g.add(rows, a)})[total]


def included_whole(g, a):
    part = tg.Graph()
    lazy = part.add(rows, part.input("a"))
    return g.add(sum, g.include(part, {"a": a})[lazy])


TOTALS = {
    "generator": lambda g, a: g.add(sum, g.add(rows, a)),
    "by name": lambda g, a: g.add(sum, g.add(rows, kwargs={"a": a})),
    "wrapped": lambda g, a: g.add(sum, g.add(logged(rows), a)),
    "method": lambda g, a: g.add(sum, g.add(Reader().rows, a)),
    "partial": lambda g, a: g.add(sum, g.add(partial(rows, a))),
    "chain": lambda g, a: g.add(sum, g.add(rows, g.add(rows, g.add(rows, a)))),
    "map": lambda g, a: g.add(sum, g.add(map, float, a)),
    "iter": lambda g, a: g.add(sum, g.add(iter, a)),
    "from_iterable": lambda g, a: g.add(sum, g.add(itertools.chain.from_iterable, [a])),
    "tee": lambda g, a: g.add(sum, g.add(itertools.tee, a)[1]),
    "in a list": lambda g, a: g.add(lambda held: sum(held[0]), [g.add(rows, a)]),
    "group": lambda g, a: g.add(sum, g.add_many(lambda i, a: (yield from a), 2, a)[1]),
    "coroutine": lambda g, a: g.add(asyncio.run, g.add(total_later, a)),
    "compiled": lambda g, a: g.add(sum, g.add(compiled_rows, a)),
    "given to an included graph": through_include,
    "made in an included graph": included_whole,
}


@pytest.mark.parametrize("add", TOTALS.values(), ids=TOTALS)
def test_whoever_consumes_a_generator_reads_its_arguments(add):
    a, g = np.ones(4), tg.Graph()
    g.add(sum, [1])  # so that the function is one that has been recorded in line
    total = add(g, a)
    writer = g.add(np.copyto, tg.write(a), 100)
    assert (total, writer) in edges(g)
    with cpu(check=2) as rt:
        assert rt.run(g)[total] == 4


def test_a_generator_sees_what_a_device_wrote_before_it_was_consumed():
    g = tg.Graph()
    a = g.add(np.ones, 4, np.float32)
    lazy = g.add(rows, a)
    g.add(tg.ops.add, a, 1, a, on="npu")
    total = g.add(sum, lazy)
    with tg.Runtime(NPUExecutor()) as rt:
        assert rt.run(g)[total] == 8


def test_whoever_consumes_a_generator_writes_what_it_writes():
    def fill(a):
        for i in range(len(a)):
            a[i] = 1
            yield i

    a, g = np.zeros(4), tg.Graph()
    consumer, total = g.add(list, g.add(fill, tg.write(a))), g.add(np.sum, a)
    assert (consumer, total) in edges(g)
    with cpu(check=2) as rt:
        assert rt.run(g)[total] == 4


def test_tasks_that_take_turns_at_a_generator_only_read_its_arguments():
    g = tg.Graph()
    lazy = g.add(rows, g.input("a"))
    taken = [g.add(next, tg.update(lazy)) for _ in range(3)]
    run = tg.run(g, {"a": np.frombuffer(b"abc", np.uint8)})  # read-only
    assert bytes(run[task] for task in taken) == b"abc"


def test_a_generator_over_data_that_nothing_writes_is_left_alone():
    a, g = np.ones(4), tg.Graph()
    lazy = g.add(rows, a)
    totals = [g.add(sum, g.add(rows, a)) for _ in range(2)]
    assert len(edges(g)) == 2
    run = tg.run(g)
    assert [sum(run[lazy]), *(run[total] for total in totals)] == [4, 4, 4]


# Annotations that name what was imported only for type checkers.


@pytest.mark.parametrize(
    "header",
    [
        "from __future__ import annotations",
        pytest.param("", marks=pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations aren't lazy yet")),
    ],
)
def test_annotations_need_not_evaluate(header):
    source = """
def scale(x: In, by: float, note: Missing | None, out: tg.Out | None) -> Missing[int]:
    out[...] = x * by

def plain(values: Missing.Thing) -> Missing:
    return values[0]
"""
    names = {"__name__": "annotated"}
    exec(header + source, names)
    op = tg.op(names["scale"], out=lambda x, by, note: x)
    assert [access for _, access in op.parameters] == [Access.READ, None, None, Access.WRITE]
    npu.Kernel(names["scale"])
    g = tg.Graph()
    first = g.add(names["plain"], g.add(list, g.add(logged(op), np.ones(2), 3, None)))
    assert "values" in g.to_dot()
    with cpu(check=2) as rt:
        assert rt.run(g)[first] == 3
