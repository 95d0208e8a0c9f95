"""For the tests of worker processes, which import this too. It leaves numba out, so that they start quickly."""

import os
import signal
import time

import pytest

import taskgraph as tg
from executors.process import shared_empty

PATIENCE = 30


def value(rt, fn, *args, **options):
    g = tg.Graph()
    task = g.add(fn, *args, on="process", **options)
    return rt.submit(g).wait(PATIENCE)[task]


def error_of(rt, fn, *args, **options):
    with pytest.raises(tg.RunError) as caught:
        value(rt, fn, *args, **options)
    (error,) = caught.value.exceptions
    return error


def counters(size=1):
    array = shared_empty(size, int)
    array[:] = 0
    return array


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def hang(pid):
    """Says in which process, through a shared array."""
    pid[0] = os.getpid()
    time.sleep(10 * PATIENCE)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)
