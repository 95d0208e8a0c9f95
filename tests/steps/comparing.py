"""Edge values, and holding generated code to what NumPy gives."""

import numpy as np

DTYPES = [
    np.dtype(code) for code in ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
]
_RTOL = {16: 4e-3, 32: 2e-5, 64: 1e-12}


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, -1, -2, -7, -100, info.max, info.min, info.min + 1]
        return np.array([value % (1 << info.bits) for value in values], f"u{dtype.itemsize}").view(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 20, 87, 100, 1e-3, 1e4, info.max, info.tiny, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    parts = [0.0, -0.0, 1, -1, 0.5, -2.5, 30, np.inf, -np.inf, np.nan]
    return np.array([complex(x, y) for x in parts for y in parts], dtype)


def twin(value):
    """A copy with the same strides."""
    if not isinstance(value, np.ndarray) or not value.size:
        return value
    low, high = np.lib.array_utils.byte_bounds(value)
    copy = np.ndarray(value.shape, value.dtype, np.zeros(high - low, np.uint8), value.ctypes.data - low, value.strides)
    copy[...] = value
    return copy


def assert_same(got, expected, label="", rtol=None, atol=0):
    """Shapes, dtypes, integers, infinities and NaNs are exact. Floats may differ by rounding."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), label
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected, label)
        return
    info = np.finfo(expected.dtype)
    with np.errstate(all="ignore"):
        size = np.maximum(*(np.nan_to_num(np.abs(part), posinf=0) for part in (expected.real, expected.imag)))
        allowed = size * (_RTOL[info.bits] if rtol is None else rtol) + atol + (info.tiny if rtol is None else 0)
        wrong = ~(
            np.isclose(got.real, expected.real, 0, allowed, True)
            & np.isclose(got.imag, expected.imag, 0, allowed, True)
        )
    assert not wrong.any(), (
        f"{label}\nat {np.argwhere(wrong)[:5].tolist()}: {got[wrong][:5]}, not {expected[wrong][:5]}"
    )


def as_tuple(value):
    return tuple(value) if isinstance(value, tuple | list) else () if value is None else (value,)


def check(backends, op, *args, label="", **tolerance):
    """The results, and every argument afterwards, are what the body gives in NumPy."""
    given = list(map(twin, args))
    with np.errstate(all="ignore"):
        expected = as_tuple(op(*given))
    for backend in backends:
        mine = list(map(twin, args))
        pairs = [*zip(as_tuple(backend(op, *mine)), expected, strict=True), *zip(mine, given, strict=True)]
        for index, (got, wanted) in enumerate(pairs):
            if isinstance(wanted, np.ndarray):
                assert_same(got, wanted, f"{op.name} on {backend.__name__}, array {index}\n{label}", **tolerance)
