"""Starts the C++ peers by name. One that isn't installed comes back as `Missing`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.harness import WORKERS, Bench, Missing
from benchmarks.peers import native

BUILDS = {
    "Taskflow": partial(native.build, "taskflow", header="taskflow/taskflow.hpp"),
    "oneTBB": partial(native.build, "tbb", header="oneapi/tbb/version.h", packages=["tbb"]),
    "StarPU": partial(native.build, "starpu", header="starpu_config.h", packages=["starpu-1.4", "starpu-1.3"]),
    "queues": partial(native.build, "queues", header="concurrentqueue/concurrentqueue.h"),
}
RUNTIMES = ("Taskflow", "oneTBB", "StarPU")


@contextmanager
def peers(bench: Bench, *names: str, workers: int = WORKERS) -> Iterator[dict[str, native.Peer | Missing]]:
    found: dict[str, native.Peer | Missing] = {}
    versions = []
    with ExitStack() as stack:
        for name in names:
            try:
                program = BUILDS[name]()
            except native.NotInstalled as error:
                found[name] = Missing(str(error))
                continue
            found[name] = peer = stack.enter_context(native.running(program, workers))
            versions.append(peer.ask("version") if name in RUNTIMES else "The C++ queues")
        note = f"{', '.join(versions)}: built with {native.COMPILER} {' '.join(native.FLAGS)}"
        if versions and note not in bench.notes:
            bench.note(note)
        yield found
