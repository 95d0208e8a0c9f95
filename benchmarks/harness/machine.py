"""The hardware and software that a set of figures belongs to."""

import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or "unknown processor"


def cores() -> int:
    """The logical cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe() -> dict[str, str]:
    libraries = ", ".join(f"{name} {metadata.version(name)}" for name in ("numba", "numpy"))
    return {
        "hardware": f"{_processor()}, {cores()} logical cores, {platform.machine()}",
        "software": f"{platform.system()}, {platform.python_implementation()} {platform.python_version()}, {libraries}",
    }
