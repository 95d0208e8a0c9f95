"""The ways a task can use its data."""

from enum import IntEnum


class Access(IntEnum):
    READ = 0
    WRITE = 1  # every element is overwritten, so the old contents needn't be copied anywhere
    UPDATE = 2
    ACCUMULATE = 3  # an update that commutes with its neighbours: any order, one at a time

    @property
    def reads(self) -> bool:
        return self is not Access.WRITE

    @property
    def writes(self) -> bool:
        return self is not Access.READ
