"""What is recorded, under which names, and in what order."""

import enum
import gc
import random
import struct
import threading
import weakref
from collections import Counter

import numba
import numpy as np
import pytest

import taskgraph as tg
from executors import CPUExecutor, FPGAExecutor, NPUExecutor
from taskgraph.core import ring
from tests.helpers import PATIENCE, cpu, inc, nothing, script, throw

Type = tg.EventType
TINY = tg.EventOptions(ring_size=4)


@numba.njit
def idle(task):
    pass


@numba.njit(nogil=True)
def count_up(task, recorder, count):
    for number in range(count):
        tg.record_event(recorder, task, number)


def everything(reader):
    events = []
    while batch := reader.poll(1000, 0):
        events += batch
    return events


def story(events, task):
    return [event.type for event in events if event.task == task]


def assert_causal(g, events):
    place = {(event.type, event.task): index for index, event in enumerate(events)}
    graph = g.to_networkx()
    for task in graph:
        assert place[Type.TASK_READY, task] < place[Type.TASK_STARTED, task] < place[Type.COMPUTE_FINISHED, task]
    for before, after in graph.edges:
        assert place[Type.COMPUTE_FINISHED, before] < place[Type.TASK_READY, after]
    assert (events[0].type, events[-1].type) == (Type.RUN_STARTED, Type.RUN_FINISHED)
    counts = Counter(event.type for event in events)
    assert counts[Type.TASK_READY] == counts[Type.TASK_STARTED] == counts[Type.COMPUTE_FINISHED] == len(g)
    return place


def test_the_public_types_are_those_of_the_core():
    assert [kind.value for kind in Type] == [getattr(ring, kind.name) for kind in Type]
    assert len(Type) == ring.FIRST_USER_TYPE


@pytest.mark.parametrize("options", [TINY, tg.EventOptions()], ids=["tiny rings", "usual rings"])
@pytest.mark.parametrize("seed", range(3))
def test_causes_come_before_their_effects(options, seed):
    rng, g = random.Random(seed), tg.Graph()
    before = np.array([rng.randrange(max(0, task - 9), task) for task in range(1, 600) for _ in range(2)])
    tasks = list(g.add_many(idle, 600, edges=(before, np.repeat(np.arange(1, 600), 2))))
    for number in range(200):
        function = rng.choice([idle, nothing])
        tasks.append(g.add(function, number, after=rng.sample(tasks, 2), retries=int(rng.random() < 0.2)))
    seen = []
    with cpu(4, events=options, trace=True) as rt:
        rt.events.subscribe(seen.append)
        run = rt.run(g)
    assert_causal(g, seen)
    assert {event.run for event in seen} == {run.id}
    finishes = {(e.task, e.time_ns - e.duration_ns, e.time_ns) for e in seen if e.type is Type.COMPUTE_FINISHED}
    assert finishes == {(span.name, span.start_ns, span.end_ns) for span in run.trace.spans}


def test_devices_that_run_ahead_keep_that_order_too():
    g = tg.Graph()
    for _ in range(6):
        x = np.ones(256, np.float32)
        for on in ("npu", "npu", "npu", "fpga", "cpu", "npu"):
            x = g.add(tg.ops.relu, x, on=on)
    with tg.Runtime(CPUExecutor(threads=2), NPUExecutor(), FPGAExecutor(), trace=True) as rt:
        all_, on_npu = rt.events.reader(), rt.events.reader(Type.COMPUTE_FINISHED, "npu")
        elsewhere = rt.events.reader([Type.COMPUTE_FINISHED], ("cpu", "fpga:0", "npu:1"))
        run = rt.run(g)
    events = everything(all_)
    place = assert_causal(g, events)
    copies = [(index, event) for index, event in enumerate(events) if event.type is Type.COPY_DONE]
    assert sorted((e.task, e.payload.decode(), e.device, e.nbytes) for _, e in copies) == sorted(
        (span.name, span.kind, span.device, span.nbytes) for span in run.trace.spans if span.nbytes
    )
    assert copies
    assert all(place[Type.COMPUTE_FINISHED, e.task] < index for index, e in copies if e.payload == b"d2h")
    assert Counter(event.device for event in everything(on_npu)) == {"npu:0": 24}
    assert Counter(event.device for event in everything(elsewhere)) == {"cpu:0": 6, "fpga:0": 6}


