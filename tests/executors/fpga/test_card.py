import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors import FPGAExecutor, fpga
from taskgraph.device import DeviceArray, DeviceError


def copier(**options):
    @tg.op(out=lambda x: x)
    def copy(x: tg.In, out: tg.Out):
        out[...] = x

    copy.register("fpga", fpga.Kernel(copy.reference, **options))
    return copy


def spans_of(card, *calls):
    g = tg.Graph()
    for call in calls:
        g.add(*call, on="fpga")
    with tg.Runtime(card, trace=True) as rt:
        return rt.submit(g).wait(20).trace.spans


@pytest.mark.parametrize(
    ("options", "cycles_ns"),
    [
        ({"depth": 50, "clock": 100e6}, (50 + 999) * 10),
        ({"depth": 7, "ii": 4, "clock": 250e6}, (7 + 4 * 999) * 4),
        ({"depth": 7, "clock": 1e9, "iterations": lambda x, out: x.size // 8}, 7 + 124),
        ({"depth": 7, "iterations": lambda x, out: 0}, 0),
    ],
)
def test_a_kernel_takes_its_pipelines_time(options, cycles_ns):
    spans = spans_of(FPGAExecutor(), (copier(**options), np.ones(1000)))
    (kernel,) = (span for span in spans if span.kind == "compute")
    assert kernel.end_ns - kernel.start_ns == cycles_ns + 2778


@pytest.mark.parametrize(("view", "bounces"), [(np.s_[:], 0), (np.s_[16:], 0), (np.s_[1:], 2), (np.s_[::2], 2)])
def test_only_unaligned_or_scattered_data_bounces(view, bounces):
    x, out, card = fpga.aligned_empty(400_000, np.float32), fpga.aligned_empty(400_000, np.float32), FPGAExecutor()
    x[:], out[:] = np.arange(400_000), -1
    expected = out.copy()
    expected[view] = x[view]
    spans_of(card, (tg.ops.relu, x[view], out[view]))
    assert_array_equal(out, expected)
    assert (card.counters.bounces, card.counters.bounced_bytes) == (bounces, bounces * x[view].nbytes)
    assert card.counters.descriptors == (2 if view.step else 4)


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_copies_use_all_the_channels_and_no_more(channels):
    calls = [(tg.ops.relu, np.ones(40_000)) for _ in range(12)]  # too large to be packed into one copy
    spans = spans_of(FPGAExecutor(channels=channels, latency=1e-3), *calls)
    assert len({span.lane for span in spans if span.kind == "h2d"}) == channels


def test_polling_takes_no_interrupts_and_shortens_a_copy():
    cards, before = [FPGAExecutor(), FPGAExecutor(completion="polling")], threading.enumerate()
    for card in cards:
        spans_of(card, (tg.ops.relu, np.ones(4)))
    interrupted, polled = (card.counters for card in cards)
    assert (interrupted.interrupts, interrupted.polls, polled.interrupts) == (3, 0, 0) and polled.polls
    assert [card.describe().latency for card in cards] == pytest.approx([13e-6, 8e-6])
    assert not [thread for thread in threading.enumerate() if "fpga" in thread.name and thread not in before]


def test_the_card_itself_refuses_a_lost_buffer_and_a_kernel_that_is_not_loaded():
    class Deaf:
        def ring(self):
            pass

    card, out = FPGAExecutor(), np.zeros(4)
    card.start(Deaf(), False)
    array = DeviceArray(card.allocate(32), (4,), out.dtype)
    kernel = card.prepare(copier(depth=1, bitstream=fpga.Bitstream("other", 1000)), [array, array])
    with pytest.raises(DeviceError, match="'other', and 'standard' is loaded"):
        card.launch(kernel, [array, array], ())
    download = card.download(array, out, [card.load(kernel)])
    card.close()
    assert "lost" in str(download.error) and not out.any()


@pytest.mark.parametrize(
    "options", [{"depth": 0}, {"ii": 0.5}, {"clock": -1}, {"iterations": 3}, {"bitstream": "name"}], ids=str
)
def test_a_kernels_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        fpga.Kernel(print, **{"depth": 1} | options)


@pytest.mark.parametrize("options", [{"channels": 0}, {"channels": 5}, {"completion": "magic"}], ids=str)
def test_a_cards_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FPGAExecutor(**options)
