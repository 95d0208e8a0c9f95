"""Traces every run of a script, on whichever runtime, and writes them out at its end."""

import itertools
import json
import tempfile
import weakref
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from taskgraph.cli.terminal import printable
from taskgraph.runtime.execution import Execution
from taskgraph.runtime.run import Run
from taskgraph.runtime.runtime import Runtime
from taskgraph.runtime.submission import Submission

MOST_RUNS = 1000  # in the trace


class Collector:
    def __init__(self) -> None:
        self._runs: list[tuple[int, Run]] = []  # with the number of its runtime
        self._longest: list[Run] = []  # of those beyond MOST_RUNS, once they have ended
        self._seen: weakref.WeakSet[Run] = weakref.WeakSet()
        self._submitted = 0
        self._numbers = itertools.count(1)

    def follow(self, runtime: Runtime) -> None:
        runtime._trace = True
        which = weakref.ref(runtime), next(self._numbers)
        vars(runtime).update(_submit=partial(self._submit, *which), _abandon=partial(self._abandon, *which))

    def write(self, trace: Path | None, report: Path | None) -> None:
        ended = [(number, run) for number, run in self._runs if run.done()]
        if not ended:
            _say("the script finished no run, so nothing was written")
            return
        if trace is not None:
            _save_together(ended, trace)
            which = "" if len(ended) == self._submitted else f", of the {self._submitted:,} that it submitted"
            _say(f"wrote {trace}, a trace of {len(ended):,} run{'s' * (len(ended) != 1)}{which}")
        if report is not None:
            max([*(run for _, run in ended), *self._longest], key=_duration).report(report)
            _say(f"wrote {report}" + (f", on the longest of {self._submitted:,} runs" if self._submitted > 1 else ""))

    def _submit(self, runtime: "weakref.ref[Any]", number: int, *arguments: Any, **options: Any) -> Run:
        run = Runtime._submit(runtime(), *arguments, **options)  # type: ignore[arg-type]
        self._keep(number, run)
        return run

    def _abandon(self, runtime: "weakref.ref[Any]", number: int, submission: Submission, execution: Execution) -> None:
        """A run that Ctrl-C cancels never reaches the script, and may be the very one that its user wants to see."""
        Runtime._abandon(runtime(), submission, execution)  # type: ignore[arg-type]
        if submission.ended:
            self._keep(number, Run(submission, execution))

    def _keep(self, number: int, run: Run) -> None:
        if run in self._seen:  # a submission may start over, and then it comes by twice
            return
        self._seen.add(run)
        # A twin, so that the results still go when the script lets go of its own.
        twin = Run(run._submission, run._execution)
        weakref.finalize(run, twin._submission.when_ended, partial(_drop_values, twin)).atexit = False
        self._submitted += 1
        if len(self._runs) < MOST_RUNS:
            self._runs.append((number, twin))
        else:
            twin._submission.when_ended(partial(self._keep_if_longest, twin))

    def _keep_if_longest(self, run: Run) -> None:
        self._longest = [max([run, *self._longest], key=_duration)]


def _drop_values(run: Run) -> None:
    run._execution.values.clear()
    run._submission.inputs = {}


def _duration(run: Run) -> int:
    history = run._submission.trace_log
    return history.end_ns - history.start_ns


def _say(line: str) -> None:
    Console(stderr=True, markup=False, emoji=False, highlight=False).print(printable(line), soft_wrap=True)


def _save_together(runs: list[tuple[int, Run]], path: Path) -> None:
    """On one time axis. Runs of one runtime share its devices' rows."""
    several = len({number for number, _ in runs}) > 1
    whole: dict[str, Any] = {}
    joiner = _Joiner()
    with tempfile.TemporaryDirectory() as folder:
        for number, run in sorted(runs, key=lambda pair: pair[1]._recorded().start_ns):
            part = json.loads(run.trace.save(Path(folder, "run.json")).read_text(encoding="utf-8"))
            whole = whole or part
            shift = (part["otherData"]["origin_ns"] - whole["otherData"]["origin_ns"]) / 1000
            joiner.add(part["traceEvents"], shift, f"runtime {number}: " if several else "")
    path.write_text(json.dumps(whole | {"traceEvents": joiner.events}), encoding="ascii")


class _Joiner:
    """Each run's file numbers its processes, threads and arrows for itself, so they are matched by name."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._headings: set[tuple[str, int, int]] = set()
        self._arrows = 0

    def add(self, events: Iterable[dict[str, Any]], shift: float, prefix: str) -> None:
        pids: dict[int, int] = {}
        tids: dict[int, int] = {}
        first_arrow = self._arrows
        for event in events:
            is_heading = event["ph"] == "M"
            if is_heading and event["name"] == "process_name":
                event["args"]["name"] = name = prefix + event["args"]["name"]
                pids[event["pid"]] = self._number(name)
            elif is_heading and event["name"] == "thread_name":
                tids[event["tid"]] = self._number(pids[event["pid"]], event["args"]["name"])
            event["pid"], event["tid"] = pids[event["pid"]], tids.get(event.get("tid", 0), 0)
            if "ts" in event:
                event["ts"] = round(event["ts"] + shift, 3)
            if "id" in event:
                event["id"] += first_arrow
                self._arrows = max(self._arrows, event["id"])
            if is_heading:
                if (heading := (event["name"], event["pid"], event["tid"])) in self._headings:
                    continue
                self._headings.add(heading)
            self.events.append(event)

    def _number(self, *key: Any) -> int:
        return self._numbers.setdefault(key, len(self._numbers) + 1)
