"""A simulated FPGA card, after the Alveo U200.

A kernel is a pipeline that takes depth + II x (n - 1) cycles for n words of input. The link and the launch rate are the
card's published figures; the clock, the pipeline's shape and the number of compute units depend on the design that is
loaded, and are assumptions.
"""

import math

from executors.dma import Profile, SimulatedExecutor, Workload

__all__ = ["FPGAExecutor"]

_CLOCK_HZ = 300e6
_WORD_BYTES = 64
_PIPELINE_DEPTH = 100
_INITIATION_INTERVAL = 1
_LAUNCH_SECONDS = 1 / 360_000


def _kernel_seconds(work: Workload) -> float:
    words = max(1, math.ceil(work.elements * work.itemsize / _WORD_BYTES))
    return _LAUNCH_SECONDS + (_PIPELINE_DEPTH + _INITIATION_INTERVAL * (words - 1)) / _CLOCK_HZ


class FPGAExecutor(SimulatedExecutor):
    """A simulated FPGA card: `on="fpga"`. Its results are real; its times come from a model."""

    profile = Profile(
        kind="fpga",
        name="Alveo U200 model",
        memory=2 << 30,
        upload_bandwidth=7.45e9,
        download_bandwidth=12.1e9,
        duplex_bandwidth=14.9e9,
        latency=13e-6,
        channels=4,
        compute_units=2,
        kernel_seconds=_kernel_seconds,
    )
