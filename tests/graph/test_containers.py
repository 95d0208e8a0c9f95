"""Tasks and marks in containers other than lists, tuples and dicts' values; and arrays as keys."""

import dataclasses
import operator
import pickle
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from functools import partial
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from tests.helpers import cpu, edges, inc, nothing, same


@dataclasses.dataclass
class Config:
    size: object
    count: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: object


class Labels(set):
    pass


HOLDERS = {
    "dataclass": Config,
    "frozen dataclass": Frozen,
    "namespace": lambda x: SimpleNamespace(size=x),
    "set": lambda x: {x},
    "set subclass": lambda x: Labels([x]),
    "frozenset": lambda x: frozenset([x]),
    "deque": lambda x: deque([1, x], maxlen=3),
    "late in a long deque": lambda x: deque([*range(5000), x]),
    "slice": lambda x: slice(1, x),
    "key": lambda x: {"first": 0, x: x, (x, 1): 2},
    "ordered key": lambda x: OrderedDict([(x, 0), ("last", 1)]),
    "defaultdict key": lambda x: defaultdict(int, {x: 0}),
    "counter key": lambda x: Counter({x: 3}),
    "keys": lambda x: {x: 0}.keys(),
    "values": lambda x: {0: x}.values(),
    "items": lambda x: {0: x}.items(),
    "proxy": lambda x: MappingProxyType({0: x}),
    "UserDict": lambda x: UserDict(k=x),
    "UserList": lambda x: UserList([x]),
    "ChainMap": lambda x: ChainMap({}, {0: x}),
    "partial": lambda x: partial(pow, x, exp=x),
    "nested": lambda x: [Config({"k": deque([Frozen((x,))])})],
}


@pytest.mark.parametrize("check", [False, 2])
@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_a_task_in_a_container_is_replaced_by_its_value(make, check):
    g = tg.Graph()
    holder = make(g.add(list, range(9))[5])
    before = repr(holder)
    shown = [g.add(repr, holder), g.add(lambda x: repr(x), kwargs={"x": tg.read(holder)})]
    with cpu(check=check) as rt:
        for _ in range(2):
            run = rt.run(g)
            assert [run[task] for task in shown] == [repr(make(5))] * 2
    assert repr(holder) == before


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_a_container_without_tasks_is_passed_as_it_is(make):
    g, holder = tg.Graph(), make(5)
    task = g.add(same, holder)
    assert tg.run(g)[task] is holder


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_a_call_can_be_sent_to_another_process(make):
    g = tg.Graph()
    g.add(repr, make(g.add(inc, 4)))
    table = g._table
    operands = [table.constants[~at] if at < 0 else 5 for at in table.operands[1:]]
    layout, operands = pickle.loads(pickle.dumps((table.layouts[1], operands)))
    assert repr(layout.assemble(operands)[0]) == repr([make(5)])


def test_a_mark_in_a_dataclass_orders_tasks():
    a, g = np.zeros(2), tg.Graph()
    writer, total = g.add(lambda config: config.size.fill(1), Config(tg.write(a))), g.add(np.sum, a)
    assert (writer, total) in edges(g) and tg.run(g)[total] == 2


def test_a_dataclass_is_read_when_each_task_is_added():
    g, config, sizes = tg.Graph(), Config(0, count=list(range(5000))), []
    g.add(nothing, config)
    for i in range(2):
        config.size = g.add(inc, i)
        sizes.append(g.add(operator.attrgetter("size"), config))
    assert [tg.run(g)[size] for size in sizes] == [1, 2]


@pytest.mark.parametrize("check", [False, 2])
def test_an_object_that_any_task_writes_reaches_every_task_as_it_is(check):
    def count(state):
        state.count += 1

    g = tg.Graph()
    state = Config(g.add(inc, 1))
    names = {state.size: "two"}
    earlier = g.add(lambda held: held[0].count, [state])
    writer = g.add(count, tg.update(state))
    later = g.add(operator.attrgetter("count"), state)
    g.add(operator.setitem, tg.update(names), "more", 1)
    assert {(earlier, writer), (writer, later)} <= edges(g)
    with cpu(check=check) as rt:
        assert [(run[earlier], run[later]) for run in (rt.run(g), rt.run(g))] == [(0, 1), (1, 2)]
    assert names == {state.size: "two", "more": 1}


