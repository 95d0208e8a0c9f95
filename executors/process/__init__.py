"""Worker processes, for tasks that hold the GIL, or that may crash or hang."""

from executors.process.executor import ProcessExecutor, shared_empty

__all__ = ["ProcessExecutor", "shared_empty"]
