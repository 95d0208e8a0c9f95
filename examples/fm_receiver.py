"""An FM receiver on blocks of complex samples: tune, filter and decimate, then demodulate.

Each stage is a NumPy function. The blocks stream through an OpenCL device, and the stages become one fused task.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import taskgraph as tg
from executors import opencl

RATE, STATION, DEVIATION, TONE = 1_024_000, 256_000, 20_000, 1000  # hertz
BLOCK, DECIMATION, TAPS = 1 << 15, 8, 63


@tg.fuse
def tune(samples, oscillator):
    return samples * oscillator.conj()


@tg.fuse
def low_pass(samples, taps):
    return sliding_window_view(samples, len(taps))[::DECIMATION] @ taps


@tg.fuse
def demodulate(samples):
    return np.angle(samples[1:] * samples[:-1].conj()) * (RATE / DECIMATION / (2 * np.pi * DEVIATION))


def broadcast(blocks):
    """A tone on one station, beside a stronger carrier and some noise."""
    rng = np.random.default_rng(0)
    for block in range(blocks):
        t = (block * BLOCK + np.arange(BLOCK)) / RATE
        station = np.exp(2j * np.pi * STATION * t + 1j * DEVIATION / TONE * np.sin(2 * np.pi * TONE * t))
        others = 3 * np.exp(-2j * np.pi * 100_000 * t) + rng.normal(0, 0.05, (BLOCK, 2)) @ [1, 1j]
        yield {"samples": (station + others).astype(np.complex64)}


oscillator = np.exp(2j * np.pi * STATION / RATE * np.arange(BLOCK)).astype(np.complex64)
taps = (np.sinc((np.arange(TAPS) - TAPS // 2) / DECIMATION) * np.hamming(TAPS) / DECIMATION).astype(np.float32)

g = tg.Graph("receiver")
tuned = g.add(tune, g.input("samples"), oscillator, on="gpu")
audio = g.add(demodulate, g.add(low_pass, tuned, taps, on="gpu"), on="gpu")

with tg.Runtime(opencl.OpenCLExecutor()) as rt, rt.resident(oscillator, taps):
    for run in rt.stream(g, broadcast(4)):
        pitch = np.fft.rfftfreq(len(run[audio]), DECIMATION / RATE)[np.abs(np.fft.rfft(run[audio])).argmax()]
        print(f"heard {pitch:.0f} Hz")
        assert abs(pitch - TONE) < 20
