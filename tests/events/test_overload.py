"""More events than a subscriber can take."""

import random
import sys
import threading
import time
import tracemalloc
from collections import Counter

import numba
import numpy as np
import pytest

import taskgraph as tg
from taskgraph.events import spill, staging, subscriber
from taskgraph.events.hub import Hub
from tests.helpers import PATIENCE, cpu, inc, value

SMALL = tg.EventOptions(ring_size=64)


@numba.njit
def count_up(recorder, count):
    for number in range(count):
        tg.record_event(recorder, number)


@numba.njit
def idle(task):
    pass


def number_of(event):
    return int.from_bytes(event.payload[:8], "little")


def flood(rt, count):
    g = tg.Graph()
    g.add(count_up, rt.events.recorder("n"), count)
    return rt.submit(g)


def everything(reader):
    return [event for batch in iter(lambda: reader.poll(777, 0), []) for event in batch]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(subscriber, "PATIENCE_SECONDS", 0.01)


def test_writers_wait_for_a_slow_handler_which_gets_all_in_order(monkeypatch):
    monkeypatch.setattr(subscriber, "PATIENCE_SECONDS", PATIENCE)  # however busy the machine is
    seen, unread = [], []

    def handler(event):
        seen.append(number_of(event))
        if len(seen) % 100 == 0:
            unread.append(subscription.pending)

    with cpu(events=SMALL) as rt:
        subscription = rt.events.subscribe(handler, "n", capacity=1000)
        flood(rt, 100_000)
    assert seen == list(range(100_000))
    assert max(unread) <= 1000 + 256 + 3 * 64  # its capacity, a batch in hand, and the rings


def test_a_handler_that_is_behind_may_run_graphs(impatient):
    seen = []

    def handler(event):
        number = number_of(event)
        seen.append(value(rt, inc, number) - 1 if number % 100 == 0 else number)

    with cpu(1, events=SMALL) as rt:
        rt.events.subscribe(handler, "n", capacity=100)
        flood(rt, 5000)
    assert seen == list(range(5000))


def test_a_handler_may_wait_for_the_very_writer_that_it_is_behind(impatient):
    gate, seen = threading.Event(), []
    with cpu(events=SMALL) as rt:
        rt.events.subscribe(lambda event: gate.wait(PATIENCE) and seen.append(event.payload), capacity=10)
        payloads = [b"%d" % number * (number % 20) for number in range(6000)]
        for payload in payloads:
            rt.events.record("x", payload)
        gate.set()
    assert seen == payloads


def test_events_that_nobody_reads_wait_on_disk_with_their_names(impatient, monkeypatch):
    monkeypatch.setattr(spill, "SEGMENT_BYTES", 1 << 20)
    with cpu(events=tg.EventOptions(ring_size=1024)) as rt:
        reader, g = rt.events.reader(["n", tg.EventType.COMPUTE_FINISHED], capacity=1000), tg.Graph()
        flood(rt, 0).wait()
        assert len(reader.poll(9, 0)) == 1
        tracemalloc.start()
        try:
            flood(rt, 200_000).wait()
            assert tracemalloc.get_traced_memory()[1] < 200_000 * 64 / 4
        finally:
            tracemalloc.stop()
        tasks = g.add_many(idle, 9000, edges=(np.arange(8999), np.arange(1, 9000)))
        rt.run(g)
    assert np.array_equal(reader.poll(200_000).words[:, 0], np.arange(200_000))
    assert [event.task for event in everything(reader)[1:]] == [task.name for task in tasks]


