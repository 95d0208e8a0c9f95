"""Finds executors by the kind of device that they drive, importing each only when it is asked for.

The built-in ones are in a table. Another distribution adds a kind with an entry point in the group
`taskgraph.executors`, named after the kind, that refers to an `Executor` class which can be made with no arguments.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

ENTRY_POINT_GROUP = "taskgraph.executors"

_BUILT_IN = {
    "cpu": ("cpu", "CPUExecutor"),
    "gpu": ("opencl", "OpenCLExecutor"),
    "npu": ("npu", "NPUExecutor"),
    "fpga": ("fpga", "FPGAExecutor"),
    "dsp": ("dsp", "DSPExecutor"),
}
_PROCESSES = "process", "ProcessExecutor"  # not a kind of `Executor`: they have no memory of their own


def kinds() -> list[str]:
    """Every kind that `load` knows, the built-in ones first."""
    return list(dict.fromkeys([*_BUILT_IN, *_entry_points()]))


def knows(kind: str) -> bool:
    return kind in _BUILT_IN or kind in _entry_points()


def load(kind: str) -> Any:
    """The executor class for a kind. Raises `LookupError` if there is none."""
    if kind in _BUILT_IN:
        return getattr(package(kind), _BUILT_IN[kind][1])
    entry_point = _entry_points().get(kind)
    if entry_point is None:
        raise LookupError(f"there is no kind of device called {kind!r}; the kinds are {', '.join(kinds())}")
    return entry_point.load()


def default_processes() -> Any:
    return getattr(_imported(_PROCESSES[0]), _PROCESSES[1])()


def package(kind: str) -> ModuleType:
    """The package of a built-in executor."""
    return _imported(_BUILT_IN[kind][0])


def _imported(folder: str) -> ModuleType:
    name = f"executors.{folder}"
    if name not in sys.modules:
        _refuse_impostor()
    return import_module(name)


def _refuse_impostor() -> None:
    """Looks at where `executors` would come from without importing it, which would run a stranger's code."""
    spec = find_spec("executors")
    if spec is None:
        return  # the import itself says so
    folders = list(spec.submodule_search_locations or ())
    if not any((Path(folder) / "dma" / "engines.py").exists() for folder in folders):
        raise ImportError(
            f"{spec.origin or folders[0]} hides the `executors` package that comes with taskgraph; rename it",
            name="executors",
        )


def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow to import, and most programs never get here

    return {entry_point.name: entry_point for entry_point in entry_points(group=ENTRY_POINT_GROUP)}
