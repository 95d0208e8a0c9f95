"""Why a run was slow, in plain words.

Each rule looks for one symptom in the run's `Analysis`, and yields `Advice` only if the symptom took a fair share of
the run. The text quotes the measurement, and where the cause is inferred rather than seen, it says so.

Most rules build a mask over the run's moments. For example, `(copying > 0) & (running == 0)` selects the moments when a
device copied with no kernel running, and `_exposed_copies` speaks if they add up to a quarter of the run and to more
than half of the copying.

A new rule about one device goes in `_RULES`. `_handovers` and `_idle` come last, since they cover what the others miss.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.formats.text import counted, duration, shortened, size
from taskgraph.observe.analysis import Activity, Intervals, Times
from taskgraph.observe.record import DeviceRecord, Record

_MANY = 20  # tasks or copies: fewer don't make a pattern
_NOTABLE, _LARGE, _DOMINANT = 0.1, 0.25, 0.4  # shares of the run
_SMALL_TASK = 4  # a task is small if it takes less than this many times its start-up gap
_MAX_CPU_START_NS, _MAX_START_NS = 50_000, 1_000_000  # a longer gap isn't the scheduler's own time
_TINY_NS = 1_000  # the clock's readings, and part of the scheduler's work, lie inside a span this short
_BRIEF_NS = 500_000  # waits that add up to less aren't worth a sentence
_SMALL_COPY = 64 << 10  # bytes, on a link of unknown speed
_LONG_NS = 5_000_000  # less than this may be the operating system's doing
_ONE_CORE = 0.6, 1.25  # cores. With fewer, tasks sleep or wait for I/O; with more, they run in parallel
_ASLEEP = 0.2  # cores


class Advice(NamedTuple):
    kind: str
    title: str
    text: str
    cost_ns: int  # the time that it concerns
    window: tuple[int, int]  # where to look
    device: str = ""  # if it is about one


def advise(record: Record) -> list[Advice]:
    """All the advice for a run, the costliest first."""
    if record.end_ns <= record.start_ns:
        return []
    found = [*_whole_runs(record), *_serial(record)]
    for device in record.devices:
        activity = record.analysis.devices[device.name]
        said = [advice for rule in _RULES for advice in rule(record, device, activity)]
        said += _handovers(record, device, activity, _gaps_explained(said))
        found += (advice._replace(device=device.name) for advice in said)
    found += _idle(record, _gaps_explained(found))
    return sorted(found, key=lambda advice: -advice.cost_ns)


def _gaps_explained(found: list[Advice]) -> int:
    return sum(advice.cost_ns for advice in found if advice.kind in ("small tasks", "late start", "handovers"))


def _small_tasks(record: Record, device: DeviceRecord, activity: Activity) -> Iterator[Advice]:
    if len(activity.tasks) < _MANY:
        return
    gaps = _gaps(record, activity)
    on_cpu = device.name.startswith("cpu:")
    usual = min(np.sort(gaps)[-2 - len(gaps) // 50], _MAX_CPU_START_NS if on_cpu else _MAX_START_NS)
    gaps = np.minimum(gaps, usual)  # a longer gap is a build, or a busy machine
    lengths = np.array([record.analysis.duration[task] for task in activity.tasks])
    small = lengths < _SMALL_TASK * gaps.mean()
    lost = int(gaps[small].sum())
    if small.sum() < _MANY or _share(record, lost) < _NOTABLE:
        if on_cpu and record.cpu_ns is not None:
            yield from _tiny_tasks(record, device, activity, lengths)
        return
    remedy = "Give each task more to do" + ("." if on_cpu else ", or leave these on the CPU.")
    if _is_simulated_live(record, device):
        remedy += " On a simulated device, starting includes the host's time to simulate the kernel."
    yield Advice(
        "small tasks",
        f"Tasks are too small for {device.label}",
        f"{_tasks_taking(record, activity, lengths, small)}, and starting each took another "
        f"{duration(gaps[small].mean())}: {_of_run(record, lost)} in all, which is the scheduler's own time. {remedy}",
        lost,
        _extent(Intervals(activity.waits.ends, activity.waits.ends + lengths).where(small)),
    )


def _tiny_tasks(record: Record, device: DeviceRecord, activity: Activity, lengths: Times) -> Iterator[Advice]:
    """Compiled tasks may follow each other with almost no gap, and still be mostly overhead."""
    tiny = lengths < _TINY_NS
    spans = Intervals(activity.waits.ends, activity.waits.ends + lengths).where(tiny)
    lost = record.analysis.total(spans.open_at(record.analysis.moments) > 0)
    if tiny.sum() >= _MANY and _share(record, lost) >= _NOTABLE:
        yield Advice(
            "small tasks",
            f"Tasks are too small for {device.label}",
            f"{_tasks_taking(record, activity, lengths, tiny)}, and filled {_of_run(record, lost)}. Under a "
            "microsecond, a good part of a task's time is the scheduler's own, and the trace's. Give each task more "
            "to do.",
            lost,
            _extent(spans),
        )


def _tasks_taking(record: Record, activity: Activity, lengths: Times, chosen: NDArray[np.bool_]) -> str:
    functions = Counter(record.tasks.functions[task] for task in np.array(activity.tasks)[chosen].tolist())
    mostly = _quoted(functions.most_common(1)[0][0])
    return f"{counted(int(chosen.sum()), 'task')}, mostly {mostly}, took {duration(lengths[chosen].mean())} each"


def _handovers(record: Record, device: DeviceRecord, activity: Activity, explained_ns: int) -> Iterator[Advice]:
    """All the time that a device sat idle with work ready, unless other advice accounts for most of it."""
    if not activity.tasks or device.name.startswith("cpu:"):
        return
    analysis = record.analysis
    free = np.array([task not in record.tasks.contending for task in activity.tasks], bool)
    stalled = (activity.waits.where(free).open_at(analysis.moments) > 0) & (activity.running + activity.loading == 0)
    stalled &= sum(other.copying for other in analysis.devices.values()) == 0  # its data may be on its way
    lost = analysis.total(stalled)
    if lost < _BRIEF_NS or _share(record, lost) < _LARGE or explained_ns > lost / 2:
        return
    gaps = _stretches(record, stalled).lengths
    if _is_simulated_live(record, device):
        cause = "That is the scheduler's own time, and the host's time to simulate the kernels."
    elif record.cpu_ns is None:
        cause = "In a simulation, that is the policy's plan: it kept the device for other tasks. Try another policy."
    elif gaps[gaps > _LONG_NS].sum() > lost / 2:
        cause = "Gaps this long are usually kernels being built, another run on the device, or a busy machine."
    else:
        cause = (
            "Unless another run had the device, that is the scheduler's own time: noticing that a task has ended, and "
            "enqueuing the next. Use fewer, longer kernels, with fewer CPU tasks between them."
        )
    yield Advice(
        "handovers",
        f"Work waited for {device.label} between tasks",
        f"It did nothing for {_of_run(record, lost)} although a task was ready, in {counted(len(gaps), 'gap')} of "
        f"about {duration(gaps.mean())}. {cause}",
        lost,
        _longest(record, stalled),
    )


def _late_start(record: Record, device: DeviceRecord, activity: Activity) -> Iterator[Advice]:
    if not activity.tasks or device.name.startswith("cpu:"):
        return
    analysis = record.analysis
    stalled = (activity.queued > 0) & (activity.running + activity.copying + activity.loading == 0)
    start, end = _longest(record, stalled)
    elsewhere = sum(other.copying for other in analysis.devices.values()) > 0  # its data may be on its way
    lost = analysis.total((analysis.moments >= start) & (analysis.moments < end) & ~elsewhere)
    waiting = np.flatnonzero((activity.waits.starts < end) & (activity.waits.ends >= end)).tolist()
    free = [activity.tasks[i] for i in waiting if activity.tasks[i] not in record.tasks.contending]
    if free and lost >= _LONG_NS and _share(record, lost) >= _LARGE:
        cause = (
            "Usually the device was being opened or a kernel built, which happens once: measure a second run on the "
            "same runtime. Otherwise another run had the device."
        )
        if _is_simulated_live(record, device):
            cause = (
                "The host computes a simulated kernel's results before its span, which can take far longer than the "
                "device would; so judge it by its busy time, not by the run's. A first run also opens the device."
            )
        yield Advice(
            "late start",
            f"Work waited for {device.label} while it sat idle",
            f"It did nothing for {_of_run(record, lost)} although {_quoted(record.tasks.names[free[0]])} was ready. "
            + cause,
            lost,
            (start, end),
        )


def _small_copies(record: Record, device: DeviceRecord, activity: Activity) -> Iterator[Advice]:
    nbytes, lengths = np.array([span.nbytes for span in activity.copies], np.int64), activity.moving.lengths
    small = nbytes < _SMALL_COPY
    if device.bandwidth:  # then it is small if moving the bytes is the lesser part of its time
        small = (nbytes < 16 * _SMALL_COPY) & (nbytes / device.bandwidth * 1e9 < lengths / 2)
    if small.sum() < _MANY:
        return
    copies = activity.moving.where(small)
    lost = record.analysis.total((copies.open_at(record.analysis.moments) > 0) & (activity.running == 0))
    if _share(record, lost) >= _NOTABLE:
        rate = size(int(nbytes[small].sum() * 1e9 / lengths[small].sum()))
        link = f", on a link of {size(int(device.bandwidth))}/s" if device.bandwidth else ""
        yield Advice(
            "small copies",
            f"Copies are too small for {device.label}",
            f"{int(small.sum()):,} copies of about {size(int(np.median(nbytes[small])))} held it up for "
            f"{_of_run(record, lost)}, and moved only {rate}/s{link}. Each copy has a fixed cost, so use fewer, "
            "larger arrays.",
            lost,
            _extent(copies),
        )


def _exposed_copies(record: Record, device: DeviceRecord, activity: Activity) -> Iterator[Advice]:
    analysis = record.analysis
    exposed = (activity.copying > 0) & (activity.running == 0)
    lost, copying, computing = map(analysis.total, (exposed, activity.copying > 0, activity.running > 0))
    if _share(record, lost) < _LARGE or lost <= copying / 2:
        return
    if computing < copying / 4:
        remedy = (
            f"It computed for only {duration(computing)}, too little to hide them behind. Do more with the data while "
            "it is there, keep it there between runs with rt.resident, or leave this work on the CPU."
        )
    elif device.streams == 1:
        remedy = "With streams=1 nothing on it overlaps; give its executor more streams."
    else:
        remedy = (
            "Split the data into independent pieces, or use rt.stream, so that one piece is copied while another "
            "is computed."
        )
    yield Advice(
        "exposed copies",
        f"Copies are not hidden on {device.label}",
        f"It spent {_of_run(record, lost)} copying with no kernel running; compute hid {1 - lost / copying:.0%} of "
        f"its copy time. {remedy}",
        lost,
        _extent(activity.moving),
    )


def _spills(record: Record, device: DeviceRecord, activity: Activity) -> Iterator[Advice]:
    counters = record.memory.get(device.name)
    copying = record.analysis.total(activity.copying > 0)
    if counters is not None and counters.spills and _share(record, copying) >= _NOTABLE:
        yield Advice(
            "spills",
            f"Memory ran short on {device.label}",
            f"{counted(counters.spills, 'array')} had to be copied out to make room within its "
            f"{size(counters.limit)}, and all its copies took {_of_run(record, copying)}. Raise its memory=, or finish "
            "with each piece of data before starting on the next.",
            copying,
            _extent(activity.moving),
        )


def _loads(record: Record, device: DeviceRecord, activity: Activity) -> Iterator[Advice]:
    lost = record.analysis.total(activity.loading > 0)
    if _share(record, lost) >= _NOTABLE:
        yield Advice(
            "loads",
            f"Bitstreams were loaded on {device.label}",
            f"{counted(len(activity.loads.starts), 'load')} took {_of_run(record, lost)}, and each emptied the device. "
            "Put kernels that take turns in one bitstream, or on a card each. A bitstream stays loaded between runs.",
            lost,
            _extent(activity.loads),
        )


def _contention(record: Record, device: DeviceRecord, activity: Activity) -> Iterator[Advice]:
    analysis, contending = record.analysis, record.tasks.contending
    if not contending or device.slots < 2:
        return
    waiting = activity.waits.where(np.array([task in contending for task in activity.tasks], bool))
    holding = activity.computing.where(np.array([span.task in contending for span in activity.computes], bool))
    holding = holding.where(holding.lengths > _MAX_CPU_START_NS)  # a shorter one is over before a worker can join
    stuck = (waiting.open_at(analysis.moments) > 0) & (holding.open_at(analysis.moments) > 0)
    stuck &= activity.running < device.slots
    lost = analysis.total(stuck)
    if lost >= _LONG_NS and _share(record, lost) >= _LARGE:
        yield Advice(
            "contention",
            "Tasks took turns with a resource",
            f"For {_of_run(record, lost)} a worker was free while tasks with needs= or tg.accumulate were ready and "
            f"others of them ran, mostly {_busiest(record, stuck)[0]}. Raise the resource's capacity, or move the work "
            "that doesn't need it into tasks of its own. If there was capacity to spare, they were holding the GIL.",
            lost,
            _longest(record, stuck),
        )


def _blocked_workers(record: Record, device: DeviceRecord, activity: Activity) -> Iterator[Advice]:
    if record.cpu_ns is None or not device.name.startswith("cpu:"):
        return
    free = np.array([task not in record.tasks.contending for task in activity.tasks], bool)
    full = (activity.running >= device.slots) & (activity.waits.where(free).open_at(record.analysis.moments) > 0)
    lost = record.analysis.total(full)
    if lost >= 4 * _LONG_NS and _share(record, lost) >= _DOMINANT and record.cpu_ns < _ASLEEP * lost:
        yield Advice(
            "blocked workers",
            "Workers were waiting, not computing",
            f"For {_of_run(record, lost)} every worker was in a task and more were ready, yet the process used at most "
            f"{record.cpu_ns / lost:.2f} cores. If {_busiest(record, full)[0]} slept or waited for I/O, give "
            f"CPUExecutor more than its {counted(device.slots, 'thread')}. Otherwise other programs had the cores.",
            lost,
            _longest(record, full),
        )


def _gil(record: Record, device: DeviceRecord, activity: Activity) -> Iterator[Advice]:
    """Spans can't show this: a task that waits for the GIL looks busy. The process's CPU time does."""
    if record.cpu_ns is None or device.slots < 2:
        return
    analysis, tasks = record.analysis, record.tasks
    python = np.array([span.task >= 0 and tasks.python[span.task] for span in activity.computes], bool)
    free = np.array([tasks.python[task] and task not in tasks.contending for task in activity.tasks], bool)
    running = activity.computing.where(python).open_at(analysis.moments)
    wanted = np.minimum(running + activity.waits.where(free).open_at(analysis.moments), device.slots)
    stretch = (running > 0) & (wanted > 1)
    lost = analysis.total(stretch)
    if lost < 4 * _LONG_NS or _share(record, lost) < _LARGE:
        return
    # CPU time is known only for the whole run. The stretch had at most what the compiled tasks left, and at least what
    # all other work did (devices may be using the CPU too). The verdict needs both bounds to agree.
    most = (record.cpu_ns - int(activity.computing.where(~python).lengths.sum())) / lost
    others = sum(analysis.total(other.running + other.copying) for other in analysis.devices.values())
    least = (record.cpu_ns - others + analysis.total(running * stretch)) / lost
    if least >= _ONE_CORE[0] and most <= _ONE_CORE[1]:
        yield Advice(
            "gil",
            "Python tasks took turns with the GIL",
            f"For {_of_run(record, lost)} there was Python work for {analysis.total(wanted * stretch) / lost:.1f} "
            f"workers, mostly {_busiest(record, stretch)[0]}, yet the process used about {most:.1f} cores. Compile "
            "them with numba's @njit, move their loops into NumPy, or add them with on='process'. If they do "
            "release the GIL, then a lock or another program held them up.",
            lost,
            _longest(record, stretch),
        )


_RULES = _small_tasks, _late_start, _small_copies, _exposed_copies, _spills, _loads, _contention, _blocked_workers, _gil


def _whole_runs(record: Record) -> Iterator[Advice]:
    """A run that waited for all of another, though much of its own work didn't use what they share."""
    analysis = record.analysis
    if not record.sharing or sum(device.slots for device in record.devices) < 2:
        return
    running = np.sum([activity.running for activity in analysis.devices.values()], axis=0)
    needed = np.zeros(len(analysis.moments), bool)
    for activity in analysis.devices.values():
        shares = np.array([span.task in record.sharing for span in activity.computes], bool)
        needed |= activity.computing.where(shares).open_at(analysis.moments) > 0
    free = (running > 0) & ~needed & (running < sum(device.slots for device in record.devices))
    lost = analysis.total(free)
    if lost >= _BRIEF_NS and _share(record, lost) >= _LARGE:
        first, others = _quoted(record.tasks.names[min(record.sharing)]), len(record.sharing) - 1
        who = f"{first} and {counted(others, 'other task')} use" if others else f"{first} uses"
        yield Advice(
            "whole runs",
            "Runs took turns as a whole",
            f"This run shares written data with the one before it, so it couldn't start until that had ended. But only "
            f"{who} that data, and {_of_run(record, lost)} went on other tasks, with a worker or a device free. With "
            "pipelined=True, for stream or submit, only the tasks that use it wait.",
            lost,
            _longest(record, free),
        )


