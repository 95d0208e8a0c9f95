"""A simulated NPU after Huawei's Ascend chips, and a kernel language for it after Ascend C."""

from executors.npu.chips import CHIPS, Chip
from executors.npu.executor import NPUExecutor
from executors.npu.language.buffers import Position, TBuf, TQue
from executors.npu.language.control import block_dim, block_idx, chip, pipe_barrier, scalar_work, set_flag, wait_flag
from executors.npu.language.copies import DataCopyExtParams, DataCopyParams, data_copy, data_copy_pad
from executors.npu.language.cube import fixpipe, load_data, load_data_3d, mmad
from executors.npu.language.faults import KernelError
from executors.npu.language.pipes import Pipe
from executors.npu.language.tensors import GlobalTensor, LocalTensor
from executors.npu.language.vector import (
    absolute,
    add,
    adds,
    axpy,
    cast,
    div,
    duplicate,
    exp,
    gather,
    ln,
    maximum,
    maxs,
    minimum,
    mins,
    mul,
    mul_add_dst,
    muls,
    reciprocal,
    reduce_max,
    reduce_min,
    reduce_sum,
    relu,
    sqrt,
    sub,
)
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
