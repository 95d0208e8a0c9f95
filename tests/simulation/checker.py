"""Checks a simulated trace against the problem as the test stated it. It shares no code with the simulator."""

from collections import defaultdict
from itertools import pairwise

import pytest


def check(simulation, costs, edges, bandwidth=1.0, latency=0.0, contention=False):
    """`costs[name][kind]` is in seconds, and `edges[before, after]` in bytes."""
    spans = simulation.trace.spans
    ran = {span.name: span for span in spans if span.kind == "compute"}
    assert sorted(span.name for span in spans if span.kind == "compute") == sorted(costs)
    assert all(span.simulated and 0 <= span.start_ns <= span.end_ns for span in spans)
    assert simulation.makespan * 1e9 == _about(max(span.end_ns for span in spans))
    assert simulation.lower_bound <= simulation.makespan

    busy = defaultdict(list)
    for name, span in ran.items():
        assert span.end_ns - span.start_ns == _about(costs[name][span.device.partition(":")[0]] * 1e9)
        busy[span.device].append(span)

    copies = defaultdict(list)  # a download is named after its writer, and any other copy after its reader
    for span in spans:
        if span.kind != "compute":
            copies[span.name, span.kind == "d2h", span.nbytes].append(span)
    crossing = []
    for (before, after), nbytes in edges.items():
        assert ran[before].end_ns <= ran[after].start_ns
        if nbytes and ran[before].device != ran[after].device:
            crossing.append((ran[before], ran[after], nbytes))
    for writer, reader, nbytes in sorted(crossing, key=lambda edge: (edge[1].start_ns, -edge[0].end_ns)):
        home = reader.device == "cpu:0"
        offered = copies[writer.name if home else reader.name, home, nbytes]
        copy = next(c for c in offered if writer.end_ns <= c.start_ns and c.end_ns <= reader.start_ns)
        offered.remove(copy)
        assert copy.end_ns - copy.start_ns == _about((latency + nbytes / bandwidth) * 1e9)
        if contention:
            busy["into", reader.device].append(copy)
            if sum(edge[1] is reader and edge[2] == nbytes for edge in crossing) == 1 or home:  # else, whose is it?
                busy["out of", writer.device].append(copy)
    assert not any(copies.values())

    for spans in busy.values():
        for first, second in pairwise(sorted(spans, key=lambda span: (span.start_ns, span.end_ns))):
            assert first.end_ns <= second.start_ns


def _about(nanoseconds):
    return pytest.approx(nanoseconds, abs=2, rel=1e-9)
