"""`concurrent.futures` on a runtime: an executor, and futures of runs and of their tasks."""
