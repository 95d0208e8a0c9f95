import dataclasses
import enum
import functools
import inspect
import math
from typing import NamedTuple

import numba
import numpy as np
import pytest

import taskgraph as tg
from taskgraph.device.steps import Target
from tests.steps.backends import is_simulated, on_host
from tests.steps.comparing import assert_same, check

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.random(shape, np.float32)


def launches(op, *args):
    return len(op.step.for_opencl(Target(), op.bind(op.arrange(args))[0]).stages)


@tg.fuse
def ndvi(nir, red):
    return (nir - red) / (nir + red + 1e-6)


@tg.fuse
def step_h(ez: tg.In, hx: tg.InOut, hy: tg.InOut):
    hx[:, :-1] -= 0.5 * (ez[:-1, 1:] - ez[:-1, :-1])
    hy += 0.5 * (ez[1:] - ez[:-1])


@tg.fuse
def layer_norm(x, gain, bias, epsilon=1e-5):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + epsilon) * gain + bias


@tg.fuse
def smooth(x):
    result = x.copy()
    result[1:-1] = (x[:-2] + x[1:-1] + x[2:]) / 3
    return result


def test_calling_it_runs_the_body_and_results_may_be_passed_last():
    a, b, out = floats(5), floats(5), np.empty(5, np.float32)
    assert_same(ndvi(a, b), (a - b) / (a + b + 1e-6), rtol=0)
    assert ndvi(a, b, out) is out and (out == ndvi(a, red=b)).all()
    with pytest.raises(TypeError, match="'out' must have dtype float32"):
        ndvi(a, b, np.empty(5))
    assert tg.fuse(lambda x: x)(a) is not a


def test_a_staggered_grid_and_a_layer_norm_are_one_launch_each(backends):
    fields, rows = (floats(21, 40), floats(20, 40), floats(20, 40)), (floats(9, 100), floats(100), floats(100))
    check(backends, step_h, *fields)
    check(backends, layer_norm, *rows, atol=1e-6)
    assert launches(step_h, *fields) == launches(layer_norm, *rows) == 1
    assert "double" not in layer_norm.source("gpu", *rows) + ndvi.source("gpu", floats(3), floats(3))


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_one_text_serves_every_shape(kind):
    scaled = tg.fuse(lambda x, k: x * k / x.sum() / x.size)
    assert len({scaled.source(kind, floats(n), k) for n, k in [(2, 0.5), (1000, 1.5), (3_000_001, -2.0)]}) == 1
    assert len({layer_norm.source(kind, floats(m, n), floats(n), floats(n)) for m, n in [(2, 3), (70, 9000)]}) == 1
    assert len({ndvi.source(kind, floats(*shape), floats(*shape)) for shape in [(1,), (77,), (8, 9)]}) == 1


@pytest.mark.parametrize("shape", [(3, 400_000), (60_000, 20), (5, 1100)])
def test_long_reductions_along_and_across_memory(backends, shape):
    @tg.fuse
    def normalise(x, seen: tg.InOut):
        seen += x.min(axis=axis)
        return (x - seen.reshape(kept)) / x.sum(axis=axis, keepdims=True), (x > 0.5).sum(axis=axis)

    axis, kept = (1, (-1, 1)) if shape[0] == 3 else (0, (1, -1))
    if is_simulated(backends):  # a GPU still cuts these into pieces
        shape = {(3, 400_000): (2, 33_000), (60_000, 20): (200, 20)}.get(shape, shape)
    check(backends, normalise, np.floor(floats(*shape) * 4) + 1, floats(shape[1 - axis]))


def test_a_long_float32_sum_stays_accurate(backends):
    x = np.full(5_000_000, 0.1, np.float32)
    for backend in backends:
        assert backend(tg.fuse(lambda x: x.sum()), x) == pytest.approx(x.sum(dtype=np.float64), rel=1e-5)


def test_views_functions_and_complex_parts(backends):
    @tg.fuse
    def assorted(x, z: tg.InOut):
        z.imag[::2] *= 2
        z.real = np.flip(x, 0)[:, 1]
        edged = np.zeros_like(x, shape=(len(x) + 1, 6))
        np.add(x, 1, out=edged[1:], where=x > 0.5)
        blocks = x.reshape(-1, 2, 3).swapaxes(0, 2)
        stacked = np.stack([np.diff(x, axis=0), x[1:]], -1)
        return edged, blocks.std(axis=(0, 2)), stacked, np.vdot(z, z), x @ x[0], np.angle(z), x.ravel()[3::7]

    check(backends, assorted, floats(20, 12)[:, ::2], floats(20) + 1j * floats(20))


