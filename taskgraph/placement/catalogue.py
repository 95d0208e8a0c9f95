"""The devices that a runtime has, and which of them an `on=` means.

A runtime that was given executors has those and no others. One that wasn't looks for a kind when a task first names it.
A task that names none may get a real GPU, but never a simulated device or OpenCL on a CPU, which would only be slower.
"""

from collections.abc import Callable, Sequence

from taskgraph.device import DeviceError, Executor, registry
from taskgraph.errors import GraphError
from taskgraph.placement.sites import Device, Host, Site


class Catalogue:
    has_cluster = False

    def __init__(self, executors: Sequence[Executor], discover: bool, host: Host, new_queue: Callable[[], int]) -> None:
        self.host = host
        self._discover = discover
        self._new_queue = new_queue
        self._kinds: dict[str, list[Device]] = {}
        self._gpu_is_possible: bool | None = None
        self._why_not: dict[str, str] = {}
        for executor in executors:
            self._add(executor)

    @property
    def devices(self) -> list[Device]:
        """The devices that have been given or discovered so far."""
        return [device for devices in self._kinds.values() for device in devices]

    def unnamed(self) -> list[Site]:
        """Where a task with no `on=` may go."""
        if not self._discover:
            return [self.host, *self.devices]
        if self._gpu_is_possible is None:
            try:
                self._gpu_is_possible = registry.package("gpu").may_have_gpu()
            except ImportError:
                self._gpu_is_possible = False
        gpus = self._of_kind("gpu") if self._gpu_is_possible else []
        return [self.host, *(gpu for gpu in gpus if not gpu.info.emulated)]

    def named(self, on: Sequence[str]) -> list[Site]:
        """The sites that `on` allows. Raises `GraphError` if there are none, or if it names an unknown kind."""
        sites: dict[Site, None] = {}
        for name in on:
            kind, _, index = name.partition(":")
            found: Sequence[Site] = [self.host] if kind == "cpu" else self._of_kind(kind)
            if index:
                found = found[int(index) :][:1]
            elif self._discover:
                found = [site for site in found if isinstance(site, Host) or not site.info.emulated] or found
            sites.update(dict.fromkeys(found))
        if not sites:
            raise GraphError(self._absence(on))
        return list(sites)

    def _of_kind(self, kind: str) -> list[Device]:
        if kind not in self._kinds:
            if kind == "cluster":
                raise GraphError("this runtime has no such cluster; give it one, as Runtime(ClusterExecutor(client))")
            if kind == "process":
                raise GraphError("the worker processes are one device, called 'process' or 'process:0'")
            if not registry.knows(kind):
                known = ", ".join(dict.fromkeys([*registry.kinds(), *self._kinds, "process"]))
                raise GraphError(f"there is no kind of device called {kind!r}; the kinds are {known}")
            for executor in self._find(kind) if self._discover else ():
                self._add(executor)
        return self._kinds.setdefault(kind, [])

    def _find(self, kind: str) -> Sequence[Executor]:
        try:
            if kind != "gpu":
                return [registry.load(kind)()]
            opencl = registry.package("gpu")
            found: Sequence[Executor] = opencl.discover()
            return found or [opencl.OpenCLExecutor()]  # which raises, with the reason
        except DeviceError as error:
            self._why_not[kind] = str(error)
            return []

    def _add(self, executor: Executor) -> None:
        if any(device.executor is executor for device in self.devices):
            raise ValueError(f"{executor!r} was given twice; make an executor for each device")
        same_kind = self._kinds.setdefault(executor.describe().kind, [])
        same_kind.append(Device(executor, len(same_kind), self._new_queue()))

    def _absence(self, on: Sequence[str]) -> str:
        present = ", ".join([self.host.name, *(device.name for device in self.devices)])
        reasons = [self._why_not[kind] for name in on if (kind := name.partition(":")[0]) in self._why_not]
        hint = "" if self._discover else "A runtime that is given executors starts no others."
        return " ".join(
            [f"this runtime has no {' or '.join(map(repr, on))}; it has {present}.", *reasons, hint]
        ).strip()
