"""Runs a scenario's threads one step at a time, in an order that is chosen rather than left to chance.

Left alone, a thread runs until it waits or ends, and then the next in turn does. A *schedule* lists the departures
from that: "12:b" runs thread b at step 12, and "12:!b" also freezes the thread that was running. A frozen thread
thaws only when no other can move. Taking over from a thread that could go on, or timing a wait out while some thread
could run, is a *preemption*; the bound on them is from Musuvathi and Qadeer's CHESS (2007).
"""

import random
import traceback
from collections import deque
from pathlib import Path

from greenlet import getcurrent, greenlet

STEP_LIMIT = 20_000  # many times the longest scenario


class Stuck(AssertionError):
    pass


class Failure(AssertionError):
    def __init__(self, schedule, cause, story):
        self.schedule = " ".join(f"{step}:{choice}" for step, choice in schedule.items())
        self.cause = cause
        super().__init__(f"{cause!r}\n{story}\nReplay with EXPLORE_SCHEDULE='{self.schedule}'")


class Thread(greenlet):
    until = None  # what it waits for
    timed = False

    def commit_stores(self):
        """Those that a `BufferedAtomic` has kept from the other threads."""
        for atomic, value in self.stores.items():
            atomic.value = value
        self.stores.clear()

    def place(self):
        frames = [frame for frame, _ in traceback.walk_stack(self.gr_frame)] if self.gr_frame else []
        frames = [frame for frame in frames if Path(frame.f_code.co_filename).parts[-3:-1] == ("taskgraph", "core")]
        return " < ".join(f"{Path(f.f_code.co_filename).name}:{f.f_lineno} {f.f_code.co_name}" for f in frames[:3])


class Execution:
    """One run of a scenario. Only what happens while `exploring` is varied; setting up and checking are not."""

    def __init__(self, policy, story=None):
        self.policy, self.story = policy, story
        self.steps = self.horizon = 0  # the policy has nothing to say before the horizon
        self.threads = []
        self.running = self.frozen = self.while_frozen = None
        self.exploring = False
        self._hub = getcurrent()

    def step(self):
        """Comes before each access to shared memory."""
        self.steps += 1
        if self.steps >= self.horizon:
            self._pass_control()

    def wait(self, until, timed=False):
        """A step that needs `until()`. Returns False if it timed out."""
        self.drain_stores()
        self.steps += 1
        if self.steps >= self.horizon or not until():
            thread = self.running
            thread.until, thread.timed = until, timed
            self._pass_control()
            thread.until, thread.timed = None, False
        return until()

    def drain_stores(self):
        if self.running.stores:
            self.step()
            self.running.commit_stores()

    def spawn(self, name, function):
        thread = Thread(lambda: (function(), self.drain_stores()), self._hub)
        thread.name, thread.stores = name, {}
        self.threads.append(thread)
        return thread

    def join(self, threads):
        self.wait(lambda: all(thread.dead for thread in threads))

    def explore(self, on=True):
        self.exploring, self.horizon = on, 0

    def together(self, while_frozen=None, **functions):
        """Explores these threads. `while_frozen(name)` is called once all but a frozen one have done what they can."""
        self.while_frozen = while_frozen
        threads = [self.spawn(name, function) for name, function in functions.items()]
        self.explore()
        self.join(threads)
        self.explore(False)

    def run(self, scenario):
        main = self.running = self.spawn("main", lambda: scenario(self))
        try:
            while not main.dead:
                previous, self.running = self.running, self._next_thread()
                if self.story is not None and previous is not self.running:
                    state = "ended" if previous.dead else "waits" if previous.until else "stopped"
                    self.story.append(f"{self.steps:5} {previous.name} {state} {previous.place()}".rstrip())
                self.running.switch()
                self.steps += self.running.dead
        finally:
            for thread in self.threads:
                thread.throw()

    def _pass_control(self):
        if self.steps >= STEP_LIMIT:
            raise Stuck(f"livelock: {self.running.name} is still going after {STEP_LIMIT} steps")
        if getcurrent() is not self._hub:  # which runs `while_frozen`
            self._hub.switch()

    def _next_thread(self):
        turn = self.threads.index(self.running)
        alive = [t for t in self.threads[turn:] + self.threads[:turn] if not t.dead and t is not self.frozen]
        ready = [t for t in alive if t.until is None or t.until()]
        dozing = [t for t in alive if t.timed and t not in ready]
        if not ready:
            ready, dozing = dozing, []
        if not ready:
            return self._thaw(alive)
        if not self.exploring:
            self.horizon = STEP_LIMIT
            return ready[0]
        could_go_on = ready[0] is self.running and not self.running.timed
        free, preempting = ([], ready[1:] + dozing) if could_go_on else (ready[1:], dozing)
        choice, self.horizon = self.policy.choose(self.steps, free, preempting, could_go_on)
        if choice is None:
            return ready[0]
        if choice.startswith("!"):
            self.frozen = self.running
        (chosen,) = (t for t in ready + dozing if t.name == choice.lstrip("!"))
        return chosen

    def _thaw(self, waiting):
        if self.frozen is None:
            raise Stuck("deadlock: " + "; ".join(f"{t.name} waits {t.place()}".rstrip() for t in waiting))
        thread, self.frozen = self.frozen, None
        if self.while_frozen:
            self.while_frozen(thread.name)
        self.horizon = 0
        return thread


