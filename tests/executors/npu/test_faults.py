"""Each kernel here has a bug that `fixed=True` mends. The error must name the line that is marked `# fault`."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import NPUExecutor, npu
from executors.npu import Pipe, Position

N = 64
TWINS = []


def twin(fault, block_dim=1):
    """With `fixed`, the kernel copies x to y."""

    def register(function):
        TWINS.append(pytest.param(npu.Kernel(function, block_dim), fault, id=function.__name__))

    return register


def buffer(length=2 * N, position=Position.VECCALC):
    return npu.TBuf(position, 4 * length).get(np.float32)


def sync(source, target):
    npu.set_flag(source, target)
    npu.wait_flag(source, target)


def loaded(x, target=Pipe.MTE3):
    local = buffer()
    npu.data_copy(local, x)
    sync(Pipe.MTE2, target)
    return local


def copy(x, y):
    npu.data_copy(y, loaded(x))


@twin("local memory overflow")
def double_buffers_that_do_not_fit(x, y, fixed):
    npu.TQue(Position.VECIN, 1 if fixed else 2, 100 * 1024)  # fault
    copy(x, y)


@twin("local memory overflow")
def one_block_too_many_in_l0a(x, y, fixed):
    npu.TBuf(Position.A2, 64 * 1024 + (0 if fixed else 1))  # fault
    copy(x, y)


@twin("misaligned")
def copy_to_the_middle_of_a_block(x, y, fixed):
    local = buffer()[8 if fixed else 4]
    npu.data_copy(local, x)  # fault
    sync(Pipe.MTE2, Pipe.MTE3)
    npu.data_copy(y, local)


@twin("misaligned")
def vector_rows_that_straddle_blocks(x, y, fixed):
    npu.duplicate(buffer().reshape(4, 16 if fixed else 12), 0)  # fault
    copy(x, y)


@twin("rounded length")
def a_tail_without_padding(x, y, fixed):
    local = loaded(x)
    (npu.data_copy_pad if fixed else npu.data_copy)(y, local, 61)  # fault
    npu.data_copy(y[56], local[56], 8)


@twin("out of bounds")
def a_whole_tile_for_the_tail(x, y, fixed):
    npu.data_copy(buffer(), x[32], 32 if fixed else 40)  # fault
    copy(x, y)


@twin("out of bounds")
def a_slice_past_the_end(x, y, fixed):
    copy(x[0 : N if fixed else N + 8], y)  # fault


@twin("out of bounds")
def a_stride_past_the_end(x, y, fixed):
    npu.data_copy(buffer(), x, npu.DataCopyParams(2, 2, src_stride=4 if fixed else 5))  # fault
    copy(x, y)


@twin("out of bounds")
def a_tile_larger_than_its_buffer(x, y, fixed):
    npu.data_copy(buffer(N if fixed else N - 8), x)  # fault
    copy(x, y)


@twin("missing wait")
def reading_before_the_copy_has_landed(x, y, fixed):
    local, result = buffer(), buffer()
    npu.data_copy(local, x)
    if fixed:
        sync(Pipe.MTE2, Pipe.VECTOR)
    npu.adds(result, local, 0, N)  # fault
    sync(Pipe.VECTOR, Pipe.MTE3)
    npu.data_copy(y, result)


@twin("missing wait")
def a_flag_set_before_the_copy(x, y, fixed):
    local = buffer()
    npu.set_flag(Pipe.MTE2, Pipe.MTE3, 1)
    npu.data_copy(local, x)
    npu.wait_flag(Pipe.MTE2, Pipe.MTE3, 1)
    if fixed:
        npu.pipe_barrier()
    npu.data_copy(y, local)  # fault


@twin("missing wait")
def a_tensor_that_skips_its_queue(x, y, fixed):
    queue, result = npu.TQue(Position.VECIN, 1, 4 * N), buffer(N)
    local = queue.alloc_tensor(np.float32)
    npu.data_copy(local, x)
    queue.enque(local)
    npu.muls(result, queue.deque() if fixed else local, 1)  # fault
    sync(Pipe.VECTOR, Pipe.MTE3)
    npu.data_copy(y, result)


@twin("missing wait")
def refilling_a_buffer_that_is_being_sent(x, y, fixed):
    local = loaded(x)
    npu.data_copy(y, local)
    if fixed:
        sync(Pipe.MTE3, Pipe.MTE2)
    npu.data_copy(local[56], x, 8)  # fault


@twin("missing wait")
def a_scalar_read_too_soon(x, y, fixed):
    local = loaded(x, Pipe.SCALAR if fixed else Pipe.VECTOR)
    for i in range(N):
        y.set_value(i, local.get_value(i))  # fault


@twin("missing wait")
def a_scalar_store_that_is_not_announced(x, y, fixed):
    local = buffer()
    for i in range(N):
        local.set_value(i, x.get_value(i))
    if fixed:
        sync(Pipe.SCALAR, Pipe.MTE3)
    npu.data_copy(y, local)  # fault


@twin("missing wait")
def reading_back_global_memory(x, y, fixed):
    copy(x, y)
    if fixed:
        sync(Pipe.MTE3, Pipe.MTE2)
    npu.data_copy(buffer(), y)  # fault


@twin("use after free")
def a_view_of_a_freed_tensor(x, y, fixed):
    queue = npu.TQue(Position.VECCALC, 2, 4 * N)
    tensor = queue.alloc_tensor(np.float32)
    view = tensor[8]
    npu.duplicate(view, 0)
    if not fixed:
        queue.free_tensor(tensor)
    npu.duplicate(view, 1)  # fault
    copy(x, y)


@twin("use after free")
def freeing_twice(x, y, fixed):
    queue = npu.TQue(Position.VECIN, 1, 32)
    tensor = queue.alloc_tensor(np.float32)
    queue.free_tensor(tensor)
    queue.free_tensor(queue.alloc_tensor(np.float32) if fixed else tensor)  # fault
    copy(x, y)


@twin("race between cores", block_dim=2)
def rounding_a_length_up_into_a_neighbour(x, y, fixed):
    start, count = ((0, 30), (30, 34))[npu.block_idx()]
    local = buffer()
    npu.data_copy_pad(local, x[start], count)
    sync(Pipe.MTE2, Pipe.MTE3)
    npu.data_copy_pad(y[start], local, count if fixed else max(count, 32))  # fault


@twin("race between cores", block_dim=2)
def interleaved_columns(x, y, fixed):
    first = 8 * npu.block_idx()
    columns = np.s_[:, first : first + 8] if fixed else np.s_[:, first // 2 : first // 2 + 8]
    local = loaded(x.reshape(4, 16)[columns])
    npu.data_copy(y.reshape(4, 16)[columns], local)  # fault


@twin("race between cores", block_dim=2)
def reading_another_cores_result(x, y, fixed):
    if npu.block_idx() == 0:
        copy(x, y)
    else:
        (x if fixed else y).get_value(5)  # fault


@twin("flag set twice")
def one_flag_for_two_buffers(x, y, fixed):
    local = buffer()
    for half in range(2):
        npu.data_copy(local[32 * half], x[32 * half], 32)
        npu.set_flag(Pipe.MTE2, Pipe.MTE3, half if fixed else 0)  # fault
    for half in range(2):
        npu.wait_flag(Pipe.MTE2, Pipe.MTE3, half)
        npu.data_copy(y[32 * half], local[32 * half], 32)


@twin("flag left set")
def a_flag_that_nothing_clears(x, y, fixed):
    npu.set_flag(Pipe.VECTOR, Pipe.MTE2)  # fault
    if fixed:
        npu.wait_flag(Pipe.VECTOR, Pipe.MTE2)
    copy(x, y)


@twin("flag left set")
def a_pipeline_that_is_not_drained(x, y, fixed):
    queue = npu.TQue(Position.VECIN, 2, 4 * N)
    for step in range(3 if fixed else 2):
        if step < 2:
            local = queue.alloc_tensor(np.float32)
            npu.data_copy(local, x)
            queue.enque(local)  # fault
        if step > 0:
            queue.free_tensor(queue.deque())
    copy(x, y)


@twin("missing wait")
def a_scalar_read_beside_a_stalled_copy(x, y, fixed):
    local = loaded(x, Pipe.SCALAR)
    npu.wait_flag(Pipe.VECTOR, Pipe.MTE2)
    if fixed:
        local.get_value(0)  # over before the copy is issued
    npu.data_copy(local, x)  # fault
    if not fixed:
        local.get_value(0)
    npu.set_flag(Pipe.VECTOR, Pipe.MTE2)
    copy(x, y)


@twin("out of bounds")
def an_offset_read_from_a_narrow_table(x, y, fixed):
    npu.data_copy(buffer(), x[np.int8(56)], 8 if fixed else 16)  # fault
    npu.data_copy(y, (local := loaded(x)), npu.DataCopyParams(1, 7))
    npu.data_copy(y[np.int8(56)], local[np.int8(56)], npu.DataCopyParams(1, 1))


@twin("deadlock")
def two_pipes_that_wait_for_each_other(x, y, fixed):
    local = buffer()
    npu.wait_flag(Pipe.MTE2, Pipe.MTE3)  # fault
    npu.data_copy(y, local)  # waits in its pipe, so it does see the copy below
    npu.set_flag(Pipe.MTE3, Pipe.MTE2)
    if not fixed:
        npu.wait_flag(Pipe.MTE3, Pipe.MTE2)
    npu.data_copy(local, x)
    npu.set_flag(Pipe.MTE2, Pipe.MTE3)
    if fixed:
        npu.wait_flag(Pipe.MTE3, Pipe.MTE2)


@twin("deadlock")
def the_scalar_unit_waits_before_it_issues_the_set(x, y, fixed):
    if fixed:
        npu.set_flag(Pipe.VECTOR, Pipe.SCALAR)
    npu.wait_flag(Pipe.VECTOR, Pipe.SCALAR)  # fault
    copy(x, y)


@twin("deadlock")
def a_buffer_that_is_never_freed(x, y, fixed):
    queue = npu.TQue(Position.VECIN, 2, 32)
    for _ in range(3):
        tensor = queue.alloc_tensor(np.float32)  # fault
        if fixed:
            queue.free_tensor(tensor)
    copy(x, y)


@twin("empty queue")
def deque_before_enque(x, y, fixed):
    queue = npu.TQue(Position.VECIN, 1, 32)
    if fixed:
        queue.enque(queue.alloc_tensor(np.float32))
    queue.deque()  # fault
    copy(x, y)


@twin("bad operand")
def computing_on_global_memory(x, y, fixed):
    npu.relu(buffer(N), buffer(N) if fixed else x)  # fault
    copy(x, y)


@twin("bad operand")
def mixing_dtypes(x, y, fixed):
    (npu.cast if fixed else npu.relu)(buffer().reinterpret_cast(np.float16), buffer(), 8)  # fault
    copy(x, y)


@twin("bad operand")
def too_many_repeats(x, y, fixed):
    npu.data_copy(buffer(8 * 4096), buffer(8 * 1024), npu.DataCopyParams(1024 if fixed else 4096, 1))  # fault
    copy(x, y)


@pytest.mark.parametrize(("kernel", "fault"), TWINS)
def test_the_bug_is_caught_on_its_line_and_the_twin_passes(kernel, fault):
    x, y = np.arange(N, dtype=np.float32), np.zeros(N, np.float32)
    kernel.simulate(x, y, True)
    assert_array_equal(y, x)

    with pytest.raises(npu.KernelError) as caught:
        kernel.simulate(x, y, False)
    lines, first = inspect.getsourcelines(kernel.function)
    (marked,) = (first + i for i, line in enumerate(lines) if line.endswith("# fault\n"))
    assert (caught.value.fault, caught.value.filename, caught.value.lineno) == (fault, __file__, marked)
    assert str(caught.value).startswith(f"{__file__}:{marked}: {fault}: ")


def test_in_a_graph_a_fault_fails_the_task_even_after_good_launches_of_that_shape():
    @tg.op(out=lambda x, careful: x)
    def same(x: tg.In, careful: bool, out: tg.Out):
        out[...] = x

    same.register("npu", npu.Kernel(lambda x, careful, out: npu.data_copy(out, loaded(x, Pipe(5 if careful else 3)))))
    g, x, out = tg.Graph(), np.ones(N, np.float32), np.zeros(N, np.float32)
    g.add(same, g.add(same, x, True, on="npu"), False, out, on="npu")
    with tg.Runtime(NPUExecutor()) as rt, pytest.raises(tg.RunError) as failure:
        rt.run(g)
    assert failure.group_contains(npu.KernelError, match="missing wait: MTE3 reads .* write by MTE2")
    assert not out.any()


def test_an_input_cannot_be_written():
    x = np.ones(N, np.float32)
    x.flags.writeable = False
    with pytest.raises(npu.KernelError, match="read-only"):
        npu.Kernel(copy).simulate(x.copy(), x)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda t: t[1.5], "whole number, not 1.5"),
        (lambda t: t[: t.size / 2], "whole number, not 32.0"),
        (lambda t: t[...], "whole number"),
        (lambda t: t.get_value(2.0), "whole number"),
        (lambda t: t.reshape((8, 8)), "whole number"),
        (lambda t: t.reshape(-1, 7), "doesn't divide"),
        (lambda t: t.__setitem__(0, 1), "set_value"),
        (lambda t: 1 if t[0] else 0, "get_value"),
        (lambda t: t.reinterpret_cast(np.float64), "no float64"),
        (lambda t: npu.muls(*[t.reinterpret_cast(np.int32)] * 2, 0.5), "int32 can hold, not 0.5"),
        (lambda t: npu.duplicate(t.reinterpret_cast(np.int8), np.int32(300)), "int8 can hold"),
        (lambda t: npu.adds(t, t, np.ones(N)), "float32 can hold"),
    ],
)
def test_numpy_habits_get_an_explanation(mistake, words):
    with pytest.raises(npu.KernelError, match=words) as caught:
        npu.Kernel(lambda: mistake(buffer(N))).simulate()
    assert (caught.value.fault, caught.value.filename) == ("bad operand", __file__)


def test_arguments_that_overlap_are_checked_as_one_memory():
    def halves(x, y):
        part = slice(N // 2 * npu.block_idx(), N // 2 * (npu.block_idx() + 1))
        copy(x[part], y[part])

    def read_back(x, y):
        npu.data_copy(y, buffer())
        npu.data_copy(buffer(), x)

    data = np.arange(2 * N, dtype=np.float32)
    for kernel, fault in (
        (npu.Kernel(halves, 2), "race between cores: core 1 reads element 32 of 'x'"),
        (npu.Kernel(read_back), "missing wait"),
    ):
        kernel.simulate(data[:N], data[N:])
        with pytest.raises(npu.KernelError, match=fault):
            kernel.simulate(data[:N], data[8 : N + 8])
    npu.Kernel(halves, 2).simulate(data[:N], data[:N])
