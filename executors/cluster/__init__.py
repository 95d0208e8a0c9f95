"""A Dask cluster as one more place to run tasks."""

from executors.cluster.executor import ClusterExecutor

__all__ = ["ClusterExecutor"]
