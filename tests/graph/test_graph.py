import collections
import functools
import gc
import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from tests.helpers import edges, inc, nothing, same, value


def test_tasks_are_found_by_given_and_made_up_names():
    g = tg.Graph()
    tasks = [g.add(inc, 1), g.add(inc, 2, name="two"), g.add(functools.partial(inc, 3)), g.add(lambda: 5)]
    assert [task.name for task in tasks] == ["inc#0", "two", "inc#2", "lambda#3"]
    assert [g[task.name] for task in tasks] == tasks == list(g)
    assert tg.run(g)["two"] == 3
    with pytest.raises(KeyError, match="no task named 'inc#1'"):
        g["inc#1"]


def test_names_never_collide():
    g = tg.Graph()
    first = g.add(nothing, name="inc#1")
    second = g.add(inc, 1)
    assert second.name != first.name and g[second.name] == second
    for taken in (first.name, second.name):
        with pytest.raises(tg.GraphError, match="already has a task named"):
            g.add(nothing, name=taken)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((3,), {}, "must be callable"),
        ((nothing,), {"on": 3}, "on= takes"),
        ((nothing,), {"on": "gpu:"}, "on= takes"),
        ((nothing,), {"on": ()}, "on= takes"),
        ((nothing,), {"priority": float("nan")}, "priority"),
        ((nothing,), {"cost": {"cpu": -1}}, "cost"),
        ((nothing,), {"retries": 1.5}, "retries"),
        ((nothing,), {"needs": "db"}, "needs"),
        ((nothing,), {"name": 7}, "name"),
        ((nothing,), {"kwargs": {1: 2}}, "kwargs"),
        ((nothing, 1, 2), {"after": ["x"]}, "expected a Task"),
        ((nothing, 1, tg.update(np.ones(2)), tg.Graph("other").add(nothing)), {}, r"another graph \('other'\)"),
        ((nothing, [{"k": tg.Graph().add(nothing)[0]}]), {}, "another graph"),
        ((nothing, 1, tg.write(np.broadcast_to(1, 3))), {}, "read-only"),
        ((nothing, tg.update([])), {"retries": 1}, "retries"),
        ((tg.ops.relu, tg.write(np.ones(2))), {}, "only reads 'x'"),
    ],
)
def test_a_refused_task_leaves_the_graph_as_it_was(arguments, options, message):
    g = tg.Graph()
    first = g.add(inc, 1)
    with pytest.raises(tg.GraphError, match=message):
        g.add(*arguments, **options)
    last = g.add(lambda *args: args, first, 5)
    assert len(g) == 2 and tg.run(g)[last] == (2, 5) and not g._table.marks


@pytest.mark.parametrize("target", [1, "text", None, np.ones(3)[0], tg.read([])])
def test_only_mutable_things_can_be_written(target):
    with pytest.raises(tg.GraphError, match=r"immutable|marked twice"):
        tg.update(target)


def test_a_task_has_no_value_until_it_runs():
    task = tg.Graph().add(nothing)
    for attempt in (list, bool, lambda t: t[task], lambda t: t[:task]):
        for future in (task, task[0]):
            with pytest.raises(TypeError):
                attempt(future)


def test_items_and_keywords_and_nested_containers():
    g = tg.Graph()
    record = g.add(dict, kwargs={"xs": np.arange(6), "n": 2})
    task = g.add(lambda a, *, b: (a, b), [record["n"], (record["xs"][1:3],)], kwargs={"b": {"k": record["xs"][-1]}})
    run = tg.run(g)
    (n, (middle,)), named = run[task]
    assert (n, middle.tolist(), named, run[task[1]["k"]]) == (2, [1, 2], {"k": 5}, 5)


def test_containers_keep_their_type_and_attributes():
    class Tagged(list):
        tag = None

    g = tg.Graph()
    two = g.add(inc, 1)
    tagged = Tagged([two])
    tagged.tag = "mine"
    point = collections.namedtuple("Point", "x y")(two, 3)
    task = g.add(lambda *args: args, tagged, collections.defaultdict(int, k=two), point)
    tagged.append("too late")
    got_list, got_dict, got_point = tg.run(g)[task]
    assert (type(got_list), got_list, got_list.tag) == (Tagged, [2], "mine")
    assert (got_dict, got_dict.default_factory, got_point.x) == ({"k": 2}, int, 2)


def test_plain_containers_pass_through_however_tangled():
    looped, deep, doubling = [], [], []
    looped.append(looped)
    for _ in range(5000):
        deep = [deep]
    for _ in range(80):
        doubling = [doubling, doubling]
    for container in (looped, deep, doubling):
        assert value(tg, id, container) == id(container)


def test_a_task_nested_too_deep_is_refused():
    g = tg.Graph()
    looped = [g.add(nothing)]
    looped.append(looped)
    with pytest.raises(tg.GraphError, match="100 containers deep"):
        g.add(nothing, looped)


