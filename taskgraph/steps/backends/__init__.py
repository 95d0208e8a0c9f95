"""Printing statements as OpenCL C and as numba, and running the latter."""
