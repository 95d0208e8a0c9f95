"""Built programs, kept on disk for the drivers that keep none themselves.

A program made from a binary has forgotten its parameters' types, so they are stored beside it. A file is named by a
hash of all that shaped the build, is written whole or not at all, and carries a checksum, as drivers crash on a damaged
binary. The cache never causes an error: whatever goes wrong, the source is built again.
"""

import hashlib
import json
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyopencl as cl

LIMIT = 256 << 20  # bytes; beyond it, the files used longest ago go
_FORMAT = b"taskgraph OpenCL build 2\n"  # then a line with the checksum of the rest, a line of JSON, and the binary
_SETTINGS = ("AMD_OCL_", "CL_CONFIG_", "IGC_", "POCL_", "RUSTICL_")  # variables that steer drivers' compilers
_UNSEEN_INPUT = re.compile(r"(#\s*|-|__has_)include|__DATE__|__TIME__")


class Declaration(NamedTuple):
    """A kernel's parameter, as the compiler reports it."""

    name: str
    type_name: str
    is_local: bool
    is_const: bool  # a pointer that the kernel can't write through


@dataclass(frozen=True)
class Program:
    handle: Any
    device: Any
    kernels: dict[str, list[Declaration]]

    @cached_property
    def largest_group(self) -> int:
        """The work-items that a group of any of its kernels may have, which their registers can put below the device's
        limit."""
        limit = cl.kernel_work_group_info.WORK_GROUP_SIZE
        return int(min(kernel.get_work_group_info(limit, self.device) for kernel in self.handle.all_kernels()))


def describe(handle: Any, device: Any) -> Program:
    """`handle` was built from source, with `-cl-kernel-arg-info`."""
    kernels = {
        kernel.function_name: [_declaration(kernel, index) for index in range(kernel.num_args)]
        for kernel in (handle.all_kernels() if handle.get_info(cl.program_info.NUM_KERNELS) else ())
    }
    return Program(handle, device, kernels)


def _declaration(kernel: Any, index: int) -> Declaration:
    about, spaces = cl.kernel_arg_info, cl.kernel_arg_address_qualifier
    space = kernel.get_arg_info(index, about.ADDRESS_QUALIFIER)
    is_const = kernel.get_arg_info(index, about.TYPE_QUALIFIER) & cl.kernel_arg_type_qualifier.CONST
    return Declaration(
        kernel.get_arg_info(index, about.NAME).rstrip("\0"),
        kernel.get_arg_info(index, about.TYPE_NAME).rstrip("\0"),
        space == spaces.LOCAL,
        space == spaces.CONSTANT or bool(is_const),
    )


def path_for(device: Any, source: str, options: str) -> Path | None:
    """Where this build is kept. None if caching is off, or if its text doesn't determine it, as with a header."""
    if cl._PYOPENCL_NO_CACHE or _UNSEEN_INPUT.search(f"{source} {options}"):
        return None
    driver = device.platform.name, device.platform.version, device.name, device.version, device.driver_version
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    key = json.dumps([_FORMAT.decode(), driver, device.extensions, settings, source, options])
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(home, "taskgraph", "opencl", f"{hashlib.sha256(key.encode()).hexdigest()}.build")


def load(path: Path, context: Any, device: Any, options: bytes) -> Program | None:
    try:
        title, checksum, body = path.read_bytes().split(b"\n", 2)
        if title + b"\n" != _FORMAT or checksum != _checksum(body):
            return None
        text, binary = body.split(b"\n", 1)
        handle = cl._cl._Program(context, [device], [binary])
        handle._build(options=options, devices=[device])
    except (OSError, ValueError, cl.Error):
        return None
    with suppress(OSError):
        os.utime(path)
    kernels = {name: [Declaration(*each) for each in slots] for name, slots in json.loads(text).items()}
    return Program(handle, device, kernels)


def store(path: Path, program: Program) -> None:
    with suppress(OSError, cl.Error):
        (binary,) = program.handle.get_info(cl.program_info.BINARIES)
        if not binary:
            return
        body = json.dumps(program.kernels).encode() + b"\n" + bytes(binary)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".build", delete=False) as file:
            file.write(_FORMAT + _checksum(body) + b"\n" + body)
        os.replace(file.name, path)
        _prune(path.parent)


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


def _prune(folder: Path) -> None:
    total = 0
    for status, path in sorted(((p.stat(), p) for p in folder.glob("*.build")), key=lambda each: -each[0].st_mtime_ns):
        total += status.st_size
        if total > LIMIT:
            path.unlink(missing_ok=True)
