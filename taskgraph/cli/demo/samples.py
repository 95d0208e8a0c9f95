"""Pictures for a demo that was given none: hills at dusk, with sharp outlines and a camera's noise."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def make_samples(folder: Path, count: int = 12, height: int = 480, width: int = 640) -> list[Path]:
    """Writes `count` pictures, the same every time, as PNG and JPEG in turn."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"hills-{i + 1:02}.{'jpg' if i % 2 else 'png'}" for i in range(count)]
    for seed, path in enumerate(paths):
        Image.fromarray(_hills(np.random.default_rng(seed), height, width)).save(path, quality=95, compress_level=1)
    return paths


def _hills(random: np.random.Generator, height: int, width: int) -> NDArray[np.uint8]:
    y, x = np.linspace(0, 1, height)[:, None], np.linspace(0, width / height, width)
    zenith, horizon = random.uniform([0.1, 0.2, 0.5], [0.3, 0.5, 0.8]), random.uniform([0.9, 0.5, 0.3], [1, 0.8, 0.6])
    scene = (zenith + (horizon - zenith) * np.minimum(y / 0.55, 1))[:, None].repeat(width, axis=1)
    scene[np.hypot(x - random.uniform(0.2, 0.8) * x[-1], y - random.uniform(0.2, 0.4)) < 0.08] = 1, 0.95, 0.8
    for nearness in (1, 2, 3, 4):
        waves = sum(np.sin(x * k * random.uniform(2, 4) + random.uniform(0, 7)) / k for k in (1, 2, 5, 11))
        scene[y > 0.38 + 0.12 * nearness + 0.04 * waves] = (zenith + horizon) / 2 * (1.05 - 0.22 * nearness)
    scene += random.normal(0, 0.04, scene.shape)
    pixels: NDArray[np.uint8] = np.rint(scene.clip(0, 1) * 255).astype(np.uint8)
    return pixels
