"""A ticket's bytes in an anonymous file, which a process on the same host maps through /proc. Linux only.

A file starts with a label: its ticket's id and size. Fresh pages cost several times what a copy does, so files are used
again. A reader locks a file and then reads its label; a holder clears the label and then looks for a lock. So no file
is written under a reader, whose lock lasts for as long as it uses the bytes.
"""

import contextlib
import fcntl
import mmap
import os
import sys
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import NamedTuple

from ...schemas.wire.tensor import Buffer
from ..alarm import Alarm

_NAME = "inferfleet-tensors"
_LINK = f"/memfd:{_NAME} (deleted)"
# The ticket's bytes start on the second page. What lies between the label and them is the holder's own.
_LABEL_BYTES, _START = 128, 4096
_LARGEST_SPARE_BYTES = 16 << 20
_MOST_SPARE, _MOST_SPARE_BYTES, _SPARE_SECONDS = 32, 128 << 20, 0.5
_MOST_MAPPED = 64
# A caller who stalls keeps a whole file, but is charged only for what has arrived.
_MOST_LENT_BYTES = 128 << 20


def _label(ticket_id: str, size: int) -> bytes:
    return f"{ticket_id} {size} at {_START}".encode().ljust(_LABEL_BYTES)


def _capacity_for(size: int) -> int:
    return 1 << (_START + size).bit_length()


@dataclass(slots=True, eq=False)
class SharedFile:
    descriptor: int
    # A power of two. Only pages that are written take memory.
    capacity: int
    # From its second use. Writing through it takes half the time of `pwrite`, but twice as long on fresh pages.
    mapping: mmap.mmap | None = None
    closes_at: float = 0.0

    def write(self, offset: int, parts: Sequence[Buffer]) -> None:
        for part in map(memoryview, parts):
            if self.mapping:
                self.mapping[offset : offset + len(part)] = part
            else:
                written = 0
                while written < len(part):
                    written += os.pwrite(self.descriptor, part[written:], offset + written)
            offset += len(part)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, _START + offset)

    def has_readers(self) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        # It is unmapped with its last view.
        self.mapping = None
        os.close(self.descriptor)


class _Loan(NamedTuple):
    """A file that is being filled, and how many bytes its ticket will have."""

    file: SharedFile
    room: memoryview
    size: int


