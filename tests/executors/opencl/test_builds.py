"""Builds kept on disk, and kernels in files."""

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from executors.opencl import Kernel, builds
from executors.opencl.device import Device
from taskgraph.device import Unsupported
from tests.executors.opencl.rig import Rig

SOURCE = """typedef float real;
__kernel void scale(__global const real *x, __global float *out) {
    out[get_global_id(0)] = FACTOR * x[get_global_id(0)];
}
"""
X = np.float32([1, 2, 3])


def scaled(opencl, kernel, x=X):
    @tg.op(out=lambda x: (x.shape, np.float32))
    def scale(x: tg.In, out: tg.Out):
        raise NotImplementedError

    scale.register("gpu", kernel)
    with Rig(opencl()) as rig:
        return rig.call(scale, x)


@pytest.fixture
def compilations(opencl, device, tmp_path, monkeypatch):
    """Counts the sources that a call compiles when, like a new process, it finds no program in memory."""
    opencl()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cl, "_PYOPENCL_NO_CACHE", False)
    monkeypatch.setattr(device, "caches_builds", True)
    compile, compiled = Device._compile, []
    monkeypatch.setattr(Device, "_compile", lambda *arguments: compiled.append(1) or compile(*arguments))

    def count(factor=2, source=SOURCE):
        compiled.clear()
        monkeypatch.setattr(device, "_programs", {})
        assert_array_equal(scaled(opencl, Kernel(source, options=f"-D FACTOR={factor}")), factor * X)
        return len(compiled)

    return count


PLAIN = SOURCE.replace("const real", "const float")


def test_a_build_is_reused_with_its_types_until_the_options_change(opencl, compilations):
    assert [compilations(), compilations()] == [2, 0]  # the second source asks what `real` is
    with pytest.raises(Unsupported, match=r"`real \*x` \(float32\)"):
        scaled(opencl, Kernel(SOURCE, options="-D FACTOR=2"), X.astype(np.int32))
    assert compilations(3) == 2


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b.replace(b"build 2", b"build 9", 1)])
def test_a_damaged_or_newer_file_is_replaced(compilations, tmp_path, damage):
    compilations(source=PLAIN)
    (path,) = tmp_path.glob("taskgraph/opencl/*")
    path.write_bytes(damage(path.read_bytes()))
    assert [compilations(source=PLAIN), compilations(source=PLAIN)] == [1, 0]


def test_the_cache_is_bounded_optional_and_needs_no_folder(device, compilations, tmp_path, monkeypatch):
    monkeypatch.setattr(builds, "LIMIT", 1)
    assert compilations(source=PLAIN) == 1
    assert not list(tmp_path.glob("taskgraph/opencl/*"))
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert compilations(source=PLAIN) == 1
    monkeypatch.setattr(cl, "_PYOPENCL_NO_CACHE", True)
    assert builds.path_for(device.handle, PLAIN, "") is None


@pytest.mark.parametrize("name", ["kernels", "my kernels"])
def test_a_file_finds_its_headers_and_sees_them_change(opencl, tmp_path, name):
    folder = tmp_path / name
    (folder / "inner").mkdir(parents=True)
    (folder / "scale.cl").write_bytes(b'\xef\xbb\xbf// Andr\xe9\n#include "inner/all.h"\n' + PLAIN.encode())
    (folder / "inner" / "all.h").write_text('#pragma once\n#include "all.h"\n#include "factor.h"\n')
    for factor in (2, 5):
        (folder / "inner" / "factor.h").write_text(f"#define FACTOR {factor}\n")
        assert_array_equal(scaled(opencl, Kernel(str(folder / "scale.cl"))), factor * X)


@pytest.mark.parametrize("line", ["#include <factor.h>", '#define NAME "factor.h"\n#include NAME'])
def test_a_header_on_the_include_path_is_seen_to_change(opencl, tmp_path, line):
    for factor in (2, 5):
        (tmp_path / "factor.h").write_text(f"#define FACTOR {factor}\n")
        assert_array_equal(scaled(opencl, Kernel(f"{line}\n{PLAIN}", options=f"-I{tmp_path}")), factor * X)


def test_kernels_share_a_build_while_their_headers_stay_the_same(opencl, device, tmp_path):
    (tmp_path / "factor.h").write_text("#define FACTOR 2 // as in #include guards\n")
    kernels = [Kernel(f'#include "factor.h"\n{PLAIN}', options=f"-I {tmp_path}") for _ in range(2)]
    first, second = (device.build(kernel.source, kernel.options) for kernel in kernels)
    assert first is second


def test_pyopencls_headers_are_found(opencl):
    factor = "#include <pyopencl-complex.h>\n#define FACTOR cfloat_abs(cfloat_new(3, 4))\n"
    np.testing.assert_allclose(scaled(opencl, Kernel(factor + PLAIN)), 5 * X, rtol=1e-6)


def test_a_missing_file_is_named_at_once():
    with pytest.raises(FileNotFoundError, match=r"absent\.cl"):
        Kernel("absent.cl")
