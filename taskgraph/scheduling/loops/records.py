"""The rows of the arrays that the scheduling loops read and write."""

import numpy as np

# Sorted by `after`. Edges that carry the same data share an `item`, which is copied to each device once; -1 is none.
EDGE = np.dtype([("before", "i8"), ("after", "i8"), ("item", "i8"), ("nbytes", "f8")])

TASK = np.dtype(
    [
        ("first_in", "i8"),  # with `end_in`, the range of its incoming edges
        ("end_in", "i8"),
        ("first_out", "i8"),  # with `end_out`, its range in the list of successors
        ("end_out", "i8"),
        ("priority", "f8"),
        ("real", "i8"),  # 0 for what takes no lane: joins, inputs, and the host's data at the start and the end
    ]
)

# Lanes and links are numbered together, as resources. A link of -1 carries any number of copies at once.
DEVICE = np.dtype(
    [(name, "i8") for name in ("first_lane", "end_lane", "link_in", "link_out")]
    + [(name, "f8") for name in ("per_byte_in", "per_byte_out", "latency", "overhead")]
    + [("hub", "i8")]  # the device that its incoming copies pass through, or -1
)

SLOT = np.dtype(
    [(name, "f8") for name in ("start", "end", "ready")]  # ready: when its last predecessor ended
    + [(name, "i8") for name in ("device", "lane", "waiting", "turn")]  # turn: its place in the order of decisions
)

# `earlier` links the copies of one item into a list. Row 0 is no copy, and its `earlier` counts the others.
COPY = np.dtype([("start", "f8"), ("end", "f8")] + [(name, "i8") for name in ("edge", "source", "target", "earlier")])
