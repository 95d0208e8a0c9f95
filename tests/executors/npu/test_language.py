"""What the instructions compute, and how kernels are chosen and launched."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import taskgraph as tg
from executors import NPUExecutor, npu
from executors.npu import Position


def on_tiles(compute, *arrays):
    """Copies the arrays in, calls `compute` on them, and returns the first as it left it."""

    @npu.kernel
    def wrapped(*tensors):
        tiles = [npu.TBuf(Position.VECCALC, 4096).get(tensor.dtype)[: tensor.size] for tensor in tensors]
        for tile, tensor in zip(tiles, tensors, strict=True):
            npu.data_copy_pad(tile, tensor)
        npu.pipe_barrier()
        compute(*tiles)
        npu.pipe_barrier()
        npu.data_copy_pad(tensors[0], tiles[0])

    result = arrays[0].copy()
    wrapped.simulate(result, *arrays[1:])
    return result


MEANINGS = {
    npu.add: lambda d, a, b: a + b,
    npu.sub: lambda d, a, b: a - b,
    npu.mul: lambda d, a, b: a * b,
    npu.div: lambda d, a, b: a / b,
    npu.maximum: lambda d, a, b: np.maximum(a, b),
    npu.minimum: lambda d, a, b: np.minimum(a, b),
    npu.mul_add_dst: lambda d, a, b: d + a * b,
    npu.adds: lambda d, a, s: a + s,
    npu.muls: lambda d, a, s: a * s,
    npu.maxs: lambda d, a, s: np.maximum(a, s),
    npu.mins: lambda d, a, s: np.minimum(a, s),
    npu.axpy: lambda d, a, s: d + a * s,
    npu.relu: lambda d, a: np.maximum(a, 0),
    npu.absolute: lambda d, a: abs(a),
    npu.exp: lambda d, a: np.exp(a),
    npu.ln: lambda d, a: np.log(a),
    npu.sqrt: lambda d, a: np.sqrt(a),
    npu.reciprocal: lambda d, a: 1 / a,
}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("instruction", MEANINGS, ids=lambda instruction: instruction.__name__)
def test_an_instruction_changes_count_elements(instruction, dtype):
    d, a, b = np.random.default_rng(0).uniform(-2, 2, (3, 50)).astype(dtype)
    last = MEANINGS[instruction].__code__.co_varnames[-1]
    got = on_tiles(lambda d, a, b: instruction(d, a, *{"a": (), "b": (b,), "s": (0.5,)}[last], 37), d, a, b)
    with np.errstate(invalid="ignore"):
        expected = MEANINGS[instruction](d, a, *{"a": (), "b": (b,), "s": (0.5,)}[last])
    assert_allclose(got, [*expected[:37], *d[37:]], rtol=np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("instruction", "plain"), [(npu.reduce_sum, np.sum), (npu.reduce_max, np.max), (npu.reduce_min, np.min)]
)
def test_a_reduction_gives_a_number_for_each_row(instruction, plain):
    x = np.random.default_rng(0).integers(-99, 99, 48, np.int32)
    got = on_tiles(lambda d, a: instruction(d, a.reshape(3, 16)[:, :11]), np.zeros(4, np.int32), x)
    assert_array_equal(got, [*plain(x.reshape(3, 16)[:, :11], axis=1), 0])


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("rint", [-2, 0, 2]), ("floor", [-2, 0, 1]), ("ceil", [-1, 1, 2]), ("trunc", [-1, 0, 1])],
)
def test_cast_rounds(rounding, expected):
    got = on_tiles(lambda d, a: npu.cast(d, a, rounding=rounding), np.zeros(3, np.int32), np.float32([-1.5, 0.5, 1.6]))
    assert_array_equal(got, expected)


def test_gather_checks_its_indices():
    d, x = np.zeros(3, np.float32), np.float32([5, 6, 7, 8])
    assert_array_equal(on_tiles(npu.gather, d, x, np.int32([3, 3, 0])), [8, 8, 5])
    with pytest.raises(npu.KernelError, match="out of bounds"):
        on_tiles(npu.gather, d, x, np.int32([3, 4, 0]))


def test_repeats_strides_and_padding():
    @npu.kernel
    def shuffle(x, blocks, padded, cut):
        local = npu.TBuf(Position.VECCALC, 512).get(np.int32)
        npu.duplicate(local, 0)
        npu.pipe_barrier()
        npu.data_copy(local, x, npu.DataCopyParams(block_count=2, block_len=1, src_stride=2, dst_stride=1))
        npu.data_copy_pad(local[32], x[1], npu.DataCopyExtParams(block_count=2, block_len=12, src_stride=8), pad=-7)
        npu.pipe_barrier()
        npu.data_copy(blocks, local)
        npu.data_copy(padded, local[32])
        npu.data_copy_pad(cut, local[32], npu.DataCopyExtParams(block_count=2, block_len=8, dst_stride=4))

    x, blocks, padded, cut = np.arange(40, dtype=np.int32), *(np.full(n, 99, np.int32) for n in (24, 16, 6))
    shuffle.simulate(x, blocks, padded, cut)
    assert_array_equal(blocks, [*range(8), *[0] * 8, *range(24, 32)])
    assert_array_equal(padded, [1, 2, 3, *[-7] * 5, 6, 7, 8, *[-7] * 5])
    assert_array_equal(cut, [1, 2, 99, 6, 7, 99])


def test_local_memory_starts_out_poisoned():
    out = np.zeros(8, np.float32)
    npu.Kernel(lambda out: npu.data_copy(out, npu.TBuf(Position.VECOUT, 32).get(np.float32))).simulate(out)
    assert np.isnan(out).all()


def test_the_cube_multiplies_int8_by_a_transposed_matrix():
    @npu.kernel
    def product(a, b, out):
        operands = []
        for x, first, second in ((a, Position.A1, Position.A2), (b, Position.B1, Position.B2)):
            staged = npu.TBuf(first, x.size).get(np.int8).reshape(*x.shape)
            npu.data_copy(staged, x)
            npu.pipe_barrier()
            operands.append(npu.load_data(npu.TBuf(second, x.size).get(np.int8), staged, transpose=x is b))
        result = npu.TBuf(Position.CO1, 4 * out.size).get(np.int32).reshape(*out.shape)
        npu.pipe_barrier()
        npu.mmad(result, *operands)
        npu.mmad(result, *operands, accumulate=True)
        npu.pipe_barrier()
        npu.fixpipe(out, result)

    (a, b), out = np.random.default_rng(0).integers(-128, 128, (2, 20, 32), np.int8), np.zeros((20, 20), np.int32)
    timing = product.simulate(a, b, out)
    assert_array_equal(out, 2 * a.astype(int) @ b.T)
    assert timing.utilisation["Cube"] * timing.seconds * 1850e6 == pytest.approx(2 * 8)  # twice 2 x 2 x 2 tiles


@pytest.mark.parametrize(("chip", "cores"), [("310B1", 1), ("310P3", 8), ("910B1", 48)])
def test_every_core_runs_the_kernel(chip, cores):
    @npu.kernel(block_dim=None)
    def number(out):
        out.set_value(npu.block_idx(), npu.block_dim() + npu.block_idx())

    out = np.zeros(50, np.int32)
    number.simulate(out, chip=chip)
    assert_array_equal(out, [*range(cores, 2 * cores), *[0] * (50 - cores)])
    with pytest.raises(ValueError, match=f"the {chip} has {cores} cores"):
        number.simulate(out, chip=chip, block_dim=cores + 1)


def test_the_newest_kernel_that_takes_the_dtypes_runs():
    @tg.op(out=lambda x: x)
    def which(x: tg.In, out: tg.Out):
        out[...] = 0

    which.register("npu", npu.Kernel(lambda x, out: out.set_value(0, 1)))
    which.register("npu", npu.Kernel(lambda x, out: out.set_value(0, 2), dtypes=["float16"]))
    g = tg.Graph()
    tasks = [g.add(which, np.ones(1, dtype), on="npu") for dtype in ("float16", "float32")]
    with tg.Runtime(NPUExecutor(chip="310B1")) as rt:
        run = rt.run(g)
        assert [run[task][0] for task in tasks] == [2, 1]
        g.add(which, np.ones(1), on="npu")
        with pytest.raises(tg.RunError) as failure:
            rt.run(g)
    assert failure.group_contains(TypeError, match="not float64")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: NPUExecutor(chip="H100"), ValueError, "910B1"),
        (lambda: npu.Kernel("source"), TypeError, "function"),
        (lambda: npu.Kernel(lambda: None, block_dim=0), ValueError, "block_dim"),
        (lambda: npu.Kernel(lambda x: None).simulate(np.ones(4, "f4")[::2]), ValueError, "dense"),
        (lambda: npu.Kernel(lambda x: None).simulate(np.ones(4)), TypeError, "not float64"),
        (npu.block_idx, RuntimeError, "inside an NPU kernel"),
    ],
)
def test_misuse_is_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()
