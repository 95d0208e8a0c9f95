"""Traces every run of every runtime that a script creates, and writes the trace and report when the script ends."""

import itertools
import json
import tempfile
import weakref
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from taskgraph.cli.terminal import console, printable
from taskgraph.runtime.execution import Execution
from taskgraph.runtime.run import Run
from taskgraph.runtime.runtime import Runtime
from taskgraph.runtime.submission import Submission

MAX_RUNS = 1000  # in the trace


class Collector:
    def __init__(self) -> None:
        self._runs: list[tuple[int, Run]] = []  # (the runtime's number, the run)
        self._longest: list[Run] = []  # the longest finished run that the trace has no room for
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
        """Keeps a run that Ctrl-C cancelled. `_submit` never returns that run, yet the user probably wants it."""
        Runtime._abandon(runtime(), submission, execution)  # type: ignore[arg-type]
        if submission.ended:
            self._keep(number, Run(submission, execution))

    def _keep(self, number: int, run: Run) -> None:
        if run in self._seen:  # a submission that starts over is reported twice
            return
        self._seen.add(run)
        # Keeping the script's own Run would keep its results alive. The copy drops them when that Run is freed.
        copy = Run(run._submission, run._execution)
        weakref.finalize(run, copy._submission.when_ended, partial(_drop_values, copy)).atexit = False
        self._submitted += 1
        if len(self._runs) < MAX_RUNS:
            self._runs.append((number, copy))
        else:
            copy._submission.when_ended(partial(self._keep_if_longest, copy))

    def _keep_if_longest(self, run: Run) -> None:
        self._longest = [max([run, *self._longest], key=_duration)]


def _drop_values(run: Run) -> None:
    run._execution.values.clear()
    run._submission.inputs = {}


def _duration(run: Run) -> int:
    history = run._submission.trace_log
    return history.end_ns - history.start_ns


def _say(line: str) -> None:
    console(stderr=True).print(printable(line), soft_wrap=True)


def _save_together(runs: list[tuple[int, Run]], path: Path) -> None:
    """Writes all the runs as one trace, on one time axis. Runs of the same runtime share its devices' rows."""
    several = len({number for number, _ in runs}) > 1
    whole: dict[str, Any] = {}
    merger = _TraceMerger()
    with tempfile.TemporaryDirectory() as folder:
        for number, run in sorted(runs, key=lambda pair: pair[1]._recorded().start_ns):
            part = json.loads(run.trace.save(Path(folder, "run.json")).read_text(encoding="utf-8"))
            whole = whole or part
            shift = (part["otherData"]["origin_ns"] - whole["otherData"]["origin_ns"]) / 1000
            merger.add(part["traceEvents"], shift, f"runtime {number}: " if several else "")
    path.write_text(json.dumps(whole | {"traceEvents": merger.events}), encoding="ascii")


class _TraceMerger:
    """Merges Chrome traces. Ids differ by file, so processes and threads are matched by name."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._metadata: set[tuple[str, int, int]] = set()
        self._last_flow = 0

    def add(self, events: Iterable[dict[str, Any]], shift: float, prefix: str) -> None:
        pids: dict[int, int] = {}
        tids: dict[int, int] = {}
        first_flow = self._last_flow
        for event in events:
            is_metadata = event["ph"] == "M"
            if is_metadata and event["name"] == "process_name":
                event["args"]["name"] = name = prefix + event["args"]["name"]
                pids[event["pid"]] = self._number(name)
            elif is_metadata and event["name"] == "thread_name":
                tids[event["tid"]] = self._number(pids[event["pid"]], event["args"]["name"])
            event["pid"], event["tid"] = pids[event["pid"]], tids.get(event.get("tid", 0), 0)
            if "ts" in event:
                event["ts"] = round(event["ts"] + shift, 3)
            if "id" in event:
                event["id"] += first_flow
                self._last_flow = max(self._last_flow, event["id"])
            if is_metadata:
                if (key := (event["name"], event["pid"], event["tid"])) in self._metadata:
                    continue
                self._metadata.add(key)
            self.events.append(event)

    def _number(self, *key: Any) -> int:
        return self._numbers.setdefault(key, len(self._numbers) + 1)
