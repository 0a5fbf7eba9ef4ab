"""Stands in for cuda/driver.py. Its memory is the host's, and queued work runs only once it is waited for.

So a buffer that is reused or read too early gives a wrong result every time.
"""

import ctypes
import sys
from collections import deque
from types import SimpleNamespace


class CudaStream:
    def __init__(self):
        self.handle, self.queued, self.done = self, deque(), 0

    def mark(self):
        position = self.done + len(self.queued)
        return SimpleNamespace(wait=lambda: self._run_to(position))

    def follow(self, event):
        self.queued.append(event.wait)

    def wait(self):
        self.mark().wait()

    def _run_to(self, position):
        while self.done < position:
            self.done += 1
            self.queued.popleft()()


class LazyGpu:
    name, compute_capability = "Stand-in GPU", "9.0"

    def __init__(self, index=0):
        self.index, self.blocks, self.allocations = index, {}, 0
        self.uploads, self.compute, self.downloads = CudaStream(), CudaStream(), CudaStream()

    def enter(self):
        pass

    def allocate(self, size):
        block, self.allocations = ctypes.create_string_buffer(b"\xee" * (size + 256)), self.allocations + 1
        self.blocks[address := ctypes.addressof(block) + -ctypes.addressof(block) % 256] = block
        return address

    def free(self, address):
        for stream in (self.uploads, self.compute, self.downloads):
            stream.wait()
        del self.blocks[address]

    allocate_pinned, free_pinned = allocate, free

    def upload(self, *arguments):
        self.uploads.queued.append(lambda: ctypes.memmove(*arguments))

    def download(self, *arguments):
        self.downloads.queued.append(lambda: ctypes.memmove(*arguments))


def install(monkeypatch):
    monkeypatch.setitem(sys.modules, "inferfleet.workers.cuda.driver", SimpleNamespace(Gpu=LazyGpu))
