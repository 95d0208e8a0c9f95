"""Tasks in worker processes.

A task's way, for `g.add(f, x, on="process")`:

1. When it is ready, it joins its execution's `backlog`. The `dispatcher` gives it to an idle worker in a `batch`, with
   as many others as should take about two milliseconds.
2. `shipping` pickles the batch into that worker's inbox, a segment of shared memory. Large arrays are copied in beside
   the pickle; so are those that the task writes, as `writes` lays them out. A few bytes on a socket wake the worker.
3. The worker (`child`) calls `f`, puts the result on its `board` or in its outbox, and only then counts it as done.
4. The dispatcher reads the results, copies back what was written, and finishes the tasks.

Because of step 3, the board outlives a crash and says exactly how far the worker got. The tasks before that point have
their results, the task at that point fails, and the rest go to other workers. No task runs twice unless it has retries.

`workers` holds the parent's end of each worker. Workers are children of a `supervisor`, which kills them if the parent
dies. The modules that a worker imports must not import numba, which is slow to load.
"""
