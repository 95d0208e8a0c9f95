"""docs/api.md lists the public names, no more and no fewer, with the signatures that the code has."""

import ast
import functools
import inspect
import pkgutil
import re
from importlib import import_module

import pytest

import executors
import taskgraph as tg
from executors import dma, fpga, npu, opencl
from taskgraph import device, testing
from taskgraph.device.span import Span
from taskgraph.events.batch import Batch
from taskgraph.events.events import Events
from taskgraph.events.handlers import Subscription
from taskgraph.events.reader import Reader
from taskgraph.graph.op import Op
from taskgraph.observe.stats import Stats
from taskgraph.observe.trace import Trace
from taskgraph.runtime.operators import Verification
from taskgraph.scheduling.problem import Problem, Schedule
from taskgraph.simulation.result import Simulation
from tests.helpers import ROOT

NAMES, VARIABLES = (ROOT / "docs" / "api.md").read_text("utf-8").split("## Environment variables")
NPU_WORDS = set(
    re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/reference/npu.md").read_text("utf-8"))))
)

MODULES = [tg, tg.ops, device, testing, executors]
MODULES += [import_module(f"executors.{package.name}") for package in pkgutil.iter_modules(executors.__path__)]

# What the page's prefixes stand for.
PREFIXES = {"tg": tg, "device": device, "testing": testing, "executors": executors}
PREFIXES |= {"dma": dma, "fpga": fpga, "npu": npu, "opencl": opencl, "executor": device.Executor, "job": device.Job}
PREFIXES |= {"g": tg.Graph, "task": tg.Task, "rt": tg.Runtime, "run": tg.Run, "op": Op, "verification": Verification}
PREFIXES |= {"trace": Trace, "span": Span, "stats": Stats}
PREFIXES |= {"events": Events, "subscription": Subscription, "reader": Reader, "batch": Batch}
PREFIXES |= {"simulation": Simulation, "machine": tg.Machine, "problem": Problem, "schedule": Schedule}

# Shared between the library's own modules, and not promised to users.
TENSOR_INTERNALS = {"array", "check_usable", "core", "first", "lease", "memory", "offset", "strided", "vetted"}
INTERNAL = {
    Op: {"accesses", "arrange", "bind", "converted", "converters", "fit_outputs", "gives_scalars", "kinds"}
    | {"number_positions", "plain", "refresh", "revision", "step", "value_positions"},
    Schedule: {"copies", "slots"},
    tg.RunError: {"derive"},
    device.Access: {"reads", "writes"},
    device.Operator: {"step"},
    executors.ClusterExecutor: {"fetch", "outage", "submit"},
    executors.ProcessExecutor: {"cores"},
    dma.Workload: {"of"},
    npu.Kernel: {"name"},
    npu.GlobalTensor: TENSOR_INTERNALS,
    npu.LocalTensor: TENSOR_INTERNALS | {"check_aligned"},
}


def first_column(text):
    return [code for cell in re.findall(r"^\| (`.*?) \|", text, re.M) for code in re.findall(r"`(.*?)`", cell)]


def parse(entry):
    """The module or class that an entry belongs to, its name, and its parameters if it shows them."""
    path, bracket, rest = entry.partition("(")
    prefix, *middle, name = path.split(".")
    parameters = ast.parse(f"def f({rest}: pass").body[0].args if bracket else None
    return functools.reduce(getattr, middle, PREFIXES[prefix]), name, parameters


ENTRIES = {entry: parse(entry) for entry in first_column(NAMES)}
CLASSES = [value for module in MODULES for name in module.__all__ if inspect.isclass(value := getattr(module, name))]
CLASSES = list(dict.fromkeys([*CLASSES, *filter(inspect.isclass, PREFIXES.values())]))


def is_ours(cls):
    return cls.__module__.split(".")[0] in ("taskgraph", "executors")


@functools.cache
def own_members(cls):
    """Also those that exist only on instances."""
    assigned = re.findall(r"\bself\.(\w+)(?=(?:, self\.\w+)*(?:: [^=\n]+)? = )", inspect.getsource(cls))
    return {*vars(cls), *inspect.get_annotations(cls), *assigned}


def public_names(owner):
    if inspect.ismodule(owner):
        return set(owner.__all__)
    return {name for cls in filter(is_ours, owner.__mro__) for name in own_members(cls) if not name.startswith("_")}


def documented_members(cls):
    """A constructor's parameter stands for the attribute of that name, and a base class's members for overrides."""
    names = set()
    for owner, name, parameters in ENTRIES.values():
        if owner in cls.__mro__ or (owner is Op and cls is device.Operator):
            names.add(name)
        elif parameters and getattr(owner, name) is cls:
            names |= {parameter.arg for parameter in (*parameters.args, *parameters.kwonlyargs)}
    return names


def signature_of(owner, name):
    value = getattr(owner, name)
    parameters = list(inspect.signature(value).parameters.values())
    if isinstance(value, Op):  # the body requires its output, but a caller may leave it off
        parameters[-1] = parameters[-1].replace(default=None)
    return parameters[1:] if inspect.isclass(owner) else parameters


def test_every_export_is_listed():
    listed = [getattr(owner, name) for owner, name, _ in ENTRIES.values() if inspect.ismodule(owner)]
    missing = [
        f"{module.__name__}.{name}"
        for module in MODULES
        for name in public_names(module) - INTERNAL.get(module, set()) - (NPU_WORDS if module is npu else set())
        if not any(getattr(module, name) is value for value in listed)
    ]
    assert missing == []


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: f"{cls.__module__}.{cls.__name__}")
def test_every_member_is_listed(cls):
    elsewhere = NPU_WORDS if cls.__module__.startswith("executors.npu") else set()
    assert public_names(cls) - documented_members(cls) - INTERNAL.get(cls, set()) - elsewhere == set()


def test_all_that_is_listed_exists():
    assert [entry for entry, (owner, name, _) in ENTRIES.items() if name not in public_names(owner)] == []


def test_every_function_shows_its_parameters():
    bare = [entry for entry, (_, _, parameters) in ENTRIES.items() if parameters is None]
    assert [entry for entry in bare if inspect.isfunction(getattr(*ENTRIES[entry][:2], None))] == []


@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if "(" in entry], ids=lambda entry: entry.split("(")[0])
def test_the_signature_is_the_codes(entry):
    owner, name, _ = ENTRIES[entry]
    shown = inspect.signature(eval(f"lambda {entry.partition('(')[2][:-1]}: None")).parameters.values()
    actual = signature_of(owner, name)
    assert [(p.name, p.kind) for p in shown] == [(p.name, p.kind) for p in actual]
    for documented, real in zip(shown, actual, strict=True):
        assert real.default is not real.empty if documented.default is ... else documented.default == real.default


def test_every_environment_variable_is_listed():
    source = "".join(
        path.read_text("utf-8") for package in ("taskgraph", "executors") for path in (ROOT / package).rglob("*.py")
    )
    read = set(re.findall(r'(?:environ\.get\(|environ\[|getenv\()"(\w+)"', source))
    listed = set(first_column(VARIABLES))
    assert read <= listed
    assert {name for name in listed if name.startswith("TASKGRAPH_")} <= read
