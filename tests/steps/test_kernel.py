import cmath
import inspect
import math
import runpy

import numba
import numpy as np
import pytest
import scipy.sparse
from numba import prange

import taskgraph as tg
from taskgraph.device import Unsupported
from taskgraph.device.steps import Target
from tests.steps.backends import on_host
from tests.steps.comparing import check, edge_values

rng = np.random.default_rng(0)
OFFSETS = ((-1, 0), (1, 0), (0, -1), (0, 1))


def without_fault_reports(source):
    """An index out of bounds is reported with an atomic, which a correct run never reaches."""
    return source.replace("atomic_cmpxchg(fault, ", "")


def floats(*shape):
    return rng.random(shape, np.float32)


@tg.kernel(out=lambda starts, columns, values, x: ((starts.shape[0] - 1,), x.dtype))
def spmv(starts: tg.In, columns: tg.In, values: tg.In, x: tg.In, y: tg.Out):
    for row in numba.prange(len(y)):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total


@tg.kernel
def histogram(x, weights, counts: tg.Out, sums: tg.Out):
    counts[:] = 0
    sums[...] = 0
    for i in prange(len(x)):
        slot = min(int(x[i] * len(counts)), len(counts) - 1)
        counts[slot] += 1
        sums[slot] -= weights[i]


@tg.kernel(out=lambda x, where: (where.shape, x.dtype))
def gather(x, where, out: tg.Out):
    for i in prange(len(where)):
        out[i] = x[where[i]]


def test_a_sparse_product_stays_in_float32_and_has_one_text_for_all_shapes(backends):
    texts = set()
    for n in 50, 7:
        a = scipy.sparse.random(n, n, 0.3, "csr", np.float32, rng)
        check(backends, spmv, a.indptr, a.indices, a.data, floats(2 * n)[::-2])
        texts.add(spmv.source("gpu", a.indptr, a.indices, a.data, floats(n)))
    (text,) = texts
    assert "double" not in text and "atomic" not in without_fault_reports(text)


@numba.njit
def escape_time(c, limit=30):
    z = 0j
    for n in range(limit):
        z = z * z + c
        if z.real**2 + z.imag**2 > 4:
            return n, z
    return limit, 0


def test_a_grid_of_two_axes_with_a_helper_that_returns_early(backends):
    @tg.kernel
    def mandelbrot(left, step, out: tg.Out):
        height, width = out.shape
        for i in prange(height):
            y = -1 + i * step
            for j in prange(width):
                out[i, j], _ = escape_time(complex(left + j * step, y))

    check(backends, mandelbrot, -2.0, 0.1, np.zeros((20, 33), np.int16))
    check(backends, mandelbrot, -1.0, 0.2, np.zeros((7, 9), np.int16).T)


def test_control_flow_and_variables_that_change_type(backends):
    @tg.kernel
    def collatz(x, limit: int, steps: tg.Out, last: tg.InOut):
        for i in prange(len(x) - 1, -1, -1):
            n, count = int(x[i]), 0
            while n != 1 and count < limit:
                count += 1
                if n % 2 == 0:
                    n //= 2
                    continue
                elif n < 0:
                    break
                n = 3 * n + 1
            steps[i] = count if 0 < i < len(x) - 1 and x[i + 1] > x[i - 1] else -count
            if not count:
                continue
            a, b = 0, 1
            for k in range(limit):  # noqa: B007  (it is read after the loop)
                a, b = b, a + b
                if a > count:
                    break
            n = n / 4
            last[-1 - i] += n + k + a

    check(backends, collatz, np.arange(-3, 40, dtype=np.int32), 25, np.zeros(43, np.int64), np.ones(43))


def test_numbers_have_the_types_that_they_have_in_python(backends):
    @tg.kernel
    def mixed(a, b, out: tg.Out):
        for i in prange(len(a)):
            p, q = int(a[i]), int(b[i])
            row = out[i]
            row[0] = a[i] + b[i]  # wraps around
            row[1] = p + q
            row[2], row[3] = divmod(p, q) if q else (0, 0)
            row[4] = (p > 0) + (q > 0) + 10 * ((a[i] > 0) + (b[i] > 0))
            row[5] = max(p, q, 3) - min(abs(p), 7) + (p >> 2) + (p in (1, 2, 3))
            row[6] = round(p / 2) + math.floor(q / 3) + (a[i] < 1000) + (p or 5)

    a, b = (each.ravel() for each in np.meshgrid(edge_values("i1"), edge_values("i1")))
    check(backends, mixed, a, b, np.zeros((len(a), 7), np.int64))


