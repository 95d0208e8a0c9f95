import gc
from concurrent.futures import ThreadPoolExecutor

from taskgraph.runtime.streaming import gc_state
from tests.helpers import PATIENCE, script


def test_only_the_collecting_thread_is_told_so_and_only_meanwhile():
    seen = []

    class Cycle:
        def __del__(self):
            seen.extend([gc_state.is_running_here(), other.submit(gc_state.is_running_here).result(PATIENCE)])

    gc_state.watch()
    with ThreadPoolExecutor(1) as other:
        other.submit(gc.collect).result(PATIENCE)
        cycle = Cycle()
        cycle.itself = cycle
        del cycle
        gc.collect()
    assert (seen, gc_state.is_running_here()) == ([True, False], False)


def test_a_ctrl_c_during_a_collection_is_not_lost_once_a_stream_has_been_used():
    source = """
import _thread, gc, taskgraph as tg
rt = tg.Runtime()  # kept: any finaliser written in Python, as a dropped pool has, would swallow the interrupt
list(rt.stream(tg.Graph(), []))
gc.collect()

class Cycle:
    __del__ = staticmethod(_thread.interrupt_main)

cycle = Cycle()
cycle.itself = cycle
try:
    del cycle
    gc.collect()
    print("lost")
except KeyboardInterrupt:
    print("interrupted")
"""
    assert script(source) == "interrupted\n"
