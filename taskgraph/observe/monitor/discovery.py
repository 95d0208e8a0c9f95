"""Where a process that opted in is found: a Unix socket, named after it, in a folder that only its user can enter."""

import os
import socket
import stat
import tempfile
from pathlib import Path

CAN_ATTACH = hasattr(socket, "AF_UNIX") and hasattr(os, "getuid")


def private_folder() -> Path:
    """The folder of sockets, made if need be. Raises `OSError` if it can't be trusted."""
    if not CAN_ATTACH:
        raise OSError("attaching to a process needs Unix sockets; use `taskgraph run --top` instead")
    parent = os.environ.get("XDG_RUNTIME_DIR", "")
    folder = Path(parent if os.path.isdir(parent) else tempfile.gettempdir(), f"taskgraph-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} must be a folder of your own that nobody else can use; remove it")
    return folder.absolute()


def socket_of(pid: int) -> Path:
    return private_folder() / f"{pid}.sock"


def listening() -> list[int]:
    """The processes that opted in. Clears away the sockets of killed processes."""
    pids = []
    for path in private_folder().glob("*.sock"):
        if path.stem.isdecimal() and path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                try:
                    probe.connect(str(path))
                except (ConnectionRefusedError, FileNotFoundError):
                    path.unlink(missing_ok=True)
                    continue
                except BlockingIOError:  # it is there, and busy
                    pass
            pids.append(int(path.stem))
    return sorted(pids)
