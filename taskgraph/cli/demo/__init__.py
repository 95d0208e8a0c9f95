"""Denoise and enhance a folder of images on every device, and check the results against NumPy."""

from taskgraph.cli.demo.command import configure, run

__all__ = ["configure", "run"]
