"""`sum` and `dot`. Each core adds up its tiles in float32, and a second launch adds up the cores' totals."""

import numpy as np

from executors.npu import language as npu
from executors.npu.kernels.support import (
    FLOAT32,
    GRAIN,
    CopyIn,
    CopyOut,
    ceil_div,
    own_tiles,
    pieces,
    scratch,
    tile_length,
)
from executors.npu.language.memory import Array
from executors.npu.launch import kernel
from executors.npu.replay import Launcher


@kernel
def add_up(length: int, totals: npu.GlobalTensor, *factors: npu.GlobalTensor) -> None:
    copies_in = [CopyIn(factor.dtype, FLOAT32, length) for factor in factors]
    copy_out = CopyOut(totals.dtype, FLOAT32, GRAIN)
    part = scratch(FLOAT32, GRAIN)[:1]
    running = copy_out.begin(totals[npu.block_idx() : npu.block_idx() + 1])
    npu.duplicate(running, 0)
    for piece in own_tiles(pieces(factors[0].size, length)):
        terms, *others = [copy_in.fetch(factor[piece]) for copy_in, factor in zip(copies_in, factors, strict=True)]
        for other in others:
            npu.mul(terms, terms, other)
        npu.reduce_sum(part, terms)
        for copy_in in copies_in:
            copy_in.release()
        npu.add(running, running, part)
    copy_out.send()


def total(launch: Launcher, *arrays: Array) -> bool:
    *factors, out = [array.reshape(-1) for array in arrays]
    per_element = sum(CopyIn.bytes_per_element(factor.dtype, FLOAT32) for factor in factors)
    length = tile_length(launch.chip, factors[0].size, per_element, spare=1024)
    cores = min(launch.chip.vector_cores, ceil_div(factors[0].size, length))
    if cores > 1:
        totals = np.empty(cores, FLOAT32)
        launch(add_up, cores, length, totals, *factors)
        factors = [totals]
    launch(add_up, 1, min(length, factors[0].size), out, *factors)
    return True
