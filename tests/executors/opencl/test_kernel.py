import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

from executors.opencl import Kernel, Local
from taskgraph import ops
from taskgraph.device import DeviceError, Unsupported
from taskgraph.graph.op import In, InOut, Out, op
from tests.executors.opencl.rig import Rig

# One program for most tests, since each build is slow.
SOURCE = """
typedef float real;
typedef struct { int count; float weight; } item;

__kernel void scale(__global const float *x, float by, __global float *out) {
    out[get_global_id(0)] = x[get_global_id(0)] * by;
}
__kernel void scale_ints(__global const int *x, uchar by, __global int *out) {
    out[get_global_id(0)] = x[get_global_id(0)] * by;
}
__kernel void scale_reals(__global const real *x, real by, __global real *out) {}
__kernel void scale_items(__global const item *x, float by, __global item *out) {}
__kernel void rotate_pairs(__global const float2 *x, float2 by, __global float2 *out) {
    float2 z = x[get_global_id(0)];
    out[get_global_id(0)] = (float2)(z.x * by.x - z.y * by.y, z.x * by.y + z.y * by.x);
}
__kernel void stamp(__global float *out, int width, int height, float value) {
    int x = get_global_id(0), y = get_global_id(1);
    if (x < width && y < height) out[y * width + x] = value + 100 * get_global_size(0) + 10 * y + x;
}
__kernel __attribute__((reqd_work_group_size(4, 1, 1)))
void flip_groups(__global const float *x, __global float *out, __local float *tile) {
    tile[get_local_id(0)] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    out[get_global_id(0)] = tile[3 - get_local_id(0)];
}
"""
X = np.arange(8, dtype=np.float32)


def scale_by(*kernels):
    @op(out=lambda x, by: x)
    def scale(x: In, by, out: Out):
        out[...] = x * by

    for kernel in kernels:
        scale.register("gpu", kernel)
    return scale


def test_by_default_the_kernel_is_named_after_the_operator_and_takes_its_arguments(rig):
    scale = scale_by(Kernel(SOURCE))
    assert rig.executor.implements(scale)
    assert not rig.executor.implements(scale_by())
    for by in (0.5, 3, np.float32(-2), np.float64(4), np.int8(5), np.True_):
        assert_array_equal(rig.call(scale, X, by), X * by)


def test_a_file_with_one_kernel_and_build_options(rig, tmp_path):
    path = tmp_path / "shift.cl"
    path.write_text("#warning only a warning\n__kernel void any(__global T *x) { x[get_global_id(0)] += SHIFT; }")

    @op
    def shift(x: InOut):
        x += 7

    shift.register("gpu", Kernel(path, options="-D T=short -D SHIFT=7"))
    assert_array_equal(rig.call(shift, np.arange(5, dtype=np.int16)), np.arange(7, 12))


def test_the_kernel_that_fits_the_dtypes_runs(rig):
    scale = scale_by(Kernel(SOURCE), Kernel(SOURCE, "scale_ints"), Kernel(SOURCE, "rotate_pairs"))
    assert_array_equal(rig.call(scale, X, 2), X * 2)
    assert_array_equal(rig.call(scale, X.astype(np.int32), 2), X * 2)
    z = (X + 1j).astype(np.complex64)
    assert_array_equal(rig.call(scale, z, 2j), z * 2j)
    with pytest.raises(Unsupported) as refusal:
        rig.call(scale, X.astype(np.float64), 2)
    assert "scale takes `float *x` (float32), but was given x, an array of float64" in str(refusal.value)
    assert "scale_ints takes `int *x` (int32)" in str(refusal.value)


def test_typedefs_are_seen_through(rig):
    reals, items = scale_by(Kernel(SOURCE, "scale_reals")), scale_by(Kernel(SOURCE, "scale_items"))
    records = np.zeros(2, "i4,f4")
    assert rig.prepare(reals, X, 2.0, X)
    assert rig.prepare(items, records, 2.0, records)
    with pytest.raises(Unsupported, match=r"`real \*x` \(float32\), but was given x, an array of int32"):
        rig.prepare(reals, X.astype(np.int32), 2.0, X)
    with pytest.raises(Unsupported, match=r"`item \*x`, but"):
        rig.prepare(items, X, 2.0, X)
    with pytest.raises(Unsupported, match=r"`item \*x`, but"):
        rig.prepare(items, np.zeros(2, "i4,O"), 2.0, records)


def test_a_users_kernel_wins_over_a_built_in_one_where_it_fits(rig, monkeypatch):
    monkeypatch.setattr(ops.relu, "_implementations", {})
    ops.relu.register("gpu", Kernel(SOURCE, "scale", args=("x", -1.0, "out")))
    assert_array_equal(rig.call(ops.relu, X), -X)
    assert_array_equal(rig.call(ops.relu, X.astype(np.float16)), X)


