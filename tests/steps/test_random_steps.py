"""Random NumPy programs give NumPy's dtypes and values, on the host and on every OpenCL driver.

STEP_SEEDS=start:stop runs other programs. A program is a series of statements, each kept only if NumPy accepts it.
It uses only operations that are exact or correctly rounded, and sums only of small whole numbers, so nothing but the
sign of a zero may differ at all. `test_ufuncs` covers the functions that round.
"""

import os
import warnings

import numpy as np
import pytest

import taskgraph as tg
from tests.steps.comparing import DTYPES, check, edge_values, twin

SEEDS = range(*map(int, os.environ.get("STEP_SEEDS", "0:14").split(":")))
SHAPES = [(), (0,), (1,), (37,), (0, 3), (1, 19), (5, 19), (19, 5), (19, 19), (2, 3, 18), (3, 1, 18), (2, 2, 3, 4)]
NUMBERS = ["0", "1", "2", "-3", "0.5", "-2.5", "True", "np.float32(1.5)", "np.int8(-7)", "np.inf", "k", "k * 2"]
KEYS = ["1:", ":-1", "::2", "::-1", "1::3", "0", "-1", "None", ":", "...", "-2:", "3:1"]
ELEMENT_WISE = [
    *(
        f"{{a}} {op} {{b}}"
        for op in ["+", "-", "+", "-", "//", "%", "<", "<=", "==", "!=", ">", "&", "|", "^", "<<", ">>"]
    ),
    *(f"np.{name}({{a}}, {{b}})" for name in ("maximum", "minimum", "fmax", "logical_and", "logical_xor")),
    *(f"np.{name}({{a}})" for name in ("negative", "floor", "rint", "isnan", "invert", "logical_not", "conj")),
    *("real({a}) * {b}", "abs(real({a}))", "real({a}) / 4", "np.sign(real({a}))", "real({a}) ** 2"),
    *("np.where({a}, {b}, {c})", "np.clip(real({a}), -3, 100)", "{a}.real", "{a}.imag", "fit({a}).astype('{dtype}')"),
]
VIEWS = ["{a}[{key}]"] * 4 + ["{a}.T", "{a}.copy().reshape(-1)", "{a}.copy().reshape(-1, 1, 1)", "np.roll({a}, 2)"]
REDUCTIONS = [
    *(f"{{a}}.{name}({{over}})" for name in ("min", "max", "any", "all")),
    *("fit({a}).sum({over})", "{a} - fit({a}).sum({axes}, keepdims=True)", "np.sign(fit({a})).prod({over})"),
]
UPDATES = [
    *("{t}[{key}] = fit({a})", "{t}[{key}] += {a}", "{t} -= {b}", "{t}[...] = fit({a})", "{t} ^= {b}"),
    *("{t}[1:] += {t}[:-1]", "{t}[::-1] = {t}", "{t}[..., :-1] = {t}[..., 1:]", "{t} += {t}.T"),
]


def real(x):
    return x.real


def fit(x):
    """Small whole numbers, which every dtype holds and any order of addition sums exactly."""
    x = x.real
    return x if x.dtype.kind in "biu" else np.where(abs(x) < 9, np.floor(abs(x)) % 2, 1).astype(x.dtype)


def random_array(rng, shape, dtype):
    """In C or Fortran order, strided or reversed."""
    layout = rng.integers(4)
    values = np.concatenate([edge_values(dtype), np.arange(12).astype(dtype)])
    if layout < 2 or not shape:
        return np.asarray(rng.choice(values, shape), order="CF"[layout % 2])
    return rng.choice(values, (*shape[:-1], 2 * shape[-1]))[..., :: 2 if layout == 2 else -2]


def random_step(seed):
    """The source of a function of x, y, z and a number, which updates z, and arguments for it."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    shape = SHAPES[seed * 5 % len(SHAPES)]
    dtypes = [DTYPES[seed % len(DTYPES)], pick(DTYPES), DTYPES[seed % len(DTYPES)]]
    shapes = [shape, shape[rng.integers(len(shape) + 1) :], shape]
    arguments = [*(random_array(rng, *each) for each in zip(shapes, dtypes, strict=True)), pick([3, -1, 0.25])]
    names, owned, lines = ["x", "y", "z"], ["z"], []

    def source(lines):
        return "\n    ".join(
            ["def step(x, y, z: tg.InOut, k):", *lines, f"return {names[-1]}, {names[-2]}, {owned[-1]}"]
        )

    while len(lines) < 9:
        family = pick([ELEMENT_WISE] * 4 + [VIEWS, VIEWS, REDUCTIONS, UPDATES, UPDATES])
        axes = pick([None, 0, -1, (0, -1), 1])
        line = pick(family).format(
            a=pick(names[-3:] + names),
            b=pick([pick(names), pick(names), pick(NUMBERS)]),
            c=pick([pick(names), pick(NUMBERS)]),
            t=pick(owned),
            key=", ".join(pick(KEYS) for _ in range(rng.integers(1, 3))),
            dtype=pick(DTYPES),
            axes=axes,
            over=f"{axes}, keepdims={pick([True, False])}",
        )
        name = f"v{len(lines)}"
        line = line if family is UPDATES else f"{name} = {line}"
        try:
            with warnings.catch_warnings(action="error"), np.errstate(all="ignore"):
                define(source([*lines, line]))(*map(twin, arguments))
        except (TypeError, ValueError, IndexError, OverflowError, Warning):
            continue
        lines.append(line)
        if family is not UPDATES:
            names.append(name)
            is_new = family is not VIEWS and not line.endswith((".real", ".imag"))
            owned += [name] * (is_new or line.startswith(tuple(f"{name} = {each}[" for each in owned)))
    return source(lines), arguments


def define(source):
    namespace = {"np": np, "tg": tg, "real": real, "fit": fit}
    exec(source, namespace)
    return namespace["step"]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_step_equals_numpy(seed, backends, devices):
    source, arguments = random_step(seed)
    label = f"{source}\n{[(x.dtype, x.shape, x.strides) for x in arguments[:3]]}"
    check([*backends, *devices[2:]], tg.fuse(define(source)), *arguments, label=label, rtol=0)
