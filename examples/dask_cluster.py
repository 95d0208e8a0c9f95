"""One graph, unchanged, on a Dask cluster; then a Dask array on taskgraph's own scheduler. Needs the `dask` extra."""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import taskgraph as tg
from executors import ClusterExecutor


def smooth(band):
    band[:, 1:-1] = (band[:, :-2] + band[:, 1:-1] + band[:, 2:]) / 3


def main():
    image = np.random.default_rng(0).random((200, 300))
    expected = image.copy()
    g = tg.Graph("smoothing")
    for _ in range(5):
        smooth(expected)
        for band in np.split(image, 4):  # each band stays on the cluster until its last pass
            g.add(smooth, tg.update(band))

    local = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)  # pyright: ignore
    with local, Client(local) as client, tg.Runtime(ClusterExecutor(client), trace=True) as rt:
        run = rt.run(g)
    np.testing.assert_array_equal(image, expected)
    print(
        f"{len(run.trace.spans)} tasks ran on {len({span.lane for span in run.trace.spans})} of the cluster's workers"
    )

    mean = da.asarray(image, chunks=50).mean().compute(scheduler=tg.dask_get)
    np.testing.assert_allclose(mean, expected.mean())
    print(f"the mean, by Dask on taskgraph, is {mean:.4f}")


if __name__ == "__main__":  # the cluster's processes import this file
    main()
