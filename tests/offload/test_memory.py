"""Limits, eviction, halos, peers and shared memory, judged by what gets copied."""

import itertools
import json
import os
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import CPUExecutor, FPGAExecutor, NPUExecutor
from taskgraph.core.cpython import FREE_THREADED
from taskgraph.device import DeviceError
from tests.helpers import PATIENCE, script, throw, value
from tests.programs import take_away
from tests.traffic import moved, run_stencil

GRID = 34 * 34 * 4  # bytes in one of the stencil's arrays
INTERIOR = 32 * 32 * 4
HALOS = 4 * 17 * 4  # what crosses between two bands of two tiles, in a step


def test_a_product_ten_times_the_memory_stays_under_the_limit(device, on):
    count, size = 6, 16
    a, b = np.random.default_rng(0).integers(-3, 4, (2, count * size, count * size)).astype(np.float32)
    c, g, limit = np.zeros_like(a), tg.Graph(), 3 * a.nbytes // 10
    cuts = [slice(start, start + size) for start in range(0, len(a), size)]
    for i, j, k in itertools.product(cuts, repeat=3):
        g.add(take_away, g.add(tg.ops.matmul, a[i, k], b[k, j], on=on), c[i, j], on=on)
    with tg.Runtime(device(memory=limit)) as rt:
        stats = rt.run(g).stats
    assert_array_equal(c, -a @ b)
    assert limit // 2 < stats.peak_memory[f"{on}:0"] <= limit
    assert stats.bytes_moved[f"{on}:0"]["h2d"] > 3 * a.nbytes  # so some tiles were evicted, and came again


def test_a_task_too_large_gets_both_sizes(device, on):
    with tg.Runtime(device(memory=1000)) as rt, pytest.raises(tg.RunError) as caught:
        value(rt, tg.ops.relu, np.ones(500, np.float32), on=on)
    assert caught.group_contains(MemoryError, match=f"need 4,000 bytes on {on}:0, which has 1,000")


@pytest.mark.parametrize("given", ["captured", "as an input"])
def test_eviction_keeps_what_a_sweep_comes_back_to_first(given):
    """Twenty rows, five times over, with room for fifteen. By age alone, all 100 reads would be uploads."""
    rows, total, g = np.ones((20, 256), np.float32), np.zeros(256, np.float32), tg.Graph()
    source = rows if given == "captured" else g.input("rows")
    for _, row in itertools.product(range(5), range(20)):
        g.add(take_away, source[row], total, on="npu")
    with tg.Runtime(NPUExecutor(memory=16 * 1024)) as rt:
        run = rt.run(g, None if source is rows else {"rows": rows})
    assert (total == -100).all()
    assert moved([run], "h2d") <= 55 * 1024


@pytest.mark.parametrize("tiles", [1, 4])
def test_the_steps_of_a_stencil_move_nothing_through_the_host(rt, on, tiles):
    run = run_stencil(rt, [on], tiles, 12)
    assert moved([run], "h2d") < 2 * GRID  # the first array with its halos, and the second's border
    assert moved([run], "d2h") == 2 * INTERIOR


def test_between_devices_of_different_kinds_only_halos_go_through_the_host():
    with tg.Runtime(NPUExecutor(), FPGAExecutor()) as rt:
        run = run_stencil(rt, ["npu", "fpga"], 2, 12)
    assert moved([run], "h2d") < 2 * GRID + 12 * HALOS
    assert moved([run], "d2h") <= 2 * INTERIOR + 12 * HALOS


def test_a_stencil_with_no_room_to_meet_on_the_device_goes_by_the_host(device, on):
    for memory in (1000, 2500):
        with tg.Runtime(device(memory=memory)) as rt:
            run_stencil(rt, [on], 4, 3)


def check_peers(rt, kind):
    first, second = f"{kind}:0", f"{kind}:1"
    g, x = tg.Graph(), np.ones(100, np.float32)
    y = x
    for place in (first, second) * 3:
        y = g.add(tg.ops.add, y, y, on=place)
    run = rt.run(g)
    assert (run[y] == 64).all()
    copies = sorted(span.kind for span in run.trace.spans if span.kind in ("h2d", "d2h", "d2d"))
    assert copies == ["d2d"] * 5 + ["d2h", "h2d"]
    run = run_stencil(rt, [first, second], 2, 12)
    assert moved([run], "h2d") < 2 * GRID and moved([run], "d2h") == 2 * INTERIOR
    assert 0 < moved([run], "d2d") <= 12 * HALOS


