"""A core's pipes, and what each knows of the others' progress.

Each pipe has a vector clock: for every pipe, how many of its instructions are known to have completed. A flag carries
the sender's clock to the waiter. The clocks serve two ends: an earlier access that a clock doesn't cover is a race, and
the instructions that it does cover are what the timing model waits for.
"""

from enum import IntEnum
from typing import TypeAlias

Clock: TypeAlias = tuple[int, ...]

# One entry of a pipe's log, as (cycles on the pipe, further cycles until it completes, bytes of global memory's time,
# its clock, stretch, offset). It was issued `offset` cycles into that *stretch*: the scalar work between two syncs.
Instruction: TypeAlias = tuple[int, int, int, Clock, int, int]


class Pipe(IntEnum):
    SCALAR = 0
    MTE1 = 1
    MTE2 = 2
    VECTOR = 3
    CUBE = 4
    MTE3 = 5


SCALAR, MTE1, MTE2, VECTOR, CUBE, MTE3 = range(6)  # plain integers, which are quicker to look up
NAMES = ("Scalar", "MTE1", "MTE2", "Vector", "Cube", "MTE3")
START: Clock = (0,) * len(NAMES)
