"""A simulated NPU after Huawei's Ascend chips, and a kernel language for it after Ascend C.

A kernel is Python that runs once for each core. Each instruction does its work at once, with NumPy, is checked for
races, and is logged. The time is worked out afterwards from that log, so results never depend on the timing model.

    language   the instructions, tensors and queues that a kernel uses, and the checks on them
    launch     `Kernel`, which runs a function on the cores; owns the process's cache of timings
    timing     turns the log of instructions into time, with the parameters in `chips`
    kernels    the built-in operators, written in the language
    replay     repeats a built-in kernel's NumPy calls without its Python; owns one device's tapes
    executor   `NPUExecutor`, which picks a kernel for each call, on the base in `executors.dma`

A new instruction goes in `language`, a new built-in operator in `kernels`, and a new chip in `chips`.
"""

# ruff: noqa: F403, F405
from executors.npu.chips import CHIPS, Chip
from executors.npu.executor import NPUExecutor
from executors.npu.language import *
from executors.npu.launch import Kernel, kernel
from executors.npu.timing import Timing

__all__ = [
    "CHIPS",
    "Chip",
    "DataCopyExtParams",
    "DataCopyParams",
    "GlobalTensor",
    "Kernel",
    "KernelError",
    "LocalTensor",
    "NPUExecutor",
    "Pipe",
    "Position",
    "TBuf",
    "TQue",
    "Timing",
    "absolute",
    "add",
    "adds",
    "axpy",
    "block_dim",
    "block_idx",
    "cast",
    "chip",
    "data_copy",
    "data_copy_pad",
    "div",
    "duplicate",
    "exp",
    "fixpipe",
    "gather",
    "kernel",
    "ln",
    "load_data",
    "load_data_3d",
    "maximum",
    "maxs",
    "minimum",
    "mins",
    "mmad",
    "mul",
    "mul_add_dst",
    "muls",
    "pipe_barrier",
    "reciprocal",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "relu",
    "scalar_work",
    "set_flag",
    "sqrt",
    "sub",
    "wait_flag",
]
