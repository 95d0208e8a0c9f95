"""`taskgraph devices --check`: whether taskgraph works on each real device, and what the device costs to use.

A faulty driver may crash the process or hang. So each result is printed as soon as it is known, and each check runs on
its own thread, which is abandoned after a timeout.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from taskgraph import ops
from taskgraph.cli.inventory import FoundDevice
from taskgraph.cli.terminal import say, size
from taskgraph.device import Executor, registry
from taskgraph.graph.op import Op
from taskgraph.runtime.operators import verify
from taskgraph.testing import CHECKS, ConformanceError, check_executor, measurements
from taskgraph.testing.harness import Harness, Subject
from taskgraph.testing.suite import outcome

TIMEOUT = 30.0  # seconds for one job; a build may take twice that

_WITHOUT_KERNELS = ("refusal", "allocation", "copies", "views", "copies_within", "copies_from_peer")
_MATRIX = 67, 131  # no size is a whole number of tiles or vectors
_LONG = (1 << 21) + 1  # long enough that OpenCL sums it in several parts
_SHAPES: list[tuple[Op, list[tuple[int, ...]]]] = [
    (ops.add, [_MATRIX, _MATRIX[1:]]),
    (ops.axpy, [(), _MATRIX, _MATRIX]),
    (ops.cast, [_MATRIX]),
    (ops.conv2d, [(2, 3, 21, 37), (5, 3, 3, 3)]),
    (ops.denoise, [(21, 37, 3)]),
    (ops.dot, [(1031,), (1031,)]),
    (ops.enhance, [_MATRIX]),
    (ops.matmul, [_MATRIX, (131, 69)]),
    (ops.multiply, [_MATRIX, _MATRIX]),
    (ops.relu, [_MATRIX]),
    (ops.softmax, [_MATRIX]),
    (ops.sum, [(_LONG,)]),
]


class _DeviceHung(Exception):
    """A check timed out, so the device's remaining checks are skipped."""


def check_devices(devices: Sequence[FoundDevice]) -> bool:
    """Tests each device, prints the results, and returns whether every check passed."""
    failed = [device.label for device in devices if not _SelfTest(device).passes()]
    say()
    if failed:
        say(f"Checks failed on {', '.join(failed)}.", "red")
    else:
        say(f"Every check passed on {', '.join(device.label for device in devices)}.", "green")
    return not failed


class _SelfTest:
    def __init__(self, device: FoundDevice) -> None:
        self._device = device
        self._failures = 0

    def passes(self) -> bool:
        device = self._device
        say()
        say(f"{device.label} ({device.backing}): {device.name}", "bold")
        try:
            if device.info is not None:
                self._conformance()
            self._operators()
            if device.info is not None and not self._failures:
                self._measure()
        except _DeviceHung:
            _line("stopped", "the device doesn't answer, so its other checks are left out", "red")
        return not self._failures

    def _conformance(self) -> None:
        device, passed = self._device, 0
        names = CHECKS if device.implements(ops.add) else _WITHOUT_KERNELS
        failing = registry.package("gpu").Routine(_fail) if device.label.startswith("gpu:") else None
        skipped = [name for name in CHECKS if name not in names]
        for name in names:
            began = time.monotonic()
            try:
                outcomes = check_executor(device.factory, failing=failing, checks=name, timeout=TIMEOUT)
            except ConformanceError as error:
                self._record(name, error.failures[name], began)
                continue
            if outcomes[name] == "passed":
                passed += 1
            else:
                skipped.append(name)
        _line("contract", _tally(passed, len(CHECKS), skipped))

    def _operators(self) -> None:
        passed: list[str] = []
        skipped: list[str] = []

        def check(name: str, op: Op, arguments: list[Any], subject: Subject) -> None:
            executors: list[Executor] = [] if self._device.info is None else [subject.make()]
            report = verify(op, *arguments, executors=executors)
            (skipped if report.skipped else passed).append(name)

        cases = list(_cases())
        for name, op, arguments in cases:
            self._step(name, partial(check, name, op, arguments))
        _line("operators", _tally(len(passed), len(cases), skipped))

    def _measure(self) -> None:
        measures = {"link": _link}
        if self._device.implements(ops.add):
            measures |= {"launch": _launch, "overlap": _overlap, "denormals": _denormals}

        def show(name: str, subject: Subject) -> None:
            _line(name, measures[name](subject.start()))

        for name in measures:
            self._step(name, partial(show, name))

    def _step(self, name: str, check: Callable[[Subject], None]) -> None:
        began = time.monotonic()
        if (error := outcome(name, check, Subject(self._device.factory, None, None, TIMEOUT))) is not None:
            self._record(name, error, began)

    def _record(self, name: str, error: BaseException, began: float) -> None:
        self._failures += 1
        # `verify` was given one executor, so its messages say gpu:0 even when the device is gpu:1.
        kind = self._device.label.partition(":")[0]
        message = f"{type(error).__name__}: {error}".replace(f" on {kind}:0", f" on {self._device.label}")
        first, *rest = message.split("\n")
        _line("FAILED", f"{name}: {first}", "red")
        for more in rest:
            _line("", more, "red")
        if time.monotonic() - began >= TIMEOUT:
            raise _DeviceHung


def _cases() -> Iterator[tuple[str, Op, list[Any]]]:
    rng = np.random.default_rng(0)
    for dtype in ("float32", "float16", "float64"):
        for op, shapes in _SHAPES:
            arguments: list[Any] = [np.asarray(rng.uniform(-1, 1, shape), dtype) for shape in shapes]
            if op is ops.cast:
                arguments.append("float32" if dtype == "float16" else "float16")
            yield f"{op.name} of {dtype}", op, arguments


def _fail(*arguments: Any) -> NoReturn:
    raise RuntimeError("this kernel fails on purpose")


def _tally(passed: int, total: int, skipped: Sequence[str]) -> str:
    return f"{passed} of {total} passed" + (f"; not offered: {', '.join(skipped)}" if skipped else "")


def _link(driver: Harness) -> str:
    link = measurements.link(driver)
    rates = f"{link.upload / 1e9:.3g} GB/s up and {link.download / 1e9:.3g} GB/s down for {size(link.nbytes)}"
    return f"{rates}; {link.latency * 1e6:.0f} us for a tiny copy"


def _launch(driver: Harness) -> str:
    launches = measurements.launches(driver)
    return f"{launches.alone * 1e6:.0f} us alone; {launches.chained * 1e6:.0f} us each in a chain"


def _overlap(driver: Harness) -> str:
    return f"{measurements.overlap(driver):.0%} between uploads and kernels"


def _denormals(driver: Harness) -> str:
    return "float32 below 1.2e-38 becomes zero, unlike in NumPy" if measurements.flushes_denormals(driver) else "kept"


def _line(topic: str, text: str, style: str | None = None) -> None:
    say(f"  {topic:<10} {text}", style)