def test_a_disk_that_refuses_loses_nothing(impatient, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with cpu(events=SMALL) as rt:
        reader = rt.events.reader("n", capacity=10)
        flood(rt, 20_000)
    assert reader.poll(30_000).words[:, 0].tolist() == list(range(20_000))
    assert "piling up in memory" in caplog.text


def test_dropping_keeps_the_oldest_and_counts_the_rest():
    with cpu() as rt:
        reader = rt.events.reader("n", overload="drop", capacity=100)
        flood(rt, 50_000)
    assert list(map(number_of, everything(reader))) == list(range(100))
    assert (reader.delivered, reader.dropped, reader.merged, reader.pending) == (100, 49_900, 0, 0)


@pytest.mark.parametrize("options", [SMALL, tg.EventOptions()], ids=["small rings", "usual rings"])
def test_sampling_thins_a_burst_along_its_length_and_then_recovers(options):
    with cpu(events=options) as rt:
        reader = rt.events.reader("n", overload="sample", capacity=1024)
        flood(rt, 4000).wait()
        kept = list(map(number_of, everything(reader)))
        assert kept[:512] == list(range(512))
        assert set(np.diff(kept).tolist()) == {1, 2, 4, 8, 16, 32, 64, 128}
        assert kept[-1] >= 4000 - 128
        assert reader.dropped == 4000 - len(kept)
        flood(rt, 100).wait()
        assert list(map(number_of, everything(reader))) == list(range(100))


def test_merging_keeps_the_latest_of_each_type_with_its_count():
    with cpu(events=SMALL) as rt:
        reader = rt.events.reader(overload="merge", capacity=2)
        for number in range(1000):
            rt.events.record("ab"[number % 5 == 0], b"%d" % number)
    assert [(event.type, event.payload, event.occurrences) for event in everything(reader)] == [
        ("b", b"0", 1),
        ("a", b"1", 1),
        ("b", b"995", 199),
        ("a", b"999", 799),
    ]


@pytest.mark.parametrize("overload", ["block", "drop", "sample", "merge"])
def test_every_event_is_counted_once_whatever_the_reader_does(overload, impatient):
    rng, seen, recorded = random.Random(0), [], Counter()
    with cpu(events=tg.EventOptions(ring_size=8)) as rt:
        reader = rt.events.reader(overload=overload, capacity=13)
        for number in range(3000):
            recorded[kind := rng.choice("abc")] += 1
            rt.events.record(kind, number.to_bytes(rng.choice([8, 100]), "little"))
            if rng.random() < 0.03:
                seen += reader.poll(rng.randint(1, 40), 0)
                assert reader.delivered + reader.dropped + reader.merged + reader.pending == number + 1
                assert overload == "block" or reader.pending <= 13 + 2 * 3
    seen += everything(reader)
    numbers = list(map(number_of, seen))
    assert numbers == sorted(set(numbers))
    assert sum(event.occurrences for event in seen) == 3000 - reader.dropped == reader.delivered + reader.merged
    assert (reader.dropped > 0) == (overload in ("drop", "sample"))
    if not reader.dropped:
        assert Counter(event.type for event in seen for _ in range(event.occurrences)) == recorded


@pytest.mark.parametrize("others", [0, 2])
def test_large_batches_keep_their_events_while_their_memory_is_reused(others):
    count, kept = 20 * staging.STAGED, None
    with cpu(1) as rt:
        readers = [rt.events.reader("n", capacity=2 * count) for _ in range(1 + others)]
        if others:  # so that the first readers' filter has something to take out
            rt.events.reader(tg.EventType.RUN_STARTED)
        for _ in range(2):
            flood(rt, count).wait()
            for reader in readers:
                position = 0
                while batch := reader.poll(staging.STAGED, 0):
                    assert batch.words[:, 0].tolist()[::97] == list(range(position, position + len(batch), 97))
                    kept = batch.words[:, 0] if position == 0 else kept
                    position += len(batch)
                assert position == count
        flood(rt, count).wait()
        assert kept.tolist() == list(range(staging.STAGED))


def test_a_block_is_used_again_only_when_its_last_view_has_gone():
    stage = staging.Staging()
    first = stage.clear()
    words = np.frombuffer(stage.take(staging.STAGED), np.int64)[::8]
    assert stage.clear() != first
    held = stage.take(staging.STAGED)
    del words
    assert stage.clear() == first
    assert held.readonly


@pytest.mark.parametrize("capacity", [1, 65_536], ids=["on disk", "in memory"])
def test_ctrl_c_anywhere_in_a_poll_costs_the_others_nothing(capacity, impatient, monkeypatch):
    def interrupt(frame, event, argument):  # these are the places where Python runs signal handlers
        nonlocal left
        if (
            event in ("call", "c_return")
            and frame.f_globals["__name__"].startswith("taskgraph")
            # Not between __enter__ and its block. Only CPython 3.14 does that, a bug that leaves any lock held.
            and getattr(argument, "__name__", "") != "__enter__"
            and not (left := left - 1)
        ):
            raise KeyboardInterrupt

    monkeypatch.setattr(spill, "_CHUNKS_AT_ONCE", 2)
    monkeypatch.setattr(Hub, "wait", lambda *_: time.sleep(0.001))  # so that the poll finds the events first
    handled, sent, place, whole_polls = [], [], 0, 0
    with cpu(events=tg.EventOptions(ring_size=4)) as rt:
        polled, other = rt.events.reader(), rt.events.reader("n", capacity=capacity)
        rt.events.subscribe(lambda event: handled.append(event.payload))
        while whole_polls < 20:
            place += 1
            for payload in (b"%d" % place, b"%050d" % place):
                rt.events.record("n", payload)
                sent.append(payload)
            left = place
            sys.setprofile(interrupt)
            try:
                polled.poll(1, 0)
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            everything(polled)
            whole_polls += left > 0
        assert place > whole_polls
        rt.events.record("n", b"last")
        assert [event.payload for event in polled.poll(9, PATIENCE)] == [b"last"]
    assert handled == [event.payload for event in everything(other)] == [*sent, b"last"]
