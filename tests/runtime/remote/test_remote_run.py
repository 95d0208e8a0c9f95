"""The runtime's side of a cluster, against one in this process that is quick, and as unhelpful as a real one may be."""

import copy
import operator
import random
from concurrent.futures import Future

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from taskgraph.device import Cluster, DeviceError, RemoteCall
from taskgraph.runtime.remote import remote_run
from tests.helpers import PATIENCE, inc, throw, value
from tests.programs import Program


class Unruly(Cluster):
    """It answers late and in any order, and forgets results, so calls are repeated."""

    def __init__(self, seed=0):
        self.dice, self.asked = random.Random(seed), []

    def submit(self, calls):
        pass

    def fetch(self, call):
        self.asked.append((call, Future()))
        return self.asked[-1][1]

    def outage(self):
        """The driver asks whenever it has nothing else to do."""
        if self.asked:
            call, answer = self.asked.pop(self.dice.randrange(len(self.asked)))
            if answer.cancelled():
                return self.outage()
            try:
                answer.set_result(copy.deepcopy(self.result(call)))
            except Exception as error:
                answer.set_exception(error)

    def result(self, call):
        if call.handle is None or self.dice.random() < 0.1:
            call.handle = [call.function(*(self.result(x) if type(x) is RemoteCall else x for x in call.arguments))]
        return call.handle[0]


def runtime(cluster=None):
    return tg.Runtime(CPUExecutor(threads=2), NPUExecutor(), cluster or Unruly())


def failure(rt, g, **options):
    with pytest.raises(tg.RunError) as caught:
        rt.submit(g, **options).wait(PATIENCE)
    return caught


@pytest.mark.parametrize("kinds", [("cluster",), ("cluster", "cluster", "cpu", "npu")], ids="-".join)
def test_random_programs_equal_a_plain_loop(kinds):
    with runtime() as rt:
        for seed in range(100, 108):
            Program(seed, kinds).check(rt)


def test_a_call_that_is_repeated_gets_a_fresh_iterator():
    g = tg.Graph()
    totals = [g.add(sum, g.add(iter, [1, 2, 3])) for _ in range(40)]
    total = g.add(sum, totals)
    with runtime() as rt:
        assert rt.run(g)[total] == 240


@pytest.mark.parametrize("mark", [tg.write, tg.update])
def test_an_array_in_fortrans_order_stays_so(mark):
    a = np.zeros((2, 3), order="F")
    with runtime() as rt:
        value(rt, lambda a: np.copyto(a.ravel("F"), range(6)), mark(a), on="cluster")
    assert_array_equal(a, [[0, 2, 4], [1, 3, 5]])


@pytest.mark.parametrize("method", ["_launch_chained", "_run_ahead", "_commit"])
def test_a_fault_on_the_drivers_thread_fails_the_run_and_no_other(method, monkeypatch):
    g = tg.Graph()
    for _ in range(3):
        g.add(inc, g.add(inc, 1))
    with runtime() as rt:
        with monkeypatch.context() as patch:
            patch.setattr(remote_run.RemoteRun, method, lambda *_: throw(SystemExit("odd")))
            assert failure(rt, g, keep_going=True).group_contains(DeviceError, match="abandoned: SystemExit")
        assert value(rt, inc, 1) == 2


@pytest.mark.parametrize("method", ["submit", "fetch", "outage"])
def test_a_cluster_that_raises_fails_the_run(method):
    cluster, g = Unruly(), tg.Graph()
    g.add(inc, g.add(inc, 1))
    setattr(cluster, method, lambda *_: throw(OSError("gone")))
    with runtime(cluster) as rt:
        assert failure(rt, g).group_contains(DeviceError, match="gone")


def test_an_array_that_cannot_take_its_last_version_is_reported():
    a, g = np.zeros(2), tg.Graph()
    first = g.add(operator.iadd, tg.update(a), 1)
    stop = g.add(lambda: (a.setflags(write=False), 1 // 0), after=[first], on="cpu")
    g.add(np.copyto, tg.write(a), 2, after=[stop])
    with runtime() as rt:
        assert failure(rt, g).group_contains(DeviceError, match="could not be copied back.*read-only")
