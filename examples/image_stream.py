"""Denoise and enhance a folder of photos as a stream: python image_stream.py [FOLDER OUTPUT [DEVICE]]

One small graph runs once for each file, a few files at a time, so memory stays flat however many there are. A file that
can't be read is reported, and the rest are finished. With no arguments it works on samples, and checks them.
"""

import sys
import tempfile
from pathlib import Path

import taskgraph as tg
from taskgraph.cli.demo.images import agree, decode, encode, find_images, load, result_names, store
from taskgraph.cli.demo.samples import make_samples


def pipeline(on=None):
    g = tg.Graph("photo")
    decoded = g.add(decode, g.add(load, g.input("source")))  # upright floats; then transparency and bit depth
    clean = g.add(tg.ops.denoise, decoded[0], on=on)
    vivid = g.add(tg.ops.enhance, clean, on=on)
    g.add(store, g.add(encode, vivid, decoded[1]), g.input("target"))
    return g


def process(rt, sources, output, on=None):
    """Writes a PNG for each source. Yields each file that failed, with its error."""
    names = result_names(sources)
    items = ({"source": source, "target": output / name} for source, name in zip(sources, names, strict=True))
    for run in rt.stream(pipeline(on), items, depth=6, keep_going=True):
        if run.error:
            yield run.inputs["source"], run.error.exceptions[0]


def main(folder, output, on=None):
    sources, failed = find_images(folder), 0
    if output.exists() and any(output.iterdir()):
        raise FileExistsError(f"{output} isn't empty")
    output.mkdir(parents=True, exist_ok=True)
    with tg.Runtime() as rt:
        for source, error in process(rt, sources, output, on):
            print(f"skipped {source.name!r}: {error}", file=sys.stderr)
            failed += 1
    print(f"{len(sources) - failed} of {len(sources)} images written to {output}")
    return failed


def on_samples(scratch):
    samples = make_samples(scratch / "in", count=4, height=120, width=160)
    (scratch / "in" / "cut short.JPG").write_bytes(samples[1].read_bytes()[:2000])
    assert main(scratch / "in", scratch / "out") == 1
    for sample in samples:
        pixels, extras = decode(load(sample))
        store(encode(tg.ops.enhance(tg.ops.denoise(pixels)), extras), scratch / "expected.png")
        assert agree(scratch / "out" / f"{sample.stem}.png", scratch / "expected.png")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        with tempfile.TemporaryDirectory() as name:
            on_samples(Path(name))
    elif len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    else:
        try:
            if main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:]):
                sys.exit(1)
        except (OSError, tg.GraphError) as problem:
            sys.exit(str(problem))
