import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from taskgraph.cli.demo.images import agree, decode, encode, find_images, result_names

RGBA = np.random.default_rng(0).integers(0, 256, (6, 9, 4), np.uint8)
DEEP = np.random.default_rng(0).integers(0, 65536, (6, 9), np.uint16)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def round_trip(data):
    return Image.open(io.BytesIO(encode(*decode(data))))


@pytest.mark.parametrize(("mode", "result"), [("1", "L"), ("L", "L"), ("LA", "LA"), ("RGB", "RGB"), ("RGBA", "RGBA")])
def test_pixels_and_transparency_survive(mode, result):
    image = Image.fromarray(RGBA).convert(mode)
    assert_array_equal(round_trip(saved(image)), image.convert(result), strict=True)


def test_a_palette_becomes_its_colours():
    indices, colours = RGBA[..., 0] % 9, RGBA[0]
    image = Image.fromarray(indices)
    image.putpalette(colours[:, :3].tobytes())
    assert_array_equal(round_trip(saved(image)), colours[indices, :3])
    assert_array_equal(round_trip(saved(image, transparency=colours[:, 3].tobytes())), colours[indices])


def test_sixteen_bit_grey_keeps_its_depth():
    data = saved(Image.fromarray(DEEP))
    assert_allclose(decode(data)[0], DEEP / 65535, rtol=1e-6)
    assert_array_equal(round_trip(data), DEEP)


def test_sixteen_bit_colour_is_scaled_to_eight():
    def chunk(body):  # Pillow can't write this kind of file
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    pixels = chunk(b"IDAT" + zlib.compress(struct.pack(">B3H", 0, 65535, 100 * 257, 0)))
    assert round_trip(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND")).getpixel((0, 0)) == (255, 100, 0)


@pytest.mark.parametrize("levels", [DEEP, RGBA[..., 0], RGBA[..., :3]], ids=["16-bit", "grey", "colour"])
def test_a_transparent_colour_becomes_alpha(levels):
    key = levels[0, 0].tolist()
    result = round_trip(saved(Image.fromarray(levels), transparency=tuple(key) if levels.ndim == 3 else key))
    assert_array_equal(np.asarray(result)[..., -1] == 0, np.atleast_3d(levels == key).all(axis=2))


def test_cmyk_becomes_rgb_and_only_a_profile_that_still_applies_is_kept():
    orange = Image.new("RGB", (8, 8), (250, 120, 10))
    result = round_trip(saved(orange.convert("CMYK"), "JPEG", icc_profile=b"for ink"))
    assert_allclose(np.asarray(result, int), orange, atol=3)
    assert "icc_profile" not in result.info
    assert round_trip(saved(orange, "JPEG", icc_profile=b"for light")).info["icc_profile"] == b"for light"


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_exif_orientation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    data = saved(Image.fromarray(RGBA[..., :3]), format, exif=exif)
    result = round_trip(data)
    assert_array_equal(result, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert not result.getexif()


def test_only_image_files_are_found(tmp_path):
    for name in ["a.PNG", "b.JpEg", "notes.txt", "._a.PNG", "png"]:
        (tmp_path / name).touch()
    (tmp_path / "album.png").mkdir()
    assert [path.name for path in find_images(tmp_path)] == ["a.PNG", "b.JpEg"]


def test_results_get_distinct_names():
    sources = [Path(name) for name in ["a.jpg", "a.jpg.png", "a.png", "A.PNG", "b.jpeg"]]
    assert result_names(sources) == ["a.jpg.2.png", "a.jpg.png", "a.png", "A.PNG.png", "b.png"]


def test_results_agree_only_within_rounding(tmp_path):
    for name, (size, level) in {"a": (2, 100), "b": (2, 101), "c": (2, 102), "d": (1, 100)}.items():
        Image.new("L", (size, size), level).save(tmp_path / name, "PNG")
    assert [agree(tmp_path / "a", tmp_path / name) for name in "abcd"] == [True, True, False, False]