class SharedFiles:
    def __init__(self) -> None:
        self._spare: list[SharedFile] = []
        # By the identity of their files' mappings.
        self._loans: dict[int, _Loan] = {}
        self._lent_bytes = 0
        self._next_closing = Alarm(self._close_the_unused)

    def write(self, ticket_id: str, size: int, parts: Sequence[Buffer]) -> SharedFile | None:
        """Writes a ticket's bytes to a shared file, unless they lie in a lent one. None where no file can be made."""
        if sys.platform != "linux":
            return None
        capacity, file = _capacity_for(size), None
        try:
            if self._loans and (loan := self._loan_of(parts, size)):
                file, parts = self._end_loan(loan), ()
            elif not (file := self._take_spare(capacity)):
                file = SharedFile(os.memfd_create(_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), capacity)
                os.ftruncate(file.descriptor, capacity)
                # A file that shrank under a mapping would kill its reader.
                fcntl.fcntl(file.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            file.write(_START, parts)
            file.write(0, [_label(ticket_id, size)])
        except OSError:
            if file:
                file.close()
            return None
        return file

    def lend(self, before: int, size: int) -> memoryview | None:
        """Room in a spare file for `before` bytes and then a ticket's. It must be given back, written as one or not."""
        capacity = _capacity_for(size)
        if before > _START - _LABEL_BYTES or self._lent_bytes + capacity > _MOST_LENT_BYTES:
            return None
        if not (file := self._take_spare(capacity)):
            return None
        if not file.mapping:
            return file.close()
        room = memoryview(file.mapping)[_START - before : _START + size]
        self._loans[id(file.mapping)] = _Loan(file, room, size)
        self._lent_bytes += capacity
        return room

    def give_back(self, room: memoryview) -> None:
        # Its ticket may have ended already, and the file have been lent again.
        if (loan := self._loans.get(id(room.obj))) and loan.room is room:
            self.release(self._end_loan(loan))

    def _loan_of(self, parts: Sequence[Buffer], size: int) -> _Loan | None:
        """Parts that were cut from lent room are in its order."""
        owners = {id(memoryview(part).obj) for part in parts}
        loan = self._loans.get(owners.pop()) if len(owners) == 1 else None
        return loan if loan and loan.size == size else None

    def _end_loan(self, loan: _Loan) -> SharedFile:
        del self._loans[id(loan.file.mapping)]
        self._lent_bytes -= loan.file.capacity
        return loan.file

    def release(self, file: SharedFile) -> None:
        if file.capacity > _LARGEST_SPARE_BYTES:
            file.close()
            return
        file.write(0, [bytes(_LABEL_BYTES)])
        file.closes_at = time.monotonic() + _SPARE_SECONDS
        self._spare.append(file)
        # The oldest make room, or spare files of one size would keep out those that are in use now.
        while len(self._spare) > _MOST_SPARE or sum([spare.capacity for spare in self._spare]) > _MOST_SPARE_BYTES:
            self._spare.pop(0).close()
        self._next_closing.set(self._spare[0].closes_at)

    def close(self) -> None:
        self._next_closing.clear()
        while self._spare:
            self._spare.pop().close()

    def _take_spare(self, capacity: int) -> SharedFile | None:
        for file in reversed(self._spare):
            if file.capacity == capacity and not file.has_readers():
                self._spare.remove(file)
                with contextlib.suppress(OSError):
                    file.mapping = file.mapping or mmap.mmap(file.descriptor, capacity)
                return file
        return None

    def _close_the_unused(self) -> None:
        while self._spare and self._spare[0].closes_at <= time.monotonic():
            self._spare.pop(0).close()
        if self._spare:
            self._next_closing.set(self._spare[0].closes_at)


class _MappedFile:
    """Another process's shared file. It is closed when nothing refers to it."""

    def __init__(self, descriptor: int, size: int) -> None:
        # No further than has been written, or the rest would take memory.
        self.mapping = mmap.mmap(descriptor, _START + size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
        self.descriptor, self.closes_at, self.is_locked = os.dup(descriptor), 0.0, False
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def view(self, label: bytes, size: int) -> memoryview | None:
        """The file stays locked for as long as any part of the view is in use."""
        if self.is_locked or len(self.mapping) < _START + size:
            return None
        fcntl.flock(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self.is_locked, owner = True, memoryview(self.mapping)[_START : _START + size]
        weakref.finalize(owner, self._unlock, os.getpid()).atexit = False
        # A view of a view refers straight to the mapping. By way of a PickleBuffer, it keeps `owner` alive.
        return memoryview(PickleBuffer(owner)) if self.mapping[:_LABEL_BYTES] == label else None

    def _unlock(self, pid: int) -> None:
        # A forked child shares the lock, which is not its own to give up.
        if pid == os.getpid():
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            self.is_locked = False


class SharedFileReader:
    """Reads other processes' files. They stay mapped for a moment, since mapping one costs more than copying it."""

    def __init__(self) -> None:
        self._files: dict[tuple[int, int], _MappedFile] = {}
        self._next_closing = Alarm(self._close_the_unused)

    def read(self, pid: int, number: int, ticket_id: str, size: int) -> memoryview | None:
        """The ticket's bytes, if the file's name and label prove it. `pid` and `number` are untrusted."""
        label, file = _label(ticket_id, size), self._files.pop((pid, number), None)
        try:
            if (view := file and file.view(label, size)) is None:
                file = _map_labelled(f"/proc/{pid}/fd/{number}", label, size)
                view = file and file.view(label, size)
        except (OSError, ValueError):
            return None
        if file and size <= _LARGEST_SPARE_BYTES:
            self._keep(pid, number, file)
        return view

    def _keep(self, pid: int, number: int, file: _MappedFile) -> None:
        self._files[pid, number], file.closes_at = file, time.monotonic() + _SPARE_SECONDS
        if len(self._files) > _MOST_MAPPED:
            del self._files[next(iter(self._files))]
        self._next_closing.set(file.closes_at)

    def _close_the_unused(self) -> None:
        now = time.monotonic()
        self._files = {key: file for key, file in self._files.items() if file.closes_at > now}
        if self._files:
            self._next_closing.set(now + _SPARE_SECONDS)


def _map_labelled(path: str, label: bytes, size: int) -> _MappedFile | None:
    # Before opening, so that nothing else is ever opened, and after, in case the descriptor was reused.
    if os.readlink(path) != _LINK:
        return None
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        if os.readlink(f"/proc/self/fd/{descriptor}") != _LINK:
            return None
        is_sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
        return _MappedFile(descriptor, size) if is_sealed and os.pread(descriptor, _LABEL_BYTES, 0) == label else None
    finally:
        os.close(descriptor)
