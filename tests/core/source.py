"""Loads the core's own source files as plain Python, with stand-ins for the modules that touch the machine."""

import builtins
import functools
from pathlib import Path
from types import ModuleType, SimpleNamespace

from taskgraph.core import atomics, pointers, structs, system
from tests.core.memory import Heap

PACKAGE = "taskgraph.core"
FOLDER = Path(structs.__file__).parent


class Machine:
    """Memory, locks, the GIL and clocks, for one execution."""

    def __init__(self, execution, buffered, has_gil):
        self.execution, self.buffered = execution, buffered
        self.heap = Heap(execution, buffered)
        self.has_gil = has_gil  # without one, any number of threads can be attached
        self.attached = set()
        self.tick_ns = 30_000  # by each reading of the clock: a spin is two rounds, and the second can see a stall
        self._clocks = {}
        self._held = set()

    def fence(self, order):
        if order == atomics.SEQ_CST:
            self.execution.drain_stores()

    def now_ns(self):
        thread = self.execution.running
        self._clocks[thread] = self._clocks.get(thread, 0) + self.tick_ns
        return self._clocks[thread]

    def new_lock(self):
        return self.heap.allocate(1)

    def acquire_lock(self, lock, microseconds, interruptible):
        acquired = self.execution.wait(lambda: lock not in self._held, timed=microseconds != system.FOREVER)
        self.heap.block_at(lock).check(lock, 1)
        self._held.add(lock)
        return int(acquired)

    def release_lock(self, lock):
        self.execution.drain_stores()
        self.heap.block_at(lock).touch()
        assert lock in self._held, "released a lock that wasn't held"
        self._held.remove(lock)

    def take_gil(self, thread_state=0):
        self.execution.wait(lambda: not (self.has_gil and self.attached))
        self.attached.add(self.execution.running)

    def release_gil(self):
        self.execution.drain_stores()
        assert self.execution.running in self.attached, "released a GIL that it didn't hold"
        self.attached.remove(self.execution.running)
        return 0


@functools.cache
def _compiled(text, path):
    return compile(text, path, "exec")


def _same(function):
    return function


def _nothing(*args):
    pass


class Core:
    """`core.deque` is taskgraph/core/deque.py, and so on. `edit` is (module, old text, new text), to seed a bug.

    `build` is "gil"; "free", for a free-threaded CPython; or "free with gil", for one whose GIL has been switched on.
    """

    def __init__(self, edit=None, build="gil"):
        self.machine, self.build = None, build
        self._texts = {}
        if edit:
            name, old, new = edit
            text = self._text(name)
            if text.count(old) != 1:
                raise LookupError(f"{name}.py has {old!r} {text.count(old)} times, not once: update this seeded bug")
            self._texts[name] = text.replace(old, new)

        self.structs = structs
        self.jit = SimpleNamespace(compiled=_same, inlined=_same, entry=_same)
        orders = {name: getattr(atomics, name) for name in ("RELAXED", "ACQUIRE", "RELEASE", "ACQ_REL", "SEQ_CST")}
        self.atomics = SimpleNamespace(
            **orders, pause=_nothing, prefetch_for_write=_nothing, **self._of_machine("fence")
        )
        self.pointers = SimpleNamespace(
            BYTES=pointers.BYTES,
            WORD=pointers.WORD,
            view=lambda struct, address: self.machine.heap.view(struct, address),
            address_of=lambda pointer: pointer._address,
            size_of=lambda struct: struct.SIZE,
        )
        self.system = SimpleNamespace(
            FOREVER=system.FOREVER,
            allocate=lambda size: self.machine.heap.allocate(size),
            reallocate=lambda address, size: self.machine.heap.reallocate(address, size),
            free=lambda address: self.machine.heap.free(address),
            free_lock=lambda lock: self.machine.heap.free(lock),
            stack_words=lambda count: [0] * count,
            yield_processor=_nothing,
            **self._of_machine("new_lock", "acquire_lock", "release_lock", "now_ns"),
        )
        self.cpython = SimpleNamespace(
            Object=int, NULL=0, FREE_THREADED=build != "gil", **self._of_machine("take_gil", "release_gil")
        )

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        module = ModuleType(name)
        module.__builtins__ = {**vars(builtins), "__import__": self._import}
        exec(_compiled(self._text(name), str(FOLDER / f"{name}.py")), vars(module))
        setattr(self, name, module)
        return module

    def bind(self, scenario, buffered):
        def on_new_machine(execution):
            self.machine = Machine(execution, buffered, has_gil=self.build != "free")
            scenario(self, execution)

        return on_new_machine

    def _of_machine(self, *names):
        return {name: lambda *args, name=name: getattr(self.machine, name)(*args) for name in names}

    def _text(self, name):
        return self._texts.get(name) or (FOLDER / f"{name}.py").read_text(encoding="utf-8")

    def _import(self, name, *rest):
        if name == PACKAGE:
            return self
        if name.startswith(PACKAGE + "."):
            return getattr(self, name.removeprefix(PACKAGE + "."))
        return __import__(name, *rest)
