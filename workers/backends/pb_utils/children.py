"""Lets a model's forked children call the fleet. They have no connection, so the instance calls for them.

A call then has the tenant, the deadline and the cancellation of the instance's requests, as one from a thread does.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from ....runtime.process import start_thread
from ...model.forks import keep_from_children
from .errors import TritonModelException

T = TypeVar("T")


class Children:
    def __init__(self) -> None:
        # All children share one end. Each call sends a socket of its own through it, so that they cannot interleave.
        self._ours, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._first_fork = threading.Lock()
        keep_from_children(self._ours.fileno())
        os.register_at_fork(after_in_parent=self._listen_once, after_in_child=lambda: self._first_fork.acquire(False))

    def call_in_instance(self, function: Callable[..., T], *arguments: Any) -> T:
        """For a child. The function, its arguments and its result are pickled."""
        near, far = socket.socketpair()
        try:
            with Connection(near.detach()) as connection:
                with far:
                    socket.send_fds(self._theirs, [b"."], [far.fileno()])
                connection.send((function, arguments))
                result, error = connection.recv()
        except (OSError, EOFError):
            raise TritonModelException("the instance that forked this process has ended") from None
        if error:
            raise error
        return result

    def _listen_once(self) -> None:
        if self._first_fork.acquire(blocking=False):
            start_thread("children", self._listen)

    def _listen(self) -> None:
        while True:
            for descriptor in socket.recv_fds(self._ours, 1, 1)[1]:
                os.set_inheritable(descriptor, False)
                start_thread("child's call", partial(_answer, Connection(descriptor)))


def _answer(connection: Connection) -> None:
    with connection, contextlib.suppress(OSError, EOFError):
        try:
            function, arguments = connection.recv()
            connection.send((function(*arguments), None))
        except Exception as error:
            connection.send((None, TritonModelException(str(error))))
