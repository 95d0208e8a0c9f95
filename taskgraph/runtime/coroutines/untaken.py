"""The warning for an `async def` task that would succeed without running."""

import warnings

from taskgraph.callables import defers_its_body, makes_coroutine
from taskgraph.graph.options import AWAITED
from taskgraph.planning.plan import Plan


def warn_of_untaken_coroutines(plan: Plan) -> None:
    """Names the first one, at the line that added it. A wrapper that isn't itself `async` may run the coroutine."""
    table = plan.table
    for call, function in enumerate(table.functions[: plan.call_count]):
        task = table.tasks_of(call)[0]
        if plan.consumers[task] or plan.options(task).on == AWAITED:
            continue
        if defers_its_body(function) and makes_coroutine(function):
            file, _, line = table.caller(task).rpartition(":")
            message = (
                f"task {plan.name(task)!r} only makes a coroutine, which no task takes; "
                "add it with on='asyncio' to have it awaited"
            )
            warnings.warn_explicit(message, RuntimeWarning, file, int(line))
            return
