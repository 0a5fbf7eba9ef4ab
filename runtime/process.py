"""The life of a process: its event loop, background tasks, signals and parent.

One rule covers background work in a role or an instance. A task, timer or thread that raises is logged with its
traceback, and ends the process, which is then replaced. Going on without that work would only look healthy. Two
kinds of failure end nothing: one that the task's owner awaits, and that of a task which serves a single request.

On any other event loop, such as that of a program that uses the client, the failure goes to the loop's own
exception handler, which logs it.
"""

import asyncio
import contextlib
import ctypes
import functools
import gc
import importlib
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ..schemas.errors import InferenceError

if TYPE_CHECKING:
    from .logs import Throttle

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_PR_SET_PDEATHSIG, _PR_SET_TIMERSLACK, _PR_SET_CHILD_SUBREAPER = 1, 29, 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CANCEL_AGAIN_SECONDS = 0.05
_STEADY_SECONDS = 10.0
# An owner that waits through `gather` or `wait` needs several iterations of the loop to take a result.
_OWNER_CHECKS, _OWNER_CHECK_SECONDS = 10, 0.005
SPAWN_ERRORS = (OSError, MemoryError, subprocess.SubprocessError)
# The event loop keeps only weak references to its tasks.
_background: set[asyncio.Task[Any]] = set()
_libc = ctypes.CDLL(None)
_adoptions = 0


class StartError(Exception):
    """A role cannot start, for a reason that its user can mend."""


def spawn(work: Coroutine[Any, Any, Any], *, is_vital: bool = True) -> asyncio.Task[Any]:
    """Starts a background task, whose failure is reported unless its owner is awaiting it.

    Pass `is_vital=False` where the process is sound without the task, as when it serves a single request.
    """
    task = asyncio.ensure_future(work)
    _background.add(task)
    task.add_done_callback(_task_ended if is_vital else _minor_task_ended)
    return task


def _task_ended(task: asyncio.Task[Any], is_vital: bool = True, checks_left: int = _OWNER_CHECKS) -> None:
    _background.discard(task)
    # asyncio's mark on an exception that nobody has taken. It reports one itself only once the task is collected.
    if not task._log_traceback:  # pyright: ignore[reportAttributeAccessIssue]
        return
    if checks_left:
        task.get_loop().call_later(_OWNER_CHECK_SECONDS, _task_ended, task, is_vital, checks_left - 1)
    elif error := task.exception():
        name = getattr(task.get_coro(), "__qualname__", "")
        report_failure(f"the task {name} failed", error, is_vital=is_vital and not isinstance(error, InferenceError))


_minor_task_ended = functools.partial(_task_ended, is_vital=False)


def report_failure(message: str, error: BaseException, *, is_vital: bool = True) -> None:
    """Hands a failure of background work to the running loop's exception handler."""
    asyncio.get_running_loop().call_exception_handler({"message": message, "exception": error, "is_vital": is_vital})


def supervise(loop: asyncio.AbstractEventLoop, *, every_callback: bool = False) -> None:
    """Has a vital task or a timer that fails on this loop end the process. Other failures are only logged.

    With `every_callback`, any callback that raises ends it too.
    """
    from .logs import Throttle  # Not before `prepare_process`.

    loop.set_exception_handler(functools.partial(_hear_failure, Throttle(), every_callback))


def _hear_failure(throttle: "Throttle", every_callback: bool, _: object, context: dict[str, Any]) -> None:
    from .logs import log

    message, error = context["message"], context.get("exception")
    # uvloop's timers are no subclass of asyncio's.
    if context.get("is_vital", every_callback or hasattr(context.get("handle"), "when")):
        die(message, error)
    if throttle.allows((type(error), message if "is_vital" in context else "")):
        log.error("background work failed", detail=message, exc_info=error)


def die(message: str, error: BaseException | None) -> NoReturn:
    """Logs a failure and ends the process at once, so that others take over what it holds."""
    try:
        from .logs import log

        log.error("the process ends, since its background work failed", detail=message, exc_info=error)
    finally:
        os._exit(1)


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """Starts a background thread in a role or an instance. The process ends if it raises."""

    def run() -> None:
        try:
            work()
        except BaseException as error:
            die(f"the thread {name} failed", error)

    (thread := threading.Thread(target=run, name=name, daemon=True)).start()
    return thread


def cancel(task: asyncio.Future[Any]) -> bool:
    """Cancels a task repeatedly until it ends. Python 3.11's `wait_for` and nats-py can each swallow a cancellation."""
    if is_running := task.cancel():
        asyncio.get_running_loop().call_later(_CANCEL_AGAIN_SECONDS, cancel, task)
    return is_running


