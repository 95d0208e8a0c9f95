"""The chips that can be simulated.

Cores, clocks, buffer sizes, the vector unit's width and the 910B's memory bandwidth are published figures. Three
parameters are fitted to published timings, and are marked so. The rest are assumptions. Times are in cycles.
"""

import math
import numbers
from dataclasses import dataclass, fields

KIB = 1024


@dataclass(frozen=True, kw_only=True)
class Chip:
    """The parameters of the timing model. Vary one with `dataclasses.replace`."""

    name: str
    vector_cores: int
    cube_cores: int
    clock: float  # Hz
    unified_buffer: int  # bytes, as are the next four
    l1: int
    l0a: int = 64 * KIB
    l0b: int = 64 * KIB
    l0c: int
    memory_bandwidth: float  # bytes a second, for all the cores together

    copy_latency: int = 460  # fitted: from a global copy's last byte until it can be used
    copy_overhead: int = 1700  # fitted: the bytes that global memory could have moved while it sets up a copy
    global_access_cycles: int = 11  # fitted: a scalar load or store, with its share of the loop around it

    launch_seconds: float = 2e-6
    copy_bytes_per_cycle: int = 64  # between one core and global memory, each way
    load_bytes_per_cycle: int = 256  # from L1 to L0
    load_latency: int = 30
    local_access_cycles: int = 4
    vector_latency: int = 24
    transcendental_latency: int = 48  # exp, log, square root and division
    reduction_latency: int = 64
    cube_latency: int = 32

    def __post_init__(self) -> None:
        for field in fields(self)[1:]:
            value, is_whole = getattr(self, field.name), field.type is int
            may_be_zero = field.name.endswith(("_latency", "_overhead", "_seconds"))
            is_number = isinstance(value, numbers.Integral if is_whole else numbers.Real)
            if not (is_number and (0 < value < math.inf or (may_be_zero and value == 0))):
                wanted = f"a {'whole ' * is_whole}number{', 0 or more' if may_be_zero else ' above 0'}"
                raise ValueError(f"a chip's {field.name} must be {wanted}, not {value!r}")


CHIPS = {
    chip.name: chip
    for chip in (
        Chip(
            name="310B1",
            vector_cores=1,
            cube_cores=1,
            clock=1224e6,
            unified_buffer=248 * KIB,
            l1=1024 * KIB,
            l0c=128 * KIB,
            memory_bandwidth=51.2e9,
        ),
        Chip(
            name="310P3",
            vector_cores=8,
            cube_cores=8,
            clock=1060e6,
            unified_buffer=256 * KIB,
            l1=1024 * KIB,
            l0c=256 * KIB,
            memory_bandwidth=204.8e9,
        ),
        Chip(
            name="910B1",
            vector_cores=48,
            cube_cores=24,
            clock=1850e6,
            unified_buffer=192 * KIB,
            l1=512 * KIB,
            l0c=128 * KIB,
            memory_bandwidth=1.6e12,
        ),
    )
}
DEFAULT = "910B1"


def find(chip: str | Chip) -> Chip:
    if isinstance(chip, Chip):
        return chip
    if not isinstance(chip, str) or chip not in CHIPS:
        raise ValueError(f"chip= must be a Chip or one of {', '.join(map(repr, CHIPS))}, not {chip!r}")
    return CHIPS[chip]
