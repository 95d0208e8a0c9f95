"""The path from a ready task to a device, and back. `docs/architecture.md` follows one graph along it.

    routing ─▶ segments ─▶ binding ─▶ lower ─▶ a recording ─▶ a batch ─▶ the issue loop ─▶ the executor
                                       │            │
                                   directory ◀──────┘  replayed while its guards hold

Only the thread that holds the coordinator's lock touches the state here.
"""
