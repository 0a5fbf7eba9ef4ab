"""What an instance offers its model: an event loop with a connection to the fleet, and queues for late responses.

The loop's thread starts after the model has loaded, so that loading may fork, unless loading itself calls the fleet.
"""

import asyncio
import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from ...runtime.nats.bus import Bus
from ...runtime.process import spawn, start_thread, supervise
from ...schemas.wire.messages import Request
from ..instance.record import Record
from ..launch import Launch
from .forks import UnsharedLoop, keep_from_children
from .outcomes import Outcome
from .response_queue import ResponseQueue

if TYPE_CHECKING:
    from .nested_calls import NestedCalls

T = TypeVar("T")


class Host:
    def __init__(self, launch: Launch, control: socket.socket) -> None:
        self.launch, self.created_at = launch, time.monotonic()
        # To the supervisor. The loop takes the socket over once the model has loaded.
        self.control: socket.socket | asyncio.StreamWriter = control
        keep_from_children(control.fileno())
        self.loop = UnsharedLoop()
        # A loop in an unknown state could hold requests for ever. Dying hands them back.
        supervise(self.loop, every_callback=True)
        self.bus = Bus(launch.settings, f"inferfleet instance {launch.name}", quiet=True)
        # Until the instance serves, the warm-up stands in for these.
        self.on_output: Callable[[ResponseQueue], None] = lambda _: None
        self.open_records: Callable[[], list[Record]] = list
        self.running_records: Callable[[], list[Record]] = list
        # Answers requests that an ensemble started together, at the time given, and that have no response queues.
        self.answer_forwarded: Callable[[list[Record], Sequence[Outcome], float], None]
        self.has_response_queues = False
        self.link: NestedCalls | None = None
        self._lock = threading.Lock()
        self._is_started = False
        self._connecting: asyncio.Future[None] | None = None
        self._linking: asyncio.Future[NestedCalls] | None = None

    def tell_supervisor(self, message: dict[str, Any]) -> None:
        line = json.dumps(message).encode() + b"\n"
        if isinstance(self.control, socket.socket):
            self.control.sendall(line)
        else:
            self.control.write(line)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Runs it on the loop. For any other thread."""
        with self._lock:
            if not self._is_started:
                self._is_started = True
                start_thread("nats", self.loop.run_forever)
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def connect(self) -> None:
        self._connecting = self._connecting or spawn(self.bus.connect())
        await asyncio.shield(self._connecting)

    async def linked(self) -> "NestedCalls":
        self._linking = self._linking or spawn(self._make_link())
        return self.link or await asyncio.shield(self._linking)

    async def _make_link(self) -> "NestedCalls":
        from .nested_calls import NestedCalls  # Most models call no other.

        await self.connect()
        link = NestedCalls(self.bus, self.launch, self.tell_supervisor)
        await link.start()
        self.link = link
        return link

    def response_queue(self, request: Request) -> ResponseQueue:
        with self._lock:
            if request.response_queue is None:
                request.response_queue, self.has_response_queues = ResponseQueue(self._wake), True
            return request.response_queue

    def _wake(self, response_queue: ResponseQueue) -> None:
        self.on_output(response_queue)

    def serve_response_queues(self, advance: Callable[[ResponseQueue], None]) -> None:
        loop_thread = threading.get_ident()

        def wake(response_queue: ResponseQueue) -> None:
            # An ensemble answers on the loop, which then needs no waking.
            schedule = self.loop.call_soon if threading.get_ident() == loop_thread else self.loop.call_soon_threadsafe
            # A sender can be collected while the interpreter ends.
            with contextlib.suppress(RuntimeError):
                schedule(advance, response_queue)

        self.on_output = wake
