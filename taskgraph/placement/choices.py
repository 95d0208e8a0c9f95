"""Where each of a plan's tasks may run on one runtime, and the records of where tasks went."""

from typing import Any, NamedTuple

from taskgraph.device.cluster import prefers_cluster
from taskgraph.device.processes import prefers_process
from taskgraph.device.refusal import no_implementation
from taskgraph.errors import GraphError
from taskgraph.graph.op import Op
from taskgraph.placement.catalogue import Catalogue
from taskgraph.placement.sites import Candidates, Device, Host, Site
from taskgraph.planning.plan import Plan


class Decision(NamedTuple):
    """Where a task went and why, for `run.explain`."""

    site: str
    reason: str
    predictions: Any  # pairs of a site's name and its `Prediction`


class Assignment:
    """A site for every task that has a choice."""

    def __init__(self, sites: dict[int, Site], decisions: dict[int, Decision]) -> None:
        """`sites` is in the order that the tasks should start."""
        self.sites, self.decisions = sites, decisions
        self.key = frozenset(sites.items())
        self.order = {task: place for place, task in enumerate(sites)}


class Choices:
    """The candidates of a plan's tasks. Raises `GraphError` for an `on=` that can't be met.

    It lives in the plan's cache, so a reference back to the plan would make a cycle.
    """

    was_refused = False  # a device refused a task that a settled placement gave it

    def __init__(self, plan: Plan, catalogue: Catalogue) -> None:
        self.revisions = [(op, op.revision) for op in set(plan.op_tasks.values())]
        self.candidates: dict[int, Candidates] = {}  # of the tasks that may run on a device
        known: dict[tuple[Op | None, tuple[str, ...] | None], Candidates] = {}
        ops, on_of = plan.op_tasks, plan.pinned_tasks
        for task in sorted({*ops, *on_of}):
            key = ops.get(task), on_of.get(task)
            if key not in known:
                try:
                    known[key] = _candidates(*key, catalogue)
                except GraphError as error:
                    raise GraphError(f"task {plan.name(task)!r} can't run: {error}") from None
            if known[key] != (catalogue.host,):
                self.candidates[task] = known[key]
        self.open = [task for task, sites in self.candidates.items() if sites[1:]]  # the tasks with a choice
        self.any_thread = all(isinstance(site, Host) or site.executor._any_thread for s in known.values() for site in s)
        self.cache: dict[Any, Any] = {}  # the state of `lookahead` and `settling`, by class

    def is_current(self) -> bool:
        """False once one of the operators has had a kernel registered, which may add a candidate."""
        return not [op for op, revision in self.revisions if op.revision != revision]


def _candidates(op: Op | None, on: tuple[str, ...] | None, catalogue: Catalogue) -> Candidates:
    if prefers_process(on) or (catalogue.has_cluster and prefers_cluster(on)):
        return (catalogue.host,)  # a CPU worker hands it on
    allowed: list[Site] = catalogue.unnamed() if on is None else catalogue.named(on)
    able = tuple(site for site in allowed if isinstance(site, Host) or (op and site.executor.implements(op)))
    if able:
        return able
    executors = [site.executor for site in allowed if isinstance(site, Device)]
    if op is None:
        kind = executors[0].describe().kind
        raise GraphError(
            f"a plain function runs only on the CPU, not on {kind!r}; make it an operator, with @tg.fuse or @tg.op"
        )
    raise GraphError(no_implementation(op, executors))
