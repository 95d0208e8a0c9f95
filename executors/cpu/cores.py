"""Counts the cores that this process may use. A container often sees every core but is throttled to a few."""

import math
import os
from pathlib import Path, PurePosixPath


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The size of the process's CPU set, or its cgroup's quota rounded up if that is less."""
    return max(1, math.ceil(min(len(allowed_cpus()), cgroup_quota())))


def cgroup_quota(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """The tightest quota, in cores, of the process's cgroup and those above it; infinity if there is none."""
    try:
        lines = membership.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return math.inf
    quota = math.inf
    for line in lines:
        controllers, _, name = line.partition(":")[2].partition(":")
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:  # cgroup v2
                quota = min(quota, _ratio(mount / level, "cpu.max"))
            elif "cpu" in controllers.split(","):
                quota = min(quota, _ratio(mount / "cpu" / level, "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return quota


def _ratio(folder: Path, *files: str) -> float:
    try:
        quota, period = (int(word) for file in files for word in (folder / file).read_text().split())
    except (OSError, ValueError):  # no such level in this mount, or the word "max"
        return math.inf
    return quota / period if quota > 0 and period > 0 else math.inf
