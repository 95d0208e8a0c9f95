"""A graph frozen into arrays of successors and counts, and the passes over those arrays that need no runtime.

    plan            `Plan`, which is cached on its graph. Other packages keep what they derive from it in `Plan.cache`
    memory_order    looks for an order of tasks that keeps fewer values alive
    fusion          finds the groups of tasks that may become one kernel
    reductions      rewrites a plan so that accumulations run side by side, each into one of `private_arrays`

A new analysis or rewrite of the whole graph goes here. How a task is called belongs to `dispatch`, and where it runs to
`placement` and `scheduling`.
"""
