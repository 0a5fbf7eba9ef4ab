"""Memory that a supervisor shares with one instance: its counters, and the requests that it holds.

The supervisor reads it without the instance's help. So it can vouch for requests while a model keeps the
interpreter busy, and hand them back the moment the instance dies.
"""

import mmap
import os
import struct
import tempfile
import zlib
from typing import NamedTuple

import msgpack

from ..runtime.telemetry.stats import ROW_LENGTH, ModelStats
from ..schemas.wire.messages import pack

# Only pages that are written take memory.
_PAGE_BYTES = 4 << 20
_HEADER = struct.Struct("=II")
# When the model's current call began, in `time.monotonic()`, or 0; and the requests a second that it can serve.
BUSY_SINCE, CAPACITY = range(2)
# The earliest time at which the instance may next ask for a fresh process, which it does by this exit status.
REPLACEABLE_AT, REPLACED_STATUS = 2, 87
# The share of the cores that the instance should keep to for now, or 0. Its supervisor writes this one.
MOST_THREADS = 3
# Above 0 while the instance has live sequences whose state is only in its process.
OWN_SEQUENCES = 4
# How many of its worker's instances have had work. Its supervisor writes this one too.
NEIGHBOURS = 5
_VITALS = 8 * ROW_LENGTH
_CURRENT_PAGE = _VITALS + 48
_FIRST_PAGE = _CURRENT_PAGE + 8
_SIZE = _FIRST_PAGE + 2 * _PAGE_BYTES


class Holdings(NamedTuple):
    """Acknowledgement subjects."""

    running: list[str]
    waiting: list[str]
    # Answered, and not acknowledged yet: a ticket, say, that the caller has not released.
    answered: list[str]

    @property
    def everything(self) -> list[str]:
        return [*self.running, *self.waiting, *self.answered]


class Ledger:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, _SIZE)
        self.stats = ModelStats(memoryview(self._memory)[:_VITALS].cast("q"))
        self.vitals = memoryview(self._memory)[_VITALS:_CURRENT_PAGE].cast("d")

    @classmethod
    def create(cls) -> "Ledger":
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("inferfleet-ledger")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        try:
            os.ftruncate(descriptor, _SIZE)
            return cls(descriptor)
        except BaseException:
            os.close(descriptor)
            raise

    def write(self, holdings: Holdings) -> None:
        """Into the spare page, so that death halfway leaves the last one whole."""
        data, spare = pack(holdings), 1 - self._memory[_CURRENT_PAGE]
        start = _FIRST_PAGE + spare * _PAGE_BYTES
        if len(data) <= _PAGE_BYTES - _HEADER.size:
            self._memory[start : start + _HEADER.size + len(data)] = _HEADER.pack(len(data), zlib.crc32(data)) + data
            self._memory[_CURRENT_PAGE] = spare

    def read(self) -> Holdings:
        # A reader can be overtaken by two writes. An instance that writes so often holds nothing for long.
        for _ in range(10):
            start = _FIRST_PAGE + self._memory[_CURRENT_PAGE] * _PAGE_BYTES
            length, checksum = _HEADER.unpack_from(self._memory, start)
            data = self._memory[start + _HEADER.size : start + _HEADER.size + length]
            if zlib.crc32(data) == checksum:
                return Holdings(*msgpack.unpackb(data)) if data else Holdings([], [], [])
        return Holdings([], [], [])

    def close(self) -> None:
        if self is not NO_LEDGER:
            os.close(self.descriptor)


# Reads as empty, in place of a ledger that could not be created yet. Nothing writes to it.
NO_LEDGER = Ledger(-1)
