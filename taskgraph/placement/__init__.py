"""Placement: which device runs a task that may run on several, decided while a runtime runs the graph.

A *site* is the CPU workers or one device, and a task's *candidates* are the sites that may run it. While costs are
being measured, the scheduler in `offload` asks a placer about each task as it becomes ready. Once a run has had nothing
left to measure, the placement *settles*: its decisions are kept for the plan, and later runs ask nothing.

    For each runtime
        catalogue, sites    the devices, and which of them an `on=` names
        placer, protocols   the interface that the scheduler calls, and the "eager" policy
        cost_placer, queues every other policy; owns the ready tasks that have no site yet
        learning            measures calls and copies, and writes the times to `costs`
        prediction          what one ready task would cost at each candidate
    For each plan on a runtime
        choices             each task's candidates; holds the state of the next two
        lookahead           what the rest of the graph would cost after each task, from `scheduling`
        settling            when to keep a placement, and when to drop it
    For the process
        calibration         when to send a task to a device just to measure it

A new term in a task's cost goes in `prediction`. A policy that plans the whole graph goes in `scheduling.policies`, and
needs no change here.
"""
