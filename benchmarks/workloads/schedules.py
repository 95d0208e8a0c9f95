"""Random scheduling problems: costs by task and processor, and bytes by edge."""

import numpy as np

import taskgraph as tg


def random_problem(tasks, processors, seed=0, reach=100):
    """Each task follows up to three of the `reach` before it."""
    random = np.random.default_rng(seed)
    costs = (random.uniform(5, 40, (tasks, 1)) * random.uniform(0.5, 1.5, (tasks, processors))).tolist()
    after = np.repeat(np.arange(tasks), random.integers(0, 4, tasks))
    before = after - random.integers(1, reach + 1, len(after))
    sizes = random.integers(1, 40, len(after)).tolist()
    return costs, {(a, b): size for a, b, size in zip(before.tolist(), after.tolist(), sizes, strict=True) if a >= 0}


def graph_of(costs, edges):
    """Tasks are named "0", "1", ... and kinds "p0", "p1", ..."""
    g, kinds = tg.Graph(), [f"p{index}" for index in range(len(costs[0]))]
    tasks = [g.add(_never, name=str(task), cost=dict(zip(kinds, row, strict=True))) for task, row in enumerate(costs)]
    for (before, after), nbytes in edges.items():
        g.edge(tasks[before], tasks[after], nbytes)
    return g


def machine_of(costs, **links):
    return tg.Machine({f"p{index}": 1 for index in range(len(costs[0]))}, **{"bandwidth": 1, **links})


def _never():
    raise AssertionError("a simulation called a task")
