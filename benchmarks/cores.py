"""How the speed of a run grows from one worker to as many as the machine has cores."""

from contextlib import ExitStack
from functools import partial

import taskgraph as tg
from benchmarks.harness import Bench, Contender, Missing, machine, section
from benchmarks.peers import launch
from benchmarks.workloads.compiled import Stamping, iterations_lasting, send_graph, stamp_on_peer
from benchmarks.workloads.shapes import edges_of, independent, stencil, wavefront
from executors import CPUExecutor

_LEAST_EFFICIENCY = 0.85  # with tasks of 20 us: 1.7x on two cores


def worker_counts(cores: int) -> list[int]:
    """The powers of two, and then all the cores."""
    return [1 << power for power in range((cores - 1).bit_length())] + [cores]


def _workers(count: int) -> str:
    return f"{count} worker{'s' * (count > 1)}"


@section
def scaling(bench: Bench) -> None:
    """Compiled tasks of 2 and 20 us on one worker, two, four and so on up to every core, against Taskflow."""
    counts = worker_counts(machine.cores())
    most = counts[-1]
    # The square grows with the cores, since the corners of a wavefront have too few tasks to keep them all busy.
    size = bench.size(max(4096, min(1024 * most**2, 65_536)), quick=64)
    bench.note(f"{size:,} tasks, on {', '.join(map(str, counts))} workers")
    with ExitStack() as stack:
        runtimes = {count: stack.enter_context(tg.Runtime(CPUExecutor(threads=count))) for count in counts}
        peers = {
            count: stack.enter_context(launch.peers(bench, "Taskflow", workers=count))["Taskflow"] for count in counts
        }
        for microseconds in (2, 20):
            iterations = iterations_lasting(microseconds * 1e-6)
            for shape in (independent, wavefront, stencil):
                edges = edges_of(shape, size)
                stamping = Stamping(edges, iterations)
                contenders: dict[str, Contender | Missing] = {
                    f"taskgraph, {_workers(count)}": stamping.on(runtime) for count, runtime in runtimes.items()
                }
                for count, peer in peers.items():
                    if isinstance(peer, Missing):
                        contenders[f"Taskflow, {_workers(count)}"] = peer
                    else:
                        send_graph(peer, edges)
                        contenders[f"Taskflow, {_workers(count)}"] = partial(
                            stamp_on_peer, peer, iterations, stamping.expected
                        )
                case = f"{shape.__name__}, {microseconds} us"
                result = bench.compare(case, contenders, count=edges.tasks, unit="task", rounds=5)
                for count in counts[1:]:
                    target = _LEAST_EFFICIENCY * count if microseconds == 20 else None
                    for name, at_least in ("taskgraph", target), ("Taskflow", None):
                        speedup = result.speedup(f"{name}, {_workers(count)}", over=f"{name}, 1 worker")
                        bench.ratio(f"{case}: {name} on {_workers(count)} over one", speedup, at_least=at_least)
