"""Arguments that a kernel would misread or overwrite: const pointers, and records."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pyopencl import cltypes

import taskgraph as tg
from executors.opencl import Kernel, discover
from taskgraph.device import Unsupported
from tests.executors.opencl.rig import Rig

SOURCE = """
typedef __global const float *input;
__kernel void swapped(__global float *out, __global const float *x) { out[get_global_id(0)] = x[get_global_id(0)]; }
__kernel void swapped_constant(__global float *out, __constant float *x) {}
__kernel void swapped_typedef(__global float *out, input x) {}
__kernel void unqualified(__global float *x, __global float *const out) { out[get_global_id(0)] = x[get_global_id(0)]; }
__kernel void twice(input x, input also_out, __global float *out) { out[get_global_id(0)] = x[get_global_id(0)]; }

typedef struct { short i, q; } sample;
struct mixed { char flag; int count; float weight; };
typedef struct { float3 at; sample last[2]; float2 phase; } particle;
typedef struct { union { int whole; float real; } value; } either;
#define READ(name, type, member) \\
    __kernel void name(__global const type *x, __global float *out) \\
    { out[get_global_id(0)] = x[get_global_id(0)].member; }
READ(samples, sample, q)
READ(mixeds, struct mixed, weight)
READ(particles, particle, last[1].q)
__kernel void by_value(sample x, __global float *out) { out[0] = x.q; }
__kernel void by_vector(float3 x, __global float *out) { out[0] = x.y; }
"""
RECORDS = SOURCE.replace("typedef struct { union", "//")
X = np.float32([1, 2, 3])
SAMPLE = [("i", "i2"), ("q", "i2")]
MIXED = [("flag", "?"), ("count", "i4"), ("weight", "f4")]


def operator(name, first=tg.In, second=tg.Out, source=RECORDS, **options):
    def body(x: first, out: second):
        raise NotImplementedError

    op = tg.op(body)
    op.register("gpu", Kernel(source, name, **options))
    return op


@pytest.fixture(scope="module")
def rigs(opencl):
    """Each driver has its own compiler to ask."""
    started = [Rig(executor) for executor in discover()]
    yield started
    for rig in started:
        rig.executor.close()


@pytest.mark.parametrize("name", ["swapped", "swapped_constant", "swapped_typedef"])
@pytest.mark.parametrize("written", [tg.Out, tg.InOut])
def test_a_written_array_is_refused_for_a_const_pointer(rigs, name, written):
    for rig in rigs:
        with pytest.raises(Unsupported, match="as const, but was given out, which the operator writes"):
            rig.prepare(operator(name, second=written), X, X)


def test_a_kernel_that_is_given_an_input_in_place_of_its_output_is_refused(rig):
    with pytest.raises(Unsupported, match="doesn't give kernel swapped out, which the operator writes"):
        rig.prepare(operator("swapped", args=("x", "x")), X, X)


@pytest.mark.parametrize(
    ("name", "first", "args"),
    [("swapped", tg.InOut, ("out", "x")), ("unqualified", tg.In, None), ("twice", tg.In, ("x", "out", "out"))],
)
def test_a_kernel_that_can_write_its_results_runs(rig, name, first, args):
    assert_array_equal(rig.call(operator(name, first, args=args), X, np.zeros_like(X)), X)


def particle(sample=SAMPLE, at=cltypes.float3):
    formats = [at, (np.dtype(sample), 2), "c8"]
    return {"names": ["at", "last", "phase"], "formats": formats, "offsets": [0, 16, 24], "itemsize": 32}


@pytest.mark.parametrize(
    ("name", "dtype", "read"),
    [
        ("samples", SAMPLE, lambda x: x["q"]),
        ("samples", "i2,u2", lambda x: x["f1"]),
        ("samples", [("both", "i2", 2)], lambda x: x["both"][:, 1]),
        ("samples", {"names": ["q"], "formats": ["i2"], "offsets": [2]}, lambda x: x["q"]),
        ("mixeds", np.dtype(MIXED, align=True), lambda x: x["weight"]),
        ("mixeds", [("flag", "S1"), ("spare", "u1", 3), ("pad", "f4"), ("w", "f4")], lambda x: x["w"]),
        ("particles", particle(), lambda x: x["last"]["q"][:, 1]),
        ("particles", particle(at=("f4", 4)), lambda x: x["last"]["q"][:, 1]),
    ],
)
def test_records_that_lie_as_the_struct_does_are_read(rigs, name, dtype, read):
    records = np.zeros(3, dtype)
    read(records)[...] = X
    for rig in rigs:
        assert_array_equal(rig.call(operator(name), records, np.zeros_like(X)), X)


@pytest.mark.parametrize(
    ("name", "dtype", "reason"),
    [
        ("samples", [("i", "i2"), ("q", ">i2")], r"\['q'\] isn't in this machine's byte order"),
        ("particles", particle([("i", ">i2"), ("q", ">i2")]), r"\['last'\]\['i'\] isn't in this machine's byte order"),
        ("mixeds", MIXED, "records take 9 bytes, and the struct takes 12; .*align=True"),
        ("samples", "i4,i4", "records take 8 bytes, and the struct takes 4"),
        ("samples", "V2", "records take 2 bytes"),
        ("samples", [("both", "i4")], "integer of 32 bits at byte 0, where the struct has an integer of 16 bits"),
        ("mixeds", [*MIXED, ("pad", "V3")], r"\['count'\] is an integer of 32 bits at byte 1, where .* at byte 4"),
        ("mixeds", np.dtype("i1,f4,i4", align=True), "float of 32 bits at byte 4, where the struct has an integer"),
        ("particles", particle(at=cltypes.int3), "integer of 32 bits at byte 0, where the struct has a float"),
        ("samples", SAMPLE[::-1], "in the order q, i, and the struct's are i, q"),
        ("particles", particle(SAMPLE[::-1]), "in the order q, i"),
    ],
)
def test_records_that_lie_otherwise_are_refused(rigs, name, dtype, reason):
    for rig in rigs:
        with pytest.raises(Unsupported, match=reason):
            rig.prepare(operator(name), np.zeros(3, dtype), X)


def test_any_member_of_a_union_may_be_the_field(rig):
    read = operator("eithers", source=f"{SOURCE}READ(eithers, either, value.real)", options="-Werror")
    assert_array_equal(rig.call(read, X.view([("value", "f4")]), np.zeros_like(X)), X)
    with pytest.raises(Unsupported, match="the struct takes 4"):
        rig.prepare(read, np.zeros(3, [("value", "f8")]), X)


def test_a_record_passed_by_value_is_swapped_and_checked_at_each_launch(rig):
    op, out = operator("by_value", first=object), np.zeros(1, np.float32)
    prepared = rig.prepare(op, np.zeros(1, SAMPLE)[0], out)
    for order in "<>":
        record = np.array([(1, 2)], np.dtype(SAMPLE).newbyteorder(order))[0]
        assert rig.call(op, record, out, kernel=prepared) == 2
    with pytest.raises(Unsupported, match="float of 32 bits at byte 0"):
        rig.call(op, np.zeros(1, [("x", "f4")])[0], out, kernel=prepared)


def test_a_vector_passed_by_value_has_the_parameters_components(rig):
    op, out = operator("by_vector", first=object), np.zeros(1, np.float32)
    for fitting in (cltypes.float3, cltypes.float4, cltypes.float3.newbyteorder()):
        assert rig.call(op, np.array((1, 2, 3, 0), fitting)[()], out) == 2
    with pytest.raises(Unsupported, match="isn't 3 of float32 in 16 bytes"):
        rig.prepare(op, np.zeros((), cltypes.int3)[()], out)
