"""The kernel language.

    What a kernel calls   tensors, buffers (TQue and TBuf), copies, vector, cube, control (flags and barriers)
    What runs it          core, which owns one core's state and logs its instructions; pipes
    What checks it        memory (races between pipes), core_races (races between cores), faults

An instruction checks its operands, and gives `Core.issue` a pipe, a cost and a NumPy call. It must live in this
package, because a fault is blamed on the innermost frame outside it, which should be the kernel's line.
"""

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

__all__ = [
    "DataCopyExtParams",
    "DataCopyParams",
    "GlobalTensor",
    "KernelError",
    "LocalTensor",
    "Pipe",
    "Position",
    "TBuf",
    "TQue",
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