def test_a_failed_task_has_an_error_in_place_of_a_finish_and_a_skipped_one_has_nothing():
    g = tg.Graph("doomed")
    bad = g.add(throw, ValueError("no " * 20), name="bad", retries=2)
    g.add(inc, bad, name="skipped")
    with cpu() as rt:
        reader = rt.events.reader()
        with pytest.raises(tg.RunError):
            rt.run(g, keep_going=True)
        rt.run(tg.Graph("empty"))
    events = everything(reader)
    assert story(events, "bad") == [Type.TASK_READY, Type.TASK_STARTED, Type.ERROR]
    assert story(events, "skipped") == []
    assert [e.payload for e in events if e.task is None] == [b"doomed", b"failed", b"empty", b"done"]
    assert events[3].payload.startswith(b"ValueError: " + b"no " * 20)


def test_a_task_that_waits_for_a_resource_starts_once():
    g = tg.Graph()
    for _ in range(30):
        g.add(threading.Event().wait, 0.0005, needs={"db": 1})
    with cpu(3, resources={"db": 1}) as rt:
        reader = rt.events.reader()
        rt.run(g)
    assert_causal(g, everything(reader))


def test_names_outlive_their_runs_and_small_graphs_are_let_go():
    def step(number):
        g = tg.Graph()
        return g.add(step, number - 1, name=f"step {number - 1}") if number else None

    with cpu() as rt:
        reader, arrays, ids = rt.events.reader(Type.COMPUTE_FINISHED), [], []
        for number in range(20):
            g, array = tg.Graph(), np.zeros(1)
            g.add(step, 2, name=f"run {number}", after=[g.add(nothing, array, name="first")])
            arrays.append(weakref.ref(array))
            ids.append(rt.run(g).id)
    del g, array
    gc.collect()
    assert not any(array() is not None for array in arrays)
    assert [(event.run, event.task) for event in everything(reader)] == [
        (run, name) for number, run in enumerate(ids) for name in ("first", f"run {number}", "step 1", "step 0")
    ]


def test_a_subscription_made_during_a_run_gets_the_rest_of_it():
    started, gate, g = threading.Event(), threading.Event(), tg.Graph()
    g.add(nothing, g.add(lambda: started.set() or gate.wait(PATIENCE), name="slow"), name="next")
    with cpu() as rt:
        run = rt.submit(g)
        assert started.wait(PATIENCE)
        reader = rt.events.reader(Type.COMPUTE_FINISHED)
        gate.set()
        run.wait()
        assert [event.task for event in reader.poll(9, 0)] == ["slow", "next"]