def _serial(record: Record) -> Iterator[Advice]:
    analysis = record.analysis
    slots = sum(device.slots for device in record.devices)
    if slots < 2 or sum(len(activity.tasks) for activity in analysis.devices.values()) < 2:
        return
    running = np.sum([activity.running for activity in analysis.devices.values()], axis=0)
    queued = np.sum([activity.queued for activity in analysis.devices.values()], axis=0)
    alone = (running == 1) & (queued == 0)
    lost = analysis.total(alone)
    if _share(record, lost) >= _DOMINANT:
        who, time = _busiest(record, alone)
        yield Advice(
            "serial",
            "A serial bottleneck",
            f"For {_of_run(record, lost)} one task ran and no other was ready, so more workers or devices won't help. "
            f"{duration(time)} of that was {who}. Speed that up, split it, or remove the dependencies on it.",
            lost,
            _longest(record, alone),
        )


def _idle(record: Record, explained_ns: int) -> Iterator[Advice]:
    """The time that no span covers, unless other advice accounts for most of it."""
    devices = record.analysis.devices
    idle = np.sum([each.running + each.copying + each.loading for each in devices.values()], axis=0) == 0
    lost = record.analysis.total(idle)
    if lost < _BRIEF_NS or _share(record, lost) < _DOMINANT or explained_ns > lost / 2:
        return
    gaps = _stretches(record, idle).lengths
    brief = gaps[gaps < _MAX_START_NS]
    if brief.sum() - explained_ns > lost / 2 and record.cpu_ns is not None and not record.tasks.contending:
        yield Advice(
            "scheduler",
            "The scheduler's own time",
            f"For {_of_run(record, lost)} no task ran and no copy was in flight, mostly in "
            f"{counted(len(brief), 'gap')} of about {duration(brief.mean())}. Gaps this short are usually "
            "the scheduler starting the run, handing tasks between threads and devices, and ending it. Give the run, "
            "and each task, more to do.",
            lost,
            _longest(record, idle),
        )
        return
    if lost < _LONG_NS:
        return
    causes = ["another run had the workers or devices", "the machine was busy with something else"]
    if any(graph.plan.is_pipelined for graph in record.graphs):
        causes.insert(0, "tasks waited for earlier pipelined runs to finish with data that they share")
    elif record.tasks.contending:
        causes.insert(0, "tasks waited for resources that another run held")
    if any(_is_simulated_live(record, d) and devices[d.name].tasks for d in record.devices):
        causes.insert(0, "the host was computing a simulated device's results, which is slower than the model")
    yield Advice(
        "idle",
        "Nothing was running",
        f"For {_of_run(record, lost)} no task ran and no copy was in flight. The trace can't show why. Perhaps "
        f"{'; or '.join(causes)}.",
        lost,
        _longest(record, idle),
    )


