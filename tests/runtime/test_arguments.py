"""Arguments and results that a fast path could change on their way."""

from collections import OrderedDict

import numba
import numpy as np
import pytest

import taskgraph as tg
from tests.helpers import cpu, inc, same


def test_an_ordered_dict_keeps_its_own_order():
    g = tg.Graph()
    settings = OrderedDict(first=g.add(inc, 0), second=2, third=g.add(inc, 2))
    settings.move_to_end("first")  # the dict beneath still has it first
    task = g.add(same, settings)
    got = tg.run(g)[task]
    assert type(got) is OrderedDict
    assert list(got.items()) == [("second", 2), ("third", 3), ("first", 1)]


def test_a_compiled_task_may_be_marked_for_inlining():
    @numba.njit(inline="always")
    def scale(a, by):
        if by < 0:
            raise ValueError("negative")
        a *= by
        return by + 1

    a, g = np.ones(3), tg.Graph()
    last = g.add(scale, tg.update(a), g.add(scale, tg.update(a), g.input("by")))
    with cpu() as rt:
        for _ in range(2):  # the second run finds it compiled
            assert rt.run(g, {"by": 2})[last] == 4
        with pytest.raises(tg.RunError) as caught:
            rt.run(g, {"by": -1})
    assert (a == 36).all()
    assert repr(caught.value.exceptions) == "(ValueError('negative'),)"


def test_compiled_tasks_pass_none_on():
    @numba.njit
    def nothing():
        pass

    @numba.njit
    def or_zero(x):
        return 0 if x is None else x

    @numba.njit
    def if_positive(x):
        return x if x > 0 else None

    g = tg.Graph()
    sources = [g.add(nothing), None, g.add(if_positive, -1), g.add(if_positive, 7)]
    tasks = [g.add(function, source) for function in (or_zero, same) for source in sources]
    with cpu() as rt:
        for _ in range(2):
            run = rt.run(g)
            assert [run[task] for task in tasks] == [0, 0, 0, 7, None, None, None, 7]
