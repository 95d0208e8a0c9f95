"""Arithmetic on single numbers, with NumPy's meaning, as expressions that any backend can print."""
