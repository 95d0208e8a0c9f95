"""The image pipeline, as a plain loop body and as a graph.

    load ─▶ decode ─▶ denoise ─▶ enhance ─▶ encode ─▶ store
               └──────── transparency ────────┘

The graph says nothing about copies. It limits how many images are in flight, which bounds its memory.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import taskgraph as tg
from taskgraph.cli.demo.images import decode, encode, load, store
from taskgraph.cli.terminal import printable


class Item(NamedTuple):
    source: Path
    result: str  # the name of the file to write
    denoise_on: str | None = None
    enhance_on: str | None = None


def process_with_numpy(item: Item, folder: Path) -> tuple[int, ...]:
    """Takes one image through the operators' references, on this thread. Returns the shape of its pixels."""
    pixels, metadata = decode(load(item.source))
    store(encode(tg.ops.enhance(tg.ops.denoise(pixels)), metadata), folder / item.result)
    return pixels.shape


def build_graph(
    items: Sequence[Item], folder: Path, window: int, on_stored: Callable[[], object] = lambda: None
) -> tg.Graph:
    """The pipeline for every item, writing to `folder`, with at most `window` images in flight."""

    def store_and_report(data: bytes, path: Path) -> None:
        store(data, path)
        on_stored()

    g = tg.Graph("images")
    stored: list[tg.Task] = []
    for i, item in enumerate(items):
        name = printable(item.source.name)
        if name != item.source.name:
            name += f" #{i}"  # another file could be named with the escapes themselves
        data = g.add(load, item.source, name=f"load {name}", after=[stored[i - window]] if i >= window else ())
        decoded = g.add(decode, data, name=f"decode {name}")
        clean = g.add(tg.ops.denoise, decoded[0], name=f"denoise {name}", on=item.denoise_on)
        vivid = g.add(tg.ops.enhance, clean, name=f"enhance {name}", on=item.enhance_on)
        png = g.add(encode, vivid, decoded[1], name=f"encode {name}")
        stored.append(g.add(store_and_report, png, folder / item.result, name=f"store {name}"))
    return g
