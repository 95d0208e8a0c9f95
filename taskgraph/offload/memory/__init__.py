"""What the devices hold. The `directory` owns the replicas and their states, and each `allocator` a device's blocks.

The other modules are immutable values: sets of host addresses (`ranges`), the view that a buffer is a copy of
(`frames`), and the arrays of a `resident` block (`holds`).
"""
