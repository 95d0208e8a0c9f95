"""Turns a graph, a machine and what is known of costs into a problem, and has a policy solve it."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from taskgraph.core.state import DONE
from taskgraph.costs.history import history_of
from taskgraph.costs.shapes import shapes
from taskgraph.costs.storage import shared_model
from taskgraph.device.machine import Machine
from taskgraph.errors import GraphError
from taskgraph.formats.placeholder import Placeholder
from taskgraph.graph.graph import Graph
from taskgraph.graph.stand_ins import stand_in
from taskgraph.planning.plan import Plan, plan_of
from taskgraph.scheduling import policies
from taskgraph.scheduling.communication import Communication
from taskgraph.scheduling.cost_matrix import cost_matrix
from taskgraph.scheduling.problem import Problem, host_of
from taskgraph.simulation.result import Simulation

if TYPE_CHECKING:
    from taskgraph.runtime.run import Run

MAX_CELLS = 200_000_000  # tasks times devices
_LONGEST = 1e280  # seconds: sums of more would overflow


def simulate(
    graph: Graph,
    machine: Machine,
    policy: str | policies.Policy = "auto",
    *,
    inputs: Mapping[str, Any] | None = None,
    costs: "Run | None" = None,
    **options: Any,
) -> Simulation:
    """Runs the graph in virtual time, and calls none of its functions.

    Times come from earlier runs and from `cost=` hints. `costs` is a traced run of another graph with the same task
    names, and `inputs` gives the shapes of the graph's inputs. `options` go to the policy: "search" takes `budget` and
    `seed`.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph, not a {type(graph).__name__}")
    if not isinstance(machine, Machine):
        raise TypeError(f"expected a Machine, such as Machine({{'cpu': 4}}) or rt.machine, not {machine!r}")
    policies.check(policy)
    plan = plan_of(graph)
    if plan.cyclic:
        raise plan.cycle_error()
    if plan.size * len(machine._nodes) > MAX_CELLS:
        raise GraphError(f"a simulation holds at most {MAX_CELLS:,} pairs of a task and a device")

    history = history_of(plan)
    seen, measured, sizes = dict(history.values), history.measured(plan), dict(history.sizes)
    # A loaded task does nothing, so its own time says nothing of the work that it stands for.
    measured = {key: time for key, time in measured.items() if type(plan.table.function(key[0])) is not Placeholder}
    if costs is not None:
        _take_costs_from(plan, costs, seen, measured)
    if inputs is not None:
        seen |= _input_shapes(plan, inputs)
        measured = {key: seconds for key, seconds in measured.items() if key[0] not in plan.op_tasks}
    values, sizes = shapes(plan, seen, sizes) if plan.may_leave_cpu else (seen, sizes)
    table = cost_matrix(plan, machine, shared_model(), sizes, measured)
    unknown = _fill_unknown(plan, table)
    flow = Communication(plan, values, host_of(machine._nodes) >= 0)
    problem = Problem(plan, machine, flow, table)
    _check_range(problem)
    return Simulation(problem, policies.solve(policy, problem, **options), policies.name_of(policy), unknown)


def _take_costs_from(plan: Plan, run: "Run", seen: dict[int, Any], measured: dict[tuple[int, str], float]) -> None:
    """Adds the shapes and times of another graph's run to `seen` and `measured`, matching tasks by name."""
    from taskgraph.runtime.run import Run

    if not isinstance(run, Run):
        raise TypeError(f"costs= takes a traced run, not a {type(run).__name__}")
    other, matched = run._execution.plan, False
    for span in run.trace.spans:
        task = plan.table.find(span.name)
        # A task that failed stopped early, and a continuation's tasks may have any names.
        if span.kind == "compute" and task is not None and _is_done(run, span.task):
            measured[task, span.device.partition(":")[0]] = (span.end_ns - span.start_ns) / 1e9
            matched = True
    if not matched:
        raise GraphError(f"no task that finished in the run given as costs= has a namesake in {plan.graph_name!r}")
    for source, value in history_of(other).values.copy().items():
        if (task := plan.table.find(other.name(source))) is not None:
            seen[task] = value


def _is_done(run: "Run", task: int) -> bool:
    return 0 <= task < run._execution.plan.task_count and run._execution.progress[task] == DONE


def _input_shapes(plan: Plan, inputs: Mapping[str, Any]) -> dict[int, Any]:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a dict from names to values, not a {type(inputs).__name__}")
    if unknown := [name for name in inputs if name not in plan.inputs]:
        raise GraphError(f"graph {plan.graph_name!r} has no input named {unknown[0]!r}")
    return {plan.inputs[name]: shape for name, value in inputs.items() if (shape := stand_in(value)) is not None}


def _fill_unknown(plan: Plan, table: Any) -> list[int]:
    """Gives tasks with no known cost 0 s, or 1 s each if no task has a cost. Returns those tasks."""
    blank = np.isnan(table)
    if not blank.any():
        return []
    unknown = np.flatnonzero(blank.any(axis=1))
    nothing_known = len(unknown) == plan.task_count - len(plan.inputs)
    if nothing_known:
        warnings.warn(
            f"no task of graph {plan.graph_name!r} has a cost, so each is taken to last 1 s; "
            "give cost= hints, or first run the graph on a Runtime(trace=True)",
            stacklevel=3,
        )
    table[blank] = nothing_known
    return unknown.tolist()


def _check_range(problem: Problem) -> None:
    links = problem._links
    per_byte = float(max(links["per_byte_in"].max(), links["per_byte_out"].max()))
    copy = float(links["latency"].max()) + float(problem._edges["nbytes"].max(initial=1)) * per_byte
    if not max(copy, problem.costs.max(initial=0, where=np.isfinite(problem.costs))) < _LONGEST:
        raise GraphError(f"a task or a copy would take over {_LONGEST:g} seconds; check the costs and the bandwidth")
