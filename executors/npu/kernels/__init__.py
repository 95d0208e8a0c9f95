"""The built-in operators, in the kernel language: float16 and float32, double-buffered, for any tail.

Each has a host function, which works out the tiling and launches one kernel or several. It returns False, having done
nothing, for a call that doesn't suit the cores.
"""

from collections.abc import Callable

from executors.npu.kernels import denoise, elementwise, products, reductions, softmax

HOSTS: dict[str, Callable[..., bool]] = {
    "add": elementwise.add,
    "axpy": elementwise.axpy,
    "cast": elementwise.cast,
    "conv2d": products.conv2d,
    "denoise": denoise.denoise,
    "dot": reductions.total,
    "enhance": elementwise.enhance,
    "matmul": products.matmul,
    "multiply": elementwise.multiply,
    "relu": elementwise.relu,
    "softmax": softmax.softmax,
    "sum": reductions.total,
}
