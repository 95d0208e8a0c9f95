"""The built-in operators' kernels. The first launch of each shape goes through every check of the language."""

import dataclasses
import math
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import taskgraph as tg
from executors import NPUExecutor, npu
from executors.npu import replay
from executors.npu.kernels import HOSTS
from executors.npu.replay import Launcher
from taskgraph import ops
from tests.ops import calls

DTYPES = ["float16", "float32"]
BROADCASTS = [
    [(), ()],
    [(100_003,), (100_003,)],
    [(9001,), ()],
    [(700, 33), (33,)],
    [(700, 1), (1, 33)],
    [(3, 1), (3, 20_001)],
    [(5, 1, 7, 1), (3, 1, 2)],
]
SHAPES = {
    ops.add: BROADCASTS,
    ops.multiply: BROADCASTS[2:5],
    ops.axpy: [[(), (20_001,), (20_001,)]],
    ops.sum: [[(700_001,)]],
    ops.dot: [[(50_001,), (50_001,)]],
    ops.softmax: [[(3000, 3)], [(50, 1001)], [(2, 12_001)], [(2, 30_011)]],
    ops.matmul: [
        [(130, 200), (200, 131)],
        [(9000,), (9000,)],
        [(5000, 3), (3,)],
        [(3,), (3, 5000)],
        [(300, 2), (2, 300)],
        [(4, 70, 9), (9, 20)],
    ],
    ops.conv2d: [
        [(150, 131), (3, 3)],
        [(3000, 3), (2, 3)],
        [(3, 9000), (1, 1)],
        [(2, 17, 9, 20), (130, 17, 3, 3)],
        [(70, 200, 1), (2, 70, 1, 1)],
    ],
}
CASES = [
    pytest.param(op, shapes, id=f"{op.name}-{shapes}")
    for table in (calls.SHAPES, SHAPES)
    for op, cases in table.items()
    for shapes in cases
    if all(map(math.prod, shapes))
]


def on_cores(op, *arguments, chip="910B1"):
    """Launches on other data first, so that the answer comes from a replay too, which must give the same bits."""
    results = []
    launch = Launcher(npu.CHIPS[chip])
    decoys = [np.flip(a).copy() if isinstance(a, np.ndarray) else a for a in arguments]
    for launcher, given in ((Launcher(launch.chip), arguments), (launch, decoys), (launch, arguments)):
        bound, out = op.bind(op.arrange(given))
        out[...] = np.nan
        assert HOSTS[op.name](launcher, *bound)
        results.append(out)
    assert_array_equal(results[0], results[2])
    return results[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("op", "shapes"), CASES)
def test_numerical_operators(op, shapes, dtype):
    arrays = calls.operands(shapes, dtype)
    calls.check(op, arrays, on_cores(op, *arrays))


@pytest.mark.parametrize("chip", ["310B1", "310P3"])
@pytest.mark.parametrize("op", SHAPES, ids=lambda op: op.name)
def test_other_chips_with_mixed_dtypes(op, chip):
    shapes = SHAPES[op][-1]
    arrays = [calls.numbers(shape, dtype) for shape, dtype in zip(shapes, ["float32", "float16"] * 2, strict=False)]
    calls.check(op, arrays, on_cores(op, *arrays, chip=chip))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_tail(dtype):
    for length in [*range(1, 35), 4095, 4096, 4097]:
        x = calls.numbers((length,), dtype)
        assert_array_equal(on_cores(ops.relu, x), np.maximum(x, 0))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 1), (40, 131, 3), (700, 2), (3, 9, 32)])
def test_images(shape, dtype):
    image = np.random.default_rng(0).uniform(-0.1, 1.1, shape).astype(dtype)
    for op in (ops.denoise, ops.enhance):
        assert_allclose(on_cores(op, image), op(image), atol=2 * np.finfo(dtype).eps * 4)


def test_cast_rounds_as_numpy_does():
    values = calls.hard_to_round()
    with np.errstate(over="ignore"):
        assert_array_equal(on_cores(ops.cast, values, np.float16), values.astype(np.float16))


@pytest.mark.parametrize("columns", [3, 20_000])
def test_infinities_and_nan(columns):
    x = np.zeros((4, columns), np.float32)
    x[0, 1], x[1, -1], x[2, 0], x[3] = -np.inf, np.inf, np.nan, -np.inf
    for op in (ops.softmax, ops.relu, ops.enhance):
        assert_allclose(on_cores(op, x), op(x), rtol=1e-5)


