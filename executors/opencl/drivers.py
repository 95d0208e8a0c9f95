"""What can be learned about, and done for, the installed OpenCL drivers without loading one."""

import os
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

INSTALL_HINT = (
    "Install your GPU's OpenCL driver, or one for the CPU: `apt install pocl-opencl-icd`, or on x86-64, "
    "`pip install '.[opencl-cpu]'` in taskgraph's folder."
)

# PoCL can be built to drive GPUs, but its packages aren't; such a device is still found when asked for.
_CPU_ONLY = ("pocl", "intelocl", "oclgrind")


def may_have_gpu() -> bool:
    """False if no installed driver could offer a real GPU, so that loading them would be a waste of time."""
    if sys.platform != "linux":
        return True  # drivers are listed in the registry, or are part of the system
    names = (Path(library).name.lower() for library in _registered_libraries())
    return any(name and not any(known in name for known in _CPU_ONLY) for name in names)


def register_intel_runtime() -> None:
    """Tells the loader about Intel's pip package, whose own `.icd` file names a path on Intel's build machine.

    The loader reads the variable once, at the process's first platform query.
    """
    relative = "Library/bin/intelocl64.dll" if sys.platform == "win32" else "lib/libintelocl.so"
    listed = _listed_libraries()
    if any(Path(library).name == Path(relative).name for library in listed):
        return
    for prefix in (sys.prefix, site.getuserbase(), "/usr/local"):
        if os.path.isfile(library := os.path.join(prefix, relative)):
            os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*listed, library])
            return


def has_cache_folder() -> bool:
    """Whether the folder that pyopencl caches in is writable, or can be made."""
    if sys.platform != "linux":
        return True
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.abspath(os.path.join(caches, "pytools"))
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def _listed_libraries() -> list[str]:
    return [library for library in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if library]


def _registered_libraries() -> Iterator[str]:
    yield from _listed_libraries()
    for place in _vendor_places():
        if ".so" in place.suffixes:
            yield str(place)
            continue
        with suppress(OSError):
            for icd in [place] if place.suffix == ".icd" else place.glob("*.icd"):
                with suppress(OSError):
                    yield icd.read_text(errors="replace").strip()


def _vendor_places() -> Iterator[Path]:
    """Folders of `.icd` files; the loader's variable may also name one such file, or a library."""
    system = Path(os.environ.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors")
    if chosen := os.environ.get("OCL_ICD_VENDORS"):
        yield Path(chosen) if os.path.exists(chosen) else system / chosen
    else:
        yield system
        yield Path(sys.prefix, "etc/OpenCL/vendors")  # conda's loader looks here
    if (spec := find_spec("pyopencl")) and spec.origin:
        yield Path(spec.origin).parent / ".libs"
