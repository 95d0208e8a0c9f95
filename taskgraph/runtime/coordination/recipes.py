"""How to give a device a view that it lacks, from what devices already hold, rather than through the host's array.

The parts that this device has written are copied within it. Parts that another device has written are cut out there and
sent alone. The rest is valid on the host, and is uploaded as replicas of its own, so that a stencil's fixed border goes
up once. Having no recipe is never an error: the dirty replicas come home, and the view is uploaded.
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
    if dirty:
        return _around_writes(operand, device, directory, dirty)
    return _from_clean(operand, [r for r in near if r.block.pool is device.pool and not r.block.borrowed])


def _frame(operand: Operand, sources: list[Replica]) -> tuple[NDArray[Any], Layout, list[Layout]]:
    """Contiguous views are related as vectors, so that reshaping is free."""
    layouts = [source.layout for source in sources]
    if operand.array.flags.c_contiguous and all(map(is_contiguous, layouts)):
        return operand.array.reshape(-1), flattened(operand.layout), list(map(flattened, layouts))
    return operand.array, operand.layout, layouts


def _from_clean(operand: Operand, sources: list[Replica]) -> Recipe | None:
    """Only if they hold all of it: a part isn't worth the memory that the remainder's own replica would take."""
    if sum(source.block.nbytes for source in sources) < operand.array.nbytes:
        return None
    sources.sort(key=lambda source: -source.block.nbytes)
    array, layout, layouts = _frame(operand, sources)
    recipe, holes = Recipe(), [_whole(array)]
    for source, source_layout in zip(sources, layouts, strict=True):
        for rect in meet(layout, source_layout) or ():
            left = without(holes, rect.box)
            if left != holes:
                recipe.copies.append((source, rect))
                holes = left
        if not holes or len(holes) > MOST_HOLES:
            break
    return None if holes else recipe


def _around_writes(operand: Operand, device: Device, directory: Directory, dirty: list[Replica]) -> Recipe | None:
    array, layout, layouts = _frame(operand, dirty)
    recipe, written = Recipe(), []

    def add_piece(box: Box, remote: Replica | None = None, remote_layout: Layout = layout) -> bool:
        view = array[(*(slice(*bounds) for bounds in box), ...)]
        piece = layout_of(view)
        rects = meet(layout, piece)
        if rects is None or len(rects) != 1:
            return False
        if (present := directory.find(device.pool, piece)) is not None:
            recipe.copies.append((present, rects[0]))
        elif remote is None:
            recipe.uploads.append((view, rects[0]))
        else:
            cuts = meet(piece, remote_layout)
            if cuts is None or len(cuts) != 1 or not _worth_relaying(view, remote, device):
                return False
            recipe.relays.append((view, remote, cuts[0]))
        return True

    for source, source_layout in zip(dirty, layouts, strict=True):
        rects = meet(layout, source_layout)
        if not rects:
            return None
        for rect in rects:
            written.append(rect)
            if source.block.pool is device.pool:
                recipe.copies.append((source, rect))
            elif not add_piece(rect.box, source, source_layout):
                return None
    if sum(rect.nbytes for rect in written) == math.prod(array.shape) * array.itemsize:  # they never overlap
        return recipe
    holes = [_whole(array)]
    for rect in sorted(written):
        holes = without(holes, rect.box)
        if len(holes) > MOST_HOLES:
            return None
    return recipe if all(map(add_piece, holes)) else None


def _worth_relaying(view: NDArray[Any], source: Replica, device: Device) -> bool:
    holder: Device = source.block.pool.site
    if not holder.info.copies_within or source.filling is not None:
        return False
    return device.reaches(holder) or (source.waiters is None and 2 * view.nbytes <= source.block.nbytes)


def _whole(array: NDArray[Any]) -> Box:
    return tuple((0, length) for length in array.shape)
