"""The path from a ready task to a device, and back. `docs/architecture.md` follows one small graph along it.

Deciding what to copy and launch costs far more than issuing it, so the decision is made once and replayed:

    routing      once for a plan: which tasks come here, and which form a *segment* that can be decided together
    scheduling   in each run: which segment goes next on each device, and what happens after a failure
    lowering     the first time: a segment's tasks become a list of copies and launches
    replay       that list is kept as a *recording*, with the guards under which it may be issued again
    issuing      a *batch* issues one recording for one run
    memory       what the devices hold, byte by byte

Three words are used throughout. A *replica* is a device's copy of some host memory. An *anchor* is an array that may
lie at another address in the next run. A *gate* holds a CPU task until its arrays are valid on the host.

Only the thread that holds the `coordinator`'s lock touches the state here; `run` says what it needs of a running graph.
A new kind of copy goes in `lowering.coherence`, as does eviction, which picks by `Lifetimes.next_use`. A new assumption
made while lowering needs a guard in `replay.guards`.
"""
