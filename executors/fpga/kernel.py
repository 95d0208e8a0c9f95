"""Kernels for the FPGA: a pipeline takes depth + II x (n - 1) cycles for n iterations."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from executors.dma import Modelled, options

LAUNCH_SECONDS = 1 / 360_000
_LOAD_BYTES_PER_SECOND = 6.4e9 / 8


@dataclass(frozen=True)
class Bitstream:
    """A design for the card, which holds one at a time. `nbytes` is the size of its file."""

    name: str
    nbytes: int = 40_000_000

    def __post_init__(self) -> None:
        options.count("nbytes", self.nbytes)

    @property
    def load_seconds(self) -> float:
        return self.nbytes / _LOAD_BYTES_PER_SECOND


STANDARD = Bitstream("standard")


@dataclass(frozen=True)
class Kernel:
    """For `op.register("fpga", ...)`. `function` computes the result, on views of the card's memory.

    The pipeline is `depth` cycles long, starts an iteration every `ii` cycles, and runs at `clock` Hz. `iterations` is
    a function of the operator's arguments; by default there is one for each element of the largest array. The card
    starts with the default `bitstream`, which also holds the built-in operators.
    """

    function: Callable[..., object]
    _: KW_ONLY
    depth: int
    ii: int = 1
    clock: float = 300e6
    iterations: Callable[..., int] | None = None
    bitstream: Bitstream = STANDARD

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"a kernel is made from a function, not {type(self.function).__name__}")
        options.count("depth", self.depth)
        options.count("ii", self.ii)
        options.positive("clock", self.clock)
        if self.iterations is not None and not callable(self.iterations):
            raise TypeError(f"iterations= must be a function of the operator's arguments, not {self.iterations!r}")
        if not isinstance(self.bitstream, Bitstream):
            raise TypeError(f"bitstream= must be an fpga.Bitstream, not {self.bitstream!r}")

    def seconds(self, iterations: int) -> float:
        """The simulated time of one launch."""
        return pipeline_seconds(self.depth, self.ii, self.clock, iterations)

    def __call__(self, *arguments: Any) -> Modelled:
        if self.iterations is None:
            iterations = max((array.size for array in arguments if isinstance(array, np.ndarray)), default=1)
        else:
            iterations = self.iterations(*arguments)
            if iterations != 0:
                options.count("iterations", iterations)
        self.function(*arguments)
        return Modelled(round(self.seconds(iterations) * 1e9))


def pipeline_seconds(depth: int, ii: int, clock: float, iterations: int) -> float:
    return LAUNCH_SECONDS + ((depth + ii * (iterations - 1)) / clock if iterations else 0)
