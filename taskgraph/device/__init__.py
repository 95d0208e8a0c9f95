"""The contract between the runtime and its executors: all that an executor may import from `taskgraph`."""

from taskgraph.access import Access
from taskgraph.callables import signature as signature
from taskgraph.compiling import jit as jit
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
