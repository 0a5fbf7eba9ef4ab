"""A template: a process that has imported an instance's code and one framework, and forks instances for its worker.

It is told no setting and no model, and its environment has no secrets. It first says whether it can fork. Then each
request is the descriptors of one instance, and the answer is that instance's process id, or minus an error's number.
"""

import contextlib
import ctypes
import errno
import gc
import importlib
import os
import socket
import sys
from pathlib import Path

from ..runtime.process import prepare_role
from .launch import CAN_FORK, NO_MARK, PRELOADED
from .supervisor.guardian import MARK_VARIABLE

# What an instance would otherwise import as it starts.
_ALWAYS = ("inferfleet.workers.instance.process", "numpy.random", "encodings.idna", "concurrent.futures.thread")
# The fields of /proc/PID/stat, counted from after the name, that bound the command line and the environment.
_ARGUMENTS_START, _VARIABLES_END = 45, 48


def await_instance(framework: str, scheme: str, requests: socket.socket) -> list[int]:
    """Returns only in a new instance, with its descriptors. A template that must not fork is that instance itself."""
    # A collection would leave holes in the pages, which every instance would then fill, and so copy.
    gc.disable()
    verdict = _preload(framework, scheme) or CAN_FORK
    gc.freeze()
    gc.enable()
    requests.sendall(verdict.encode())
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        if verdict != CAN_FORK or not (answer := _fork_orphan()):
            requests.close()
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        requests.sendall(b"%d" % answer)
    os._exit(0)


def _preload(framework: str, scheme: str) -> str:
    """Imports what instances need. Returns why the process cannot be forked afterwards, if it cannot."""
    prepare_role(scheme)
    if sys.platform != "linux":
        return "only Linux lets a worker adopt them"
    before = _open_files()
    try:
        for module in (*_ALWAYS, *(f"inferfleet.workers.backends.{name}" for name in PRELOADED[framework])):
            importlib.import_module(module)
    except Exception as error:
        # The instance imports it again, and reports that as its model's failure.
        return f"importing it raised {type(error).__name__}"
    # CUDA, once it is initialized, has both.
    if len(os.listdir("/proc/self/task")) > 1:
        return "importing it started a thread"
    if opened := _open_files() - before - {os.devnull}:
        return f"importing it opened {min(opened)}"
    return ""


def _open_files() -> set[str]:
    """Without pipes: libuv opens one as a lock, and makes it again in a forked child."""
    links = (os.readlink(link) for link in Path("/proc/self/fd").iterdir() if link.is_symlink())
    return {link for link in links if not link.startswith("pipe:")}


def _fork_orphan() -> int:
    """Like `os.fork`, but by way of a process that has ended when this returns. Failure is minus its number."""
    ours, theirs = os.pipe()
    with open(ours, "rb", 0) as answers, open(theirs, "wb", 0) as answer:
        if (between := _fork()) < 0:
            return between
        if not between:
            if not (pid := _fork()):
                os.setpgid(0, 0)
                _reseed()
                return 0
            answer.write(b"%d" % pid)
            os._exit(0)
        answer.close()
        os.waitpid(between, 0)
        return int(answers.read(32) or -errno.ECHILD)


def _fork() -> int:
    try:
        return os.fork()
    except OSError as error:
        return -(error.errno or errno.EAGAIN)


def _reseed() -> None:
    """Gives this process random numbers of its own. Python's `random` sees to that itself."""
    sys.modules["numpy.random"].seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def take_identity(variables: dict[str, str]) -> None:
    """Takes an instance's environment, and shows its title and its mark in /proc, where the guardian looks.

    The kernel shows the memory in which the template was given its own, so that is overwritten.
    """
    with contextlib.suppress(OSError, IndexError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b") ")[2].split()
        start, end = int(fields[_ARGUMENTS_START]), int(fields[_VARIABLES_END])
        shown = ctypes.string_at(start, end - start) if start else b""
        for old, new in (("\0template\0", "\0instance\0"), (f"={NO_MARK}\0", f"={variables[MARK_VARIABLE]}\0")):
            if (place := shown.find(old.encode())) >= 0:
                ctypes.memmove(start + place, new.encode(), len(old))
    os.environ.update(variables)
