"""What an implementation should have written, and how far from it a result may be.

An element may differ by `atol + rtol * abs(reference)`. `rtol` follows the dtype. `atol` is `rtol` times the median
size of the reference's elements: it forgives cancellation, yet results that are all tiny don't all pass. Infinities,
NaNs and all that isn't a float must match exactly. A record is judged field by field, and a masked array by its mask
and by the elements that show.
"""

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.graph.op import Op
from taskgraph.graph.subclasses import is_masked

Array: TypeAlias = NDArray[Any]

_RTOL = {16: 2e-3, 32: 1e-5}  # by bits
_RTOL_DOUBLE = 1e-12
_SUMS = ("sum", "dot", "matmul", "conv2d")  # their rounding follows the terms, however small the total is


class Expectation:
    """Runs the reference on copies of bound arguments. The originals are only read."""

    def __init__(self, op: Op, arguments: Sequence[Any], rtol: float | None, atol: float | None) -> None:
        for name, given in ("rtol", rtol), ("atol", atol):
            if given is not None and not (isinstance(given, numbers.Real) and 0 <= float(given) < math.inf):
                raise ValueError(f"{name} must be a finite number, 0 or more, not {given!r}")
        if not any(op.accesses[i] for i in op.value_positions):
            raise ValueError(f"{op.name} writes no array, so there is nothing to compare")
        self._op, self._arguments, self._rtol, self._atol = op, arguments, rtol, atol
        self._expected = [
            value
            if not isinstance(value, np.ndarray)
            else np.zeros_like(value)
            if access is Access.WRITE
            else value.copy()
            for value, access in zip(arguments, op.accesses, strict=True)
        ]
        with np.errstate(all="ignore"):
            op.reference(*self._expected)
            self._rounding = _rounding_of_sums(op, arguments) if op.builtin and op.name in _SUMS else 0.0

    def fresh_arguments(self) -> list[Any]:
        """Dense copies. Every element of an output starts out wrong, so one that is never written shows."""
        return [
            value
            if not isinstance(value, np.ndarray)
            else _unlike(expected)
            if access is Access.WRITE
            else value.copy()
            for value, expected, access in zip(self._arguments, self._expected, self._op.accesses, strict=True)
        ]

    def judge(self, results: Sequence[Any]) -> tuple[bool, str]:
        """Whether they agree, and a sentence on the worst element."""
        findings = []
        with np.errstate(all="ignore"):
            for (name, access), got, given, expected in zip(
                self._op.parameters, results, self._arguments, self._expected, strict=True
            ):
                if not isinstance(given, np.ndarray):
                    continue
                for part, ours, theirs in _parts(name, got, given if access is Access.READ else expected):
                    if access is not Access.READ:
                        findings += [self._worst(part, ours, theirs)] if ours.size else []
                    elif (changed := ~_identical(ours, theirs)).any():
                        return False, f"it changed {_element(part, np.argmax(changed), ours)}, which is an input"
        excess, sentence = max(findings, default=(0, "the results are empty"))
        return excess <= 1, sentence

    def _worst(self, name: str, got: Array, expected: Array) -> tuple[float, str]:
        """The largest error as a multiple of what is allowed, and a sentence on it."""
        same = _identical(got, expected)
        if same.all():
            return 0, "identical"
        if got.dtype.kind in "fc":
            wide = np.promote_types(got.dtype, np.float64)
            error, allowed = np.abs(got.astype(wide) - expected.astype(wide)), self._allowed(expected)
            excess = np.where(np.isfinite(error), error / allowed, np.inf)
        else:
            allowed = np.zeros(got.shape)
            error = np.abs(got.astype(float) - expected.astype(float)) if got.dtype.kind in "biu" else allowed + np.nan
            excess = np.full(got.shape, np.inf)
        excess = np.where(same, 0, excess)
        worst = np.argmax(np.where(excess == excess.max(), np.where(np.isnan(error), np.inf, error), -1))
        sentence = (
            f"the worst element, {_element(name, worst, got)}, is {got.flat[worst]!s} against {expected.flat[worst]!s}"
        )
        if np.isfinite(error.flat[worst]):
            sentence += f": off by {error.flat[worst]:.3g}, with {allowed.flat[worst]:.3g} allowed"
        if wrong := np.count_nonzero(excess > 1):
            sentence += f"; {wrong:,} of {got.size:,} elements are wrong"
            if unwritten := np.count_nonzero(_identical(got, _unlike(expected)) & ~same):
                sentence += f", and {unwritten:,} may never have been written"
        return float(excess.flat[worst]), sentence

    def _allowed(self, expected: Array) -> Array:
        about = np.finfo(expected.dtype)
        sizes = np.abs(expected.astype(np.promote_types(expected.dtype, np.float64)))
        rtol = _RTOL.get(about.bits, _RTOL_DOUBLE) if self._rtol is None else self._rtol
        atol: Any = self._atol
        if atol is None:
            ordinary = sizes[np.isfinite(sizes) & (sizes > 0)]
            typical = np.median(ordinary) if ordinary.size else 0
            # GPUs may flush subnormal float32 to zero, but keep subnormal float16.
            least = float(about.smallest_subnormal if about.bits == 16 else about.smallest_normal)
            atol = rtol * typical + (least + self._rounding if rtol else 0)
        return np.asarray(atol + rtol * sizes)


def _parts(name: str, got: Any, expected: Any) -> Iterator[tuple[str, Array, Array]]:
    """Pairs of plain arrays, each of one simple dtype, and their names."""
    if got.dtype.names:
        for field in got.dtype.names:
            yield from _parts(f"{name}[{field!r}]", got[field], expected[field])
    elif is_masked(got):
        mask = np.ma.getmaskarray(expected)
        yield f"{name}.mask", np.ma.getmaskarray(got), mask
        yield name, np.where(mask, np.asarray(expected), np.asarray(got)), np.asarray(expected)
    else:
        yield name, np.asarray(got), np.asarray(expected)


def _rounding_of_sums(op: Op, arguments: Sequence[Any]) -> Any:
    *inputs, out = arguments
    if out.dtype.kind not in "fc":
        return 0.0
    terms = op(*(np.abs(array.astype(np.promote_types(array.dtype, np.float64))) for array in inputs))
    return 2 * float(np.finfo(np.promote_types(out.dtype, np.float32)).eps) * np.where(np.isfinite(terms), terms, 0)


def _unlike(expected: Array) -> Array:
    """An array that differs from this one everywhere, if it holds numbers."""
    unlike = np.zeros_like(expected, order="C")
    for _, part, right in _parts("", np.asarray(unlike), np.asarray(expected)):
        if right.dtype.kind in "fc":
            part[~np.isnan(right)] = np.nan
        elif right.dtype.kind in "biu":
            part[...] = ~right
    if is_masked(unlike):
        unlike.mask = False  # type: ignore[attr-defined]
    return unlike


def _identical(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | ((a != a) & (b != b)))


def _element(name: str, position: Any, array: Array) -> str:
    return f"{name}[{', '.join(map(str, np.unravel_index(position, array.shape)))}]" if array.ndim else name
