"""Which views share one buffer.

A view that overlaps no other gets a dense buffer of its own, so the tiles of a large product travel alone. Views that
overlap, as strips with halos do, share their *hull*: one buffer for the stretch of memory that they lie in. A write
through one is then seen through the others with no copy.

Behind a slow link, small views that lie side by side share a hull too, so that they cross the link together.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from taskgraph.graph.overlap import RegionIndex
from taskgraph.offload.lowering.binding import View
from taskgraph.offload.memory.frames import Frame
from taskgraph.placement.sites import Device

_MOST_WASTE = 16  # times the bytes that are used. A row and a column of a large array are better apart
SLOW_LATENCY = 400e-6  # many times what a copy within the device costs


def plan_hulls(views: Iterable[View], device: Device) -> dict[View, Frame]:
    by_root: defaultdict[int, list[View]] = defaultdict(list)
    for view in views:
        by_root[id(view.root)] += (view,)
    hulls, room = dict[View, Frame](), device.info.memory // 2
    gap = 1 if is_merged(0, device) else 0
    for cluster in (cluster for same in by_root.values() if len(same) > 1 for cluster in _clusters(same, gap)):
        hull = Frame.between(cluster[0].frame.region.start, max([view.frame.region.end for view in cluster]))
        used = sum([view.frame.nbytes for view in cluster])
        is_of_use = is_merged(used // len(cluster), device) or _any_overlap(cluster)
        if is_of_use and hull.nbytes <= room and is_worth_holding(hull, used, device):
            room -= hull.nbytes
            hulls |= dict.fromkeys(cluster, hull)
    return hulls


def is_merged(nbytes: int, device: Device) -> bool:
    """Whether a copy of this size is mostly a slow link's latency."""
    latency, bandwidth = device.info.latency or 0, device.info.bandwidth or 0
    return latency >= SLOW_LATENCY and nbytes <= latency * bandwidth


def is_worth_holding(hull: Frame, used: int, device: Device) -> bool:
    info = device.info
    return hull.nbytes <= min(info.memory // 4, info.largest_buffer or info.memory, _MOST_WASTE * used)


def _clusters(views: list[View], gap: int) -> Iterator[list[View]]:
    """Runs of views whose stretches of memory overlap, or with a `gap` of 1 touch."""
    cluster: list[View] = []
    end = 0
    for view in sorted(views, key=lambda view: view.frame.region):
        if view.frame.region.start >= end + gap:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster += (view,)
        end = max(end, view.frame.region.end)
    if len(cluster) > 1:
        yield cluster


def _any_overlap(cluster: list[View]) -> bool:
    """The tiles of one band interleave, and still share no byte."""
    seen = RegionIndex()
    for view in cluster:
        if seen.overlapping(view.frame.region):
            return True
        seen.add(view.frame.region)
    return False
