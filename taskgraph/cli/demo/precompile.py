"""Spreads the demo's first start over two cores.

numba compiles on one thread, and the core takes longest. So on a cache miss a child process compiles the core into the
cache, while this process compiles the rest and gets the images ready. If the child fails, the core is compiled here
when it is needed, as in any other program.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module

import numpy as np

from taskgraph import ops
from taskgraph.compiling import on_first_compile
from taskgraph.device import registry

# Compiling makes many small objects that live on, so the garbage collector is told to look less often.
_CHILD = "import gc; gc.set_threshold(100_000); import taskgraph.core.entry, taskgraph.core.device_entry"


@contextlib.contextmanager
def precompiling() -> Iterator[None]:
    """The block runs beside the child, so it must time nothing, and must not start a runtime."""
    cpu, children = registry.load("cpu")(), []

    def start_child() -> None:
        if cpu.cores > 1:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-P", "-c", _CHILD]
            children.append(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))

    try:
        with on_first_compile(start_child):
            import_module("taskgraph.planning.memory_order")
            images = np.zeros((2, 64, 64, 3), np.float32)
            for op in ops.denoise, ops.enhance:
                cpu.kernel(op, list(images))(*images)
        yield
        for child in children:
            child.wait()
    finally:
        for child in children:
            child.kill()
            child.wait()
