"""Each kind of advice speaks on a run with its fault, and is silent on the nearest runs without it."""

import time

import numpy as np
import pytest

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from taskgraph.device.counters import DeviceCounters
from taskgraph.observe.advice import advise
from taskgraph.observe.tasks import GraphRecord
from tests.helpers import nothing
from tests.observe.made_up import CPU, MS, NPU, US, cpu, npu, record


def said(*args, **options):
    return {advice.kind: advice.text for advice in advise(record(*args, **options))}


def train(make, count, length, gap, start=0, **options):
    return [make(f"t{i}", at := start + i * (length + gap) + gap, at + length, **options) for i in range(count)]


def test_small_tasks():
    text = said(train(npu, 100, 5 * US, 20 * US), devices=[NPU])["small tasks"]
    assert "100 tasks, mostly 'nothing', took 5 µs each, and starting each took another 20 µs: 2 ms (80% of" in text
    assert "leave these on the CPU" in text
    assert "CPU" not in said(train(cpu, 100, 100, 100))["small tasks"]
    assert not said(train(npu, 100, 500 * US, 20 * US), devices=[NPU])
    assert not said(train(npu, 5, 5 * US, 20 * US), devices=[NPU])
    assert "small tasks" not in said(train(cpu, 100, 3 * MS, 3 * MS))  # a busy machine
    assert not said(train(cpu, 100, 100, 100), needs={"db": 1})
    assert "small tasks" not in said([*train(cpu, 100, 100, 100), cpu("long", 0, MS, 1)])


