"""The CPU: how many workers run where, and the fastest kernel for each operator."""

from executors.cpu.executor import CPUExecutor

__all__ = ["CPUExecutor"]
