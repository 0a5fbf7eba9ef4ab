"""Cancels the requests of HTTP callers who have left."""

import asyncio
from collections.abc import Awaitable, Callable

from ..client.producer import Call, Producer

# Watching a connection costs a task, so it starts only for requests that have lasted about this long.
_WATCH_AFTER_SECONDS = 0.02


class Departures:
    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self._new: list[tuple[Call, Callable[[], Awaitable[None]]]] = []
        self._older: list[tuple[Call, Callable[[], Awaitable[None]]]] = []

    def watch(self, call: Call, disconnected: Callable[[], Awaitable[None]]) -> None:
        if not self._new and not self._older:
            self._schedule()
        self._new.append((call, disconnected))

    def _schedule(self) -> None:
        asyncio.get_running_loop().call_later(_WATCH_AFTER_SECONDS / 2, self._start_watching)

    def _start_watching(self) -> None:
        for call, disconnected in self._older:
            if not call.answer.done():
                self._watch_now(call, disconnected)
        self._older, self._new = self._new, []
        if self._older:
            self._schedule()

    def _watch_now(self, call: Call, disconnected: Callable[[], Awaitable[None]]) -> None:
        async def cancel_on_disconnect() -> None:
            await disconnected()
            self._producer.cancel(call)

        watcher = asyncio.ensure_future(cancel_on_disconnect())
        call.answer.add_done_callback(lambda _: watcher.cancel())