def test_what_was_read_before_an_update_keeps_its_value(backends):
    @tg.fuse
    def swap(x: tg.InOut, y: tg.InOut):
        first, total, before = x[0], y.sum(), x[1:] * 2
        alias = total
        total += 1
        x[...], y[...] = y.copy(), x.copy()
        x[1:] += x[:-1]
        return before + first, total - alias

    check(backends, swap, np.arange(50), np.arange(50) ** 2)


def test_an_output_may_be_an_input():
    x = floats(1000)
    for op, others in (smooth, ()), (ndvi, (floats(1000),)):
        expected = op(x, *others)
        assert_same(on_host(op, x, *others, x), expected)
    expected = ndvi(x[1:], x[1:] * 3)
    assert_same(on_host(ndvi, x[1:], x[1:] * 3, x[:-1]), expected)
    assert (0, 2) in ndvi.step.program([x, x]).in_place and not smooth.step.program([x]).in_place


def test_numbers_are_weak_and_change_without_a_new_trace(backends):
    traces = []

    @tg.fuse
    def advance(x, counts, dt, dx: float):
        traces.append(None)
        return x * (dt / dx) + math.pi, counts + 1

    traces.clear()
    for dt in 0.5, 0.25:
        for backend in backends:
            result, _ = backend(advance, np.float32([2]), np.int64([1]), dt, 4)
            assert_same(result, np.float32([dt / 2 + math.pi]))
    assert len(traces) == 1
    with pytest.raises(OverflowError, match="300"):
        on_host(tg.fuse(lambda x, n: x + n), np.int8([1]), 300)


def test_numbers_that_the_body_looks_at_are_traced_for_each_value():
    @tg.fuse
    def head(x, n: int, axis=None, *, t=0.0):
        return x[:n].sum(axis=axis) * (math.sin(t) if t > 1 else 1)

    x = floats(6, 4)
    for args in (2, None, 0.0), (3, None, 0.5), (3, 0, 2.0), (3, 1, 3.0), (3, (0, 1), 3.0):
        assert_same(on_host(head, x, *args), head(x, *args[:2], t=args[2]))


def test_helpers_and_other_steps_may_be_called_and_may_return_several_arrays():
    def polar(z):
        return abs(z), np.angle(z)

    @tg.fuse
    def both(a, b):
        return polar(ndvi(a, b) + 1j)

    assert [parameter.name for parameter in both.parameters] == ["a", "b", "out0", "out1"]
    check([on_host], both, floats(7), floats(7))


def test_unusual_arrays_give_what_the_body_gives():
    x = floats(40)
    unaligned = np.ndarray(40, np.float32, bytearray(161), 1)
    unaligned[...] = x
    for odd in x.astype(">f4"), unaligned, np.broadcast_to(x[:1], 40):
        assert_same(on_host(ndvi, odd, x[::-1]), ndvi(odd, x[::-1]))
    masked = on_host(ndvi, np.ma.masked_less(x, 0.5), x)
    assert (masked.mask == (x < 0.5)).all()


class Mode(enum.IntEnum):
    TWICE = 2


class Gain(NamedTuple):
    by: float


@dataclasses.dataclass(frozen=True)
class Settings:
    gain: Gain


def test_flags_and_settings_reach_the_body_as_they_are():
    @tg.fuse
    def scaled(x, flag, settings):
        return x * settings.gain.by * (2 if flag is True or flag is Mode.TWICE else 1)

    x = np.arange(3)
    for flag, by in (True, 1), (False, 1), (Mode.TWICE, 1), (True, 1.0):
        arguments = x, flag, Settings(Gain(by))
        assert_same(tg.execute(scaled, *arguments), scaled(*arguments))


def test_an_argument_that_could_change_unseen_is_refused():
    class Model:
        def rate(self):
            return 1

    step = tg.fuse(lambda x, setting: x + 1)
    for mutable in Model(), Model().rate, (1, Model()), functools.partial(max, Model()):
        with pytest.raises(TypeError, match=r"'setting' (is|holds) a Model, which could change"):
            step.source("cpu", floats(2), mutable)
    for fixed in np.exp, np.sum, math.sin, ndvi, np, slice(2), np.float32, lambda: 0:
        assert step.source("cpu", floats(2), fixed)


