"""Small things that many tests need."""

import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import taskgraph as tg
from executors import CPUExecutor

PATIENCE = 30  # seconds for something that should happen at once
ROOT = Path(__file__).resolve().parents[1]


def cpu(threads=2, **options):
    return tg.Runtime(CPUExecutor(threads=threads), **options)


def nothing(*args, **kwargs):
    pass


def same(x):
    return x


def inc(x):
    return x + 1


def throw(error, *args):
    raise error


class Gate:
    """A task's function that blocks until the test opens it, and then returns its argument."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()

    def __call__(self, x=None):
        self._reached.set()
        assert self._opened.wait(PATIENCE)
        return x

    def reached(self):
        assert self._reached.wait(PATIENCE)

    def open(self):
        self._opened.set()


def single(fn, *args, **options):
    """A graph of one task, and that task."""
    g = tg.Graph()
    return g, g.add(fn, *args, **options)


def value(rt, fn, *args, **options):
    """The value of a graph of one task. `rt` may be `tg`."""
    g, task = single(fn, *args, **options)
    return rt.run(g)[task]


def edges(g):
    return {(g[a], g[b]) for a, b in g.to_networkx().edges}


def script(source, **options):
    """Runs a program in a new interpreter, which must end cleanly. Returns what it printed."""
    child = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=110,
        **options,
    )
    assert (child.returncode, child.stderr) == (0, "")
    return child.stdout
