"""Kernels for the operators in `tg.ops`, made for each call's dtypes from the templates in `kernels/`.

Sizes are arguments and there are few sizes of group, so a new shape seldom needs a new build.
"""

from collections.abc import Callable

from executors.opencl.kernel import Kernel, Routine
from executors.opencl.kernels import elementwise, products, reductions

BUILTINS: dict[str, Callable[..., Kernel | Routine]] = {
    "add": elementwise.add,
    "axpy": elementwise.axpy,
    "cast": elementwise.cast,
    "conv2d": products.conv2d,
    "denoise": elementwise.denoise,
    "dot": reductions.dot,
    "enhance": elementwise.enhance,
    "matmul": products.matmul,
    "multiply": elementwise.multiply,
    "relu": elementwise.relu,
    "softmax": reductions.softmax,
    "sum": reductions.sum,
}