def test_a_replay_tells_apart_arrays_that_were_one_and_keeps_none_alive():
    launch, (x, y), out = Launcher(npu.CHIPS["910B1"]), calls.operands([(99,), (99,)], "float32"), np.empty(99, "f4")
    HOSTS["add"](launch, x, x, out)
    HOSTS["add"](launch, x, y, out)
    assert_array_equal(out, x + y)
    watch = weakref.ref(x)
    del x
    assert watch() is None


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (ops.matmul, [(4096, 4096), (4096, 4096)]),
        (ops.conv2d, [(4000, 4000), (5, 5)]),
        (ops.conv2d, [(40, 40), (12, 12)]),
        (ops.denoise, [(3000, 4000, 3)]),
        (ops.denoise, [(4, 4, 33)]),
        (ops.add, [(20, 1, 20, 1, 20), (20, 1, 20, 1)]),
    ],
)
def test_a_call_that_does_not_suit_the_cores_is_declined_before_any_launch(op, shapes):
    launch = Launcher(npu.CHIPS["910B1"])
    bound, _ = op.bind(op.arrange([np.empty(shape, np.float32) for shape in shapes]))
    assert not HOSTS[op.name](launch, *bound) and not launch.timings


def test_a_device_keeps_only_so_many_calls(monkeypatch):
    monkeypatch.setattr(replay, "MAX_CALLS", 10)
    launch = Launcher(npu.CHIPS["910B1"])
    for length in [1, 2, 3, 4, 50_000] * 2:
        x, out = calls.numbers((length,), "float32"), np.empty(length, "f4")
        HOSTS["relu"](launch, x, out)
        assert_array_equal(out, np.maximum(x, 0))
    assert len(launch._tapes) == 3


@pytest.mark.parametrize(
    ("op", "shapes", "dtype", "pipes"),
    [
        (ops.add, [(5000,), (5000,)], "float32", {"Scalar", "MTE2", "Vector", "MTE3"}),
        (ops.sum, [(50_000,)], "float16", {"Scalar", "MTE2", "Vector", "MTE3"}),
        (ops.matmul, [(40, 40), (40, 40)], "float16", {"Scalar", "MTE2", "MTE1", "Cube", "MTE3"}),
        (ops.add, [(5000,), (5000,)], "float64", set()),
        (ops.matmul, [(3, 0), (0, 4)], "float32", set()),
        (ops.matmul, [(300, 2, 2), (300, 2, 2)], "float32", set()),
    ],
)
def test_in_a_graph_only_work_on_the_cores_shows_pipes(op, shapes, dtype, pipes):
    arrays, g = calls.operands(shapes, dtype), tg.Graph()
    task = g.add(op, *arrays, on="npu")
    with tg.Runtime(NPUExecutor(), trace=True) as rt:
        run = rt.run(g)
    calls.check(op, arrays, run[task])
    assert {span.lane for span in run.trace.spans if span.kind == "pipe"} == pipes


@pytest.mark.parametrize(
    "change", [{"unified_buffer": 4096}, {"unified_buffer": 16384}, {"l0c": 32768}, {"l1": 65536}, {"l0b": 1 << 18}]
)
def test_a_chip_of_ones_own_gives_the_same_answers(change):
    x = np.random.default_rng(0).random((130, 200), np.float32)
    g = tg.Graph()
    cases = {ops.add: (x, x), ops.softmax: (x,), ops.matmul: (x, x.T), ops.conv2d: (x, x[:3, :3]), ops.denoise: (x,)}
    tasks = {op: g.add(op, *arguments, on="npu") for op, arguments in cases.items()}
    with tg.Runtime(NPUExecutor(chip=dataclasses.replace(npu.CHIPS["910B1"], **change))) as rt:
        run = rt.run(g)
    for op, task in tasks.items():
        assert_allclose(run[task], op(*cases[op]), rtol=1e-4)


@pytest.mark.parametrize("change", [{"clock": 0}, {"vector_cores": 2.5}, {"copy_latency": -1}, {"l1": "1M"}])
def test_a_chips_bad_parameters_are_named(change):
    with pytest.raises(ValueError, match=f"chip's {next(iter(change))} must be"):
        dataclasses.replace(npu.CHIPS["910B1"], **change)
