"""What a runtime adds to the reductions of `planning.reductions`: how many places a task has, and their loose ends."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from taskgraph.planning.plan import Plan
from taskgraph.runtime.workers.pool import WorkerPool


def plan_for(plan: Plan, pool: WorkerPool, devices: Callable[[], Any]) -> Plan:
    """The plan that this runtime follows for a graph that has `combine=`."""
    if plan.cyclic:
        return plan
    rewritten: Plan | None = plan.cache.get(pool)
    if rewritten is not None:
        return rewritten
    from taskgraph.placement.sites import Host  # a program without reductions starts sooner
    from taskgraph.planning.reductions import with_private_arrays

    candidates = devices().candidates(plan) if plan.may_leave_cpu else {}

    def places(task: int) -> tuple[Hashable, int] | None:
        if sites := candidates.get(task):
            return tuple(sites), sum(pool.threads if isinstance(site, Host) else 1 for site in sites)
        on = plan.options(task).on
        is_grouped = plan.first_of_group[plan.call_of[task]] >= 0  # a group's tasks have one set of operands
        stays = (pool.cluster is None or is_grouped) if on is None else {"cpu", "cpu:0"}.issuperset(on)
        return None if stays else (on, pool.threads)

    return plan.cache.setdefault(pool, with_private_arrays(plan, places))  # type: ignore[no-any-return]


def give_away(plan: Plan, values: Sequence[Any], task: int) -> None:
    """Call on the worker whose task continues as a graph."""
    starts = {reduction.start for reduction in plan.reductions}
    for start in starts.intersection(plan.sources(task)):
        values[start].give_away()


def settle(plan: Plan, values: list[Any], report: Callable[[Exception], None]) -> None:
    """As a pass ends. What a failure or a cancel left uncombined still counts, as it would have in a loop."""
    for reduction in plan.reductions:
        privates, values[reduction.start] = values[reduction.start], None
        if privates is None:
            continue
        try:
            privates.combine()
        except Exception as error:
            report(error)
        for task, item in reduction.values:  # an operator's value is the array that it was given
            if (value := values[task]) is not None:
                values[task] = privates.target if item is None else (*value[:item], privates.target, *value[item + 1 :])
