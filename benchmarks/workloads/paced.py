"""Operators whose time on each device is set by sleeping, so the best placement is known and the cores stay free."""

import time

import numpy as np

import taskgraph as tg


def paced(name, **pace):
    """An operator that adds 1. For each kind of device: seconds a call, or (seconds a call, seconds a megabyte)."""

    def on(kind):
        fixed, per_megabyte = pace[kind] if isinstance(pace[kind], tuple) else (pace[kind], 0.0)

        def kernel(x: tg.In, out: tg.Out) -> None:
            end = time.perf_counter() + fixed + per_megabyte * x.nbytes / 1e6
            np.add(x, 1, out=out)
            if (left := end - time.perf_counter()) > 0:
                time.sleep(left)

        kernel.__name__ = name
        return kernel

    op = tg.op(on("cpu"), out=lambda x: x)
    for kind in pace.keys() - {"cpu"}:
        op.register(kind, on(kind))
    return op


def pipeline(stages, items, place=lambda stage, item: None):
    """Each item goes through all the stages. Returns the graph, and each item's tasks."""
    g, chains = tg.Graph("pipeline"), []
    for item in items:
        chains.append([])
        for stage in stages:
            chains[-1].append(g.add(stage, chains[-1][-1] if chains[-1] else item, on=place(stage, item)))
    return g, chains
