"""A small network in mixed precision, over three kinds of device.

    CPU: standardise, to float16  ->  NPU: hidden layer, in float16  ->  OpenCL: to float32, output layer, softmax

Only float16 activations travel between them, and the weights are uploaded once for all the batches.
"""

import sys

import numpy as np

import taskgraph as tg
from executors import NPUExecutor, opencl
from taskgraph import ops


def standardise(x):
    return (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)


def random_weights(rng, inputs, hidden, classes, dtype=np.float16):
    """The hidden layer's weights and biases in `dtype`, and the output layer's in float32."""
    first, second = (
        rng.normal(0, inputs**-0.5, (inputs + 1, hidden)),
        rng.normal(0, hidden**-0.5, (hidden + 1, classes)),
    )
    return first[1:].astype(dtype), first[0].astype(dtype), second[1:].astype("f4"), second[0].astype("f4")


def network(w1, b1, w2, b2):
    g = tg.Graph("mlp")
    x = g.add(ops.cast, g.add(standardise, g.input("batch")), w1.dtype, on="cpu")
    x = g.add(ops.matmul, x, w1, on="npu")  # sums in float32, and rounds once
    x = g.add(ops.add, x, b1, on="npu")
    x = g.add(ops.relu, x, on="npu")
    x = g.add(ops.cast, x, np.float32, on="gpu")
    x = g.add(ops.matmul, x, w2, on="gpu")
    x = g.add(ops.add, x, b2, on="gpu")
    g.add(ops.softmax, x, on="gpu", name="probabilities")
    return g


def with_numpy(batch, w1, b1, w2, b2):
    """The same in float32 throughout."""
    powers = np.exp(np.maximum(standardise(batch) @ w1.astype(np.float32) + b1, 0) @ w2 + b2)
    return powers / powers.sum(axis=1, keepdims=True)


if __name__ == "__main__":
    gpus = opencl.discover()
    if not gpus:
        sys.exit(f"This example needs an OpenCL device. {opencl.INSTALL_HINT}")
    rng = np.random.default_rng(0)
    weights = random_weights(rng, inputs=256, hidden=128, classes=10)
    batches = [{"batch": rng.random((64, 256), np.float32)} for _ in range(4)]

    with tg.Runtime(NPUExecutor(), gpus[0]) as rt, rt.resident(*weights):
        for run in rt.stream(network(*weights), batches):
            error = np.abs(run["probabilities"] - with_numpy(run.inputs["batch"], *weights)).max()
            assert error < 2e-3
            print(f"the probabilities are within {error:.1e} of those in float32 (the NPU is simulated)")
