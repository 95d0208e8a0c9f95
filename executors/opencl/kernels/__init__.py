"""The OpenCL C templates of the built-in operators."""
