"""One chain of operators over three devices. The runtime makes the copies, and the trace shows them."""

import numpy as np

import taskgraph as tg
from executors import FPGAExecutor, NPUExecutor

g = tg.Graph("layer")
x = g.input("x")
scaled = g.add(tg.ops.multiply, x, 0.5, name="scale", on="npu")
shifted = g.add(tg.ops.add, scaled, -0.25, name="shift", on="npu")  # `scaled` never leaves the device
active = g.add(tg.ops.relu, shifted, name="activate", on="fpga")
mean = g.add(np.mean, active)  # a plain function runs on the CPU

data = np.random.default_rng(0).random(1 << 18, np.float32)
with tg.Runtime(NPUExecutor(), FPGAExecutor(), trace=True) as rt:
    run = rt.run(g, {"x": data})

np.testing.assert_allclose(run[mean], np.maximum(data * 0.5 - 0.25, 0).mean(), rtol=1e-6)
for span in run.trace.spans:
    if span.kind == "pipe":  # the detail inside the NPU's kernels
        continue
    microseconds = (span.end_ns - span.start_ns) / 1000
    print(f"{span.device:7} {span.kind:8} {span.name:9} {microseconds:7.0f} us", "(simulated)" * span.simulated)
