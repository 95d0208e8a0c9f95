"""Process tasks in events, traces, reports and the monitor."""

import collections
import time

import pytest

import taskgraph as tg
from executors import ProcessExecutor
from taskgraph.observe.monitor.watch import Watch, make_watchable
from tests.executors.process.remote import counters, die, hang, wait_until


def test_each_task_has_each_event_once():
    g, events = tg.Graph(), []
    tasks = [g.add(abs, i, on="process") for i in range(200)]
    tasks.append(g.add(sum, tasks[:], on="process"))
    lost = g.add(die, on="process", retries=1)
    with tg.Runtime(ProcessExecutor(2)) as rt:
        rt.events.subscribe(events.append)
        with pytest.raises(tg.RunError):
            rt.run(g, keep_going=True)
    seen = collections.defaultdict(list)
    for event in events:
        seen[event.task].append(event.type.name)
        assert event.device == "process:0" or event.type.name in ("TASK_READY", "RUN_STARTED", "RUN_FINISHED")
    assert {tuple(seen[task.name]) for task in tasks} == {("TASK_READY", "TASK_STARTED", "COMPUTE_FINISHED")}
    assert seen[lost.name] == ["TASK_READY", "TASK_STARTED", "ERROR"]


def test_traces_and_reports(tmp_path):
    g = tg.Graph()
    naps = [g.add(time.sleep, 0.02, on="process") for _ in range(4)]
    g.add(len, naps)
    with tg.Runtime(ProcessExecutor(2), trace=True) as rt:
        run = rt.run(g, repeat=2)
    remote = [span for span in run.trace.spans if span.device == "process:0"]
    assert len({span.task for span in remote}) == len(remote) == 8
    assert {span.lane for span in remote} <= {"worker 0", "worker 1"}
    assert all(span.end_ns - span.start_ns >= 2e7 for span in remote)
    assert max(span.end_ns for span in remote) <= run.trace.spans[-1].start_ns
    assert "ran on process:0" in run.explain(naps[0]) and "process:0" in str(run.stats)
    run.report(tmp_path / "run.html")
    assert "process:0" in (tmp_path / "run.html").read_text()


def test_the_monitor_shows_running_and_queued_tasks():
    pid, g = counters(), tg.Graph()
    for _ in range(3):
        g.add(hang, pid, on="process")
    with tg.Runtime(ProcessExecutor(1)) as rt:
        make_watchable(rt)
        watch = Watch()
        run = rt.submit(g)
        wait_until(pid.all)
        shown = watch.snapshot()["runtimes"][-1]
        watch.close()
        run.cancel()
    rows = {row["name"]: (row["running"], row["queued"]) for row in shown["devices"]}
    assert rows == {"cpu:0": (0, 0), "process:0": (1, 2)}
    assert [worker["task"] for worker in shown["workers"]] == ["hang#0"]
