"""The scheduler's hot path, compiled with numba: lock-free structures and the worker loop."""