def test_scalar_functions_in_float32_need_no_double(backends):
    @tg.kernel
    def functions(x, scale, out: tg.Out, z: tg.Out):
        for i in prange(x.shape[0]):
            v = x[i]
            weight = 0.5 if v > 0.5 else 2.0
            out[i] = (
                math.sqrt(v) * weight + np.exp(-v) / len(x) + math.erf(v) + math.atan2(v, 1 / scale) + float(v) ** 1.5
            )
            z[i] = cmath.exp(1j * v).conjugate() * np.clip(v, 0.2, 0.8) + np.float32(i)

    arguments = floats(40), 3.0, floats(40), np.zeros(40, np.complex64)
    check(backends, functions, *arguments)
    assert "double" not in functions.source("gpu", *arguments)


def test_neighbours_rows_and_stages(backends):
    @tg.kernel
    def relax(u, out: tg.Out, norm: tg.Out):
        n, m = u.shape
        corner = u[0, 0]
        for i in prange(n):
            for j in prange(m):
                total = corner
                for di, dj in OFFSETS:
                    total += u[(i + di) % n][(j + dj) % m]
                out[i, j] = total
        norm[()] = out[-1, -1]
        for i in prange(n):
            for k, value in enumerate(out[i]):
                norm += value * k

    check(backends, relax, floats(9, 14), floats(9, 14), np.zeros((), np.float32))


@pytest.mark.parametrize(("count", "real"), [("i4", "f4"), ("u8", "c16")])
def test_sums_into_shared_elements_are_atomic(backends, count, real):
    arguments = floats(3000), np.ones(3000, real), np.ones(3, count), np.ones(3, real)
    check(backends, histogram, *arguments)
    assert "atom" in histogram.source("gpu", *arguments)


def test_a_device_refuses_sums_that_it_cant_make_atomic():
    arguments = floats(9), floats(9), np.ones(3, np.uint8), floats(3)
    check([on_host], histogram, *arguments)
    with pytest.raises(Unsupported, match="int32 or float32"):
        histogram.step.for_opencl(Target(), arguments)


