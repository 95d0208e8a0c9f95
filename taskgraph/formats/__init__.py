"""Graphs to and from other forms: DOT and pictures, WfFormat, networkx, and Dask.

    Out     dot, networkx    the writers
            edges, labels    the reason for each edge, and the text on it
            groups           folds a large graph into a few dozen boxes
            text             escaping for DOT, and sizes and durations for people; `observe` and `cli` use it too
    In      reading          `tg.load`, for DOT and WfFormat files; their tasks are `placeholder`s
            networkx         `tg.from_networkx`
            dask             `tg.dask_get`, a scheduler that runs Dask's graphs, with `dask_tasks`, `dask_slots` and
                             `dask_callbacks`

The only lasting state is the runtimes that `dask` keeps. A new writer starts from `edges.Edges`. A new file format is
a reader in `reading`.
"""