def test_functions_give_the_grid_and_arguments_of_each_launch(rig):
    kernel = Kernel(
        SOURCE,
        "stamp",
        grid=lambda x, by, out: (x.shape[1] + by, x.shape[0]),
        group=lambda x, by, out: (4, 2),
        args=lambda x, by, out: (out, x.shape[1], x.shape[0], 1000 * by),
    )
    scale, x = scale_by(kernel), np.zeros((3, 5), np.float32)
    prepared = rig.prepare(scale, x, 1, x)
    place = 10 * np.arange(3)[:, None] + np.arange(5)
    assert_array_equal(rig.call(scale, x, 1, kernel=prepared), 1000 + 800 + place)
    assert_array_equal(rig.call(scale, x, 4, kernel=prepared), 4000 + 1200 + place)


def test_local_memory_and_a_required_group(rig):
    flip = scale_by(Kernel(SOURCE, "flip_groups", args=("x", "out", Local(16))))
    assert_array_equal(rig.call(flip, X, 0), [3, 2, 1, 0, 7, 6, 5, 4])
    with pytest.raises(Unsupported, match=r"whole groups of \(4, 1, 1\)"):
        rig.call(flip, X[:7], 0)


def test_a_scalar_out_of_range_fails_only_its_own_launch(rig):
    scale, x = scale_by(Kernel(SOURCE, "scale_ints")), X.astype(np.int32)
    prepared = rig.prepare(scale, x, 1, x)
    with pytest.raises(Unsupported, match=r"`uchar by` .* 256, which is out of its range"):
        rig.call(scale, x, 256, kernel=prepared)
    assert_array_equal(rig.call(scale, x, 255, kernel=prepared), x * 255)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"args": ("x", "out")}, Unsupported, r"takes 3 arguments \(`float \*x`, `float by`, `float \*out`\), not 2"),
        ({"args": ("x", "x", "out")}, Unsupported, "takes `float by` .* an array"),
        ({"args": ("by", "by", "out")}, Unsupported, r"takes `float \*x` .* the float 2.0"),
        ({"args": (Local(4), "by", "out")}, Unsupported, "given the Local"),
        ({"args": ("x", None, "out")}, Unsupported, "the NoneType None"),
        ({"args": ("x", "factor", "out")}, ValueError, "'factor', but the parameters are x, by, out"),
        ({"args": lambda x, by, out: x}, TypeError, "must return a tuple"),
        ({"name": "stamp", "args": ("out", 1.5, 1, 0)}, Unsupported, "`int width` .* the float 1.5"),
        ({"name": "flip_groups", "args": ("x", "out", Local(1 << 40))}, Unsupported, "bytes of local memory"),
        ({"name": "flip_groups", "args": ("x", "out", Local(16)), "group": 8}, Unsupported, "whole groups"),
        ({"group": 1 << 20}, Unsupported, "the device allows"),
        ({"group": (2, 2)}, Unsupported, "different lengths"),
        ({"grid": lambda x, by, out: x.size / 2}, TypeError, "grid must be a tuple of integers, not 4.0"),
        ({"name": "scael"}, DeviceError, "no kernel named 'scael'; pass one of flip_groups, "),
    ],
)
def test_a_kernel_that_does_not_fit_says_why(rig, options, error, message):
    with pytest.raises(error, match=message):
        rig.prepare(scale_by(Kernel(SOURCE, **options)), X, 2.0, X)


def test_a_kernel_that_does_not_compile_shows_its_log(rig):
    with pytest.raises(DeviceError, match=r"(?s)doesn't compile.*never_declared"):
        rig.call(scale_by(Kernel("__kernel void scale(__global float *x) { x[0] = never_declared; }")), X, 2)


def test_a_source_is_built_once_for_all_executors_of_a_device(opencl, rig, monkeypatch):
    rig.prepare(scale_by(Kernel(SOURCE)), X, 2.0, X)
    monkeypatch.setattr(cl._cl._Program, "_build", None)
    with Rig(opencl()) as other:
        assert_array_equal(other.call(scale_by(Kernel(SOURCE)), X[:3], 2.0), [0, 2, 4])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Kernel(b""), TypeError, "source must be"),
        (lambda: Kernel("", 3), TypeError, "name must be"),
        (lambda: Kernel("", options=["-w"]), TypeError, "options must be one string"),
        (lambda: Kernel("", args="x"), TypeError, "args must be"),
        (lambda: Kernel("", grid=(1, 2, 3, 4)), ValueError, "one to three"),
        (lambda: Kernel("", grid=(-1,)), ValueError, "at least 0"),
        (lambda: Kernel("", group=0), ValueError, "at least 1"),
        (lambda: Local(0), ValueError, "at least one byte"),
    ],
)
def test_bad_descriptions_are_refused_at_once(make, error, message):
    with pytest.raises(error, match=message):
        make()