class Scripted:
    """Follows a schedule, and then notes each way of going on from it that the budget allows."""

    def __init__(self, schedule, preemptions=0, freezes=0):
        self.schedule, self.preemptions, self.freezes = schedule, preemptions, freezes
        self._ahead = deque(schedule)
        self.branches = []

    def choose(self, step, free, preempting, can_freeze):
        choice = None
        if self._ahead:
            if self._ahead[0] == step:
                choice = self.schedule[self._ahead.popleft()]
        else:
            self._branch(step, "", free, self.preemptions, self.freezes)
            self._branch(step, "", preempting, self.preemptions - 1, self.freezes)
            self._branch(step, "!", preempting if can_freeze else [], self.preemptions, self.freezes - 1)
        if self._ahead:
            return choice, self._ahead[0]
        return choice, 0 if self.preemptions or self.freezes else STEP_LIMIT

    def _branch(self, step, mark, threads, preemptions, freezes):
        if preemptions >= 0 and freezes >= 0:
            self.branches += [({**self.schedule, step: mark + t.name}, preemptions, freezes) for t in threads]


class Sampled:
    """Preempts at random. Some seeds switch at almost every step, and some leave a thread behind for laps."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.mean_gap = self.random.choice((2, 5, 12, 30, 80))
        self.schedule = {}

    def choose(self, step, free, preempting, can_freeze):
        choice = self.random.choice([None, *free, *preempting])
        if choice is not None:
            self.schedule[step] = choice = choice.name
        return choice, step + 1 + int(self.random.expovariate(1 / self.mean_gap))


def exhaust(scenario, preemptions, freezes=0):
    """Tries every schedule within the bounds, and returns how many there were."""
    pending, count = [({}, preemptions, freezes)], 0
    while pending:
        policy = Scripted(*pending.pop())
        _attempt(scenario, policy)
        pending += policy.branches
        count += 1
    return count


def sample(scenario, count):
    for seed in range(count):
        _attempt(scenario, Sampled(seed))
    return count


def replay(scenario, text):
    _attempt(scenario, Scripted({int(step): choice for step, choice in (word.split(":") for word in text.split())}))


def _attempt(scenario, policy):
    try:
        Execution(policy).run(scenario)
    except AssertionError as cause:
        story = []
        try:
            Execution(Scripted(policy.schedule), story).run(scenario)
        except AssertionError:
            raise Failure(policy.schedule, cause, "\n".join(story[-40:])) from cause
        raise RuntimeError("the scenario isn't deterministic: its failure didn't replay") from cause
