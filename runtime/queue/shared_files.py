"""A ticket's bytes in an anonymous file, which a process on the same host maps through /proc. Linux only.

A file starts with a label: its ticket's id and size. Fresh pages cost several times what a copy does, so files are used
again. A reader locks a file and then reads its label; a holder clears the label and then looks for a lock. So no file
is written under a reader, whose lock lasts as long as its mapping.
"""

import contextlib
import fcntl
import mmap
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ...schemas.wire.tensor import Buffer
from ..alarm import Alarm

_NAME = "inferfleet-tensors"
_LINK = f"/memfd:{_NAME} (deleted)"
_LABEL_BYTES = 128
_LARGEST_SPARE_BYTES = 16 << 20
_MOST_SPARE, _MOST_SPARE_BYTES, _SPARE_SECONDS = 32, 128 << 20, 0.5


def _label(ticket_id: str, size: int) -> bytes:
    return f"{ticket_id} {size}".encode().ljust(_LABEL_BYTES)


@dataclass(slots=True, eq=False)
class SharedFile:
    descriptor: int
    # A power of two. Only pages that are written take memory.
    capacity: int
    # From its second use. Writing through it takes half the time of `pwrite`, but twice as long on fresh pages.
    mapping: mmap.mmap | None = None
    closes_at: float = 0.0

    def write(self, parts: Sequence[Buffer]) -> None:
        offset = 0
        for part in map(memoryview, parts):
            if self.mapping:
                self.mapping[offset : offset + len(part)] = part
            else:
                written = 0
                while written < len(part):
                    written += os.pwrite(self.descriptor, part[written:], offset + written)
            offset += len(part)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, _LABEL_BYTES + offset)

    def has_readers(self) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        if self.mapping:
            self.mapping.close()
        os.close(self.descriptor)


class SharedFiles:
    def __init__(self) -> None:
        self._spare: list[SharedFile] = []
        self._next_closing = Alarm(self._close_the_unused)

    def write(self, ticket_id: str, size: int, parts: Sequence[Buffer]) -> SharedFile | None:
        """Writes a ticket's bytes to a new shared file. None where no such file can be made."""
        if sys.platform != "linux":
            return None
        capacity, file = 1 << (_LABEL_BYTES + size).bit_length(), None
        try:
            if file := self._take_spare(capacity):
                file.mapping = file.mapping or mmap.mmap(file.descriptor, capacity)
            else:
                file = SharedFile(os.memfd_create(_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), capacity)
                os.ftruncate(file.descriptor, capacity)
                # A file that shrank under a mapping would kill its reader.
                fcntl.fcntl(file.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            file.write([_label(ticket_id, size), *parts])
        except OSError:
            if file:
                file.close()
            return None
        return file

    def release(self, file: SharedFile) -> None:
        spare_bytes = file.capacity + sum([spare.capacity for spare in self._spare])
        if file.capacity > _LARGEST_SPARE_BYTES or spare_bytes > _MOST_SPARE_BYTES or len(self._spare) >= _MOST_SPARE:
            file.close()
            return
        file.write([bytes(_LABEL_BYTES)])
        file.closes_at = time.monotonic() + _SPARE_SECONDS
        self._spare.append(file)
        self._next_closing.set(self._spare[0].closes_at)

    def close(self) -> None:
        self._next_closing.clear()
        while self._spare:
            self._spare.pop().close()

    def _take_spare(self, capacity: int) -> SharedFile | None:
        for file in reversed(self._spare):
            if file.capacity == capacity and not file.has_readers():
                self._spare.remove(file)
                return file
        return None

    def _close_the_unused(self) -> None:
        while self._spare and self._spare[0].closes_at <= time.monotonic():
            self._spare.pop(0).close()
        if self._spare:
            self._next_closing.set(self._spare[0].closes_at)


def read_shared(pid: int, number: int, ticket_id: str, size: int) -> memoryview | None:
    """Maps another process's shared file, if its name and label prove it. `pid` and `number` are untrusted."""
    path = f"/proc/{pid}/fd/{number}"
    with contextlib.suppress(OSError, ValueError):
        # Before opening, so that nothing else is ever opened, and after, in case the descriptor was reused.
        if os.readlink(path) == _LINK:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
            try:
                if os.readlink(f"/proc/self/fd/{descriptor}") == _LINK:
                    return _map_labelled(descriptor, _label(ticket_id, size), size)
            finally:
                os.close(descriptor)
    return None


def _map_labelled(descriptor: int, label: bytes, size: int) -> memoryview | None:
    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    is_sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    if not is_sealed or os.pread(descriptor, _LABEL_BYTES, 0) != label:
        return None
    whole = mmap.mmap(descriptor, _LABEL_BYTES + size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
    return memoryview(whole)[_LABEL_BYTES:]
