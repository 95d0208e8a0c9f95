from tests.core.checks import Check, each_bug, each_check

PAYLOAD = ("type", "source", "run", "task", "time_ns", "start_ns", "payload_0", "payload_1", "payload_2")


def scenario(capacity, attempts, reads, fields=("type", "payload_2")):
    def run(core, execution):
        code, heap = core.ring, core.machine.heap
        ring = code.new_ring(capacity)
        accepted, received = [], []

        def write():
            for number in range(1, attempts + 1):
                unread = len(accepted) - len(received)
                if code.is_full(ring):
                    assert unread >= capacity, "refused an event while it had room"
                    continue
                event = code.next_slot(ring)
                for offset, field in enumerate(fields):
                    setattr(event, field, 10 * number + offset)
                code.publish(ring)
                accepted.append([10 * number + offset for offset in range(len(fields))])

        def read(most):
            target = heap.typed(core.structs.Inline[code.Event], heap.allocate(most * code.Event.SIZE))
            waiting = len(accepted) - len(received)
            count = code.read_events(ring, target, most)
            assert count >= min(most, waiting), "lost or held up a published event"
            received.extend([target[index]._handed_over.get(field) for field in fields] for index in range(count))

        def while_frozen(name):
            if name == "writer":
                read(capacity)

        execution.together(while_frozen, writer=write, reader=lambda: [read(most) for most in reads])
        read(capacity)
        assert received == accepted, f"lost, doubled or torn: wrote {accepted}, read {received}"

    return run


one_slot = Check(scenario(1, attempts=3, reads=(1, 1)), preemptions=3)
wrapping = Check(scenario(2, attempts=4, reads=(1, 2)), preemptions=2)
frozen = Check(scenario(2, attempts=3, reads=(2,)), preemptions=1, freezes=1)
many_laps = Check(scenario(2, attempts=16, reads=(1, 2, 3) * 4, fields=PAYLOAD), samples=100)


@each_check(globals())
def test_the_event_ring(case):
    case.holds()


COPY = "for index in range(count):"


@each_bug(
    releases_before_copying=(one_slot, "ring", COPY, f"ring.read.store(first + count, RELEASE)\n    {COPY}", "torn"),
    overwrites_when_full=(wrapping, "ring", "== ring.capacity", "> ring.capacity", "lost|torn"),
    wastes_a_slot=(wrapping, "ring", "== ring.capacity", ">= ring.capacity - 1", "refused"),
    skips_late_events=(wrapping, "ring", "store(first + count,", "store(ring.written.load(ACQUIRE),", "lost"),
    does_not_wrap=(wrapping, "ring", "(first + index) & (ring.capacity - 1)", "first + index", "out of bounds"),
    overruns_the_target=(wrapping, "ring", "count = most", "pass", "out of bounds"),
    drops_a_field=(many_laps, "ring", "= source.time_ns, source.start_ns", "= source.time_ns, 0", "torn"),
)
def test_a_seeded_bug_is_caught(case, bug):
    case.catches(*bug)
