"""Why a task can run on none of the devices that it is allowed."""

from collections.abc import Sequence

from taskgraph.device.executor import Executor
from taskgraph.device.operator import Operator


def no_implementation(op: Operator, executors: Sequence[Executor]) -> str:
    """For executors whose `implements` all deny `op`.

    `register` can't refuse an implementation itself, because other people's executors have kernel types of their own.
    """
    by_kind = {executor.describe().kind: executor for executor in executors}
    for kind, executor in by_kind.items():
        if registered := op.implementations(kind):
            given = getattr(registered[0], "__name__", None)
            named = f"the {type(registered[0]).__name__} {given}" if given else repr(registered[0])
            takes = f", which takes {executor._kernel_types}" if executor._kernel_types else ""
            return f"{op.name} has {named} registered for {kind!r}, but that is of no use to the device{takes}"
    return (
        f"{op.name} has no implementation for {' or '.join(map(repr, by_kind))}; "
        f"add one with {op.name}.register({next(iter(by_kind))!r}, ...), or allow 'cpu' in on="
    )
