"""A simulated signal processor: eight VLIW cores on a card with a narrow link.

A kernel is spread over the cores, so one runs at a time, and takes as long as the slower of the cores and the card's
memory. Every figure is an assumption, typical of such cards; none is a vendor's measurement.
"""

from executors.dma import Profile, SimulatedExecutor, Workload

__all__ = ["DSPExecutor"]

_CORES = 8
_CLOCK_HZ = 1.25e9
_BYTES_PER_CYCLE = 16  # four floats, for each core
_MEMORY_BANDWIDTH = 12.8e9
_LAUNCH_SECONDS = 20e-6


def _kernel_seconds(work: Workload) -> float:
    arithmetic = work.elements * work.itemsize / (_CORES * _BYTES_PER_CYCLE * _CLOCK_HZ)
    return _LAUNCH_SECONDS + max(arithmetic, work.nbytes / _MEMORY_BANDWIDTH)


class DSPExecutor(SimulatedExecutor):
    """A simulated signal processor: `on="dsp"`. Its results are real; its times come from a model."""

    profile = Profile(
        kind="dsp",
        name="Eight-core DSP model",
        memory=1 << 30,
        upload_bandwidth=800e6,
        download_bandwidth=800e6,
        latency=5e-6,
        channels=2,
        compute_units=1,
        kernel_seconds=_kernel_seconds,
    )
