"""Gives memory back after a large message. grpc receives it in small pieces, which malloc would keep."""

import asyncio
import contextlib
import ctypes
import time

from ...runtime.alarm import Alarm

_LARGE_BYTES = 8 << 20
_AFTER_SECONDS = 1.0


def _trim() -> None:
    # Only glibc has it.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _trim_in_background() -> None:
    asyncio.get_running_loop().run_in_executor(None, _trim)


class Heap:
    def __init__(self) -> None:
        self._next_trim = Alarm(_trim_in_background)

    def note_message(self, size: int) -> None:
        if size > _LARGE_BYTES:
            self._next_trim.set(time.monotonic() + _AFTER_SECONDS)
