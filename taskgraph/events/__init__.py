"""`rt.events`: carries the events that workers write to the handlers and readers that asked for them.

    workers ─▶ rings (in `core`) ─▶ hub ─▶ filter ─▶ backlog ─▶ a handler thread, or `Reader.poll`

    events, options, event   what users see: `Events`, `EventOptions`, `Event`
    hub, staging             empties the rings and holds writers back; its lock guards every subscriber and backlog
    subscriber               a filter, a backlog and counts; `handlers` (with `loop`) and `reader` are the two kinds
    backlog, spill           one subscriber's unread events, and the four `overload=` policies
    chunk, batch             events in bulk, as undecoded records; `Batch` is the public view of those
    codes, filters           the numbers that stand for types and devices in a record, and tests on them
    recorder                 `tg.record_event`, for compiled tasks
    timings                  the times of a traced run's tasks, which bypass the rings

A new overload policy is a subclass of `Backlog`, listed in `BACKLOGS`. A new built-in type needs a code in `core.ring`,
a member of `EventType`, a case in `Chunk.decode`, and a writer: the core, or `runtime.emitter`.
"""
