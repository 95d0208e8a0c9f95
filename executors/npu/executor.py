"""The NPU as a device of the runtime.

A kernel in the language takes its modelled time. Anything else is work for the chip's general-purpose processor: a
plain callable, or a built-in operator on a dtype or shape that the cores don't suit. It is charged as if it streamed
its arrays through global memory, and shows no pipes. The host link is an assumption, typical of a PCIe 4.0 x16 card.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from executors.cpu.kernels import fastest
from executors.dma import Modelled, Profile, SimulatedExecutor, Workload
from executors.npu import chips
from executors.npu.kernels import HOSTS, support
from executors.npu.launch import Kernel
from executors.npu.replay import Launcher
from executors.npu.timing import Timing, in_turn
from taskgraph.device import DeviceArray, Operator, Unsupported

_PLAIN_LAUNCH_SECONDS = 10e-6


def _profile(chip: chips.Chip) -> Profile:
    def kernel_seconds(work: Workload) -> float:
        return _PLAIN_LAUNCH_SECONDS + work.nbytes / chip.memory_bandwidth

    return Profile(
        kind="npu",
        name=f"Ascend {chip.name} model",
        memory=2 << 30,
        upload_bandwidth=25e9,
        download_bandwidth=25e9,
        latency=10e-6,
        channels=2,
        compute_units=1,
        kernel_seconds=kernel_seconds,
    )


class NPUExecutor(SimulatedExecutor):
    """A simulated NPU: `on="npu"`. Its results are real; its times come from a model of `chip`."""

    profile = _profile(chips.find(chips.DEFAULT))
    _kernel_types = "an npu.Kernel or a Python callable"

    def __init__(
        self,
        *,
        chip: str | chips.Chip = chips.DEFAULT,
        streams: int = 4,
        memory: int | None = None,
        bandwidth: float | None = None,
        latency: float | None = None,
    ) -> None:
        self.chip = chips.find(chip)
        self.profile = _profile(self.chip)
        self._launcher = Launcher(self.chip)
        super().__init__(streams=streams, memory=memory, bandwidth=bandwidth, latency=latency)

    def close(self) -> None:
        super().close()
        self._launcher = Launcher(self.chip)

    def implements(self, op: Operator) -> bool:
        return super().implements(op) or any(isinstance(each, Kernel) for each in op.implementations("npu"))

    def _generates(self, op: Operator) -> bool:
        return not op.builtin and super()._generates(op)  # the built-in operators are written for its cores

    def _function(self, op: Operator, arguments: Sequence[Any]) -> Callable[..., Any]:
        refusals = []
        for implementation in op.implementations("npu"):
            if not isinstance(implementation, Kernel):
                if callable(implementation):
                    return implementation  # type: ignore[no-any-return]
                refusals.append(f"a kernel for the NPU is an npu.Kernel or a Python callable, not {implementation!r}")
            elif refusal := implementation._refusal(arguments):
                refusals.append(refusal)
            else:
                return partial(self._simulate, implementation)
        if op.step is not None and not op.builtin:
            return op.step.for_host(arguments)
        if not op.builtin:
            raise Unsupported("; ".join(refusals) or self._no_kernel(op))
        arrays = [argument for argument in arguments if isinstance(argument, DeviceArray)]
        roomy = self.chip.unified_buffer >= support.LEAST_BUFFER
        if roomy and op.name in HOSTS and all(array.size and array.dtype in support.FLOATS for array in arrays):
            return partial(self._run_built_in, op, HOSTS[op.name])
        return self._on_host(op, arguments)

    def _simulate(self, kernel: Kernel, *arguments: Any) -> Modelled:
        return _modelled(kernel.simulate(*arguments, chip=self.chip))

    def _run_built_in(self, op: Operator, host: Callable[..., bool], *arguments: Any) -> Modelled | None:
        timings = self._launcher.timings = []
        if host(self._launcher, *arguments):
            return _modelled(timings[0] if len(timings) == 1 else in_turn(timings))
        fastest(op)(*arguments)
        return None


def _modelled(timing: Timing) -> Modelled:
    return Modelled(round(timing.seconds * 1e9), partial(_pipes, timing))


def _pipes(timing: Timing) -> list[tuple[str, int, int]]:
    spans = [
        (pipe, round(start * 1e9), round(end * 1e9)) for pipe, busy in timing.intervals.items() for start, end in busy
    ]
    return [span for span in spans if span[1] < span[2]]
