"""Decides what each device does next. The `scheduler` owns the ready segments, each with a `cursor`.

`batching` makes a segment's next batch, with kernels from the `builder`. Three modules hold tasks back: `gates` until a
CPU task's arrays are on the host, `throttle` while the devices have a backlog, and `reconfiguration` until a bitstream
is loaded. (`taskgraph.scheduling` is another thing: it plans a whole schedule ahead of time.)
"""