def test_tiny_tasks_with_no_gaps_between_them():
    def two_workers(length):
        spans = [cpu(f"t{i}", i // 2 * length, (i // 2 + 1) * length, i % 2) for i in range(1000)]
        return said(spans, cpu_ns=1000 * length)

    text = two_workers(200)["small tasks"]
    assert "1,000 tasks, mostly 'nothing', took 200 ns each, and filled 100 µs (100% of the run)" in text
    assert "the scheduler's own" in text
    assert not two_workers(20 * US)
    assert "small tasks" not in said([*train(cpu, 100, 200, 0), cpu("long", 0, MS, 1)], cpu_ns=MS)


def test_tasks_that_wait_for_an_idle_device_in_many_gaps():
    card = NPU._replace(simulated=False)

    def waits(length, gap, device=card, cpu_ns=0, **options):
        spans = train(npu, 8, length, gap)
        busy = [cpu(f"busy{worker}", 0, spans[-1].end_ns, worker) for worker in (0, 1)]
        return said([*spans, *busy], devices=[CPU, device], cpu_ns=cpu_ns, **options).get("handovers")

    text = waits(500 * US, 500 * US)
    assert "nothing for 4 ms (50% of the run) although a task was ready, in 8 gaps of about 500 µs" in text
    assert "the scheduler's own time" in text
    assert "scheduler" not in waits(9 * MS, 9 * MS)
    assert "simulate the kernels" in waits(MS, MS, NPU)
    assert "the policy's plan" in waits(MS, MS, NPU, cpu_ns=None)
    assert not waits(MS, 100 * US)
    assert not waits(10 * US, 10 * US)
    assert not waits(MS, MS, needs={"db": 1})


def test_the_schedulers_own_time():
    text = said(train(cpu, 8, 100 * US, 300 * US), cpu_ns=3 * MS)["scheduler"]
    assert "For 2.4 ms (75% of the run) no task ran and no copy was in flight, mostly in 8 gaps of about 300 µs" in text
    assert not said(train(cpu, 8, MS, 300 * US), cpu_ns=MS)
    assert not said(train(cpu, 8, 100 * US, 300 * US))  # virtual time has no scheduler
    assert list(said(train(cpu, 8, MS, 9 * MS), cpu_ns=MS)) == ["idle"]
    assert list(said(train(cpu, 1000, US, 3 * US), cpu_ns=4 * MS)) == ["small tasks"]


def test_a_late_start_is_not_mistaken_for_small_tasks():
    found = said(train(npu, 100, 500 * US, 0, start=200 * MS), devices=[NPU])
    assert list(found) == ["late start"]
    assert "nothing for 200 ms (80% of the run) although 't0' was ready" in found["late start"]
    assert not said([cpu("load", 0, 200 * MS), npu("t", 200 * MS, 210 * MS)], [("load", "t")], [NPU]).get("late start")
    assert "late start" not in said([npu("t", 0, 200 * MS, "h2d"), npu("t", 200 * MS, 210 * MS)], devices=[NPU])


def test_the_hosts_time_to_simulate_is_not_said_to_happen_once():
    kernel = [npu("t", 200 * MS, 201 * MS)]
    assert "The host computes a simulated kernel" in said(kernel, devices=[NPU], cpu_ns=0)["late start"]
    real_one = NPU._replace(simulated=False)
    assert "happens once" in said(kernel, devices=[real_one], cpu_ns=0)["late start"]


def test_bitstream_loads_are_named_and_are_neither_idle_time_nor_copies():
    def loads(length):
        return said([npu("t", 0, 50 * MS, "load"), npu("t", 50 * MS, 50 * MS + length)], devices=[NPU], cpu_ns=0)

    assert list(loads(MS)) == ["loads"]
    assert "1 load took 50 ms (98% of the run)" in loads(MS)["loads"]
    assert not loads(900 * MS)


def test_tasks_that_take_turns_with_a_resource():
    turns = train(cpu, 10, 10 * MS, 0)
    assert "For 90 ms (90% of the run) a worker was free" in said(turns, needs={"db": 1})["contention"]
    assert not said(turns)
    assert not said(turns, needs={"db": 1}, devices=[CPU._replace(slots=1)])
    assert not said([*turns, cpu("beside", 0, 100 * MS, 1)], needs={"db": 1})


def test_workers_that_sleep_while_more_tasks_are_ready():
    spans = [*train(cpu, 10, 10 * MS, 0), cpu("beside", 0, 100 * MS, 1)]
    assert "at most 0.10 cores" in said(spans, cpu_ns=9 * MS)["blocked workers"]
    assert "more than its 2 threads" in said(spans, cpu_ns=9 * MS)["blocked workers"]
    assert not said(spans, cpu_ns=190 * MS)
    assert not said(spans, [(f"t{i}", f"t{i + 1}") for i in range(9)], cpu_ns=9 * MS)  # nothing else was ready


def test_idle_time_that_nothing_else_explains():
    kernels = train(npu, 8, MS, 9 * MS)
    assert "For 72 ms (90% of the run) no task ran" in said(kernels, devices=[NPU], needs={"db": 1})["idle"]
    assert "simulated" in said(kernels, devices=[NPU], needs={"db": 1}, cpu_ns=0)["idle"]
    assert "simulated" not in said(train(cpu, 8, MS, 9 * MS), cpu_ns=0)["idle"]
    assert not said(train(npu, 8, 9 * MS, MS), devices=[NPU])
    assert list(said(train(npu, 1000, 5 * US, 20 * US), devices=[NPU])) == ["small tasks"]


def test_small_copies():
    def copies(nbytes, length, device=NPU, kernel=US):
        spans = train(npu, 50, length, 0, kind="h2d", nbytes=nbytes)
        return said([*spans, npu("t0", 50 * length - kernel, 50 * length)], devices=[device]).get("small copies")

    assert "50 copies of about 1 KiB held it up for 499 µs" in copies(1024, 10 * US)
    assert copies(1024, 10 * US, NPU._replace(bandwidth=None))
    assert not copies(1 << 24, 700 * US)
    assert not copies(1024, 10 * US, NPU._replace(bandwidth=1.1e8))  # the link is slow, and they fill it
    assert not copies(1024, 10 * US, kernel=490 * US)  # hidden


def test_exposed_copies_get_the_remedy_that_fits():
    def copies(start, end, device=NPU):
        return said([npu("t", 0, 100, "h2d", 1 << 30), npu("t", start, end)], devices=[device]).get("exposed copies")

    assert "compute hid 0% of its copy time. Split the data" in copies(100, 200)
    assert "more streams" in copies(100, 200, NPU._replace(streams=1))
    assert "rt.resident" in copies(100, 110)
    assert not copies(20, 120)
    assert not copies(100, 1000)


def test_spills():
    def spills(count, end):
        spans = [npu("t", 0, 100, "d2h"), npu("t", 0, end)]
        return said(spans, devices=[NPU], memory={"npu:0": DeviceCounters(1 << 20, spills=count)}).get("spills")

    assert "3 arrays had to be copied out to make room within its 1 MiB" in spills(3, 100)
    assert not spills(0, 100)
    assert not spills(3, 10_000)


def test_the_gil():
    pair = [cpu("a", 0, 100 * MS), cpu("b", 0, 100 * MS, 1)]
    assert (
        "work for 2.0 workers, mostly 2 calls of 'nothing', yet the process used about 1.0"
        in (said(pair, cpu_ns=100 * MS)["gil"])
    )
    assert "gil" in said(train(cpu, 100, MS, 0), cpu_ns=100 * MS)  # the second worker never got in
    assert not said(pair, cpu_ns=190 * MS)
    assert not said(pair, cpu_ns=2 * MS)  # asleep
    assert not said([*pair, npu("k", 0, 100 * MS)], devices=[CPU, NPU], cpu_ns=100 * MS)  # the simulator's time
    assert not said(pair, cpu_ns=100 * MS, graphs=[GraphRecord(record(pair).graphs[0].plan)])  # compiled
    assert not said(train(cpu, 100, MS, 0), devices=[CPU._replace(slots=1)], cpu_ns=100 * MS)
    assert "gil" not in said(train(cpu, 100, MS, 0), needs={"db": 1}, cpu_ns=100 * MS)


def test_a_serial_bottleneck():
    def merge(end):
        return said([cpu("a", 0, MS), cpu("b", 0, MS, 1), cpu("merge", MS, end)], [("a", "merge"), ("b", "merge")])

    assert "For 3 ms (75% of the run) one task ran" in merge(4 * MS)["serial"]
    assert "3 ms of that was the task 'merge'" in merge(4 * MS)["serial"]
    assert not merge(MS + 200 * US)
    chain, edges = train(cpu, 5, MS, 0), [(f"t{i}", f"t{i + 1}") for i in range(4)]
    assert "5 calls of 'nothing'" in said(chain, edges)["serial"]
    assert not said(chain)  # the others were ready
    assert not said(chain, edges, [CPU._replace(slots=1)])


def real(g, *executors):
    with tg.Runtime(CPUExecutor(threads=2), *executors, trace=True) as rt:
        rt.run(g)
        return " ".join(rt.run(g).stats.advice)


def test_on_real_runs():
    chain, wide, copies = tg.Graph(), tg.Graph(), tg.Graph()
    chain.add(time.sleep, 0.1, after=[chain.add(nothing)], name="slow")
    assert "the task 'slow'" in real(chain)
    wide.add_many(lambda i: time.sleep(0.01), 8)
    assert "GIL" not in real(wide)
    copies.add(tg.ops.relu, np.ones(1 << 14, np.float32), on="npu")
    assert "Copies are not hidden on npu:0 (simulated)" in real(copies, NPUExecutor(bandwidth=1e6))


def test_on_a_real_run_that_holds_the_gil():
    g = tg.Graph()
    g.add_many(lambda i: sum(range(300_000)), 20)
    with tg.Runtime(CPUExecutor(threads=2), trace=True) as rt:
        rt.run(g)  # so that the time below holds no start-up
        began = time.process_time()
        run = rt.run(g)
        cpu_seconds = time.process_time() - began
    if cpu_seconds < 0.8 * run.stats.seconds:
        pytest.skip("the machine is too busy to give this process a whole core")
    assert "took turns with the GIL" in " ".join(run.stats.advice)
