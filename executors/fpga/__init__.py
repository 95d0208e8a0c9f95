"""A simulated FPGA card, after the Alveo U200."""

from executors.fpga.executor import FPGAExecutor
from executors.fpga.kernel import Bitstream, Kernel
from executors.fpga.transfers import Counters, aligned_empty

__all__ = ["Bitstream", "Counters", "FPGAExecutor", "Kernel", "aligned_empty"]