def test_users_record_their_own_types_with_payloads_of_any_length():
    payloads = [bytes(range(size % 256)) * (1 + size // 256) for size in (0, 1, 23, 24, 25, 255, 70_000)]
    with cpu(events=TINY) as rt:
        all_, only = rt.events.reader(), rt.events.reader([0, Type.ERROR])
        for payload in payloads:
            rt.events.record("text", payload)
        rt.events.record(0, np.arange(2, dtype=np.uint8))
        rt.events.record(Type.ERROR, bytearray(b"mine"))
        mine = [(0, b"\0\1"), (Type.ERROR, b"mine")]
        assert [(e.type, e.payload) for e in everything(all_)] == [("text", payload) for payload in payloads] + mine
        assert [(e.type, e.payload) for e in everything(only)] == mine


@pytest.mark.parametrize("options", [TINY, tg.EventOptions()], ids=["tiny rings", "usual rings"])
def test_compiled_code_records_on_workers_and_on_other_threads(options):
    with cpu(3, events=options) as rt:
        reader, recorder, g = rt.events.reader("tick"), rt.events.recorder("tick"), tg.Graph()
        tasks = g.add_many(count_up, 3, recorder, 500)
        g.add(lambda: count_up(3, recorder, 500), name="python")
        run = rt.submit(g)
        count_up(4, recorder, 500)
        count_up.py_func(5, recorder, 500)
        run.wait()
        batch = reader.poll(10_000, 0)
        batches = [batch, *iter(lambda: reader.poll(10_000, 0), [])]
    words, events = np.concatenate([batch.words for batch in batches]), [e for batch in batches for e in batch]
    assert [struct.unpack("3q", event.payload) for event in events] == list(map(tuple, words.tolist()))
    assert batch.time_ns.tolist() == [event.time_ns for event in batch]
    for writer, name in enumerate([*(task.name for task in tasks), "python", None, None]):
        assert words[words[:, 0] == writer, 1].tolist() == list(range(500))
        assert {event.task for event, row in zip(events, words, strict=True) if row[0] == writer} == {name}


def test_a_recorder_is_safe_to_copy_and_to_keep():
    with cpu() as rt:
        rt.events.reader()
        recorder = rt.events.recorder("tick")
    del rt
    gc.collect()
    count_up(0, recorder, 10)
    for other in (recorder.copy(), np.zeros(0, np.int64)):
        for function in (count_up, count_up.py_func):
            with pytest.raises(ValueError, match=r"rt\.events\.recorder"):
                function(0, other, 1)


@pytest.mark.parametrize("spin", [0, float("inf")])
def test_poll_waits_for_an_event_a_timeout_or_the_close(spin):
    with cpu() as rt:
        reader = rt.events.reader(spin=spin)
        assert reader.poll(5, 0.01) == []
        timer = threading.Timer(0.01, lambda: [rt.events.record(number) for number in range(3)])
        timer.start()
        assert [event.type for event in reader.poll(1, PATIENCE)] == [0]
        timer.join()
        timer = threading.Timer(0.01, rt.close)
        timer.start()
        assert [event.type for event in reader.poll(5)] == [1, 2]
        assert reader.poll(5) == []
        timer.join()
    assert (reader.delivered, reader.pending) == (3, 0)
    with pytest.raises(RuntimeError, match="closed"):
        rt.events.record("late")


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda events: events.subscribe(3), TypeError, "handler"),
        (lambda events: events.subscribe(print, priority="urgent"), ValueError, "'urgent'"),
        (lambda events: events.subscribe(print, overload="lose"), ValueError, "'merge'"),
        (lambda events: events.subscribe(print, capacity=0), ValueError, "capacity"),
        (lambda events: events.reader(types=[]), ValueError, "empty"),
        (lambda events: events.reader(types=1.5), TypeError, "1.5"),
        (lambda events: events.reader(device="gpus"), ValueError, "'gpus'"),
        (lambda events: events.reader(device=0), TypeError, "device"),
        (lambda events: events.reader(spin=-1), ValueError, "spin"),
        (lambda events: events.reader().poll(0), ValueError, "max_events"),
        (lambda events: events.record(None), TypeError, "type"),
        (lambda events: events.record("x", "text"), TypeError, "bytes, not a str"),
        (lambda events: tg.EventOptions(ring_size=100), ValueError, "power of two"),
        (lambda events: tg.EventOptions(handler_threads=1.0), TypeError, "handler_threads"),
        (lambda events: tg.EventOptions(affinity=[10**6]), ValueError, "affinity"),
        (lambda events: tg.Runtime(events={}), TypeError, "EventOptions"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with cpu(1) as rt, pytest.raises(error, match=words):
        mistake(rt.events)


def test_nothing_is_loaded_until_used_and_the_end_of_the_program_delivers():
    printed = script("""
        import os, sys, time, warnings
        import taskgraph as tg

        g = tg.Graph()
        g.add(int)
        kept, dropped = tg.Runtime(trace=True), tg.Runtime()
        kept.run(g)
        assert "taskgraph.core.event_entry" not in sys.modules
        for rt in (kept, dropped):
            rt.events.subscribe(lambda event: time.sleep(0.05) or os.write(1, b"."))
            rt.events.record("a")
            rt.events.record("b")
        del rt, dropped
        warnings.simplefilter("ignore", DeprecationWarning)
        if not hasattr(os, "fork"):
            sys.exit()
        if os.fork() == 0:
            try:
                kept.events.record("c")
            except RuntimeError as error:
                sys.exit(0 if "forked" in str(error) else 1)
            sys.exit(1)
        assert os.wait()[1] == 0
    """)
    assert printed == "...."


def test_enums_that_share_a_number_are_different_types():
    door, lamp = enum.IntEnum("Door", "OPEN").OPEN, enum.IntEnum("Lamp", "LIT").LIT
    with cpu() as rt:
        lamps, all_ = rt.events.reader(lamp), rt.events.reader()
        for kind in (door, lamp, 1):
            rt.events.record(kind)
    assert [type(event.type) for event in everything(all_)] == [type(door), type(lamp), int]
    assert len(everything(lamps)) == 1