def test_another_graphs_task_is_an_object_like_any_other():
    g, other = tg.Graph(), tg.Graph()
    theirs = other.add(inc, 1)
    alone, mixed = Config([theirs]), Config(theirs, count=g.add(inc, 6))
    task = g.add(lambda *given: given, alone, mixed)
    got = tg.run(g)[task]
    assert got[0] is alone and got[1] == Config(theirs, 7)


def test_an_object_that_holds_the_graph_is_passed_as_it_is():
    g = tg.Graph()
    builder = SimpleNamespace(graph=g, last=g.add(nothing))
    task = g.add(same, builder)
    with cpu(check=2) as rt:
        assert rt.run(g)[task] is builder


def linked(task, depth, width):
    node = Config(task)
    for _ in range(depth):
        node = Config([node] * width)
    return node


def looped(task):
    node = Config(task)
    node.count = Config(size=node)
    return node


@pytest.mark.parametrize("make", [looped, partial(linked, depth=200, width=1), partial(linked, depth=40, width=2)])
def test_a_dataclass_that_cannot_be_copied_is_passed_as_it_is_with_a_warning(make):
    g = tg.Graph()
    node = make(g.add(nothing))
    with pytest.warns(RuntimeWarning, match="Config that holds Tasks contains itself or is too deep"):
        task = g.add(lambda *given: [*map(id, given)], node, None)
    assert tg.run(g)[task] == [id(node), id(None)]


def test_a_large_set_that_grows_is_searched_again():
    g, numbers = tg.Graph(), set(range(5000))
    g.add(nothing, numbers)
    numbers.add(g.add(inc, 9999))
    largest = g.add(max, numbers)
    assert tg.run(g)[largest] == 10_000


def test_a_large_object_is_searched_once():
    class Counted(set):
        passes = 0

        def __iter__(self):
            Counted.passes += 1
            return super().__iter__()

    g, config = tg.Graph(), Config(Counted(range(5000)))
    for _ in range(10):
        g.add(nothing, config)
    assert Counted.passes == 1


def test_an_included_graph_keeps_its_containers():
    part, g = tg.Graph(), tg.Graph()
    shown = part.add(repr, Config(part.input("size")))
    copy = g.include(part, {"size": Frozen(g.add(inc, 1))})[shown]
    assert tg.run(g)[copy] == repr(Config(Frozen(2)))


@pytest.mark.parametrize("key", [same, lambda index: (index, ...), lambda index: slice(index[..., 0], 4)])
@pytest.mark.parametrize("reader", ["plain", "npu"])
@pytest.mark.parametrize("writer", ["cpu", "npu"])
def test_an_array_in_a_key_is_read(writer, reader, key):
    index, g = np.zeros(2, np.int64), tg.Graph()
    written = g.add(tg.ops.add, index, 2, index, on=writer)
    picked = g.add(np.float32, [0, 0, 1, 1, 5])[key(index)]
    total = g.add(np.sum, picked) if reader == "plain" else g.add(tg.ops.sum, picked, on="npu")
    overwritten = g.add(np.copyto, tg.write(index), 0)
    assert {(written, total), (total, overwritten)} <= edges(g)
    with tg.Runtime(CPUExecutor(threads=2), NPUExecutor()) as rt:
        assert rt.run(g)[total] == 2


def test_a_list_as_a_key_is_read():
    chosen, g = [], tg.Graph()
    chooser, total = g.add(list.append, tg.update(chosen), 3), g.add(np.sum, g.add(np.arange, 5)[chosen])
    assert (chooser, total) in edges(g) and tg.run(g)[total] == 3


def test_tasks_and_marks_are_refused_anywhere_in_a_key():
    task = tg.Graph().add(nothing)
    for key in ([[task]], (0, [task]), (slice(task), 0), tg.read(np.ones(1))):
        with pytest.raises(TypeError, match="key"):
            task[key]
