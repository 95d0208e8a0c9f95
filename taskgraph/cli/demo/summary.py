"""Prints the demo's figures, and labels those from a simulated device or from OpenCL on the CPU."""

import inspect
from collections.abc import Sequence

from taskgraph.cli.inventory import FoundDevice
from taskgraph.cli.terminal import say, show_table, size
from taskgraph.device import Operator
from taskgraph.device.span import Span


def images(count: int) -> str:
    return f"{count} image{'s' * (count != 1)}"


def title(device: FoundDevice) -> str:
    return device.label if device.backing == "real" else f"{device.label} ({device.backing})"


def show_step(op: Operator) -> None:
    body = inspect.getsource(inspect.unwrap(op.reference)).rpartition('"""\n')[2]  # what follows the docstring
    say(f"{op.name} is a step written once. As with @tg.fuse, its numba and OpenCL kernels are generated from this:")
    for line in body.splitlines():
        say(line, "dim")


def show_devices(devices: Sequence[FoundDevice], spans: Sequence[Span]) -> None:
    """Each device's share of the overlapped run. Lanes run in parallel, so a total can exceed the run's time."""
    rows = []
    for device in devices:
        tasks = [span for span in spans if span.device == device.label and span.kind == "compute"]
        copies = [span for span in spans if span.device == device.label and span.kind in ("h2d", "d2h", "d2d")]
        copied = (_total(copies), size(sum(span.nbytes for span in copies))) if copies else ("-", "-")
        rows.append((title(device), str(len(tasks)), _total(tasks), *copied))
    figures = ["Tasks", "Computing", "Copying", "Copied"]
    show_table(["Device", *figures], rows, numeric=figures)


def show_times(devices: Sequence[FoundDevice], numpy: float, serial: float, overlapped: float) -> None:
    say(f"NumPy, serial     {numpy:7.2f} s")
    say(f"Graph, serial     {serial:7.2f} s  one task at a time, on the same devices")
    say(
        f"Graph, overlapped {overlapped:7.2f} s  "
        f"{serial / overlapped:.2f}x the speed of serial, {numpy / overlapped:.2f}x that of NumPy",
        "bold",
    )
    if emulated := [title(device) for device in devices if device.backing != "real"]:
        say(f"The graph's times include {', '.join(emulated)}, whose work this machine's CPU does.", "dim")
    say()


def _total(spans: Sequence[Span]) -> str:
    return f"{sum(span.end_ns - span.start_ns for span in spans) / 1e6:.1f} ms"
