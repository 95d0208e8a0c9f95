"""The CPU executor: the number and affinity of worker threads, and a kernel for each built-in operator."""

from executors.cpu.executor import CPUExecutor

__all__ = ["CPUExecutor"]
