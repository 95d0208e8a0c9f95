"""A core's pipes, and what they know of each other.

A clock holds, for each pipe, how many of its instructions are known to have completed. One clock serves two ends: an
access that it doesn't cover is a race, and the instructions that it does cover are what the timing model waits for.
"""

from enum import IntEnum
from typing import TypeAlias

Clock: TypeAlias = tuple[int, ...]

# Cycles that it occupies its pipe; further cycles until it completes; bytes of global memory's time; its clock; and
# when it was issued, as a stretch of scalar work and the cycles into it.
Step: TypeAlias = tuple[int, int, int, Clock, int, int]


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