def test_iterations_that_keep_to_their_own_elements_need_no_atomics(backends):
    @tg.kernel
    def own(starts, width: int, flat: tg.InOut, values: tg.InOut, first: tg.InOut):
        for i in prange(len(flat) // width):
            for j in prange(width):
                flat[i * width + j] += flat[i * width + j] * j
        for i in prange(1, len(flat) - 1, 2):
            flat[i] = flat[i - 1] + flat[i + 1]
        for row in prange(len(starts) - 1):
            for k in range(starts[row], starts[row + 1]):
                values[k] *= row
            if row == 0:
                first[0] = starts[row + 1]

    arguments = np.array([0, 2, 2, 7]), 5, floats(30), floats(7), floats(1)
    check(backends, own, *arguments)
    assert "atom" not in without_fault_reports(own.source("gpu", *arguments))


def test_an_index_out_of_bounds_raises_on_the_host_and_ends_its_work_item_on_a_device(backends):
    x = floats(5)
    check(backends, gather, x, np.array([0, -1, -5, 4]))
    check(backends, gather, x, np.zeros(0, int))
    for index in 5, -6, 1 << 60:
        with pytest.raises(IndexError, match=r"test_kernel.py:\d+: `out\[i\] = x\[where\[i\]\]`.* axis 0 of 'x'"):
            on_host(gather, x, np.array([index]))
        assert backends[-1](gather, x, np.array([1, index]), np.zeros(2, np.float32)).tolist() == [x[1], 0]


def test_an_index_that_is_sure_to_be_out_of_bounds_raises_for_a_device_too():
    @tg.kernel
    def ahead(x, by, out: tg.Out):
        for i in prange(len(out)):
            out[i] = x[i + by]

    with pytest.raises(IndexError, match=r"`out\[i\] = x\[i \+ by\]`.* axis 0 of 'x'"):
        tg.execute(ahead, floats(4), 1, floats(4), on="npu")
    with pytest.raises(IndexError):
        ahead.source("gpu", floats(4), -5, floats(4))


def test_what_only_looks_like_a_race_or_a_stray_index_is_translated():
    @tg.kernel
    def careful(x, chunks: tg.InOut, table: tg.Out, edges: tg.Out):
        n = len(x)
        for c in prange((n + 3) // 4):
            for k in range(c * 4, min(c * 4 + 4, n)):
                chunks[k] *= 2.0 ** (k - 3) + 2**-c
        for k in prange(table.size):
            table[k // 3, k % 3] = x[k + 1] if k + 1 < n else 0
        for i in prange(n):
            total = 0.0
            for k in range(n):
                total += x[i + k]
                if i + k + 1 == n:
                    break
            if i == n - 1:
                edges[i] = total
                continue
            edges[i] = x[i + 1] - total

    check([on_host], careful, floats(9), floats(9), floats(3, 3), floats(9))


def a_list(x, out):
    for i in prange(len(x)):
        out[i] = [1, 2][i]  # refused: use a tuple


def a_carried_sum(x, out):
    total = 0.0
    for i in prange(len(x)):
        total += x[i]  # refused: total[0] += x[i]
    out[0] = total


def a_value_from_the_last_iteration(x, out):
    for i in prange(len(x)):
        if x[i] > 0.5:
            last = x[i]
        out[i] = last  # refused: can't pass from one to another


def a_prefix_sum(x, out):
    for i in prange(1, len(x)):
        out[i] = out[i - 1] + x[i]  # refused: use range


def a_shared_maximum(x, out):
    for i in prange(len(x)):
        out[0] = max(out[0], x[i])  # refused: that another uses


def a_spelled_out_histogram(x, out):
    for i in prange(len(x)):
        out[int(x[i])] = out[int(x[i])] + 1  # refused: sum with += alone


def the_last_one_wins(x, out):
    for i in prange(len(x)):
        if x[i] > 0.5:
            out[0] = i  # refused: several iterations


def two_stores_that_meet(x, out):
    for i in prange(len(x) - 1):
        out[i] = 0  # refused: that another uses
        out[i + 1] = 1


def an_index_that_repeats(x, out):
    for i in prange(len(x)):
        out[i % 2] = x[i]  # refused: several iterations


def a_triangle(x, out):
    for i in prange(len(x)):
        for j in range(i + 1, len(x)):
            out[j] = out[j] + x[i]  # refused: sum with += alone


def a_clamped_window(x, out):
    for i in prange(len(x)):
        for j in range(max(i - 1, 0), min(i + 2, len(x))):
            out[j] *= x[i]  # refused: that another uses


def a_mask_of_64_bits(x, out):
    for i in prange(len(x)):
        out[i] = (-i & 0xFFFFFFFFFFFFFFFF) >> 33  # refused: np.uint64


def bump(x, i):
    x[i] += 1
    return x[i]


def a_term_that_changes_its_sum(x, out):
    for i in prange(len(x)):
        out[i] += bump(out, i)  # refused: a line of its own


def only_the_interior(x, out: tg.Out):
    for i in prange(1, len(x) - 1):
        out[i] = x[i - 1]  # refused: annotate it tg.InOut


def only_some(x, out: tg.Out):
    for i in prange(len(x)):
        if x[i] < 0.5:
            continue
        out[i] = x[i]  # refused: only in part


def every_third(x, out: tg.Out):
    for i in prange(0, len(x), 3):
        out[i] = x[i]  # refused: only in part


def counts_that_are_not_cleared(x, out: tg.Out):
    for i in prange(len(x)):
        out[int(x[i])] += 1  # refused: read before it is written


def a_break(x, out):
    for _ in prange(len(x)):
        break  # refused: use `continue`


def a_slice(x, out):
    for i in prange(len(x)):
        out[i] = x[i:].sum()  # refused: loop over the indices


def a_new_array(x, out):
    for i in prange(len(x)):
        out[i] = np.zeros(3)[0]  # refused: as an argument


def whole_arrays(x, out):
    out[0] = x + 1  # refused: @tg.fuse


def a_write_to_an_input(x, out):
    for i in prange(len(x)):
        x[i] = 0  # refused: annotate it tg.Out


def a_float_index(x, out):
    for i in prange(len(x)):
        out[i] = x[i / 2]  # refused: use int()


def a_loop_of_grids(x, out):
    for _ in range(3):  # refused: repeat=n
        for i in prange(len(x)):
            out[i] += 1


def recursion(x, out):
    recursion(x, out)  # refused: write it as a loop


@pytest.mark.parametrize(
    "body",
    [each for each in list(globals().values()) if inspect.isfunction(each) and "# refused" in inspect.getsource(each)],
)
def test_what_cant_be_translated_is_refused_with_the_line_and_advice(body):
    lines, first = inspect.getsourcelines(body)
    ((number, advice),) = [
        (n, line.partition("# refused: ")[2].strip()) for n, line in enumerate(lines, first) if "#" in line
    ]
    body.__annotations__.setdefault("out", tg.InOut)
    with pytest.raises(TypeError) as refusal:
        tg.kernel(body).source("cpu", floats(4), floats(4))
    where, _, message = str(refusal.value).partition(f"{advice}`: ")
    assert f"{__file__}:{number}: " in where and advice in message


def test_a_helper_whose_file_was_edited_since_its_import_is_refused(tmp_path):
    path = tmp_path / "helpers.py"
    path.write_text("def twice(x):\n    return 2 * x\n")
    twice = runpy.run_path(str(path))["twice"]
    path.write_text("def twice(x):\n    return 20 * x\n")

    @tg.kernel
    def doubling(x: tg.InOut):
        x[0] = twice(x[0])

    with pytest.raises(TypeError, match="twice: its source file has changed"):
        doubling.source("cpu", floats(1))


def test_a_kernel_needs_its_source():
    namespace = {}
    exec("def hidden(x): pass", namespace)
    with pytest.raises(TypeError, match="write it in a file"):
        tg.kernel(namespace["hidden"])
