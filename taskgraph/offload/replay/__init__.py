"""Keeps lowered commands for later runs: the `recording`, the `guards` on its reuse, and its `slices`."""
