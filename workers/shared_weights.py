"""Copies of weights in the user's cache, which a model's instances map, and so hold in memory once between them.

The model's own files are never mapped for this: they may be overwritten, and are seldom laid out as a runtime needs.
Each user of a copy holds a shared lock on its folder until it ends, and a copy that nobody has locked is removed.
"""

import contextlib
import fcntl
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from ..runtime.logs import log
from ..runtime.storage.folders import user_cache
from ..schemas.fleet.catalog import digest_of

T = TypeVar("T")
# Less than this is small beside the process that holds it.
_LEAST_BYTES = 4 << 20
# A copy can be twice the model's size, and must not fill a disk that the broker may need.
_ROOM_IN_SIZES = 4


def _home() -> Path:
    return user_cache() / "weights-1"


def open_shared(files: Path, settings: object, write: Callable[[Path], object], read: Callable[[Path], T]) -> T | None:
    """Has `read` open a folder that one instance has had `write` fill. None where sharing does not pay, or fails.

    The copy is for the `files` in a version's folder as they are now, and for `settings`.
    """
    try:
        found = {ascii(path): path.stat() for path in sorted(files.rglob("*")) if path.is_file()}
        if (size := sum(stat.st_size for stat in found.values())) < _LEAST_BYTES:
            return None
        states = [(name, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in found.items()]
        # A runtime lays weights out for this host's processor.
        folder = _home() / digest_of([socket.gethostname(), states, settings])
        _home().mkdir(0o700, parents=True, exist_ok=True)
        # One that a loss of power has damaged must not be used.
        remove_unused_weights()
        with _locked(_home(), fcntl.LOCK_EX):
            folder.mkdir(exist_ok=True)
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
        (turn := folder / "lock").touch()
        with _locked(turn, fcntl.LOCK_EX):
            if not (whole := folder / "whole").exists():
                _write(whole, size, write)
        return read(whole)
    except Exception as error:
        log.warning("this instance keeps weights of its own", reason=f"{type(error).__name__}: {error}")
        return None


def _write(whole: Path, size: int, write: Callable[[Path], object]) -> None:
    shutil.rmtree(part := whole.with_name("part"), ignore_errors=True)
    if shutil.disk_usage(whole.parent).free < _ROOM_IN_SIZES * size:
        raise OSError(f"{_home()} has too little room for a copy")
    part.mkdir()
    try:
        write(part)
        part.rename(whole)
    finally:
        shutil.rmtree(part, ignore_errors=True)


def remove_unused_weights() -> None:
    with contextlib.suppress(OSError), _locked(_home(), fcntl.LOCK_EX):
        for folder in _home().iterdir():
            with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