def stop_signal() -> asyncio.Event:
    """Makes this process a service: it is supervised, and SIGTERM or SIGINT sets the event that is returned."""
    supervise(asyncio.get_running_loop())
    threading.excepthook = lambda failure: die("a thread failed", failure.exc_value)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def unless_stopped(work: Awaitable[Any], stop: asyncio.Event) -> bool:
    """Run `work` until it ends or `stop` is set. Returns whether it ended."""
    task, stopped = asyncio.ensure_future(work), asyncio.ensure_future(stop.wait())
    await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
    stopped.cancel()
    if cancel(task):
        return False
    task.result()
    return True


async def first_of(*work: Awaitable[Any]) -> None:
    """Runs several coroutines until the first returns or raises, and cancels the others."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            cancel(task)
        await asyncio.gather(*tasks, return_exceptions=True)


async def in_batches(work: Callable[[_Item], Awaitable[_Result]], items: Iterable[_Item]) -> list[_Result]:
    """Does `work` for each item, some at a time, so that their round trips overlap."""
    results, rest = list[_Result](), iter(items)
    while batch := list(islice(rest, 32)):
        results += await asyncio.gather(*map(work, batch))
    return results


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def die_with_parent(parent: int) -> None:
    """Has Linux kill this process when its parent ends, however that ends."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """Within it, a descendant whose parent ends becomes this process's child. It needs Linux."""
    global _adoptions
    _adoptions += 1
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        _adoptions -= 1
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, _adoptions)


class Child:
    """A process that, on Linux, cannot outlive this one. Start it from the main thread.

    Starting raises one of `SPAWN_ERRORS` when the host or this process is out of descriptors, memory or processes.
    """

    def __init__(self, command: list[str] | int, *, timer_slack_ns: int = 0, **options: Any) -> None:
        """In place of a command, it takes the id of a process that has been adopted.

        `timer_slack_ns` is how late Linux may end the child's sleeps.
        """
        parent = os.getpid()

        def prepare() -> None:
            die_with_parent(parent)
            if timer_slack_ns and sys.platform == "linux":
                _libc.prctl(_PR_SET_TIMERSLACK, timer_slack_ns)

        if isinstance(command, int):
            process, self.pid = None, command
        else:
            process = subprocess.Popen(command, preexec_fn=prepare, **options)
            self.pid = process.pid
        self._status: int | None = None
        self._ended = asyncio.Event()
        loop = asyncio.get_running_loop()

        def watch() -> None:
            self._status = process.wait() if process else os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(self._ended.set)

        try:
            threading.Thread(target=watch, daemon=True).start()
        except RuntimeError as error:
            self.kill()
            watch()
            raise OSError(str(error)) from None

    async def wait(self) -> int:
        await self._ended.wait()
        return self._status or 0

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def stop(self, patience: float) -> None:
        self.terminate()
        if not await wait_for_event(self._ended, patience):
            self.kill()
            await self._ended.wait()


def describe_exit(status: int) -> str:
    return f"status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"


def restart_pause(last_pause: float, ran_seconds: float) -> float:
    """How long to wait before a process that has ended is started again. It doubles while that keeps happening."""
    return 0.1 if ran_seconds > _STEADY_SECONDS else min(2 * max(last_pause, 0.1), _STEADY_SECONDS)


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def require_free_port(host: str, port: int, flag: str) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise StartError(f"cannot listen on {host}:{port}: {reason}. Check --host and {flag}.") from None


def _import_without(module: str, optional: str) -> None:
    """Imports `module` as if `optional` were not installed. A model can still import that itself."""
    if optional not in sys.modules:
        sys.modules[optional] = None  # pyright: ignore[reportArgumentType]
        try:
            importlib.import_module(module)
        finally:
            del sys.modules[optional]


def prepare_process() -> None:
    """Applies the settings for a process that runs only our code. Call it before anything imports the logs."""
    # Imports and requests make little cyclic garbage, and the default looks for it several times in each batch.
    gc.set_threshold(20_000)
    # structlog imports rich, which TensorFlow brings along, for tracebacks that we do not use.
    _import_without("structlog", "rich")


def raise_descriptor_limit() -> None:
    """Raises the limit on open files, since each connection and each large tensor in flight holds one."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def keep_freed_memory(most_bytes: int) -> None:
    """Has glibc keep large freed buffers for reuse. Fresh pages from the kernel cost several times what a copy does."""
    with contextlib.suppress(AttributeError):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, most_bytes)


def prepare_role(nats_url: str) -> None:
    """Prepares the process of a role or an instance. Call it before anything imports nats."""
    prepare_process()
    raise_descriptor_limit()
    keep_freed_memory(32 << 20)
    # A woken thread then waits for a free core instead of taking its waker's, so each wake finds more work.
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # nats-py imports aiohttp for websockets wherever it is installed: 13 MB and 0.2 s in each process.
    if not nats_url.startswith("ws"):
        _import_without("nats", "aiohttp")
