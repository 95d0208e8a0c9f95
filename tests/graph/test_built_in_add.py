"""`Graph.add` becomes a built-in method in a program that adds many tasks. Nothing but its speed may change."""

import dataclasses
import functools
import gc
import inspect
import random
import sys
import weakref
from functools import partial

import numba
import numpy as np
import pytest

import taskgraph as tg
from taskgraph.graph.graph import _PYTHON_ADD
from tests.helpers import edges, nothing, script, throw


@pytest.fixture(autouse=True)
def built_in():
    g = tg.Graph()
    for _ in range(2001):
        g.add(nothing)
    assert inspect.ismethoddescriptor(tg.Graph.add)


class Thing:
    def __call__(self, *args):
        pass

    def method(self, *args):
        pass

    def generator(self, *args):
        yield


@dataclasses.dataclass
class Box:
    item: object


@functools.wraps(tg.ops.relu)
def wrapper(*args):
    return tg.ops.relu(*args)


compiled = numba.njit(lambda: None)


def random_graph(add, seed, a, frozen, thing):
    """The graph, and the message of each call that was refused."""
    rng, g, refused = random.Random(seed), tg.Graph(), []
    tasks, foreign = [add(g, nothing)], tg.Graph().add(nothing)
    for _ in range(12):
        task = rng.choice(tasks)
        common = [task, 1, "text", None, a, a[2:], tg.update(a[:3]), tg.read(a), tg.write(a[3:]), thing, slice(1, 2)]
        rare = [foreign, task[0], [task], Box(task), slice(task), tg.update(frozen), tg.update(thing), tg.update(task)]
        functions = [nothing, lambda *args: None, thing, thing.method, max, compiled, partial(nothing, 1)]
        functions += [partial(nothing, a), partial(thing.method, task, thing), partial(nothing, foreign, [task])]
        if rng.random() < 0.15:
            functions = [thing.generator, zip, wrapper, tg.ops.relu, tg.ops.relu.__call__, partial(tg.ops.relu, a), 3]
        arguments = [rng.choice(rare if rng.random() < 0.1 else common) for _ in range(rng.randrange(4))]
        try:
            tasks.append(add(g, rng.choice(functions), *arguments))
        except (tg.GraphError, TypeError) as error:
            refused.append(str(error))
        if rng.random() < 0.1:
            tasks.append(g.add_many(nothing, 3)[-1])
        if rng.random() < 0.2:
            edges(g)  # so that the next call finds a plan to drop
    return g, refused


def test_it_records_what_the_python_method_does():
    data = np.zeros(6), np.frombuffer(bytes(8)), Thing()

    def described(add, seed):
        g, refused = random_graph(add, seed, *data)
        table = g._table
        columns = table.operands, table.operand_bounds, table.marks, [*map(type, table.constants)], [*table.layouts]
        return refused, columns, [table.caller(task) for task in range(len(g))], sorted(g.to_networkx().edges)

    for seed in range(150):
        assert described(tg.Graph.add, seed) == described(_PYTHON_ADD, seed), seed


def test_it_has_the_same_parameters_and_help():
    assert [*inspect.signature(tg.Graph().add).parameters] == [*inspect.signature(_PYTHON_ADD).parameters][1:]
    assert tg.Graph.add.__doc__ == inspect.getdoc(_PYTHON_ADD)
    with pytest.raises(TypeError, match="fn"):
        tg.Graph().add()
    with pytest.raises(AttributeError):
        tg.Graph.__new__(tg.Graph).add(nothing)


def test_a_failure_names_the_line_that_added_its_task():
    class Subclass(tg.Graph):
        pass

    g = Subclass()
    _, line = g.add(throw, ValueError), sys._getframe().f_lineno
    with pytest.raises(tg.RunError) as caught:
        tg.run(g)
    assert caught.value.exceptions[0].__notes__[0].endswith(f"{__file__}:{line}")


def test_it_keeps_no_reference_that_the_graph_does_not():
    a, thing, g = np.zeros(3), Thing(), tg.Graph()
    counted = a, thing, nothing, Thing.method, sys._getframe().f_code
    gc.collect()
    before, graph = [*map(sys.getrefcount, counted)], weakref.ref(g)
    for function in [nothing, thing, thing.method, partial(nothing, a)] * 50:
        g.add(function, g.add(function, tg.update(a), thing), a)
    del g, function
    assert graph() is None and [*map(sys.getrefcount, counted)] == before


def test_a_full_graph_is_refused():
    g = tg.Graph()
    g.add_many(nothing, (1 << 30) - 1)
    g.add(nothing)
    with pytest.raises(tg.GraphError, match="holds at most"):
        g.add(nothing)


def test_a_proxy_is_searched_whatever_an_earlier_one_wrapped():
    class Items(list):
        pass

    g, thing = tg.Graph(), Thing()
    items = Items([g.add(int)])
    g.add(nothing, weakref.proxy(thing))
    task = g.add(list, weakref.proxy(items))
    assert (items[0].name, task.name) in g.to_networkx().edges


def test_a_finaliser_may_add_as_the_interpreter_exits():
    source = """
        import os, sys
        import taskgraph as tg

        g = tg.Graph()
        for _ in range(2001):
            g.add(int)

        class Late:
            def __del__(self, g=g, write=os.write):
                litter = [bytes([255]) * size for size in range(200) for _ in range(50)]
                try:
                    g.add(lambda: None)
                finally:
                    write(1, b"survived")

        os.late, sys.kept = Late(), list(sys.modules.values())
    """
    assert "survived" in script(source)
