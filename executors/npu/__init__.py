"""A simulated NPU, after the Ascend 910B.

A kernel is spread over all the vector cores, so one runs at a time, and takes as long as the slower of the vector units
and global memory. The host link and the launch cost are assumptions, typical of a PCIe 4.0 x16 card.
"""

from executors.dma import Profile, SimulatedExecutor, Workload

__all__ = ["NPUExecutor"]

_VECTOR_CORES = 48
_CLOCK_HZ = 1850e6
_VECTOR_BYTES_PER_CYCLE = 256  # 128 halves or 64 floats
_MEMORY_BANDWIDTH = 1.6e12
_LAUNCH_SECONDS = 10e-6


def _kernel_seconds(work: Workload) -> float:
    vector = work.elements * work.itemsize / (_VECTOR_CORES * _VECTOR_BYTES_PER_CYCLE * _CLOCK_HZ)
    return _LAUNCH_SECONDS + max(vector, work.nbytes / _MEMORY_BANDWIDTH)


class NPUExecutor(SimulatedExecutor):
    """A simulated NPU: `on="npu"`. Its results are real; its times come from a model."""

    profile = Profile(
        kind="npu",
        name="Ascend 910B model",
        memory=2 << 30,
        upload_bandwidth=25e9,
        download_bandwidth=25e9,
        latency=10e-6,
        channels=2,
        compute_units=1,
        kernel_seconds=_kernel_seconds,
    )
