"""Following a cat through a video: a pretrained ResNet-18 finds it in each frame, and a tracker smooths its path.

The tracker must see the frames in order, but the network needn't wait for it, so the stream is pipelined. The video is
made from scikit-image's sample photographs. The weights (47 MB, Apache 2.0) are downloaded from Hugging Face once, and
the network runs on NumPy alone. Needs the `examples` extra.

    python examples/video_tracking.py [model.safetensors]
"""

import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file
from skimage import color, data, draw, transform

import taskgraph as tg

MODEL = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)
CATS = slice(281, 286)  # ImageNet's classes, from tabby to Egyptian cat
STRIDE = 32  # pixels between the network's last features
HEIGHT, WIDTH, CAT = 192, 320, 112


class ResNet18:
    """On images of rows, columns and channels. Nothing changes it, so any number of tasks may use it at once."""

    def __init__(self, path):
        tensors = load_file(path)
        self.layers = {}
        for name in (name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.ndim == 4):
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")  # folded into the convolution
            scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
            kernel = np.ascontiguousarray(tensors[f"{name}.weight"].transpose(2, 3, 1, 0) * scale)
            self.layers[name] = kernel, tensors[f"{norm}.bias"] - scale * tensors[f"{norm}.running_mean"]
        self.cat_weights = tensors["fc.weight"][CATS].mean(axis=0)

    def convolve(self, name, x, stride=1):
        kernel, bias = self.layers[name]
        return np.tensordot(windows(x, len(kernel), stride), kernel, 3) + bias

    def cat_map(self, image):
        """The class activation map: how much each part of the image speaks for a cat."""
        x = windows(np.maximum(self.convolve("conv1", image, 2), 0), 3, 2).max(axis=(2, 3))
        for block in (f"layer{layer}.{block}" for layer in range(1, 5) for block in range(2)):
            stride = 2 if f"{block}.downsample.0" in self.layers else 1
            shortcut = self.convolve(f"{block}.downsample.0", x, 2) if stride == 2 else x
            inner = np.maximum(self.convolve(f"{block}.conv1", x, stride), 0)
            x = np.maximum(self.convolve(f"{block}.conv2", inner) + shortcut, 0)
        return x @ self.cat_weights


def windows(x, size, stride):
    padded = np.pad(x, [(size // 2, size // 2), (size // 2, size // 2), (0, 0)])
    return sliding_window_view(padded, (size, size), (0, 1))[::stride, ::stride].transpose(0, 1, 3, 4, 2)


class Tracker:
    """An alpha-beta filter."""

    def __init__(self):
        self.position, self.velocity = None, np.zeros(2)

    def step(self, seen):
        predicted = seen if self.position is None else self.position + self.velocity
        self.position = predicted + 0.6 * (seen - predicted)
        self.velocity = self.velocity + 0.3 * (seen - predicted)
        return self.position  # a new array each time, so the next frame doesn't change it


def normalise(frame):
    return (frame / np.float32(255) - MEAN) / DEVIATION


def detect(model, image):
    scores = model.cat_map(image)
    weights = np.maximum(scores - scores.max() / 2, 0)
    return (np.tensordot(np.indices(scores.shape), weights) / weights.sum() + 0.5) * STRIDE


def annotate(frame, position):
    marked = frame.copy()
    row, column = position.round().astype(int)
    marked[draw.circle_perimeter(row, column, CAT // 2, shape=frame.shape)] = 255, 0, 0
    return marked


def video(centres):
    lawn = color.gray2rgb(data.grass())[:HEIGHT, :WIDTH]
    cat = transform.resize(data.chelsea()[:, 75:375], (CAT, CAT), preserve_range=True)
    for top, left in centres - CAT // 2:
        frame = lawn.copy()
        frame[top : top + CAT, left : left + CAT] = cat
        yield frame


def with_a_stream(model, frames):
    g = tg.Graph("video")
    frame = g.input("frame")
    seen = g.add(detect, model, g.add(normalise, frame))
    position = g.add(Tracker.step, tg.update(Tracker()), seen, keep=True)
    marked = g.add(annotate, frame, position)
    with tg.Runtime() as rt:
        runs = rt.stream(g, ({"frame": frame} for frame in frames), pipelined=True, live=True)
        return [(run[position], run[marked]) for run in runs]


def with_a_loop(model, frames):
    tracker, results = Tracker(), []
    for frame in frames:
        position = tracker.step(detect(model, normalise(frame)))
        results.append((position, annotate(frame, position)))
    return results


if __name__ == "__main__":
    model = ResNet18(sys.argv[1] if len(sys.argv) > 1 else hf_hub_download(MODEL, "model.safetensors"))
    centres = np.linspace((70, 70), (120, 250), 12).astype(int)

    results = []
    for method in with_a_loop, with_a_stream:
        start = time.perf_counter()
        results.append(list(zip(*method(model, video(centres)), strict=True)))
        print(f"{method.__name__}: {len(centres) / (time.perf_counter() - start):.1f} frames a second")
    (expected_path, expected_frames), (path, frames) = results
    np.testing.assert_allclose(path, expected_path, rtol=1e-5)
    np.testing.assert_array_equal(frames, expected_frames)
    errors = np.linalg.norm(path - centres, axis=1)
    assert errors.max() < CAT / 2, "the track left the cat"
    print(f"the track was {errors.mean():.0f} pixels from the centre of a cat {CAT} wide, on average")
