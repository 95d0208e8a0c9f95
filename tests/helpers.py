"""Small things that many tests need."""

import subprocess
import sys
import textwrap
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


def value(rt, fn, *args, **options):
    """The value of a graph of one task. `rt` may be `tg`."""
    g = tg.Graph()
    task = g.add(fn, *args, **options)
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
