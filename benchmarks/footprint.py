"""What a process pays: memory for each task, and the time from its start to a first result.

Every figure here comes from a process of its own, so that nothing an earlier section loaded or freed is counted.
"""

import importlib.util
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import WORKERS, Bench, Missing, Samples, WrongResult, expect_equal, section
from benchmarks.harness.figures import Comparison, Figure
from benchmarks.peers import launch, native

_PROJECT = Path(__file__).resolve().parents[1]
_WARM_UP_SIDE = 8


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return kept | {"PYTHONPATH": os.pathsep.join(filter(None, (str(_PROJECT), os.environ.get("PYTHONPATH"))))}


def _status_bytes(pid: int, field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def _bytes_a_task(peer: native.Peer | Missing, side: int) -> Figure:
    """The peak of resident memory, less what the process held after a tiny graph had loaded all of its code."""
    if isinstance(peer, Missing):
        return peer
    peer.ask("wavefront", _WARM_UP_SIDE)
    before = _status_bytes(peer.pid, "VmRSS")
    expect_equal(int(peer.ask("wavefront", side)), side**2)
    return Samples(((_status_bytes(peer.pid, "VmHWM") - before) / side**2,))


# Each answers a line "wavefront SIDE" as the C++ peer does.
_TASKGRAPH = f"""
import sys
import taskgraph as tg
from benchmarks.workloads import bulk
from executors import CPUExecutor

with tg.Runtime(CPUExecutor(threads={WORKERS})) as runtime:
    for line in sys.stdin:
        print(bulk.wavefront(runtime, int(line.split()[1])), flush=True)
"""
_DASK = f"""
import sys
from benchmarks.workloads import shapes, values

for line in sys.stdin:
    work = shapes.wavefront, values.combine, int(line.split()[1]) ** 2
    print(work[2] * (values.with_dask(*work, {WORKERS}) == shapes.wavefront(*work[1:])), flush=True)
"""


def _in_python(program: str, side: int) -> Figure:
    with native.running(Path(sys.executable), "-c", program, environment=_environment()) as peer:
        return _bytes_a_task(peer, side)


@section
def memory(bench: Bench) -> None:
    """Memory a task at its peak, for a wavefront that is built, compiled and run, against Taskflow and Dask."""
    label = "taskgraph, add_many: memory a task"
    if not Path("/proc/self/status").exists():
        bench.ratio(label, Missing("it needs Linux's /proc"), at_most=120, unit=" B")
        return
    side, dask_side = bench.size((1024, 128), quick=(32, 16))
    bench.note(f"{side**2:,} tasks ({dask_side**2:,} for Dask), {WORKERS} workers, measured once")
    bench.ratio(label, _in_python(_TASKGRAPH, side), at_most=120, unit=" B")
    with launch.peers(bench, "Taskflow") as peers:
        bench.ratio("Taskflow: memory a task", _bytes_a_task(peers["Taskflow"], side), unit=" B")
    dask = _in_python(_DASK, dask_side) if importlib.util.find_spec("dask") else Missing("it needs `pip install dask`")
    bench.ratio("Dask: memory a task", dask, unit=" B")


_FUNCTION = "def double(x):\n    return 2 * x\n"
_CACHED = f"import numba\n@numba.njit(cache=True)\n{_FUNCTION}"
_AS_A_TASK = "import taskgraph as tg\ng = tg.Graph()\ntask = g.add(double, 21)\nprint(tg.run(g)[task], flush=True)\n"
_FIRST_RESULTS = {
    "taskgraph, a Python task": _FUNCTION + _AS_A_TASK,
    "taskgraph, a cached compiled task": _CACHED + _AS_A_TASK,
    "numba": _CACHED + "print(double(21), flush=True)\n",
}


def _until_first_line(script: Path) -> float:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True, env=_environment()) as process:
        line = process.stdout.readline()
        seconds = time.perf_counter() - start
    expect_equal([line.strip(), str(process.returncode)], ["42", "0"])
    return seconds


@section
def startup(bench: Bench) -> None:
    """From process start to a first result, caches warm, against importing numba and calling a cached function."""
    contenders: dict[str, Callable[[], float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, program) in enumerate(_FIRST_RESULTS.items()):
            script = Path(folder, f"first_result_{number}.py")
            script.write_text(program)
            contenders[name] = partial(_until_first_line, script)
        result = bench.compare("first result", contenders, unit="process", rounds=5)  # the warm-up fills the caches
    for name in list(contenders)[:-1]:
        bench.ratio(f"{name}: time over numba's", result.speedup("numba", over=name), at_most=1.5)


def _workflow(tasks: int) -> str:
    rng = random.Random(0)
    nodes = [f"{task} [size={rng.randrange(10**10)}]" for task in range(tasks)]
    edges = [f"{rng.randrange(task)} -> {task} [size=100000000]" for task in range(1, tasks)]
    return "digraph {\n" + "\n".join(nodes + edges) + "\n}\n"


def _first_and_second(arguments: list[str], expected: str) -> tuple[float, float]:
    """The seconds of two processes in a row, of which the first finds numba's, PoCL's and our caches empty."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "workflow.dot").write_text(_workflow(50))
        caches = {name: str(Path(folder, name)) for name in ("NUMBA_CACHE_DIR", "POCL_CACHE_DIR", "XDG_CACHE_HOME")}

        def once() -> float:
            start = time.perf_counter()
            done = subprocess.run(
                [sys.executable, *arguments], cwd=folder, env=_environment() | caches, capture_output=True, text=True
            )
            if done.returncode or expected not in done.stdout:
                raise WrongResult(f"expected {expected!r}, got:\n{done.stdout}{done.stderr}")
            return time.perf_counter() - start

        return once(), once()


_FIRST_STARTS = {
    "taskgraph simulate": (["-m", "taskgraph", "simulate", "workflow.dot"], "Best:"),
    "a graph of one task": (["-c", _FUNCTION + _AS_A_TASK], "42"),
    "taskgraph demo": (["-m", "taskgraph", "demo"], "12 of 12 images matched"),
}


@section
def first_start(bench: Bench) -> None:
    """The first process after installing, which compiles, against the next one."""
    for case, command in list(_FIRST_STARTS.items())[: bench.size(len(_FIRST_STARTS), quick=1)]:
        first, second = zip(*(_first_and_second(*command) for _ in range(bench.size(3, quick=1))), strict=True)
        result = Comparison(case, "process", 1, {"caches warm": Samples(second), "caches empty": Samples(first)})
        bench.comparisons.append(result)
        bench.ratio(f"{case}: time of the first over the next", result.speedup("caches warm", over="caches empty"))
