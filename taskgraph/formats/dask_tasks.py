"""One of Dask's tasks, as a function that a worker can call."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from taskgraph.formats import dask_slots

Nodes = Mapping[Hashable, Any]


class DaskTask:
    """One of Dask's tasks, as a function of its dependencies' values."""

    __slots__ = ("key", "node")

    def __init__(self, key: Hashable, node: Any) -> None:
        self.key, self.node = key, node

    @property
    def __name__(self) -> str:
        from dask.utils import key_split

        return str(key_split(self.key))

    def __call__(self, *values: Any) -> Any:
        arguments = dict(zip(self.node.dependencies, values, strict=True))
        if (current := dask_slots.current.get()) is None:
            return _evaluate(self.node, arguments)
        slots, depth = current
        slots.acquire(depth)
        try:
            return _evaluate(self.node, arguments)
        finally:
            slots.release()


def _evaluate(node: Any, values: dict[Hashable, Any]) -> Any:
    """`node(values)`, but quicker for a fused task, whose inner tasks Dask would sort again on every call."""
    if getattr(getattr(node, "func", None), "__name__", None) != "_execute_subgraph":
        return node(values)
    match node.args:
        case (dict(inner), output, tuple(inputs), *sources) if len(inputs) == len(sources) and output in inner:
            known = {key: _argument(source, values) for key, source in zip(inputs, sources, strict=True)}
        case _:
            return node(values)
    uses: dict[Hashable, int] = {}
    for member in inner.values():
        for dependency in member.dependencies:
            uses[dependency] = uses.get(dependency, 0) + 1
    for key in in_dependency_order(inner, [output], known):
        known[key] = _evaluate(inner[key], known)
        for dependency in inner[key].dependencies:
            uses[dependency] -= 1
            if not uses[dependency]:
                del known[dependency]
    return known[output]


def _argument(source: Any, values: dict[Hashable, Any]) -> Any:
    from dask._task_spec import GraphNode, TaskRef

    if isinstance(source, TaskRef):
        return values[source.key]
    return source(values) if isinstance(source, GraphNode) else source


def in_dependency_order(nodes: Nodes, pending: list[Hashable], given: Iterable[Hashable] = ()) -> Iterator[Hashable]:
    """The keys of `pending`, last first, each after its dependencies. There must be no cycle."""
    seen = set(given)
    while pending:
        key = pending.pop()
        if key in seen:
            continue
        if seen.issuperset(nodes[key].dependencies):
            seen.add(key)
            yield key
        else:
            pending += [key, *nodes[key].dependencies]
