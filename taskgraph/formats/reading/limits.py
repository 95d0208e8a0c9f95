"""The most that a file may hold. Each limit is checked before the work that it guards."""

from taskgraph.errors import GraphError

FILE_BYTES = 128 << 20
TASKS = 1_000_000
EDGES = 5_000_000
DEPTH = 100  # of subgraphs, or of JSON's arrays and objects
SUBGRAPHS = 1_000_000  # that have names, and so must be remembered
JSON_VALUES = 2_000_000
JSON_VALUES_PER_TASK = 5_000  # on top of those: enough for the densest graph within the limit on edges
EDGE_BYTES = 2**63 - 1


def too_many(what: str, limit: int) -> GraphError:
    return GraphError(f"it has more than {limit:,} {what}, which is the limit")
