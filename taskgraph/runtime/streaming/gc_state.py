"""Whether the garbage collector is running on this thread.

Its callbacks here are all written in C. One written in Python would be where a Ctrl-C that came during a collection is
raised, and the collector would swallow it. Each is called with the phase, and a dict that is new each time.
"""

import gc
import threading
from collections import OrderedDict
from functools import partial
from typing import Any

_latest: OrderedDict[str, Any] = OrderedDict(start=None, stop=None)  # each phase's dict; the current phase is last
_latest_here = threading.local()
_CALLBACKS: list[Any] = [partial(setattr, _latest_here), _latest.__setitem__, _latest.move_to_end]


def watch() -> None:
    if _CALLBACKS[0] not in gc.callbacks:
        gc.callbacks.extend(_CALLBACKS)


def is_running_here() -> bool:
    """Only after `watch`."""
    try:
        phase = list(_latest)[-1]
    except RuntimeError:  # with no GIL, a collection on another thread has just reordered it
        return False
    return phase == "start" and getattr(_latest_here, "start", None) is _latest["start"]
