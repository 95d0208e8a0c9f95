"""Dependency inference: the edges that follow from which data each task reads and writes.

    uses ─▶ overlap_groups ─▶ conflicts ─▶ ordering

    uses            lists the data behind each task's operands
    overlap_groups  numbers the distinct data, and finds which overlap; with many views, through `boxes`
    conflicts       turns uses of overlapping data into edges, joins and locks
    ordering        adds the user's own edges, and attaches the result to task groups

Nothing here keeps state: `planning.plan` calls `ordering.ordering_of` once for a graph, and caches the answer. A new
kind of data goes in `graph.data` and `OverlapGroups`; a new rule about who waits for whom goes in `core.sweep`.
"""
