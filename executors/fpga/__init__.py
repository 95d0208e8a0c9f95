"""A simulated FPGA card, after the Alveo U200. It adds four things to the base in `executors.dma`:

    kernel       a pipeline's time, from its depth and initiation interval; the bitstream that holds it
    executor     reconfiguration; owns the loaded bitstream, and the buffers that a load destroys
    transfers    DMA descriptors, and bounce buffers for unaligned host arrays
    completion   interrupts or polling

The runtime decides when to load a bitstream (in `taskgraph.offload`); this package only carries the load out.
"""

from executors.fpga.executor import FPGAExecutor
from executors.fpga.kernel import Bitstream, Kernel
from executors.fpga.transfers import Counters, aligned_empty

__all__ = ["Bitstream", "Counters", "FPGAExecutor", "Kernel", "aligned_empty"]
