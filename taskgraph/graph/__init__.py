"""What to run: graphs, tasks, marks and operators.

`Graph.add` passes a call to `calls`, which finds the data that it uses, with `arguments` and `functions`. `insertion`
then appends it to the graph's `table`. No edge is inferred here: `regions`, `parts` and `stores` only say which data
overlap, for the planner to ask later.
"""
