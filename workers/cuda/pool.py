"""Reuses blocks of pinned or device memory. Making or freeing one is slow, and stops the whole GPU."""

import threading
from collections import deque
from collections.abc import Callable

_SMALLEST_BLOCK = 4096
# A batch's tensors, for the few batches that are under way, seldom need more.
_MOST_SPARE_BLOCKS = 64


def block_size(size: int) -> int:
    """Rounded up by at most a quarter, so that shapes which differ a little share their blocks: 9000 gives 10240."""
    step = 1 << max(0, size.bit_length() - 3)
    return max(_SMALLEST_BLOCK, -(-size // step) * step)


class Block:
    """Goes back to its pool with the last reference to it. So hold it for as long as the GPU may use it."""

    __slots__ = ("_returned", "address", "size")

    def __init__(self, address: int, size: int, returned: deque[tuple[int, int]]) -> None:
        self.address, self.size, self._returned = address, size, returned

    def __del__(self) -> None:
        # Without the pool's lock, which the collector may interrupt.
        self._returned.append((self.size, self.address))


class Pool:
    def __init__(self, allocate: Callable[[int], int], free: Callable[[int], None]) -> None:
        self._allocate, self._free = allocate, free
        self._returned = deque[tuple[int, int]]()
        # Sizes and addresses, in the order of their return.
        self._spare: list[tuple[int, int]] = []
        self._lock = threading.Lock()

    def take(self, size: int) -> Block:
        size = block_size(size)
        with self._lock:
            self._collect()
            if fitting := min((spare for spare in self._spare if spare[0] >= size), default=None):
                self._spare.remove(fitting)
                return Block(fitting[1], fitting[0], self._returned)
            # They are all too small, and the new block will serve their sizes too.
            self._keep_only([spare for spare in self._spare if 2 * spare[0] < size][-_MOST_SPARE_BLOCKS:])
            try:
                return Block(self._allocate(size), size, self._returned)
            except MemoryError:
                self._keep_only([])
                return Block(self._allocate(size), size, self._returned)

    def trim(self) -> None:
        """Frees what is not in use."""
        with self._lock:
            self._collect()
            self._keep_only([])

    def _collect(self) -> None:
        while self._returned:
            self._spare.append(self._returned.popleft())

    def _keep_only(self, kept: list[tuple[int, int]]) -> None:
        dropped, self._spare = set(self._spare) - set(kept), kept
        for _, address in dropped:
            self._free(address)
