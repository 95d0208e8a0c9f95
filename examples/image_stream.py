"""Denoise and enhance a folder of photos as a stream: python image_stream.py [FOLDER OUTPUT [DEVICE]]

One small graph runs once for each file, a few files at a time, so memory stays flat however many there are. A file that
can't be read is reported, and the rest are finished. With no arguments it works on samples, and checks them.
"""

import io
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

import taskgraph as tg

TURNS = "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"
UPRIGHT = {orientation: Image.Transpose[turn] for orientation, turn in enumerate(TURNS, 2)}


def pipeline(on=None):
    g = tg.Graph("photo")
    decoded = g.add(decode, g.add(Path.read_bytes, g.input("source")))
    clean = g.add(tg.ops.denoise, decoded[0], on=on)
    vivid = g.add(tg.ops.enhance, clean, on=on)
    g.add(Path.write_bytes, g.input("target"), g.add(encode, vivid, decoded[1], decoded[2]))
    return g


def decode(data):
    """The upright colours as floats from 0 to 1; then the level of white and the transparency, which travel beside."""
    try:
        image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG"])
    except UnidentifiedImageError:
        raise ValueError("not a PNG or JPEG image") from None
    if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in UPRIGHT:
        image = image.transpose(UPRIGHT[orientation])
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversions would clip
        return np.divide(np.asarray(image), 65535, dtype=np.float32), 65535, None
    mode, alpha = "L" if image.mode in ("1", "L", "LA") else "RGB", None
    if image.mode in ("LA", "RGBA") or "transparency" in image.info:
        image = image.convert(mode + "A")
        alpha = image.getchannel("A")
    levels = np.asarray(image if image.mode == mode else image.convert(mode))
    return np.divide(levels, 255, dtype=np.float32), 255, alpha


def encode(pixels, white, alpha):
    scaled, file = pixels * white, io.BytesIO()
    image = Image.fromarray(np.rint(scaled, out=scaled).astype(np.min_scalar_type(white)))
    if alpha is not None:
        image.putalpha(alpha)
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def targets(sources, output):
    """A PNG's path for each source, distinct even where the file system ignores case."""
    taken = set()
    for source in sources:
        name, copies = source.stem, 1
        while name.casefold() in taken:
            copies += 1
            name = f"{source.stem} ({copies})"
        taken.add(name.casefold())
        yield output / f"{name}.png"


def process(rt, sources, output, on=None):
    """Writes a PNG for each source. Yields each file that failed, with its error."""
    items = ({"source": a, "target": b} for a, b in zip(sources, targets(sources, output), strict=True))
    for run in rt.stream(pipeline(on), items, depth=6, keep_going=True):
        if run.error:
            yield run.inputs["source"], run.error.exceptions[0]


def main(folder, output, on=None):
    named = (path for path in folder.iterdir() if path.suffix.lower() in (".png", ".jpg", ".jpeg"))
    sources, failed = sorted(filter(Path.is_file, named)), 0
    if output.exists() and any(output.iterdir()):
        raise FileExistsError(f"{output} isn't empty")
    output.mkdir(parents=True, exist_ok=True)
    with tg.Runtime() as rt:
        for source, error in process(rt, sources, output, on):
            print(f"skipped {source.name!r}: {error}", file=sys.stderr)
            failed += 1
    print(f"{len(sources) - failed} of {len(sources)} images written to {output}")
    return failed


def on_samples(folder):
    samples = np.random.default_rng(0).integers(100, 150, (4, 120, 160, 3), np.uint8)
    for number, sample in enumerate(samples):
        Image.fromarray(sample).save(folder / f"{number}.png")
    (folder / "cut short.PNG").write_bytes((folder / "0.png").read_bytes()[:2000])
    assert main(folder, folder / "out") == 1
    for number, sample in enumerate(samples):
        with Image.open(folder / "out" / f"{number}.png") as result:
            expected = 255 * tg.ops.enhance(tg.ops.denoise(sample / 255))
            np.testing.assert_allclose(np.asarray(result), expected, atol=0.51)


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
