"""`taskgraph run` and `taskgraph top`, and the snapshots behind them."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from taskgraph.cli import main
from taskgraph.cli.dashboard import dashboard
from taskgraph.observe.monitor.discovery import CAN_ATTACH, listening, private_folder, socket_of
from taskgraph.observe.monitor.watch import Watch, make_watchable
from tests.helpers import PATIENCE, ROOT, nothing, throw

ODD_NAME = "[red]x\x1b[2J:smile:"
attaching = pytest.mark.skipif(not CAN_ATTACH, reason="needs Unix sockets")


@pytest.fixture(autouse=True)
def own_folder(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        monkeypatch.setenv("COLUMNS", "100")
        yield Path(folder)


def start(folder, source, *words):
    (folder / "job.py").write_text(textwrap.dedent(source))
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, *words], cwd=folder, text=True, **pipes)


def test_a_snapshot_has_devices_queues_memory_and_running_tasks_and_is_shown_as_text():
    started, gate = threading.Event(), threading.Event()
    first, second = tg.Graph(), tg.Graph(ODD_NAME)
    first.add(tg.ops.relu, np.ones(256, np.float32), on="npu")
    first.add(throw, ValueError(ODD_NAME), name="bad")
    second.add(lambda: started.set() or gate.wait(PATIENCE), name=ODD_NAME)
    for _ in range(3):
        second.add(nothing)
    with tg.Runtime(CPUExecutor(threads=1), NPUExecutor(memory=1 << 20)) as rt:
        make_watchable(rt)
        assert rt._pool.emitter is None  # it costs nothing until somebody looks
        with contextlib.closing(Watch()) as watch:
            with pytest.raises(tg.RunError):
                rt.run(first, keep_going=True)
            rt.submit(second)
            assert started.wait(PATIENCE)
            snapshot = json.loads(json.dumps(watch.snapshot()))
            gate.set()
        assert rt.events._hub.wanted == 0
    runtime = snapshot["runtimes"][-1]
    host, npu = runtime["devices"]
    assert (host["tasks"], host["running"], host["queued"]) == (0, 1, 3)
    assert (npu["name"], npu["tasks"], npu["copied"], npu["capacity"]) == ("npu:0", 1, 2048, 1 << 20)
    assert npu["busy_ns"] > 0
    assert runtime["runs"] == [{"name": ODD_NAME, "tasks": 4, "ended": 0}]
    assert (runtime["finished_runs"], runtime["errors"]) == (1, 1)
    assert [worker["task"] for worker in runtime["workers"]] == [ODD_NAME]

    Console(file=(screen := io.StringIO()), width=80).print(dashboard(snapshot, None))
    assert screen.getvalue().count("[red]x\\x1b[2J:smile:") == 3
    assert "npu:0 simulated" in screen.getvalue()


def test_run_covers_every_runtime_and_keeps_the_arguments_output_and_status(tmp_path):
    (tmp_path / "neighbour.py").write_text("import time\ndef nap(seconds): time.sleep(seconds)")
    source = """
        import os, sys, threading, weakref
        import numpy as np
        import taskgraph as tg
        from neighbour import nap

        def graph(name, seconds):
            g = tg.Graph(name)
            g.add(np.zeros, 1, name=name, after=[g.add(nap, seconds, name="nap")])
            return g

        assert __name__ == "__main__" and __builtins__.len is len
        os.chdir("/")
        result = weakref.ref(tg.run(graph("default", 0))["default"])
        assert result() is None
        with tg.Runtime() as rt:
            rt.run(graph("the-longest", 1))
            list(rt.stream(graph("streamed", 0), [{}] * 3))
        threading.Timer(0.05, tg.run, [graph("late", 0)]).start()
        print(sys.argv)
        sys.exit(7)
    """
    words = ["job.py", "-x", "--trace=t.json", "--top", "--report", "r.html", "--", "--top", "--"]
    child = start(tmp_path, source, "-m", "taskgraph", "run", *words)
    out, err = child.communicate(timeout=110)
    assert (child.returncode, out) == (7, "['job.py', '-x', '--top', '--']\n"), err
    assert "cpu:0" in err and "a trace of 6 runs" in err
    assert "Runtime 1 " in err and "Runtime 2 (closed)" in err
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    slices = sorted((event for event in events if event["ph"] == "X"), key=lambda event: event["ts"])
    names = [event["name"] for event in slices if event["name"] != "nap"]
    assert names == ["default", "the-longest", "streamed", "streamed", "streamed", "late"]
    assert len({event["pid"] for event in slices}) == 2
    assert len({event["id"] for event in events if event["ph"] == "s"}) == 6
    assert "the-longest" in (tmp_path / "r.html").read_text()
    assert not CAN_ATTACH or listening() == []


def test_a_script_that_raises_gets_its_own_traceback_and_still_its_trace(tmp_path):
    source = """
        import sys, taskgraph as tg
        print(sys.argv[1:])
        g = tg.Graph()
        g.add(open, "absent", name="opener")
        tg.run(g)
    """
    child = start(tmp_path, source, "-m", "taskgraph", "run", "--trace", "t.json", "job.py", "--trace", "-h")
    out, err = child.communicate(timeout=110)
    assert (child.returncode, out) == (1, "['--trace', '-h']\n")
    assert "job.py" in err.splitlines()[1] and "FileNotFoundError" in err
    assert "opener" in (tmp_path / "t.json").read_text()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_a_run_that_ctrl_c_cancels_is_in_the_report(tmp_path):
    source = """
        import os, signal, time, taskgraph as tg
        def again():
            g = tg.Graph()
            return g.add(again, after=[g.add(time.sleep, 0.01)])
        g = tg.Graph("endless")
        g.add(again, after=[g.add(os.kill, os.getpid(), signal.SIGINT, name="interrupter")])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tg.run(g)
    """
    child = start(tmp_path, source, "-m", "taskgraph", "run", "--report", "r.html", "job.py")
    _, err = child.communicate(timeout=110)
    assert child.returncode == 130, err
    page = (tmp_path / "r.html").read_text()
    assert "was cancelled" in page and "interrupter" in page


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["run"], "name the script"),
        (["run", "absent.py"], "no file absent.py"),
        (["run", "--trace", "job.py", "job.py"], "would be overwritten"),
        (["run", "--report", "absent/r.html", "job.py"], "folder that exists"),
        (["run", "job.py", "--trace"], "needs a path"),
        (["run", "job.py", "--trace", "x", "--report", "x"], "different files"),
        (["top"], "none of your processes has opted in" if CAN_ATTACH else "needs Unix sockets"),
        pytest.param(["top", "1"], "process 1 is not one of yours", marks=attaching),
        (["top", "--interval", "0"], "--interval"),
    ],
)
def test_mistakes_are_named_before_anything_runs(words, complaint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text("raise SystemExit(9)")
    assert main(words) == 2
    assert complaint in capsys.readouterr().err


@attaching
def test_top_sees_only_the_runtimes_that_opted_in(tmp_path, capsys):
    source = """
        import taskgraph as tg
        private, public = tg.Runtime(), tg.Runtime(monitor=True)
        g = tg.Graph("waiting-for-input")
        g.add(input)
        run = public.submit(g)
        print(flush=True)
        run.wait()
    """
    child = start(tmp_path, source, "job.py")
    try:
        child.stdout.readline()
        assert listening() == [child.pid]
        assert private_folder().stat().st_mode & 0o777 == 0o700
        assert main(["top", "--interval", "0.01"]) == 0
    finally:
        _, err = child.communicate("\n", timeout=PATIENCE)
    screen = capsys.readouterr().out
    assert f"process {child.pid}" in screen and "0/1  waiting-for-input" in screen
    assert screen.count("Runtime ") == 1
    assert (child.returncode, err, os.listdir(private_folder())) == (0, "", [])


@attaching
def test_what_a_killed_process_left_is_cleared_away():
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(socket_of(12345)))
    assert listening() == []
    assert os.listdir(private_folder()) == []


@attaching
def test_a_folder_that_others_can_use_or_a_link_is_refused(own_folder):
    folder = private_folder()
    folder.chmod(0o755)
    with pytest.raises(PermissionError, match="nobody else"):
        private_folder()
    folder.rmdir()
    folder.symlink_to(own_folder)
    with pytest.raises(PermissionError, match="nobody else"):
        private_folder()
