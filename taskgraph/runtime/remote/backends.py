"""Gives a pool of workers its remote back ends, and the one driver that they share."""

from taskgraph.device import Cluster, DeviceError, Processes, registry
from taskgraph.errors import GraphError
from taskgraph.planning.plan import Plan
from taskgraph.runtime.remote.driver import Driver
from taskgraph.runtime.workers.pool import WorkerPool
from taskgraph.signals import shielded


def link_cluster(pool: WorkerPool, cluster: Cluster) -> None:
    from taskgraph.runtime.remote.cluster_link import ClusterLink

    pool.cluster = ClusterLink(_driver_of(pool), cluster)


def link_processes(pool: WorkerPool, settings: Processes | None, discover: bool, plan: Plan) -> None:
    """For one thread at a time, with the first plan that has process tasks. No process starts yet."""
    if pool.processes is not None:
        return
    refusal = f"task {plan.name(next(iter(plan.process_tasks)))!r} can't run: this runtime has no 'process'."
    if settings is None and not discover:
        raise GraphError(f"{refusal} A runtime that is given executors starts no others; add a ProcessExecutor.")
    try:
        chosen = settings or registry.default_processes()
    except DeviceError as error:
        raise GraphError(f"{refusal} {error}") from None
    from taskgraph.runtime.remote.processes.dispatcher import Dispatcher

    shielded(lambda: setattr(pool, "processes", Dispatcher(_driver_of(pool), chosen)))


def _driver_of(pool: WorkerPool) -> Driver:
    pool.driver = pool.driver or Driver()
    return pool.driver  # type: ignore[no-any-return]
