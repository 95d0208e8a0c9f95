"""Keeps the cost model between processes, in one JSON file for each computer.

`TASKGRAPH_CACHE_DIR` names the folder; if it is empty, nothing is read or written. A save merges with what other
processes have saved, and replaces the file in one step. A file that can't be used costs a warning, never a run.
"""

import atexit
import contextlib
import json
import math
import os
import platform
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

from taskgraph.costs.model import KEPT, MAX_ENTRIES, CostModel, Times, class_of

FORMAT, VERSION = "taskgraph-costs", 1
MAX_BYTES = 32 << 20

Entries = dict[tuple[str, str], dict[int, Times]]


class StoredCostModel(CostModel):
    def __init__(self, path: Path | None) -> None:
        super().__init__()
        self.path = path
        if path is None:
            return
        try:
            self.entries = _read(path)
        except ValueError as error:
            message = f"ignoring the learned costs in {path}, which will be measured again: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def save(self) -> None:
        if self.path is None or not self.unsaved:
            return
        with self.lock:
            mine = {key: classes for key, classes in self.entries.items() if key in self.unsaved}
            self.unsaved.clear()
        entries: Entries = {}
        with contextlib.suppress(ValueError):
            entries = _read(self.path)
        for key, classes in mine.items():
            entries[key] = entries.pop(key, {}) | classes
        with contextlib.suppress(OSError):  # a read-only home, or a full disk: the next process learns afresh
            _write(self.path, entries)


_models: dict[str | None, StoredCostModel] = {}


def shared_model() -> StoredCostModel:
    """The model that this process's runtimes and simulations share."""
    folder = os.environ.get("TASKGRAPH_CACHE_DIR")
    model = _models.get(folder)
    if model is None:
        try:
            model = _models.setdefault(folder, StoredCostModel(_path(folder)))
        except RuntimeWarning:  # warnings are set to raise; keep an empty model, so that only this call fails
            model = _models[folder] = StoredCostModel(None)
            model.path = _path(folder)
            raise
    return model


def _path(folder: str | None) -> Path | None:
    if folder is None:
        from platformdirs import user_cache_dir

        folder = user_cache_dir("taskgraph", appauthor=False)
    computer = re.sub(r"[^\w.-]", "_", platform.node())[:64]  # computers may share a home folder
    return Path(folder).absolute() / f"costs-v{VERSION}-{computer}.json" if folder else None


def _read(path: Path) -> Entries:
    """Raises `ValueError` for a file that is there, but unusable."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
        stored = json.loads(path.read_bytes())
        if (stored["format"], stored["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is not version {VERSION} of {FORMAT}")
        return {
            (str(entry["what"]), str(entry["device"])): dict(map(_times, entry["sizes"])) for entry in stored["costs"]
        }
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(repr(error)) from None


def _times(stored: Any) -> tuple[int, Times]:
    size, times = int(stored["bytes"]), [float(seconds) for seconds in stored["seconds"]][-KEPT:]
    if not (0 < size < 1 << 63 and times and all(0 <= seconds < math.inf for seconds in times)):
        raise ValueError("it holds a size or a time that can't be")
    return class_of(size), Times(size, times)


def _write(path: Path, entries: Entries) -> None:
    costs = [
        {"what": what, "device": device, "sizes": [{"bytes": t.size, "seconds": t.times} for t in classes.values()]}
        for (what, device), classes in list(entries.items())[-MAX_ENTRIES:]
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=path.name, suffix=".tmp")
    try:
        with open(descriptor, "w", encoding="ascii") as file:
            file.write(json.dumps({"format": FORMAT, "version": VERSION, "costs": costs}))
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


@atexit.register
def _save_all() -> None:
    for model in list(_models.values()):
        model.save()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_models.clear)  # a model's lock may be held by a thread that isn't there
