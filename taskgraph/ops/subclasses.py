"""The built-in operators on subclasses of `np.ndarray`.

The operators' bodies would give wrong results on subclasses: `*` on an `np.matrix` is a matrix product, and `np.dot`
ignores a mask. So a body is given plain views, and its operator's *mask rule* says how masked elements affect the
result. An operator with no mask rule refuses masked elements.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from taskgraph.graph.subclasses import has_own_arithmetic, is_masked

F = TypeVar("F", bound=Callable[..., None])
Mask: TypeAlias = NDArray[np.bool_]
# Takes the inputs' masks. Returns the output's mask, and the value to compute with in place of a masked element.
MaskRule: TypeAlias = Callable[[Sequence[Mask]], tuple[Any, Any]]


def mask_elementwise(masks: Sequence[Mask]) -> tuple[Any, Any]:
    return functools.reduce(np.logical_or, masks), 0


def mask_sum(masks: Sequence[Mask]) -> tuple[Any, Any]:
    return masks[0].all(), 0


def mask_softmax(masks: Sequence[Mask]) -> tuple[Any, Any]:
    return masks[0], -np.inf


def for_subclasses(rule: MaskRule | None = None) -> Callable[[F], F]:
    """Wraps an operator's body so that it takes subclasses. The body's last parameter must be its output."""

    def decorate(body: F) -> F:
        @functools.wraps(body)
        def reference(*arguments: Any) -> None:
            for argument in arguments:
                if type(argument) is not np.ndarray and isinstance(argument, np.ndarray):
                    return _on_subclasses(body, rule, arguments)
            return body(*arguments)

        return cast(F, reference)

    return decorate


def _on_subclasses(body: Callable[..., None], rule: MaskRule | None, arguments: Sequence[Any]) -> None:
    *inputs, out = arguments
    arrays = [value for value in inputs if isinstance(value, np.ndarray)]
    if any(map(has_own_arithmetic, [*arrays, out])):
        body(*arguments)  # NumPy hands each step to the class
        return
    mask, neutral = False, 0
    if any(is_masked(array) and np.ma.is_masked(array) for array in arrays):
        if rule is None:
            raise TypeError(
                f"{body.__name__} has no result for a MaskedArray with masked elements; say what they count as, "
                "by passing x.filled(value)"
            )
        mask, neutral = rule([np.ma.getmaskarray(array) for array in arrays])
    if not is_masked(out) and np.any(mask):
        raise TypeError(f"{body.__name__}: the result has masked elements, so 'out' must be a MaskedArray too")
    plain = [_plain(value, neutral) if isinstance(value, np.ndarray) else value for value in inputs]
    if not is_masked(out):
        body(*plain, np.asarray(out))
        return
    result = np.empty(out.shape, out.dtype)
    with np.errstate(invalid="ignore"):  # as np.ma does: 0 in a masked element's place may meet an infinity
        body(*plain, result)
    # Assigning keeps a hard mask, and updates the array that `out` is a view of.
    out[...] = np.ma.MaskedArray(result, np.broadcast_to(mask, result.shape).copy())


def _plain(array: Any, neutral: Any) -> NDArray[Any]:
    return np.asarray(array.filled(neutral) if is_masked(array) and np.ma.is_masked(array) else array)
