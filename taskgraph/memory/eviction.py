"""What leaves a full device: replicas that the host already has, then those it hasn't, the least lately used first."""

from collections.abc import Container, Iterable

from taskgraph.memory.replica import Replica


def victims(replicas: Iterable[Replica], nbytes: int, keep: Container[Replica | None]) -> list[Replica]:
    """Replicas that add up to `nbytes`, or all that can go if those are fewer. A kernel's operands can't."""
    clean: list[Replica] = []
    leaving: list[Replica] = []
    dirty: list[Replica] = []
    clean_bytes = 0
    for replica in replicas:
        if replica in keep:
            continue
        if replica.waiters is not None:
            leaving.append(replica)
        elif replica.block.holders == 1:
            (dirty if replica.dirty else clean).append(replica)
            clean_bytes += 0 if replica.dirty else replica.block.nbytes
            if clean_bytes >= nbytes:
                return clean
    chosen = []
    for replica in (*clean, *leaving, *dirty):
        if nbytes <= 0:
            break
        chosen.append(replica)
        nbytes -= replica.block.nbytes
    return chosen
