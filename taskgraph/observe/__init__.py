"""What a run did, shown to people. Every view of a finished run, real or simulated, is made from one `Record`.

    from_runtime, simulation ─▶ record ─▶ tasks, analysis ─▶ the views

    record        what was measured: spans, devices, states and errors
    tasks         the run's graphs, continuations included, as one graph
    analysis      what follows from those two: ready times, waits and the critical path
    the views     trace (Chrome JSON), stats, pipes (units inside an NPU), advice, explanation, drawing, report (HTML)

`explanation` also reads the run's placement decisions. Two parts work while a run goes on: `ranges` is `tg.span`, and
`monitor` serves `taskgraph top`.

A new figure is a property of `Stats`, and a new diagnosis is a rule in `advice`. Something newly measured needs a field
in `Record`, filled in by `from_runtime`.
"""
