"""A pool of real workers on the model machine. Only the call of a task's function and the runtime's hooks are ours.

A graph is a string. "A>B A>c" has three tasks: capitals are compiled, and small letters are Python tasks.
"""

from collections import Counter
from itertools import pairwise


class ModelRun:
    def __init__(self, pool, graph, slot, failing, passes):
        heap, state = pool.core.machine.heap, pool.core.state
        chains = [word.split(">") for word in graph.split()]
        self.names = list(dict.fromkeys(name for chain in chains for name in chain))
        self.edges = [edge for chain in chains for edge in pairwise(chain)]
        self.failing, self.heap = failing, heap
        self.started, self.finished = [], []
        self.ends, self.users = 0, 2  # the submitter, and the workers

        successors = [[self.names.index(b) for a, b in self.edges if a == name] for name in self.names]
        in_degrees = Counter(after for _, after in self.edges)
        roots = sorted((name for name in self.names if not in_degrees[name]), key=str.islower)
        program = heap.new(
            state.Program,
            successor_bounds=[sum(map(len, successors[:task])) for task in range(len(self.names) + 1)],
            successors=[task for tasks in successors for task in tasks],
            call_of=[0] * len(self.names),
            operand_bounds=[0, 0],
            kinds=[state.PYTHON if name.islower() else state.COMPILED for name in self.names],
            routes=[state.TO_LANE if name.islower() else state.TO_WORKERS for name in self.names],
            roots=[self.names.index(name) for name in roots],
            worker_roots_end=sum(name.isupper() for name in roots),
            lane_roots_end=len(roots),
            roots_end=len(roots),
        )
        self.struct = heap.new(
            state.Run, program=program, owner=self, slot=slot, progress=heap.allocate(4 * len(self.names))
        )
        self.struct.stop = heap.new(state.StopFlag)
        self._allocations = [part._address for part in (program, self.struct.stop, self.struct.progress, self.struct)]
        self.struct.remaining.value = len(self.names)
        for task, name in enumerate(self.names):
            self.struct.progress[task].value = in_degrees[name]
        self.passes = passes
        if passes > 1:
            self.struct.passes = heap.new(
                state.Passes, until=-1, size=len(self.names), in_degrees=[in_degrees[name] for name in self.names]
            )
            self.struct.passes.most.value = passes
            self.struct.passes.value_count = sum(name.islower() for name in self.names)
            self._allocations.append(self.struct.passes._address)

    def let_go(self):
        """The memory goes as early as the runtime might free it."""
        self.users -= 1
        for address in self._allocations if self.users == 0 else ():
            self.heap.free(address)

    def expected(self):
        skipped = set()
        for _ in self.names:
            skipped |= {after for before, after in self.edges if before in skipped or before in self.failing}
        return sorted([*set(self.names) - skipped] * self.passes)


