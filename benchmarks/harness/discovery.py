"""Finds benchmarks by file name, so that adding one means adding one file. Only those asked for are imported."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import benchmarks
from benchmarks.harness.bench import Bench


class UnknownName(Exception):
    """No benchmark or section is called that."""


@dataclass(frozen=True)
class Section:
    name: str  # as "overhead:compiled"
    title: str
    run: Callable[[Bench], None]


def section(function: Callable[[Bench], None]) -> Section:
    """Makes a function a section of its file's benchmark. The first line of its docstring is the title."""
    benchmark = function.__module__.rpartition(".")[2]
    title = (inspect.getdoc(function) or "").partition("\n")[0]
    return Section(f"{benchmark}:{function.__name__}", title, function)


def benchmark_names() -> list[str]:
    modules = pkgutil.iter_modules(benchmarks.__path__)
    return sorted(module.name for module in modules if not module.ispkg and not module.name.startswith("_"))


def select(requests: Sequence[str]) -> list[Section]:
    """The sections that "NAME" or "NAME:SECTION" ask for, each once. Asking for nothing gives them all."""
    names = benchmark_names()
    chosen: dict[str, Section] = {}
    for request in requests or names:
        name = request.partition(":")[0]
        if name not in names:
            raise UnknownName(f"there is no benchmark {name!r}; choose from {', '.join(names)}")
        module = importlib.import_module(f"benchmarks.{name}")
        sections = {each.name: each for each in vars(module).values() if isinstance(each, Section)}
        if request == name:
            chosen |= sections
        elif request in sections:
            chosen[request] = sections[request]
        else:
            raise UnknownName(f"there is no section {request!r}; choose from {', '.join(sections)}")
    return list(chosen.values())
