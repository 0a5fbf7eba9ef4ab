"""Recognises a process that has run out of memory, file descriptors or threads."""

import contextlib
import mmap
import os
import re
import threading

from ....schemas.errors import InferenceError
from ...cuda.faults import is_out_of_memory

# A model may catch the exception and return its text, so the text is all there is to go by.
_EXHAUSTION_TEXT = re.compile(
    r"out of memory|MemoryError|(unable to|cannot) allocate|too many open files|can't start new thread"
    r"|resource temporarily unavailable",
    re.IGNORECASE,
)
_SPARE_DESCRIPTORS, _SPARE_BYTES = 16, 64 << 20


def is_exhaustion(error: InferenceError) -> bool:
    return is_out_of_memory(error) or _EXHAUSTION_TEXT.search(error.message) is not None


def what_is_used_up() -> str:
    """Tries to take a little of each resource, and names the first that this process cannot get."""
    resource = "file descriptors"
    try:
        with contextlib.ExitStack() as taken:
            for _ in range(_SPARE_DESCRIPTORS):
                taken.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        resource = "memory"
        mmap.mmap(-1, _SPARE_BYTES, mmap.MAP_PRIVATE).close()
        resource = "threads"
        threading.Thread(daemon=True).start()
    except (OSError, MemoryError, RuntimeError):
        return resource
    return ""
