"""The streaming example, on the kinds of file that people have."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

import taskgraph as tg
from examples import image_stream


@pytest.mark.parametrize("on", [None, "npu"])
def test_a_mixed_folder(tmp_path, capsys, on):
    folder, output = tmp_path / "in", tmp_path / "out"
    (folder / "album.png").mkdir(parents=True)
    rgba = np.random.default_rng(0).integers(0, 256, (6, 9, 4), np.uint8)
    deep = rgba[..., 0].astype(np.uint16) * 251
    colour, exif = Image.fromarray(rgba[..., :3].copy()), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    colour.convert("L").save(folder / "grey.png")
    colour.convert("P").save(folder / "palette.PNG")
    colour.save(folder / "turned.JPG", exif=exif)
    Image.fromarray(rgba).save(folder / "clear.png")
    Image.fromarray(deep).save(folder / "deep.png")
    colour.convert("L").save(folder / "grey.jpeg")
    (folder / "notes.txt").write_text("not an image")
    (folder / "broken.png").write_bytes((folder / "clear.png").read_bytes()[:90])
    (folder / "empty.jpg").touch()

    assert image_stream.main(folder, output, on) == 2
    assert [line.split("'")[1] for line in capsys.readouterr().err.splitlines()] == ["broken.png", "empty.jpg"]
    results = {}
    for path in output.iterdir():
        with Image.open(path) as image:
            results[path.stem] = np.asarray(image)
    shapes = {name: pixels.shape for name, pixels in results.items()}
    assert shapes.pop("grey (2)") == (6, 9)
    assert shapes == {"grey": (6, 9), "palette": (6, 9, 3), "turned": (9, 6, 3), "clear": (6, 9, 4), "deep": (6, 9)}
    assert_array_equal(results["clear"][..., 3], rgba[..., 3])
    assert_allclose(results["deep"], 65535 * tg.ops.enhance(tg.ops.denoise(deep / 65535)), atol=1)

    with pytest.raises(FileExistsError, match="isn't empty"):
        image_stream.main(folder, folder)