class ModelPool:
    """Tasks in `meeting` block until all of them have started, so each needs a worker, and a missed one deadlocks.

    Another thread finishes each task in `leaving`, as it would one that went to an event loop or a process.
    """

    def __init__(self, core, execution, workers, meeting="", asleep=True, leaving=""):
        self.leaving = set(leaving)
        self.core, self.execution, self.machine = core, execution, core.machine
        self.meeting, self.present = set(meeting), set()
        self.runs, self.threads, self.workers = [], [], []

        entry, state, heap = core.entry, core.state, core.machine.heap
        entry.MAX_WORKERS, entry.MAX_DEVICE_QUEUES, entry.QUEUE_CAPACITY, entry.DEQUE_CAPACITY = 8, 0, 8, 1
        entry.WAIT_SPIN_NS = 2 * self.machine.tick_ns
        core.compiled_tasks.ROOT_BATCH = 2
        core.compiled_tasks.SLICE = core.worker.SLICE = core.worker.OFFER_PERIOD = core.worker.SHORT_STREAK = 2
        core.compiled_tasks.call_compiled = self._call_compiled
        core.python_tasks._run_python = self._call_python
        for module in core.callbacks, core.worker, core.python_tasks, core.runs:
            module.notify = lambda hook, owner, *rest: hook(owner)
        core.runs._drop_values = lambda pool, run: None
        core.compiled_tasks.report_failure = lambda pool, run, task: None

        hooks = heap.new(state.Hooks, on_end=self._on_end, offer_gil=self._offer_gil)
        self.struct = heap.new(state.Pool, hooks=hooks, runs=[None] * 8)
        entry.open_pool(self.struct)
        self.struct.lane.is_parallel.value = int(core.build == "free")
        for _ in range(workers):
            self.add_worker()
        if asleep:
            execution.wait(lambda: all(thread.until and not thread.until() for thread in self.threads))

    def add_worker(self):
        worker = self.machine.heap.view(self.core.state.Worker, self.core.entry.add_worker(self.struct, 1))

        def work():
            self.machine.take_gil()
            self.core.entry.work(self.struct, worker)
            self.machine.release_gil()

        self.workers.append(worker)
        self.threads.append(self.execution.spawn(f"w{worker.index}", work))
        return worker

    def prepare(self, graph, failing="", passes=1):
        self.runs.append(ModelRun(self, graph, len(self.runs), set(failing), passes))
        return self.runs[-1]

    def submit(self, run, awaited=False, first=False, claiming=False):
        entry = self.core.entry
        self.machine.take_gil()
        manner = entry.FIRST if first else entry.CLAIMING if claiming else entry.AWAITED if awaited else entry.QUEUED
        if entry.start(self.struct, run.struct, manner):
            self._on_end(run)
        if first:
            entry.announce(self.struct)
        run.let_go()
        self.machine.release_gil()

    def wait(self, *runs):
        self.execution.wait(lambda: all(run.ends for run in runs))

    def close(self):
        for worker in self.workers:
            self.core.entry.retire(worker)
        self.execution.join(self.threads)
        self.execution.explore(False)
        for run in self.runs:
            assert (sorted(run.started), run.ends) == (run.expected(), 1), f"lost or doubled: {run.started} ran"
        idlers, lane = self.struct.idlers, self.struct.lane
        counts = [count.value for count in (idlers.searching, idlers.sleeping, lane.servers, lane.is_monitored)]
        assert counts == [0, 0, 0, 0], f"miscounted: searching, sleeping, servers and is_monitored are {counts}"
        hooks = self.struct.hooks
        self.core.entry.free_pool(self.struct)
        self.machine.heap.free(hooks._address)
        self.machine.heap.free(self.struct._address)
        self.machine.heap.assert_all_freed()

    def _call(self, run, task, has_gil):
        name = run.names[task]
        this_pass = run.started.count(name)
        assert len(run.finished) >= this_pass * len(run.names), f"{name} started too early for its pass"
        assert all(run.finished.count(a) > this_pass for a, b in run.edges if b == name), f"{name} started too early"
        assert has_gil == (self.execution.running in self.machine.attached), "wrong about the GIL"
        run.started.append(name)
        if name in self.meeting:
            self.present.add(name)
            if has_gil:
                self.machine.release_gil()
            self.execution.wait(lambda: self.present == self.meeting)
            if has_gil:
                self.machine.take_gil()
        run.finished.append(name)
        return name not in run.failing

    def _call_compiled(self, run, task):
        return self._call(run.owner, task, False)

    def _call_python(self, pool, worker, run, task, kind):
        owner, state = run.owner, self.core.state
        if not self._call(owner, task, True):
            return state.FAILED
        if owner.names[task] not in self.leaving:
            return state.DONE
        self.threads.append(self.execution.spawn(f"finisher of {owner.names[task]}", lambda: self._finish(run, task)))
        return state.RUNNING

    def _finish(self, run, task):
        self.machine.take_gil()
        if self.core.entry.finish(self.struct, run, task, self.core.state.DONE):
            self._on_end(run.owner)
        self.core.entry.announce(self.struct)
        self.machine.release_gil()

    def _on_end(self, run):
        run.ends += 1
        run.let_go()

    def _offer_gil(self, none):
        self.machine.release_gil()
        self.machine.take_gil()
