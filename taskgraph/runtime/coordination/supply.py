"""Gives each of a task's operands a replica on its device, by the cheapest way that is safe.

In order: the replica that is there; the host's own memory, where the device shares it; a recipe, from what devices
hold; an upload, once the dirty replicas under the view have come home.
"""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from taskgraph.graph.regions import Region
from taskgraph.memory.directory import Directory
from taskgraph.memory.pool import Block
from taskgraph.memory.replica import Replica, layout_of
from taskgraph.runtime.coordination.recipes import recipe_for
from taskgraph.runtime.coordination.relay import Relays
from taskgraph.runtime.coordination.sites import Device
from taskgraph.runtime.coordination.traffic import Traffic
from taskgraph.runtime.coordination.work import Operand, Work

WORTH_WAITING_BYTES = 64 << 10  # copying less than this back costs less than losing run-ahead does


class Supply:
    def __init__(self, directory: Directory, traffic: Traffic) -> None:
        self._directory = directory
        self._traffic = traffic

    def look_up(self, work: Work, device: Device) -> list[Replica]:
        """Sets each operand's replica or recipe, and returns the dirty replicas that must come home first."""
        directory = self._directory
        stale: list[Replica] = []
        work.has_recipes = False
        for operand in work.operands:
            operand.replica = operand.recipe = None
            if operand.fresh or not operand.array.nbytes:
                continue
            if operand.reads and not operand.private:
                operand.replica = directory.find(device.pool, operand.layout)
            replica = operand.replica
            if operand.writes:
                same = replica or directory.find(device.pool, operand.layout)
                for old in [same] if same and same.dirty else directory.newer_than_host(operand.region):
                    if old.waiters is not None or not (old is same or operand.covers(old)):
                        stale.append(old)
                if replica is not None and replica.block.borrowed and not self._may_update(work, operand, replica):
                    operand.replica = replica = None
            if operand.reads and replica is None and (near := directory.overlapping(operand.region)):
                dirty = [other for other in near if other.dirty]
                in_place = _may_borrow(device, operand) and all(other.block.borrowed for other in dirty)
                if not (work.by_host or in_place):
                    operand.recipe = recipe_for(operand, device, directory, near)
                if operand.recipe is None:
                    stale += dirty
                else:
                    work.has_recipes = True
        if work.has_recipes and not _recipes_fit(work, device):
            work.by_host = True
            return self.look_up(work, device)
        return stale

    def relay(self, work: Work, device: Device, then: Callable[[], None]) -> bool | None:
        """Sends for what the recipes need from other devices, and calls `then` later. None if they need nothing; False
        if that didn't work, so the task must go by the host."""
        wanted = [relay for operand in work.operands if operand.recipe for relay in operand.recipe.relays]
        if not wanted:
            return None
        relays = Relays(self._directory, self._traffic, work, then)
        for view, source, cut in () if work.relayed else wanted:
            relays.start(view, source, cut, device)
        work.relayed, work.by_host = True, not relays.in_flight
        return not work.by_host

    def borrow(self, work: Work, device: Device, group: list[Operand]) -> Block | None:
        """The host's own memory for a group of identical operands, where that is safe and saves a copy."""
        operand = group[0]
        if operand.recipe or not _may_borrow(device, operand):
            return None
        if operand.fresh and not work.route.goes_home(device):
            return None
        if operand.writes and not (operand.fresh or (work.ready and _stands_alone(work, operand))):
            return None
        return device.pool.borrow(operand.array, operand.writes)

    def fill(self, work: Work, group: list[Operand], block: Block, spare: list[Block]) -> None:
        """Makes the replica that a group of identical operands lacks. `spare` has a block for each recipe's upload."""
        first, traffic = group[0], self._traffic
        replica = Replica(first.layout, first.region, block)
        for operand in group:
            operand.replica = replica
        if not (first.reads and first.array.nbytes):
            return
        recipe = first.recipe
        if recipe is None:
            if not block.borrowed:
                traffic.upload(first.array, replica, work)
        elif recipe.peer is not None:
            traffic.copy_from_peer(recipe.peer, replica, work)
        else:
            for source, rect in recipe.copies:
                traffic.copy_within(source, rect, replica, work)
            for view, rect in recipe.uploads:
                piece = Replica(layout_of(view), Region.of(view), spare.pop())
                traffic.upload(view, piece, work)
                self._list(piece, view, work)
                traffic.copy_within(piece, rect, replica, work)
        if not (first.private or (first.writes and block.borrowed)):
            self._list(replica, first.array, work)

    def _list(self, replica: Replica, view: NDArray[Any], work: Work) -> None:
        if self._directory.find(replica.block.pool, replica.layout) is None:
            self._directory.add(replica, view, dirty=False)
            self._directory.own(replica, work.run)

    def _may_update(self, work: Work, operand: Operand, borrowed: Replica) -> bool:
        """Whether a kernel may write a borrowed replica in place."""
        return borrowed.dirty and _stands_alone(work, operand)


def should_wait_to_borrow(work: Work) -> bool:
    """Whether a task is better run once it is ready: what it writes in the host's memory can't be taken back."""
    assert work.device is not None
    for operand in work.operands:
        if operand.writes and not operand.fresh and operand.replica is None:
            large = operand.array.nbytes >= WORTH_WAITING_BYTES
            if large and _may_borrow(work.device, operand) and _stands_alone(work, operand):
                return True
    return False


def sources_of(work: Work) -> list[Replica]:
    return [source for operand in work.operands if operand.recipe for source, _ in operand.recipe.copies]


def _recipes_fit(work: Work, device: Device) -> bool:
    needed = sum(source.block.nbytes for source in set(sources_of(work)))
    for operand in work.operands:
        needed += operand.array.nbytes or 1
        if operand.recipe:
            needed += sum(view.nbytes for view, _ in operand.recipe.uploads)
            needed += sum(view.nbytes for view, _, _ in operand.recipe.relays)
    return needed <= device.pool.limit


def _may_borrow(device: Device, operand: Operand) -> bool:
    return device.info.shares_memory and operand.array.flags.c_contiguous and operand.array.nbytes > 0


def _stands_alone(work: Work, operand: Operand) -> bool:
    return not any(other is not operand and other.region.overlaps(operand.region) for other in work.operands)
