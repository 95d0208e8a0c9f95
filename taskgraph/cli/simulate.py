"""Compare the policies on a DOT or WfFormat file, on a simulated machine."""

import argparse
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import taskgraph as tg
from taskgraph.cli import files
from taskgraph.cli.terminal import CommandError, say, show_table
from taskgraph.formats.text import counted

T = TypeVar("T")

_HEADINGS = ["Policy", "Makespan (simulated)", "Above the bound"]


def configure(parser: argparse.ArgumentParser) -> None:
    files.add_file_arguments(parser)
    add = parser.add_argument_group("the machine").add_argument
    add("-m", "--machine", type=_counts, metavar="KIND=COUNT,...", help="as in cpu=8,gpu=2 (default: cpu=4)")
    add("--speed", type=_speeds, metavar="KIND=FACTOR,...", help="gpu=10: a GPU takes a tenth of each task's cost")
    add("--bandwidth", type=_amounts, default=1e9, help="bytes a second, or KIND=NUMBER,... (default: 1e9)")
    add("--latency", type=_amounts, default=0.0, help="seconds a copy, or KIND=NUMBER,... (default: 0)")
    add("--no-contention", action="store_true", help="let a link carry any number of copies at once")
    add = parser.add_argument_group("the policies").add_argument
    add("-p", "--policy", action="append", metavar="NAME,...", help="compare only these (default: all)")
    add("--budget", type=int, metavar="TRIES", help="how many schedules search tries")
    add("--seed", type=int, default=0, help="for search (default: 0)")
    add = parser.add_argument_group("saving the best schedule").add_argument
    add("--trace", type=Path, metavar="PATH", help="as Chrome trace JSON")
    add("--report", type=Path, metavar="PATH", help="as an HTML page")


def run(options: argparse.Namespace) -> int:
    from taskgraph.scheduling import policies  # loads numba, which the other commands may not need

    files.check_outputs(options.file, options.trace, options.report)
    names = [name.strip().lower() for given in options.policy or policies.names() for name in given.split(",")]
    with files.plain_messages():
        for name in names:
            policies.check(name)
        graph = files.load(options)
        devices = options.machine or _default_devices(graph)
        machine = tg.Machine(devices, options.bandwidth, options.latency, not options.no_contention)
        notes = _set_costs(graph, devices, options.speed or {})
        settings = {"search": {"budget": options.budget, "seed": options.seed}}
        results = {name: tg.simulate(graph, machine, name, **settings.get(name, {})) for name in dict.fromkeys(names)}

    best = min(results.values(), key=lambda simulation: simulation.makespan)
    say(f"{graph.name}: {counted(len(graph), 'task')}, simulated on {machine!r}")
    for note in notes:
        say(note, "yellow")
    rows = [
        (name, f"{simulation.makespan:,.6g} s", _excess(simulation.makespan, best.lower_bound))
        for name, simulation in results.items()
    ]
    show_table(_HEADINGS, rows, numeric=_HEADINGS[1:])
    say(f"Best: {best.policy}. No schedule can take less than the bound, {best.lower_bound:,.6g} s.")
    if options.trace:
        say(f"Trace of {best.policy}: {best.trace.save(options.trace)}")
    if options.report:
        say(f"Report of {best.policy}: {best.report(options.report)}")
    return 0


def _default_devices(graph: tg.Graph) -> dict[str, int]:
    """Four CPUs, and the fewest other devices that the file's tasks name."""
    devices = {"cpu": 4}
    for options in graph._table.options.values():
        for device in [*(options.on or ()), *(options.cost if isinstance(options.cost, Mapping) else ())]:
            kind, _, index = device.partition(":")
            devices[kind] = max(devices.get(kind, 1), int(index) + 1 if index.isdecimal() else 1)
    return devices


def _set_costs(graph: tg.Graph, devices: Mapping[str, int], speeds: Mapping[str, float]) -> list[str]:
    """Scales every task's cost by the devices' speeds. Returns a warning if some tasks had no cost."""
    if absent := [kind for kind in speeds if kind not in devices]:
        raise CommandError(f"--speed names {absent[0]!r}, but the machine has only {', '.join(devices)}")
    table = graph._table
    tasks = sorted(set(range(len(graph))).difference(table.inputs.values()))
    unknown = sum(table.options_of(task).cost is None for task in tasks)
    assumed = float(unknown == len(tasks))
    for task in tasks:
        options = table.options_of(task)
        cost = assumed if options.cost is None else options.cost
        if speeds:
            by_kind = cost if isinstance(cost, Mapping) else dict.fromkeys(devices, cost)
            cost = {kind: seconds / speeds.get(kind, 1) for kind, seconds in by_kind.items()}
            if math.inf in cost.values():
                raise CommandError(f"task {table.name(task)!r} would take for ever at this --speed")
        table.options[task] = options._replace(cost=cost)
    if not unknown:
        return []
    return [f"The file has no cost for {counted(unknown, 'task')}, taken to last {assumed:g} s each."]


def _excess(makespan: float, bound: float) -> str:
    return f"{makespan / bound - 1:,.1%}" if bound > 0 else "0.0%" if makespan == 0 else "-"


def _by_kind(text: str, convert: Callable[[str], T], example: str) -> dict[str, T]:
    pairs = [item.partition("=") for item in text.split(",")]
    try:
        values = {kind.strip(): convert(value) for kind, _, value in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected something like {example}, not {text!r}") from None
    if len(values) < len(pairs):
        raise argparse.ArgumentTypeError(f"{text!r} names a kind twice")
    return values


def _counts(text: str) -> dict[str, int]:
    return {"cpu": int(text)} if text.isdecimal() else _by_kind(text, int, "cpu=8,gpu=2")


def _speeds(text: str) -> dict[str, float]:
    speeds = _by_kind(text, float, "gpu=10,npu=2.5")
    if not all(0 < speed < math.inf for speed in speeds.values()):
        raise argparse.ArgumentTypeError(f"each speed must be a finite number above 0, not {text!r}")
    return speeds


def _amounts(text: str) -> float | dict[str, float]:
    try:
        return float(text)
    except ValueError:
        return _by_kind(text, float, "2.5e9 or cpu=1e10,gpu=2.5e9, with no unit")
