"""The contract between the runtime and its executors: all that an executor may import from `taskgraph`.

    Promised to users: the names in `__all__`
        executor                 `Executor`, `Job` and `DeviceInfo`; start here to add a device
        operator                 what an executor sees of an operator
        aliasing                 keeps a host kernel from overwriting its own inputs
    For the built-in executors
        commands                 issuing many copies and launches as one job
        steps                    generated kernels
        cluster, processes       the two backends that aren't an `Executor`
    For the rest of taskgraph
        registry, refusal        finding an executor by kind, and explaining why none fits
        machine, span, counters  plain descriptions of devices, and of what they did

A new optional ability is a method of `Executor` with a default, a flag in `DeviceInfo`, and a check in
`testing.optional`.
"""

from taskgraph.access import Access
from taskgraph.callables import signature as signature
from taskgraph.compiling import jit as jit
from taskgraph.compiling import jit_callee as jit_callee
from taskgraph.compiling import jit_entry as jit_entry
from taskgraph.device import commands as commands
from taskgraph.device.aliasing import unaliased
from taskgraph.device.cluster import Cluster as Cluster
from taskgraph.device.cluster import RemoteCall as RemoteCall
from taskgraph.device.executor import (
    DeviceArray,
    DeviceError,
    DeviceInfo,
    Doorbell,
    Executor,
    HostExecutor,
    Job,
    Patch,
    Unsupported,
)
from taskgraph.device.executor import DeviceView as DeviceView
from taskgraph.device.operator import Operator, Parameter
from taskgraph.device.processes import Processes as Processes
from taskgraph.device.processes import Segment as Segment
from taskgraph.device.steps import Generated as Generated
from taskgraph.device.steps import Stage as Stage
from taskgraph.device.steps import Step as Step
from taskgraph.device.steps import Target as Target

__all__ = [
    "Access",
    "DeviceArray",
    "DeviceError",
    "DeviceInfo",
    "Doorbell",
    "Executor",
    "HostExecutor",
    "Job",
    "Operator",
    "Parameter",
    "Patch",
    "Unsupported",
    "unaliased",
]
