"""The steps of `taskgraph demo`.

The images go through the pipeline three times. A plain NumPy loop gives the expected results, and finds the files that
can't be read. The graph then runs twice on the same devices, first one task at a time and then overlapped, so the ratio
of those two times is the gain from overlap. Output goes to an empty folder, so no file of the user's is replaced.
"""

from __future__ import annotations  # evaluating `tg.Runtime` would load the core, for every command

import argparse
import itertools
import math
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
from rich.progress import Progress

import taskgraph as tg
from taskgraph.cli.demo import summary
from taskgraph.cli.demo.images import agree, find_images, result_names
from taskgraph.cli.demo.pipeline import Item, build_graph, process_with_numpy
from taskgraph.cli.demo.precompile import precompiling
from taskgraph.cli.demo.samples import make_samples
from taskgraph.cli.inventory import FoundDevice, find_devices, missing_gpu_hint
from taskgraph.cli.terminal import CommandError, print_error, progress_bars, say

Shapes: TypeAlias = dict[Item, tuple[int, ...]]

_MEMORY_BUDGET = 2 << 30  # bytes, for all the images in flight
_COPIES = 4  # the stages of one image hold this many float arrays of its size at once
_MAX_DRAWN = 12  # images; the picture of a larger graph is unreadable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER", help="PNG and JPEG files (default: samples)")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="a new or empty folder to write to (default: taskgraph-demo)"
    )


