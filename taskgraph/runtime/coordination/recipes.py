"""How to give a device a view that it lacks, from what devices already hold, rather than through the host's array.

The parts that this device has written are copied within it. Parts that another device has written are cut out there and
sent alone. The rest is valid on the host: what the device lacks of it is uploaded as replicas of its own, so that a
stencil's fixed border goes up once. Having no recipe is never an error: the dirty replicas come home, and the view is
uploaded.
"""

import math
from typing import Any

from numpy.typing import NDArray

from taskgraph.memory.directory import Directory
from taskgraph.memory.geometry import Box, Rect, flattened, is_contiguous, meet, without
from taskgraph.memory.replica import Layout, Replica, layout_of
from taskgraph.runtime.coordination.sites import Device
from taskgraph.runtime.coordination.work import Operand

MOST_HOLES = 64  # beyond this, one large copy through the host beats many small ones
LEAST_SHARE = 0.6  # of a view that the host also has: less isn't worth the memory that the pieces take


class Recipe:
    __slots__ = ("copies", "peer", "relays", "uploads")

    def __init__(self, peer: Replica | None = None) -> None:
        self.peer = peer  # the very view, on a device that this one reaches
        self.copies: list[tuple[Replica, Rect]] = []
        self.uploads: list[tuple[NDArray[Any], Rect]] = []
        self.relays: list[tuple[NDArray[Any], Replica, Rect]] = []  # views to fetch first, and how to cut each out


def recipe_for(operand: Operand, device: Device, directory: Directory, near: list[Replica]) -> Recipe | None:
    """`near` is the replicas that overlap the operand."""
    dirty = [replica for replica in near if replica.dirty]
    for replica in dirty:
        if replica.layout == operand.layout and replica.filling is None and device.reaches(replica.block.pool.site):
            return Recipe(replica)
    if not device.info.copies_within:
        return None
    clean = [r for r in near if not r.dirty and r.block.pool is device.pool and not r.block.borrowed]
    if not dirty and sum(replica.block.nbytes for replica in clean) < LEAST_SHARE * operand.array.nbytes:
        return None
    draft = _Draft(operand, device, directory, flat=all(is_contiguous(r.layout) for r in dirty or clean))
    if not draft.take_written(dirty):
        return None
    draft.holes = [hole for hole in draft.holes if not draft.take_present(hole)]
    draft.take_clean(clean)
    if not dirty and sum(map(_volume, draft.holes)) > (1 - LEAST_SHARE) * operand.array.size:
        return None
    return draft.recipe if len(draft.holes) <= MOST_HOLES and all(map(draft.take_from_host, draft.holes)) else None


class _Draft:
    """A recipe being written. Methods that return False have found something that rectangles can't do."""

    def __init__(self, operand: Operand, device: Device, directory: Directory, flat: bool) -> None:
        """Contiguous views are related as vectors if `flat`, so that reshaping is free."""
        self._flat = flat and operand.array.flags.c_contiguous
        self._array = operand.array.reshape(-1) if self._flat else operand.array
        self._layout = layout_of(self._array)
        self._device = device
        self._directory = directory
        self.recipe = Recipe()
        self.holes: list[Box] = [tuple((0, length) for length in self._array.shape)]

    def take_written(self, dirty: list[Replica]) -> bool:
        written: list[Box] = []
        for source in dirty:
            rects = meet(self._layout, self._layout_of(source))
            if not rects:
                return False
            for rect in rects:
                written.append(rect.box)
                if source.block.pool is self._device.pool:
                    self.recipe.copies.append((source, rect))
                elif not (self.take_present(rect.box) or self._send_for(rect.box, source)):
                    return False
        if sum(map(_volume, written)) == self._array.size:  # they never overlap
            self.holes = []
            return True
        for box in sorted(written):
            self.holes = without(self.holes, box)
            if len(self.holes) > MOST_HOLES:
                return False
        return True

    def take_present(self, box: Box) -> bool:
        """Uses the device's replica of exactly this part, if it has one."""
        piece = layout_of(self._view(box))
        present = self._directory.find(self._device.pool, piece)
        rect = None if present is None else _only(meet(self._layout, piece))
        if present is not None and rect is not None:
            self.recipe.copies.append((present, rect))
        return rect is not None

    def take_clean(self, clean: list[Replica]) -> None:
        for source in sorted(clean, key=lambda replica: -replica.block.nbytes):
            if not 0 < len(self.holes) <= MOST_HOLES:
                return
            for rect in meet(self._layout, self._layout_of(source)) or ():
                if (left := without(self.holes, rect.box)) != self.holes:
                    self.recipe.copies.append((source, rect))
                    self.holes = left

    def take_from_host(self, box: Box) -> bool:
        view = self._view(box)
        rect = _only(meet(self._layout, layout_of(view)))
        if rect is not None:
            self.recipe.uploads.append((view, rect))
        return rect is not None

    def _send_for(self, box: Box, source: Replica) -> bool:
        view = self._view(box)
        cut = _only(meet(layout_of(view), self._layout_of(source)))
        if cut is None or not _worth_relaying(view, source, self._device):
            return False
        self.recipe.relays.append((view, source, cut))
        return True

    def _layout_of(self, source: Replica) -> Layout:
        return flattened(source.layout) if self._flat else source.layout

    def _view(self, box: Box) -> NDArray[Any]:
        key: Any = (*(slice(*bounds) for bounds in box), ...)
        view: NDArray[Any] = self._array[key]
        return view


def _worth_relaying(view: NDArray[Any], source: Replica, device: Device) -> bool:
    holder: Device = source.block.pool.site
    if not holder.info.copies_within or source.filling is not None:
        return False
    return device.reaches(holder) or (source.waiters is None and 2 * view.nbytes <= source.block.nbytes)


def _only(rects: tuple[Rect, ...] | None) -> Rect | None:
    return rects[0] if rects is not None and len(rects) == 1 else None


def _volume(box: Box) -> int:
    return math.prod(stop - start for start, stop in box)
