"""The operators in `tg.ops` that have hand-written kernels, made for each call from the templates in `kernels/`.

The others, and any call that these leave alone, get the kernel that is generated from the operator's body. Sizes are
arguments and there are few sizes of group, so a new shape seldom needs a new build.
"""

from collections.abc import Callable

from executors.opencl.kernel import Kernel
from executors.opencl.kernels import denoise, products

BUILTINS: dict[str, Callable[..., Kernel | None]] = {
    "conv2d": products.conv2d,
    "denoise": denoise.denoise,
    "matmul": products.matmul,
}
