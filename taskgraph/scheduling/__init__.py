"""Static scheduling: a device and a start time for every task of a graph, given the costs and a machine.

    communication  the bytes that pass along each edge
    cost_matrix    where each task may run, and for how long
    problem        `Problem`, which holds those two for a policy, and the `Schedule` that the policy returns
    policies       HEFT, CPOP, PEFT and the rest: each gives ranks and penalties to the list scheduler
    loops          that list scheduler, and the other loops that numba compiles

`simulation` reports a schedule as if it had run, and `placement` steers a real run by one. The queues of a real run's
devices are in `offload.scheduling`.

The only lasting state is the table of policies that users add. A new built-in policy is a file in `policies`, and a
name in its `BUILT_IN`.
"""
