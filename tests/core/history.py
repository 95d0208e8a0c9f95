"""Records the calls that threads make on a container, and judges them afterwards."""

import functools
import itertools
from typing import NamedTuple

EMPTY = -1
ADD, OLDEST, NEWEST = "add", "oldest", "newest"


class Call(NamedTuple):
    kind: str
    item: int
    began: int
    ended: int


class History:
    def __init__(self, add, oldest, newest=None, first_item=1):
        self._add, self._removers = add, {OLDEST: oldest, NEWEST: newest}
        self._clock, self._items = itertools.count(), itertools.count(first_item)
        self.calls = []

    def add(self, times=1):
        for _ in range(times):
            item, began = next(self._items), next(self._clock)
            self._add(item)
            self.calls.append(Call(ADD, item, began, next(self._clock)))

    def remove(self, kind=OLDEST):
        began = next(self._clock)
        item = self._removers[kind]()
        self.calls.append(Call(kind, item, began, next(self._clock)))
        return item

    def script(self, letters):
        """A thread that does `+` add, `o` remove the oldest, `n` remove the newest."""
        actions = {"+": self.add, "o": self.remove, "n": lambda: self.remove(NEWEST)}
        return lambda: [actions[letter]() for letter in letters]

    def drain(self):
        while self.remove() != EMPTY:
            pass

    def added(self):
        return sorted(call.item for call in self.calls if call.kind == ADD)

    def removed(self):
        return sorted(call.item for call in self.calls if call.kind != ADD and call.item != EMPTY)

    def assert_each_item_came_out_once(self):
        assert self.added() == self.removed(), f"lost or doubled: {self.added()} went in, {self.removed()} came out"

    def assert_linearizable(self):
        """Each call seems to happen at one instant between its start and its end (Herlihy and Wing, 1990)."""
        assert _can_follow(tuple(self.calls), ()), f"out of order: {self.calls}"

    def assert_nothing_was_passed_over(self):
        """No removal overlooks an item that was there before it began, for a later item or for EMPTY."""
        adds = {call.item: call for call in self.calls if call.kind == ADD}
        removals = [call for call in self.calls if call.kind != ADD]
        claimed = {call.item: call.began for call in removals}
        for call in removals:
            limit = call.began if call.item == EMPTY else min(call.began, adds[call.item].began)
            skipped = [item for item, add in adds.items() if add.ended < limit and claimed[item] > call.ended]
            assert not skipped, f"out of order: {call} passed over {skipped}"


@functools.lru_cache(maxsize=1 << 14)
def _can_follow(calls, held):
    """`calls` are in the order in which they ended."""
    for position, call in enumerate(calls):
        if call.began > calls[0].ended:
            continue
        if call.kind == ADD:
            after = (*held, call.item)
        elif call.item != (EMPTY if not held else held[0] if call.kind == OLDEST else held[-1]):
            continue
        else:
            after = held[1:] if call.kind == OLDEST else held[:-1]
        if _can_follow(calls[:position] + calls[position + 1 :], after):
            return True
    return not calls
