"""Where the tasks with a choice of devices run.

While costs are being found out, each such task is placed as it becomes ready (`balancing`). Once a run has had nothing
more to find out, its decisions are kept for the plan (`settling`), and later runs pay nothing for them.
"""
