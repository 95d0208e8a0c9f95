"""The process that starts a runtime's workers, reports their deaths, and kills them all when the parent is gone.

It is a fresh interpreter that has imported NumPy and never the user's `__main__`, so forking it is quick and safe. It
runs no task, so it notices the parent's death even while every worker is stuck in C code. `multiprocessing`'s
forkserver would only start workers, and is one for the whole program, with settings that belong to the user.

Each worker leads a process group, so the programs that a task started die with it. The supervisor has a session of its
own, so Ctrl-C reaches only the parent, which decides what to stop.
"""

import contextlib
import ctypes
import os
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from taskgraph.runtime.remote.processes import child

# A request is a worker's number and a signal for it, or START with its two descriptors. A report has its exit code.
MESSAGE = struct.Struct("qq")
START = 0

_ORPHAN_POLL_SECONDS = 0.2  # a fork of the parent holds the socket open, so its end may never be seen there
_PR_SET_PDEATHSIG = 1
_CANT_FORK = os.EX_OSERR if os.name == "posix" else 1


def command(module: str, *numbers: int) -> list[str]:
    """Calls a module's `main` in an interpreter with this one's options and path."""
    source = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {module} import main; main{numbers}"
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *options, "-c", source, *(entry for entry in sys.path if isinstance(entry, str))]


def main(descriptor: int, parent: int, spawns: int) -> NoReturn:
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poller = select.poll()
    for each in channel, woken:
        poller.register(each, select.POLLIN)
    pids: dict[int, int] = {}
    try:
        while os.getppid() == parent:
            ready = dict(poller.poll(1000 * _ORPHAN_POLL_SECONDS))
            if woken.fileno() in ready:
                woken.recv(4096)
                _report_deaths(channel, pids)
            if descriptor in ready:
                request, descriptors, _, _ = socket.recv_fds(channel, MESSAGE.size, 2)
                if not request:
                    break
                number, action = MESSAGE.unpack(request)
                if action == START:
                    try:
                        pids[number] = _start(descriptors, (channel, woken, wake), bool(spawns))
                    except OSError:
                        channel.sendall(MESSAGE.pack(number, _CANT_FORK))
                elif number in pids:
                    os.kill(pids[number], action)
    except ConnectionError:
        pass
    finally:
        for pid in pids.values():
            kill_group(pid)
            os.kill(pid, signal.SIGKILL)  # a task may have left the group
        for pid in pids.values():
            os.waitpid(pid, 0)
    os._exit(0)


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _report_deaths(channel: socket.socket, pids: dict[int, int]) -> None:
    for number, pid in list(pids.items()):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            del pids[number]
            kill_group(pid)
            channel.sendall(MESSAGE.pack(number, os.waitstatus_to_exitcode(status)))


def _start(descriptors: Sequence[int], ours: Sequence[socket.socket], spawns: bool) -> int:
    supervisor = os.getpid()
    try:
        if pid := os.fork():
            return pid
    finally:
        if os.getpid() == supervisor:
            for descriptor in descriptors:
                os.close(descriptor)
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in signal.SIGCHLD, child.STOP_SIGNAL:
            signal.signal(number, signal.SIG_DFL)
        for each in ours:
            each.close()
        if sys.platform == "linux":  # in case the supervisor is killed too
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == supervisor:
            if spawns:
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, True)
                os.execv(sys.executable, command(child.__name__, *descriptors))
            child.main(*descriptors)
    finally:
        os._exit(1)
