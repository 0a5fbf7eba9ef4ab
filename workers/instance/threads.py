"""Keeps the thread pools of OpenMP, BLAS and PyTorch within an instance's present share of the cores.

Their threads spin while they wait for each other, so more of them than there are cores would do little else.
"""

import os
import sys
from collections.abc import Callable

import numpy  # noqa: F401  # pyright: ignore[reportUnusedImport]
from threadpoolctl import ThreadpoolController

# Looking for libraries takes milliseconds, so numpy's is found in the template.
_PRELOADED = ThreadpoolController().select(internal_api="openblas")


def restore_blas_threads() -> None:
    """Gives numpy's OpenBLAS the threads that this process's environment asks for. A template has only one."""
    if (wanted := os.environ["OPENBLAS_NUM_THREADS"]).isdecimal() and int(wanted) > 1:
        _PRELOADED.limit(limits=int(wanted))


class ThreadPools:
    """Use it on the model's thread, between batches."""

    def __init__(self, threads: int) -> None:
        self.limit = 0.0
        self._threads = self._size = threads
        self._setters: list[Callable[[int], object]] | None = None

    def follow(self, limit: float) -> None:
        self.limit, size = limit, min(self._threads, int(limit) or self._threads)
        if size != self._size:
            self._size, self._setters = size, self._find() if self._setters is None else self._setters
            for set_size in self._setters:
                set_size(size)

    def _find(self) -> list[Callable[[int], object]]:
        """A pool to which the model has given another size is left alone."""
        pools = [(pool.num_threads, pool.set_num_threads) for pool in ThreadpoolController().lib_controllers]
        if torch := sys.modules.get("torch"):
            pools.append((torch.get_num_threads(), torch.set_num_threads))
        return [set_size for size, set_size in pools if size == self._threads]
