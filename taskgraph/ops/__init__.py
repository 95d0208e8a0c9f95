"""The built-in operators. These NumPy bodies define the results; each executor brings its own kernels.

Each takes a last, optional `out`, which may overlap an input: the result is as if the inputs were read first.
"""

from taskgraph.ops.elementwise import add, axpy, cast, multiply, relu
from taskgraph.ops.image import denoise, enhance
from taskgraph.ops.products import conv2d, matmul
from taskgraph.ops.reductions import dot, softmax, sum

__all__ = ["add", "axpy", "cast", "conv2d", "denoise", "dot", "enhance", "matmul", "multiply", "relu", "softmax", "sum"]
