"""Running graphs.

`Runtime._submit` takes a graph through these steps, and the user gets a `Run`:

1. The graph's cached plan becomes a program, with a routing if it may use `devices`.
2. A `Submission` holds what the whole run shares, such as its errors. An `Execution` holds the counters and values of
   one graph: the submitted one, or one that a task continues as (`continuation`).
3. `admission` starts the execution at once, or when the earlier runs that share written data with it have ended.
4. The `workers` run its tasks in compiled code, and call `hooks` for whatever needs Python: an operator, `resources`,
   a retry, a failure, or a task for `remote` or `coroutines`.
5. The last task to finish ends the execution, or starts the next pass of its `loop`.

`streaming` and `futures` submit runs on the user's behalf. `lifecycle` has the default runtime, exit and fork.
"""
