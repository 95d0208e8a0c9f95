"""The built-in operators. These NumPy bodies define the results; kernels are generated from them, or hand-written.

Each operator takes a last, optional `out`, which may overlap an input: the result is as if the inputs were read first.
The function given to `@op(out=...)` checks the inputs' shapes and dtypes, and infers those of the output.
"""

from taskgraph.ops.elementwise import add, axpy, cast, multiply, relu
from taskgraph.ops.generated import BuiltInStep
from taskgraph.ops.image import denoise, enhance
from taskgraph.ops.products import conv2d, matmul
from taskgraph.ops.reductions import dot, softmax, sum

__all__ = ["add", "axpy", "cast", "conv2d", "denoise", "dot", "enhance", "matmul", "multiply", "relu", "softmax", "sum"]

for _op in add, axpy, cast, conv2d, dot, enhance, matmul, multiply, relu, softmax, sum:
    _op.step = BuiltInStep(_op, composes=_op in (add, axpy, cast, enhance, multiply, relu))
