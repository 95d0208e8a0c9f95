"""Many runs in flight at once."""

import random

import numpy as np
from numpy.testing import assert_array_equal

import taskgraph as tg
from taskgraph.runtime.admission import active_runs
from tests.helpers import PATIENCE, Gate, cpu, single


def mix(target, source, number):
    target[0] = (3 * target[0] + source[-1] + number) % 1009


def test_runs_that_share_data_count_in_order_however_many_lie_between_them():
    def data():
        array = np.arange(300)
        return [array[i : i + 2] for i in range(0, 298, 3)] + [array[i::150] for i in range(20)] + [[0], [1], [2]]

    ours, expected, chooser, gate = data(), data(), random.Random(0), Gate()
    with cpu(3) as rt:
        rt.submit(single(gate, tg.update(ours[0]))[0])
        blockers = [Gate() for _ in range(2)]
        for blocker in blockers:
            rt.submit(single(blocker)[0])
        for each in (gate, *blockers):
            each.reached()
        runs = []
        for number in range(400):
            target, source = (chooser.randrange(len(ours)) for _ in range(2))
            mix(expected[target], expected[source], number)
            runs.append(rt.submit(single(mix, tg.update(ours[target]), ours[source], number, priority=number)[0]))
        for each in (*blockers, gate):
            each.open()
        for run in runs:
            run.wait(PATIENCE)
        assert not (rt._active_runs._index._touched._runs or rt._active_runs._index._written._runs)
    assert_array_equal(np.concatenate(ours), np.concatenate(expected))


def test_a_new_run_is_not_compared_with_every_other(monkeypatch):
    compared, conflict, gate, g = [], active_runs._conflict, Gate(), tg.Graph()
    monkeypatch.setattr(active_runs, "_conflict", lambda *pair: compared.append(1) or conflict(*pair))
    g.add(mix, tg.update(g.input("x")), [1], 0)
    arrays = np.zeros((300, 1))
    with cpu(1) as rt:
        rt.submit(single(gate)[0])
        gate.reached()
        for array in arrays:
            rt.submit(g, {"x": array})
        gate.open()
    assert (arrays == 1).all() and len(compared) <= 20 * len(arrays)