def test_ravel_copies_where_numpy_does_and_a_mask_takes_a_number():
    @tg.fuse
    def shuffle(x: tg.InOut):
        column = x[:, 0].ravel()
        x[x < 0.5] = 0
        x[x[:, 1] > 0] = x.max()
        x[:, 2] = column

    @tg.fuse
    def clear(x: tg.InOut):
        old = x.ravel()
        x[:] = 0
        return old + 1

    check([on_host], shuffle, floats(9, 3))
    with pytest.raises(TypeError, match="isn't contiguous"):
        tg.execute(clear, floats(8)[::2])


def test_an_output_is_written_whole_and_before_it_is_read():
    @tg.fuse
    def adding(x, out: tg.Out):
        out += x

    @tg.fuse
    def in_parts(x, out: tg.Out, start, stop):
        out.real[start:] = x[start:]
        out.real[:stop] = x[:stop]
        out.imag = 1

    with pytest.raises(TypeError, match=r"`out \+= x`: 'out' is read before it is written"):
        adding.source("gpu", floats(4), floats(4))
    check([on_host], in_parts, floats(8), np.zeros(8, np.complex64), 2, 6)
    with pytest.raises(TypeError, match="part of 'out' is never written"):
        in_parts.source("gpu", floats(8), np.zeros(8, np.complex64), 3, 2)


WEIGHTS = np.ones(4)


def swallowing(x):
    try:
        return x + float(x[0])
    except TypeError:
        return x


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (lambda x: x if x.sum() > 0 else -x, "np.where"),
        (lambda x: max(x[0], x[1]) * x, "np.maximum"),
        (lambda x: x[x > 0], "np.where"),
        (lambda x: x[[0, 2]], "@tg.kernel"),
        (lambda x: x[x.astype(int)], "@tg.kernel"),
        (lambda x: x * WEIGHTS, "pass it to the step"),
        (lambda x: math.sqrt(x[0]) * x, "NumPy's functions"),
        (lambda x: np.asarray(x) + 1, "leave out np.asarray"),
        (lambda x: np.sort(x), "numpy.sort isn't supported"),
        (lambda x: x.cumsum(), ".cumsum isn't supported"),
        (lambda x: np.add.accumulate(x), "add.accumulate"),
        (lambda x: x.sum(where=x > 0), "where= isn't supported"),
        (lambda x: np.negative(x, out=x), "annotate it tg.InOut"),
        (lambda x: numba.njit(lambda y: y)(x), "@tg.kernel"),
        (lambda x: x.astype(object), "object isn't supported"),
    ],
)
def test_what_cant_be_traced_is_refused_with_the_line_and_advice(body, advice):
    with pytest.raises(TypeError) as refusal:
        tg.fuse(body).source("gpu", floats(4))
    assert f"{__file__}:{body.__code__.co_firstlineno}: `(lambda" in str(refusal.value) and advice in str(refusal.value)


def test_a_refusal_stands_even_if_the_body_catches_it():
    with pytest.raises(TypeError, match=f":{inspect.getsourcelines(swallowing)[1] + 2}: "):
        tg.fuse(swallowing).source("cpu", floats(4))


def test_other_mistakes_are_named():
    @tg.fuse
    def interior(x, out: tg.Out):
        out[1:] = x[1:]

    @tg.fuse
    def clear(x: tg.InOut):
        x.reshape(-1)[::2] = 0

    with pytest.raises(TypeError, match="part of 'out' is never written"):
        on_host(interior, floats(4), floats(4))
    with pytest.raises(TypeError, match="isn't contiguous"):
        on_host(clear, floats(4, 4).T)
    with pytest.raises(TypeError, match="'red' is a list"):
        on_host(ndvi, floats(2), [1, 2])
    with pytest.raises(TypeError, match="'nir' has dtype <U1"):
        on_host(ndvi, np.array(["a"]), floats(1))
    with pytest.raises(ValueError, match="broadcast"):
        on_host(ndvi, floats(2), floats(3))
    with pytest.raises(ValueError, match="zero-size"):
        on_host(tg.fuse(lambda x: x.max()), floats(0))


def test_names_from_the_user_cant_break_the_generated_code(backends):
    def kernel(float, größe, np, _1):
        return float + größe * np - _1

    kernel.__name__ = 'x(){}"\n'
    check(backends, tg.fuse(kernel), *floats(4, 3))


def test_a_long_body_is_cut_to_fit_a_kernels_parameters(backends):
    taps = rng.random(150).tolist()
    check(backends[-2:-1], tg.fuse(lambda x: sum(tap * x[k : k + 50] for k, tap in enumerate(taps))), floats(200))
