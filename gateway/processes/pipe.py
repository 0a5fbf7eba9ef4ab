"""Calls between a gateway's parent and one of its processes. They start in the order in which they were made."""

import asyncio
import contextlib
import inspect
import itertools
import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from ...runtime.process import spawn
from ...schemas.errors import InferenceError

# A message's length, and whether a descriptor comes with it.
_HEADER = struct.Struct("=I?")
_READ_BYTES, _READS_AT_ONCE = 1 << 16, 64


class Pipe:
    def __init__(self, end: socket.socket, callee: object, on_close: Callable[[], object]) -> None:
        """The other side calls the methods of `callee`. A descriptor that it attaches is their first argument."""
        self._end, self._callee, self._on_close = end, callee, on_close
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()
        self._unread, self._descriptors = bytearray(), deque[int]()
        self._answers: dict[int, asyncio.Future[InferenceError | None]] = {}
        self._numbers, self._loop = itertools.count(1), asyncio.get_running_loop()
        self.is_open, self._is_full = True, False
        end.setblocking(False)
        self._loop.add_reader(end.fileno(), self._read)

    def tell(self, method: str, *arguments: Any, descriptor: int | None = None) -> None:
        """Makes a call without waiting for it. The descriptor is closed here once it has been sent."""
        self._send((method, arguments, 0), descriptor)

    def ask(self, method: str, *arguments: Any, descriptor: int | None = None) -> asyncio.Future[InferenceError | None]:
        """Makes a call. The result is the error that it raised, or None once it or the pipe has ended."""
        answer = self._answers[number := next(self._numbers)] = self._loop.create_future()
        self._send((method, arguments, number), descriptor)
        return answer

    def close(self) -> None:
        was_open, self.is_open = self.is_open, False
        if was_open:
            self._loop.remove_reader(self._end.fileno())
            self._loop.remove_writer(self._end.fileno())
            self._end.close()
            self._on_close()
        while self._unsent:
            _close_all(self._unsent.pop()[1])
        for number in list(self._answers):
            self._hear_answer(number, None)

    def _send(self, message: tuple[str, Any, int], descriptor: int | None = None) -> None:
        data, attached = pickle.dumps(message), [] if descriptor is None else [descriptor]
        self._unsent.append((memoryview(_HEADER.pack(len(data), bool(attached)) + data), attached))
        if not self.is_open:
            self.close()
        elif not self._is_full:
            self._write()

    def _write(self) -> None:
        while self._unsent:
            data, attached = self._unsent[0]
            try:
                sent = socket.send_fds(self._end, [data], attached)
            except BlockingIOError:
                break
            except OSError:
                return self.close()
            _close_all(attached)
            self._unsent.popleft()
            if sent < len(data):
                self._unsent.appendleft((data[sent:], []))
        if self._is_full != bool(self._unsent):
            self._is_full = bool(self._unsent)
            if self._is_full:
                self._loop.add_writer(self._end.fileno(), self._write)
            else:
                self._loop.remove_writer(self._end.fileno())

    def _read(self) -> None:
        # A read never goes past a message that has a descriptor, and a busy loop comes back seldom.
        for _ in range(_READS_AT_ONCE):
            if not (self.is_open and self._read_once()):
                break

    def _read_once(self) -> bool:
        """Returns whether there was anything."""
        try:
            data, descriptors, flags, _ = socket.recv_fds(self._end, _READ_BYTES, 1)
        except BlockingIOError:
            return False
        except OSError:
            data, descriptors, flags = b"", [], 0
        if not data:
            self.close()
            return False
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        # The kernel drops one for which this process has no room.
        self._descriptors += [-1] if flags & socket.MSG_CTRUNC else descriptors
        self._unread += data
        while len(self._unread) >= _HEADER.size:
            length, has_descriptor = _HEADER.unpack_from(self._unread)
            if len(self._unread) < (end := _HEADER.size + length):
                break
            method, arguments, number = pickle.loads(self._unread[_HEADER.size : end])
            del self._unread[:end]
            if not method:
                self._hear_answer(number, arguments)
                continue
            attached = [self._descriptors.popleft()] if has_descriptor else []
            work = getattr(self._callee, method)(*attached, *arguments)
            if inspect.isawaitable(work):
                spawn(self._answer(number, work))
            elif number:
                self._send(("", None, number))
        return True

    async def _answer(self, number: int, work: Awaitable[None]) -> None:
        outcome = None
        try:
            await work
        except InferenceError as error:
            outcome = error
        if number:
            self._send(("", outcome, number))

    def _hear_answer(self, number: int, outcome: InferenceError | None) -> None:
        # Its caller may have given up.
        with contextlib.suppress(KeyError, asyncio.InvalidStateError):
            self._answers.pop(number).set_result(outcome)


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
