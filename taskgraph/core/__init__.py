"""The scheduler's hot path, compiled with numba.

Read `state` first, for what the workers share, and then `worker`, for their loop. From there:

    running a task      `compiled_tasks` and `trampoline` for `@njit` ones; `lane` and `python_tasks` for the rest
    between tasks       `dependencies` counts edges; `runs` starts a run, ends it, and repeats it
    lock-free parts     `deque`, `queue` over `scq`, `parking`, and `ring` with `merge` for events
    called by Python    `entry`, `device_entry`, `event_entry`
    building a graph    `adding`, `sweep`, `linking`, `grouping`, `frugal`
    the dialect         `jit`, `structs`, `pointers`, `atomics`, `foreign`, `cpython`, `system`

The dialect makes numba compile something close to C: structs behind bare pointers, atomics, and calls of C functions.
"""
