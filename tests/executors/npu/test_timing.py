"""The timing model, against sums done by hand and against published times. None of this depends on the host's speed."""

import dataclasses
import time

import numpy as np
import pytest

import taskgraph as tg
from benchmarks.npu import PUBLISHED_MICROSECONDS, add_microseconds, example
from executors import NPUExecutor, npu
from executors.npu import Pipe, Position, launch

CHIP = dataclasses.replace(npu.CHIPS["910B1"], clock=1, launch_seconds=0, memory_bandwidth=1000, copy_overhead=0)


def cycles(function, *arguments, cores=1):
    return npu.Kernel(function, cores).simulate(*arguments, chip=CHIP).seconds


def buffers(count, dtype=np.float32, length=6400):
    return [npu.TBuf(Position.VECCALC, 4 * length).get(dtype)[:length] for _ in range(count)]


@pytest.mark.parametrize(
    ("instruction", "dtype", "expected"),
    [(npu.relu, np.float32, 100 + 24), (npu.relu, np.float16, 50 + 24), (npu.exp, np.float16, 200 + 48)],
)
def test_one_instruction_takes_its_issue_its_cycles_and_its_latency(instruction, dtype, expected):
    assert cycles(lambda: instruction(*buffers(2, dtype))) == 2 + expected


def test_only_a_dependent_instruction_waits_out_the_latency():
    def two(dependent, barrier=False):
        a, b, c = buffers(3)
        npu.relu(b, a)
        if barrier:
            npu.pipe_barrier(Pipe.VECTOR)
        npu.relu(c, b if dependent else a)

    assert cycles(two, False) == 2 + 100 + 100 + 24
    assert cycles(two, True) == cycles(two, False, True) == 2 + 100 + 24 + 100 + 24


def test_pipes_run_in_parallel_until_a_flag_joins_them():
    def copy_and_compute(x, joined):
        a, b = buffers(2)
        npu.data_copy(a, x)
        if joined:
            npu.set_flag(Pipe.MTE2, Pipe.VECTOR)
            npu.wait_flag(Pipe.MTE2, Pipe.VECTOR)
        npu.relu(b, b)

    x = np.zeros(6400, np.float32)
    assert cycles(copy_and_compute, x, False) == 2 + 400 + 460
    assert cycles(copy_and_compute, x, True) == 2 + 400 + 460 + 100 + 24


def test_an_instruction_cannot_start_before_it_is_issued():
    assert cycles(lambda: (npu.scalar_work(1000), npu.relu(*buffers(2)))) == 1002 + 124


def test_cores_share_global_memory_and_unaligned_copies_waste_it():
    def fetch(x, start):
        npu.data_copy(buffers(1)[0], x[start], 6400)

    x = np.zeros(7000, np.float32)
    assert cycles(fetch, x, 0, cores=8) == 2 + 400 + 460
    assert cycles(fetch, x, 0, cores=40) == pytest.approx(2 + 40 * 25.6 + 460)
    assert cycles(fetch, x, 8, cores=40) == pytest.approx(2 + 40 * 26.112 + 460)


def test_the_published_times():
    times = add_microseconds(48 * 16384 * 4)
    assert times == pytest.approx(PUBLISHED_MICROSECONDS, rel=0.25)
    assert times["larger copies"] / times["double buffering"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("name", "plain", "better"), [("double_buffering", 1, 2), ("softmax", 1, 2), ("scalar_overlap", False, True)]
)
def test_overlap_pays(name, plain, better):
    slow, fast = map(example(name)["simulate"], (plain, better))
    assert slow.seconds / fast.seconds > 1.7


def test_thinning_a_long_timeline_keeps_the_busy_time():
    def stutter():
        (a,) = buffers(1, length=64)
        for _ in range(1000):
            npu.relu(a, a)

    timing = npu.Kernel(stutter).simulate(chip=CHIP)
    assert len(timing.intervals["Vector"]) <= 128
    assert (timing.seconds, timing.limit) == (2 + 1000 * 25, "Scalar")
    assert timing.utilisation["Vector"] == pytest.approx(1000 / timing.seconds)


def test_time_is_worked_out_once_for_a_shape_but_follows_the_data(monkeypatch):
    schedules, schedule = [], launch.schedule
    monkeypatch.setattr(launch, "schedule", lambda *arguments: schedules.append(1) or schedule(*arguments))
    times = [cycles(lambda x: npu.scalar_work(x.get_value(0)), np.int32([n])) for n in (7001, 7001, 9001)]
    assert (times, len(schedules)) == ([7012, 7012, 9012], 2)


def test_a_job_reports_the_time_that_simulating_took_apart_from_its_own():
    slow, jobs = tg.op(lambda: None), []
    slow.register("npu", npu.Kernel(lambda: time.sleep(0.02)))

    class Watched(NPUExecutor):
        def launch(self, *arguments):
            jobs.append(super().launch(*arguments))
            return jobs[-1]

    g = tg.Graph()
    g.add(slow, on="npu")
    with tg.Runtime(Watched()) as rt:
        rt.run(g)
    (job,) = jobs
    assert job.end_ns - job.start_ns == 2000 and job.lag_ns() > 19_000_000


def test_a_kernels_span_is_its_modelled_time_and_holds_its_pipes(tmp_path):
    relu, x = example("relu"), np.ones(100_000, np.float32)
    op, kernel = tg.op(out=lambda x, slope: x)(relu["leaky_relu"].reference), relu["leaky_relu_kernel"]
    op.register("npu", kernel)
    timing, g = kernel.simulate(x, 0.5, x.copy()), tg.Graph()
    g.add(op, x, 0.5, on="npu")
    with tg.Runtime(NPUExecutor(), trace=True) as rt:
        run = rt.run(g)
    upload, span, download = (span for span in run.trace.spans if span.kind != "pipe")
    assert span.end_ns - span.start_ns == round(timing.seconds * 1e9)
    assert upload.end_ns <= span.start_ns and span.end_ns <= download.start_ns
    pipes = [pipe for pipe in run.trace.spans if pipe.kind == "pipe"]
    assert all(span.start_ns <= p.start_ns < p.end_ns <= span.end_ns and p.simulated for p in pipes)
    assert run.stats.pipes == {"npu:0": pytest.approx(timing.utilisation, abs=0.005)}
    assert timing.utilisation[run.stats.limiting_pipe["npu:0"]] > max(timing.utilisation.values()) - 0.005
    assert "Limiting pipe" in str(run.stats)
    assert "<th>MTE2</th>" in run.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert '"name": "MTE3"' in run.trace.save(tmp_path / "trace.json").read_text(encoding="utf-8")