def test_two_npus_copy_to_each_other():
    with tg.Runtime(NPUExecutor(), NPUExecutor(), trace=True) as rt:
        check_peers(rt, "npu")


def test_two_opencl_devices_copy_to_each_other(opencl):
    printed = script(
        """
        import taskgraph as tg
        from executors import opencl
        from tests.offload.test_memory import check_peers
        from tests.sessions import check_session

        twins = [n for n, found in enumerate(opencl.discover()) if "pthread" in found.describe().name]
        if len(twins) == 2:
            with tg.Runtime(*(opencl.OpenCLExecutor(n, streams=2) for n in twins), trace=True) as rt:
                check_peers(rt, "gpu")
                for seed in range(4):
                    check_session(rt, seed, ("gpu:0", "gpu:1", "gpu:1", "cpu"))
            print("checked")
        """,
        env={**os.environ, "POCL_DEVICES": "pthread pthread"},
    )
    if not printed and os.environ.get("CI") != "true":
        pytest.skip("needs PoCL, which can pose as two devices")
    assert printed == "checked\n"


@pytest.mark.parametrize("method", ["copy", "copy_from"])
def test_a_copy_on_a_device_that_fails_is_never_taken_for_data(method):
    devices = NPUExecutor(), NPUExecutor()
    for npu in devices:
        setattr(npu, method, lambda *arguments: throw(DeviceError("unplugged")))
    with tg.Runtime(*devices) as rt:
        try:
            run_stencil(rt, ["npu:0", "npu:1"], 2, 3)  # which checks the result
        except tg.RunError as error:
            assert method == "copy" and all("unplugged" in str(each) for each in error.exceptions)


def aligned(count):
    raw = np.empty(4 * count + 4096, np.uint8)
    return raw[-raw.ctypes.data % 4096 :][: 4 * count].view(np.float32)


def test_nothing_is_copied_where_memory_is_shared(opencl):
    if not opencl().describe().shares_memory:
        pytest.skip("the device has memory of its own")
    x, y, g = aligned(1 << 15), aligned(1 << 15), tg.Graph()
    g.add(tg.ops.add, x, x, y, on="gpu")
    g.add(take_away, y, x, on="gpu")
    total = g.add(np.sum, x)
    for options, expected in [({}, 0), ({"streams": 2}, 3 * x.nbytes), ({"memory": 1 << 20}, 3 * x.nbytes)]:
        x[...] = 1
        with tg.Runtime(opencl(**options)) as rt:
            run = rt.run(g)
        assert (run[total], y.min(), y.max()) == (-x.size, 2, 2)
        assert moved([run], "h2d") + moved([run], "d2h") == expected


def test_writing_some_fields_of_a_record_spares_the_others():
    @tg.op
    def fill(number: float, out: tg.Out):
        out[...] = number

    fill.register("npu", fill.reference)
    records, g = np.zeros(8, "f4,f4,f4"), tg.Graph()
    g.add(fill, 1, records["f1"], on="npu")
    g.add(fill, 2, records[["f0", "f2"]], on="npu")
    with tg.Runtime(NPUExecutor()) as rt:
        rt.run(g)
    assert records.tolist() == [(2, 1, 2)] * 8


def test_loaded_values_do_not_pile_up_before_a_slow_device():
    alive, counts, g = weakref.WeakValueDictionary(), [], tg.Graph()

    def load(number):
        counts.append(len(alive))
        return alive.setdefault(number, np.full(100, number, np.float32))

    results = [g.add(tg.ops.relu, g.add(load, number), on="npu") for number in range(150)]
    with tg.Runtime(CPUExecutor(threads=2), NPUExecutor(latency=1e-3)) as rt:
        run = rt.submit(g).wait(PATIENCE)
        assert [run[task][0] for task in results] == list(range(150))
        assert max(counts) <= (40 if FREE_THREADED else 20)  # there an idle worker's values are freed late
        run = rt.submit(g)
        run.cancel()
        with pytest.raises(tg.Cancelled):
            run.wait(PATIENCE)


def test_a_traced_run_samples_memory(rt, on, tmp_path):
    g = tg.Graph()
    g.add(tg.ops.relu, np.ones(100, np.float32), on=on, name="only")
    run = rt.run(g)
    events = json.loads(run.trace.save(tmp_path / "trace.json").read_text())["traceEvents"]
    samples = [event["args"]["bytes"] for event in events if (event["ph"], event["name"]) == ("C", "memory")]
    assert max(samples) == run.stats.peak_memory[f"{on}:0"] == 800
    assert [span.kind for span in run.trace.spans if span.nbytes] == ["h2d", "d2h"]
