"""The built-in operators. These NumPy bodies define the results; each executor brings its own kernels.

Each takes a last, optional `out`, which may overlap an input: the result is as if the inputs were read first.
"""

from taskgraph.ops.elementwise import add, multiply, relu
from taskgraph.ops.image import denoise, enhance

__all__ = ["add", "denoise", "enhance", "multiply", "relu"]
