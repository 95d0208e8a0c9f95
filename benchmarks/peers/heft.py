"""HEFT as the textbook has it, in plain Python: the peer of the `planning` benchmark, and an oracle for the tests."""

from bisect import insort


def heft(costs, edges, bandwidth=1.0):
    """`costs[task][processor]` is in seconds and `edges` maps (before, after) to bytes, with before < after.

    Returns each task's (processor, start, end).
    """
    count, processors = len(costs), range(len(costs[0]))
    successors, predecessors = [[] for _ in costs], [[] for _ in costs]
    for (before, after), nbytes in edges.items():
        successors[before].append((after, nbytes / bandwidth))
        predecessors[after].append((before, nbytes / bandwidth))

    ranks = [0.0] * count
    for task in reversed(range(count)):
        onward = max((delay + ranks[after] for after, delay in successors[task]), default=0)
        ranks[task] = onward + sum(costs[task]) / len(processors)

    placed, busy = {}, [[] for _ in processors]
    for task in sorted(range(count), key=lambda task: -ranks[task]):
        best = None
        for processor in processors:
            start, cost = 0.0, costs[task][processor]
            for before, delay in predecessors[task]:
                where, _, end = placed[before]
                start = max(start, end if where == processor else end + delay)
            for taken_from, taken_to in busy[processor]:
                if start + cost <= taken_from:
                    break
                if taken_to > start:
                    start = taken_to
            if best is None or start + cost < best[2]:
                best = processor, start, start + cost
        placed[task] = best
        insort(busy[best[0]], best[1:])
    return [placed[task] for task in range(count)]
