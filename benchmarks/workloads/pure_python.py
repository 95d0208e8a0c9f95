"""Work that holds the GIL. Worker processes import this, so it imports little."""

import timeit


def count_to(turns: int) -> int:
    total = 0
    for turn in range(turns):
        total ^= turn
    return total


def turns_for(seconds: float) -> int:
    """The argument with which `count_to` takes about that long."""
    turns = max(1, int(seconds * 3e7))
    return max(1, int(turns * seconds / min(timeit.repeat(lambda: count_to(turns), number=1, repeat=5))))
