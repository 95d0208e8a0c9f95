"""The host stages of the image pipeline: files to floats and back.

Only the colour channels are filtered; transparency and the colour profile pass through unchanged. Results are always
PNG, which is lossless, so they can be compared with NumPy's.
"""

import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif"}
_FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP"]  # files saved from the web often aren't what their suffix says
# By EXIF orientation. ImageOps.exif_transpose also rewrites the tags, and fails on some cameras' odd ones.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Metadata(NamedTuple):
    """What `encode` needs to know about the original, besides its colours."""

    alpha: NDArray[np.uint8] | None
    white: int  # 255, or 65535 for 16-bit grey
    profile: bytes | None


def find_images(folder: Path) -> list[Path]:
    """The PNG and JPEG files directly in `folder`, except hidden ones. A broken link counts, so it gets reported."""
    named = (path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES and not path.name.startswith("."))
    return sorted(path for path in named if path.is_file() or not path.exists())


def result_names(sources: list[Path]) -> list[str]:
    """A PNG name for each source, distinct even where the file system ignores case. A PNG source keeps its name."""
    names: dict[str, str] = {}  # keyed by string, since paths that differ in case are equal on Windows
    taken: set[str] = set()
    for source in sorted(sources, key=lambda path: path.suffix.lower() != ".png"):
        name, attempt = f"{source.stem}.png", 0
        while name.casefold() in taken:
            attempt += 1
            name = f"{source.name}.png" if attempt == 1 else f"{source.name}.{attempt}.png"
        taken.add(name.casefold())
        names[str(source)] = name
    return [names[str(source)] for source in sources]


def load(path: Path) -> bytes:
    return path.read_bytes()


def decode(data: bytes) -> tuple[NDArray[np.float32], Metadata]:
    """The upright picture as (height, width) or (height, width, 3) floats from 0 to 1, and its metadata."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError("not a PNG or JPEG image" if data else "the file is empty") from None
    image.load()
    profile = None if image.mode == "CMYK" else image.info.get("icc_profile")
    if (turn := _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
        image = image.transpose(turn)
    levels, alpha = _split(image)
    white = 255 if levels.dtype == np.uint8 else 65535
    return np.divide(levels, white, dtype=np.float32), Metadata(alpha, white, profile)


def _split(image: Image.Image) -> tuple[NDArray[Any], NDArray[np.uint8] | None]:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversions would clip to 255
        levels, key = np.asarray(image), image.info.get("transparency")
        return levels, None if key is None else np.where(levels == key, 0, 255).astype(np.uint8)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.mode in ("LA", "RGBA") or "transparency" in image.info:
        image = image.convert(mode + "A")
        return np.asarray(image.convert(mode)), np.asarray(image.getchannel("A"))
    return np.asarray(image if image.mode == mode else image.convert(mode)), None


def encode(pixels: NDArray[np.float32], metadata: Metadata) -> bytes:
    """A PNG file of `pixels`, which must lie from 0 to 1."""
    white = metadata.white if metadata.alpha is None else 255  # Pillow can't write 16 bits with transparency
    scaled = pixels * white
    image = Image.fromarray(np.rint(scaled, out=scaled).astype(np.min_scalar_type(white)))
    if metadata.alpha is not None:
        image.putalpha(Image.fromarray(metadata.alpha))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, icc_profile=metadata.profile)
    return file.getvalue()


def store(data: bytes, path: Path) -> None:
    path.write_bytes(data)


def agree(first: Path, second: Path) -> bool:
    """Whether two results differ by no more than rounding: one level in 255, or seven in 65,535."""
    with Image.open(first) as a, Image.open(second) as b:
        if (a.size, a.mode) != (b.size, b.mode):
            return False
        x, y = np.asarray(a), np.asarray(b)
    return bool((np.maximum(x, y) - np.minimum(x, y)).max() <= (1 if x.dtype == np.uint8 else 7))