def test_marks_order_views_values_and_objects():
    a, state, g = np.zeros(8), {}, tg.Graph()
    low, high = g.add(nothing, tg.write(a[:4])), g.add(nothing, [tg.write(a[4:])])
    middle = g.add(nothing, {"k": [a[3:5]]})
    made = g.add(np.zeros, 8)
    left, right = g.add(nothing, tg.update(made[:4])), g.add(nothing, tg.update(made[4:]))
    whole = g.add(nothing, made)
    change, look = g.add(nothing, tg.update(state)), g.add(nothing, (state,))
    by_value = {(made, left), (made, right), (made, whole)}
    assert edges(g) == {(low, middle), (high, middle), (left, whole), (right, whole), (change, look)} | by_value


def test_an_operators_task_stands_for_its_destination():
    x, dest, g = np.ones(8, np.float32), np.zeros(8, np.float32), tg.Graph()
    written = g.add(tg.ops.relu, x, dest)
    reader = g.add(nothing, written[:4])
    clash, apart = g.add(nothing, tg.write(dest[3:4])), g.add(nothing, tg.write(dest[4:]))
    assert (reader, clash) in edges(g) and (reader, apart) not in edges(g)


def test_add_many_is_ordered_as_a_whole_and_by_its_edges():
    def running_total(i, a, step):
        a[i + 1] = a[i] + step
        return i

    a, g = np.zeros(101), tg.Graph()
    g.add(operator.setitem, tg.update(a), 0, 5)
    group = g.add_many(running_total, 100, tg.update(a), g.add(inc, 1), edges=(np.arange(99), np.arange(1, 100)))
    last, indices = g.add(operator.getitem, a, 100), g.add(same, group[10:13])
    run = tg.run(g)
    assert (len(g), run[last], run[indices], run[group[-2:]]) == (104, 205, [10, 11, 12], [98, 99])
    assert g[group[7].name] == group[7] and g[last.name] == last


@pytest.mark.parametrize("bad", [([0], [3]), ([-1], [0]), ([0, 1], [1]), ([0.5], [1.0]), [1, 2, 3], ([[0]], [[1]])])
def test_add_many_refuses_bad_edges(bad):
    g = tg.Graph()
    with pytest.raises(tg.GraphError, match="edge"):
        g.add_many(nothing, 3, edges=bad)
    assert len(g) == 0


def test_too_many_tasks_are_refused_at_once():
    with pytest.raises(tg.GraphError, match="at most 1,073,741,824 tasks"):
        tg.Graph().add_many(nothing, 10**12)


def test_include_copies_a_graph_any_number_of_times():
    part = tg.Graph("part")
    x = part.input("x")
    doubled = part.add(operator.mul, x, 2, name="doubled")
    group = part.add_many(operator.add, 2, doubled)
    total = part.add(sum, group, after=[doubled])
    g = tg.Graph()
    first = g.include(part, {"x": 5})
    second = g.include(part, {x: first[total]})
    assert tg.run(g)[second[total]] == 85
    assert first[doubled].name == "doubled" != second["doubled"].name and len(first) == len(part) == 5
    with pytest.raises(tg.GraphError, match="input 'x' is missing"):
        g.include(part, {"y": 1})


def test_marks_on_an_included_input_apply_to_the_array_it_was_given():
    part, a, g = tg.Graph(), np.ones(4), tg.Graph()
    scale = part.add(operator.imul, tg.update(part.input("a")), 2)
    copy = g.include(part, {"a": a[:2]})[scale]
    reader = g.add(np.copy, a)
    assert (copy, reader) in edges(g)
    assert_array_equal(tg.run(g)[reader], [2, 2, 1, 1])


def test_a_cycle_is_spelled_out_in_order():
    g = tg.Graph()
    a = np.zeros(1)
    g.add(nothing, name="outside")
    first, second = g.add(nothing, tg.update(a), name="first"), g.add(nothing, a, name="second")
    g.edge(g.add(nothing, second, name="third"), first)
    with pytest.raises(tg.CycleError, match=r"'first' -> 'second' -> 'third' -> 'first'.*share written data"):
        tg.run(g)


def test_cycles_within_a_group_and_of_one_task():
    looped, group = tg.Graph(), tg.Graph()
    task = looped.add(nothing)
    looped.edge(task, task)
    group.add_many(nothing, 1000, edges=(np.arange(1000), (np.arange(1000) + 1) % 1000))
    for g, message in ((looped, "'nothing#0' -> 'nothing#0'"), (group, r"\(960 more\)")):
        with pytest.raises(tg.CycleError, match=message):
            tg.run(g)


def test_building_gives_the_collector_nothing_to_track():
    g = tg.Graph()
    task = g.add(inc, 0)
    gc.collect()
    before = len(gc.get_objects())
    for _ in range(10_000):
        task = g.add(operator.add, task, 1)
    assert len(gc.get_objects()) - before < 100


@pytest.mark.parametrize("on", [None, "cpu", "gpu", "cluster", ("process", "cpu")])
def test_a_timeout_is_refused_where_a_task_cannot_be_stopped(on):
    g = tg.Graph()
    with pytest.raises(tg.GraphError, match="can't be stopped"):
        g.add(abs, 1, on=on, timeout=1)
    assert len(g) == 0


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "1", True])
def test_a_timeout_is_positive_seconds(timeout):
    with pytest.raises(tg.GraphError, match="timeout must be seconds"):
        tg.Graph().add(abs, 1, on="process", timeout=timeout)
