"""Puts one call in place of a group of neighbouring steps, as a batch is bound.

A group's tasks follow each other in their segment, so no other command can come between them, and they all end with the
one kernel. If that fails, the segment is dissolved and they run one by one.
"""

from collections.abc import Mapping

from taskgraph.offload.lowering.binding import Binder, Call, contents_needed, signature_of
from taskgraph.offload.run import Execution
from taskgraph.placement.sites import Device
from taskgraph.planning.fusion import Group, composes, fusion_groups
from taskgraph.planning.plan import Plan


def groups_on_devices(plan: Plan, devices: Mapping[int, Device]) -> dict[int, Group]:
    ops = plan.op_tasks
    steps = {task: device for task, device in devices.items() if composes(ops[task])}
    return fusion_groups(
        plan, {task: device for task, device in steps.items() if device.executor._generates(ops[task])}
    )


def fused_call(execution: Execution, binder: Binder, group: Group) -> Call | None:
    """None if the tasks must run apart. Raises what binding one of them raises."""
    from taskgraph.steps.composing import compose  # a program that fuses nothing does without the tracer

    calls: list[Call] = []
    for task in group:
        is_wanted = task == execution.wanted or execution.uses[task] > execution.plan.consumers[task]
        if (is_wanted and task != group[-1]) or (calls and contents_needed(execution, task)):
            return None
        calls.append(binder.bind(task))
    if any(call.rebinds for call in calls) or not (composed := compose([(x.op, x.arguments) for x in calls])):
        return None
    op, arguments, origins = composed
    fused = Call(group[-1], op, arguments, calls[-1].value)
    fused.members, fused.signature = calls, signature_of(op, arguments)
    for position, (index, at) in enumerate(origins):
        if at in calls[index].origins:
            fused.origins[position] = calls[index].origins[at]
            fused.operands += [x._replace(position=position) for x in calls[index].operands if x.position == at]
    return fused
