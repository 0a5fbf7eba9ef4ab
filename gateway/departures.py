"""Cancels the requests of HTTP callers who have left."""

import asyncio
from typing import Any

from ..client.call import Call
from ..client.producer import Producer

# Watching a connection costs a task, so it starts only for requests that have lasted about this long.
_WATCH_AFTER_SECONDS = 0.02


class Departures:
    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        # Each call's RSGI protocol object.
        self._new: dict[Call, Any] = {}
        self._older: dict[Call, Any] = {}
        self._watchers: dict[Call, asyncio.Task[None]] = {}
        self._is_scheduled = False

    def watch(self, call: Call, protocol: Any) -> None:
        self._new[call] = protocol
        if not self._is_scheduled:
            self._schedule()

    def forget(self, call: Call) -> None:
        if self._new.pop(call, None) is None and self._older.pop(call, None) is None:
            self._watchers.pop(call).cancel()

    def _schedule(self) -> None:
        self._is_scheduled = True
        asyncio.get_running_loop().call_later(_WATCH_AFTER_SECONDS / 2, self._start_watching)

    def _start_watching(self) -> None:
        for call, protocol in self._older.items():
            self._watchers[call] = asyncio.ensure_future(self._cancel_on_disconnect(call, protocol))
        self._older, self._new, self._is_scheduled = self._new, {}, False
        if self._older:
            self._schedule()

    async def _cancel_on_disconnect(self, call: Call, protocol: Any) -> None:
        await protocol.client_disconnect()
        self._producer.cancel(call)
