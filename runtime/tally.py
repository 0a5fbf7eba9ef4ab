"""Named counts in memory that the processes of one gateway share.

Each process writes only its own row, and a count is the sum over the rows. So counting needs no lock, and what a dead
process held is freed by clearing its row. Only pages that are used take memory.
"""

import fcntl
import functools
import mmap
import os
from hashlib import blake2b

_SLOTS = 1 << 18
_ROW_BYTES = 8 * _SLOTS
# Before the processes' rows lie one for the digests of the names, and two for the common values.
_FIRST_ROW = 3
_MOST_PROBES = 256


class SharedTally:
    """Inside its `with`, no other process is inside theirs."""

    def __init__(self, descriptor: int, row: int = 0) -> None:
        self.descriptor, self._memory = descriptor, mmap.mmap(descriptor, 0)
        numbers = memoryview(self._memory).cast("q")
        self._digests, self._rows = numbers[:_SLOTS], numbers[_FIRST_ROW * _SLOTS :]
        self._common = memoryview(self._memory)[_ROW_BYTES : _FIRST_ROW * _ROW_BYTES].cast("d")
        # This process's counts, by slot.
        self.own = self._rows[row * _SLOTS : (row + 1) * _SLOTS]
        self.slot = functools.cache(self._find_slot)

    @classmethod
    def create(cls, processes: int) -> "SharedTally":
        descriptor = os.memfd_create("inferfleet-tally")
        os.ftruncate(descriptor, (_FIRST_ROW + processes) * _ROW_BYTES)
        return cls(descriptor)

    def __enter__(self) -> None:
        # The kernel frees it if its holder dies.
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def _find_slot(self, *name: str | int) -> int:
        """The slot that a name has in every process. Names share one only once the table is nearly full."""
        digest = 1 + int.from_bytes(blake2b(ascii(name).encode(), digest_size=7).digest())
        with self:
            slots = ((digest + step) % _SLOTS for step in range(_MOST_PROBES))
            slot = next((slot for slot in slots if self._digests[slot] in (0, digest)), digest % _SLOTS)
            self._digests[slot] = self._digests[slot] or digest
        return slot

    def counts(self, slot: int) -> memoryview:
        """Each process's count. It stays current."""
        return self._rows[slot::_SLOTS]

    def elsewhere(self, slot: int) -> int:
        return sum(self._rows[slot::_SLOTS]) - self.own[slot]

    def common(self, slot: int) -> "memoryview[float]":
        """Two values that any process may write, and that outlive it."""
        return self._common[2 * slot : 2 * slot + 2]

    def clear(self, row: int) -> None:
        self._memory.madvise(mmap.MADV_REMOVE, (_FIRST_ROW + row) * _ROW_BYTES, _ROW_BYTES)