def _is_simulated_live(record: Record, device: DeviceRecord) -> bool:
    """A simulated device in a live run. In virtual time there is no host."""
    return device.simulated and record.cpu_ns is not None


def _gaps(record: Record, activity: Activity) -> Times:
    """By task of the device: for how long before its start it was ready, with nothing else there starting or ending."""
    ends = np.sort(
        np.concatenate([[record.start_ns], activity.computing.ends, activity.moving.ends, activity.loads.ends])
    )
    starts = activity.waits.ends
    since = np.maximum(activity.waits.starts, ends[np.maximum(np.searchsorted(ends, starts, "right") - 1, 0)])
    since[1:] = np.maximum(since[1:], starts[:-1])
    contending = np.array([task in record.tasks.contending for task in activity.tasks], bool)
    return np.where(contending, 0, np.maximum(starts - since, 0))


def _busiest(record: Record, moments: NDArray[np.bool_]) -> tuple[str, int]:
    """The function, or the one task, that ran most during these moments, and for how long."""
    analysis = record.analysis
    times = np.append(analysis.moments, record.end_ns)
    elapsed = np.concatenate([[0], np.cumsum(analysis.widths * moments)])
    by_function: dict[str, Counter[int]] = {}
    for activity in analysis.devices.values():
        starts, ends = (elapsed[np.searchsorted(times[:-1], edge)] for edge in activity.computing)
        for span, time in zip(activity.computes, (ends - starts).tolist(), strict=True):
            if time and span.task >= 0:
                by_function.setdefault(record.tasks.functions[span.task], Counter())[span.task] += time
    if not by_function:
        return "work outside the graph", 0
    function, tasks = max(by_function.items(), key=lambda item: item[1].total())
    task, time = tasks.most_common(1)[0]
    if time > 0.75 * tasks.total():
        return f"the task {_quoted(record.tasks.names[task])}", time
    return f"{len(tasks):,} calls of {_quoted(function)}", tasks.total()


def _stretches(record: Record, moments: NDArray[np.bool_]) -> Intervals:
    """The unbroken stretches of these moments."""
    times = np.append(record.analysis.moments, record.end_ns)
    edges = times[np.flatnonzero(np.diff(moments, prepend=False, append=False))]
    return Intervals(edges[::2], edges[1::2])


def _longest(record: Record, moments: NDArray[np.bool_]) -> tuple[int, int]:
    stretches = _stretches(record, moments)
    if not len(stretches.starts):
        return record.start_ns, record.start_ns
    longest = int(np.argmax(stretches.lengths))
    return int(stretches.starts[longest]), int(stretches.ends[longest])


def _extent(intervals: Intervals) -> tuple[int, int]:
    return int(intervals.starts.min()), int(intervals.ends.max())


def _share(record: Record, ns: int) -> float:
    return ns / (record.end_ns - record.start_ns)


def _of_run(record: Record, ns: int) -> str:
    return f"{duration(ns)} ({_share(record, ns):.0%} of the run)"


def _quoted(name: str) -> str:
    return f"'{shortened(name, 60)}'"