def run(options: argparse.Namespace) -> int:
    sources = _sources(options.folder) if options.folder else []
    output = _output_folder(options.output)
    with precompiling():
        sources = sources or make_samples(output / "input")
        devices = [device for device in find_devices() if device.implements(tg.ops.denoise, tg.ops.enhance)]
        say(f"{summary.images(len(sources))} from {sources[0].parent}, on {', '.join(map(summary.title, devices))}")
        if note := missing_gpu_hint(devices):
            say(note, "yellow")
        summary.show_step(tg.ops.enhance)

    results = output / "images"
    with tempfile.TemporaryDirectory(prefix=".check-", dir=output) as scratch, progress_bars() as progress:
        expected, unused = Path(scratch, "numpy"), Path(scratch, "serial")
        for folder in (expected, unused, results):
            folder.mkdir()
        shapes, numpy_time = _run_numpy(sources, expected, progress)
        if not shapes:
            raise CommandError("none of the images could be processed")
        shapes = _assign_round_robin(shapes, devices)
        items, window = list(shapes), _window(shapes, devices)
        with tg.Runtime(*(device.executor for device in devices), trace=True) as runtime:
            try:
                _warm_up(runtime, shapes, progress)
                _, serial_time = _run_graph(runtime, items, unused, 1, progress, "Graph, serial")
                overlapped, overlapped_time = _run_graph(runtime, items, results, window, progress, "Graph, overlapped")
            except tg.RunError as failure:
                for error in failure.exceptions:
                    print_error(" ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]))
                return 1
        checked = progress.track(items, description="Checking")
        wrong = [item for item in checked if not agree(results / item.result, expected / item.result)]

    summary.show_devices(devices, overlapped.trace.spans)
    summary.show_times(devices, numpy_time, serial_time, overlapped_time)
    for item in wrong:
        print_error(f"{results / item.result} differs from NumPy's result ({item.denoise_on}, then {item.enhance_on})")
    say(f"{len(items) - len(wrong)} of {summary.images(len(items))} matched NumPy.", "red" if wrong else "green")
    if skipped := len(sources) - len(items):
        say(f"Skipped {summary.images(skipped)} that could not be processed.", "yellow")
    say(f"Images:  {results}")
    say(f"Trace:   {overlapped.trace.save(output / 'trace.json')} (open it in Perfetto or chrome://tracing)")
    say(f"Report:  {overlapped.report(output / 'report.html')}")
    _draw(items, window, output)
    return 1 if wrong or skipped else 0


def _sources(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise CommandError(f"{folder} is not a folder" if folder.exists() else f"there is no folder {folder}")
    sources = find_images(folder)
    if not sources:
        raise CommandError(f"there are no PNG or JPEG files in {folder} (its subfolders are not searched)")
    return sources


def _output_folder(wanted: Path | None) -> Path:
    """An empty folder to write to: the one asked for, or the first of taskgraph-demo, taskgraph-demo-2... to be new."""
    if wanted is not None:
        if wanted.exists() and (not wanted.is_dir() or any(wanted.iterdir())):
            raise CommandError(f"{wanted} is in use: --output takes a new or empty folder")
        wanted.mkdir(parents=True, exist_ok=True)
        return wanted
    folder, numbers = Path("taskgraph-demo"), itertools.count(2)
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            folder = Path(f"taskgraph-demo-{next(numbers)}")


def _run_numpy(sources: list[Path], folder: Path, progress: Progress) -> tuple[Shapes, float]:
    """Returns the shape of each readable image, and the seconds spent on those images."""
    shapes, seconds = {}, 0.0
    for item in progress.track(list(map(Item, sources, result_names(sources))), description="NumPy, serial"):
        start = time.perf_counter()
        try:
            shapes[item] = process_with_numpy(item, folder)
            seconds += time.perf_counter() - start
        except Exception as error:  # a damaged file can make a decoder raise almost anything
            print_error(
                f"skipped {item.source}: {getattr(error, 'strerror', None) or str(error) or type(error).__name__}"
            )
    return shapes, seconds


def _assign_round_robin(shapes: Shapes, devices: Sequence[FoundDevice]) -> Shapes:
    """Spreads the filters over the devices that have room for the image, so that every device is seen at work."""
    assigned = {}
    for turn, (item, shape) in enumerate(shapes.items()):
        nbytes = 4 * math.prod(shape)
        fitting = [device.label for device in devices if device.has_room_for(nbytes, nbytes)]
        first, second = fitting[(turn + 1) % len(fitting)], fitting[(turn + 2) % len(fitting)]
        assigned[item._replace(denoise_on=first, enhance_on=second)] = shape
    return assigned


def _window(shapes: Shapes, devices: Sequence[FoundDevice]) -> int:
    """How many images may be in flight: enough to keep every worker and device busy, if memory allows."""
    workers = sum(getattr(device.executor, "threads", 1) for device in devices)
    largest = 4 * max(map(math.prod, shapes.values()))
    return max(2, min(3 * workers, _MEMORY_BUDGET // (_COPIES * largest)))


def _warm_up(runtime: tg.Runtime, shapes: Shapes, progress: Progress) -> None:
    """Builds every kernel before anything is timed. Some drivers compile again for each size of image."""
    calls = {(tg.ops.denoise, item.denoise_on, shape) for item, shape in shapes.items()}
    calls |= {(tg.ops.enhance, item.enhance_on, shape) for item, shape in shapes.items()}
    for op, device, shape in progress.track(calls, description="Compiling"):
        g = tg.Graph("warm-up")
        g.add(op, np.zeros(shape, np.float32), on=device)
        runtime.run(g)


def _run_graph(
    runtime: tg.Runtime, items: list[Item], folder: Path, window: int, progress: Progress, description: str
) -> tuple[tg.Run, float]:
    bar = progress.add_task(description, total=len(items))
    start = time.perf_counter()
    finished = runtime.run(build_graph(items, folder, window, partial(progress.advance, bar)))
    return finished, time.perf_counter() - start


def _draw(items: list[Item], window: int, output: Path) -> None:
    dot_file, picture = output / "graph.dot", output / "graph.svg"
    dot_file.write_text(build_graph(items, output / "images", window).to_dot(), encoding="utf-8")
    say(f"Graph:   {dot_file}")
    try:
        build_graph(items[:_MAX_DRAWN], output / "images", window).render(picture)
    except RuntimeError as error:  # Graphviz is missing or broken, and the error says what to do
        say(f"The picture is left out: {error}", "yellow")
        return
    say(f"Picture: {picture}" + (f" (the first {_MAX_DRAWN} images)" if len(items) > _MAX_DRAWN else ""))
