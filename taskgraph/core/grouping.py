"""Finding the equal rows among many, with a hash table. Sorting them in NumPy takes five times as long."""

from taskgraph.core.jit import entry, inlined
from taskgraph.core.structs import Array

_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, with its bits well mixed; overflow wraps


@inlined
def _are_equal(words: Array[int], bounds: Array[int], row: int, other: int) -> bool:
    length = bounds[row + 1] - bounds[row]
    if length != bounds[other + 1] - bounds[other]:
        return False
    offset = 0
    while offset < length and words[bounds[row] + offset] == words[bounds[other] + offset]:
        offset += 1
    return offset == length


@entry
def find_firsts(
    words: Array[int], bounds: Array[int], count: int, table: Array[int], bits: int, firsts: Array[int]
) -> None:
    """Row `i` is `words[bounds[i]:bounds[i + 1]]`, and `firsts[i]` becomes the first row that equals it.

    `table` has `2 ** bits` zeros, more than there are rows. It is probed linearly, and holds rows counted from 1.
    """
    mask = (1 << bits) - 1
    for row in range(count):
        code = 0
        for position in range(bounds[row], bounds[row + 1]):
            code = (code + words[position] + 1) * _MULTIPLIER
        place = code >> (64 - bits) & mask
        while table[place] != 0 and not _are_equal(words, bounds, row, table[place] - 1):
            place = (place + 1) & mask
        if table[place] == 0:
            table[place] = row + 1
        firsts[row] = table[place] - 1
