"""Makes a model's forked child an ordinary process, with neither the instance's signal handling nor its connections."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import uvloop

# The inodes of the instance's sockets, by descriptor. A number may have been used again for something else since.
_sockets: dict[int, int] = {}
_is_child = False


def keep_from_children(descriptor: int) -> None:
    """A copy in a child would keep the connection open, and its peer sending, after the instance has left it."""
    _sockets[descriptor] = os.fstat(descriptor).st_ino


def _close_sockets() -> None:
    global _is_child
    _is_child |= bool(_sockets)
    # Their owners still close these numbers, so the numbers stay taken.
    with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
        for descriptor, inode in _sockets.items():
            with contextlib.suppress(OSError):
                if os.fstat(descriptor).st_ino == inode:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _sockets.clear()


os.register_at_fork(after_in_child=_close_sockets)


def is_child() -> bool:
    return _is_child


def exit_if_child(error: BaseException | None = None) -> None:
    """Ends a forked child that has left the model's code, by `sys.exit` for one, as Python would end it.

    It would otherwise go on as a second copy of the instance.
    """
    if _is_child:
        status = error.code if isinstance(error, SystemExit) else error and "".join(traceback.format_exception(error))
        if status is not None and not isinstance(status, int):
            print(status, file=sys.stderr)
        os._exit(status if isinstance(status, int) else int(status is not None))


class UnsharedLoop(uvloop.Loop):
    """An event loop whose connections are closed in forked children."""

    async def create_connection(self, *arguments: Any, **options: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        connection: Any = await super().create_connection(*arguments, **options)
        if not (transport := connection[0]).is_closing():
            keep_from_children(transport.get_extra_info("socket").fileno())
        return connection


def handle_sigterm(react: Callable[[], object]) -> None:
    """Sets a handler that forked children do not inherit."""
    forking = threading.local()

    def handler(*_: object) -> None:
        react()

    def block() -> None:
        # Python would drop a signal that reached the child before its handler was reset.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)
    signal.signal(signal.SIGTERM, handler)
