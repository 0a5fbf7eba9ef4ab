"""Sends requests as fast as the fleet takes them, and again after a refusal or an outage."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Awaitable, Callable
from math import inf

from ...schemas.wire.messages import Answer, Request
from ..bench.link import Failure

_FIRST_LIMIT = 64
_PAUSE_SECONDS = 1.0
_TRIES_BESIDE_SUCCESS, _SECONDS_BETWEEN_NOTES = 3, 60.0
_TIMEOUTS = {"HTTP 504", "DEADLINE_EXCEEDED"}
_PASSING = _TIMEOUTS | {"connection", "stream", "RESOURCE_EXHAUSTED", "UNAVAILABLE", "CANCELLED"}
_PASSING |= {f"HTTP {status}" for status in (408, 429, 499, 502, 503)}
_OF_THE_ROW = {"HTTP 400", "HTTP 413", "HTTP 500", "INVALID_ARGUMENT", "INTERNAL"}


class RowFailed(Exception):
    """The request cannot succeed, but others can."""


def is_passing(failure: Failure) -> bool:
    return failure.status in _PASSING


class Pacer:
    """Limits the requests under way. The limit doubles with each round trip, and a refusal sets it to what was taken.

    So a key's quota or a full queue costs a few refusals a second, and in an outage one request asks each second.
    """

    def __init__(
        self, send: Callable[[Request], Awaitable[list[Answer]]], most: int, patience: float, say: Callable[[str], None]
    ) -> None:
        self._send, self._most, self._patience, self._say = send, most, patience, say
        self._limit, self._running, self._grows_at = min(most, _FIRST_LIMIT), 0, 0.0
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = itertools.count()
        self._refused_since: float | None = None
        self._last_good: Request | None = None
        self._quiet_until = 0.0
        # Whether the fleet has been away.
        self.has_paused = False

    async def wait_for_room(self) -> None:
        """Returns once no request waits for its turn, and there is room for another."""
        await self._enter(inf)
        self._leave()

    async def call(self, request: Request, place: int) -> list[Answer]:
        """The lowest `place` goes first. Raises RowFailed, or a Failure that ends the run."""
        strikes = 0
        await self._enter(place)
        try:
            while True:
                try:
                    answers = await self._send(request)
                except Failure as failure:
                    if not is_passing(failure):
                        if failure.status not in _OF_THE_ROW and not failure.is_from_instance:
                            raise
                        self._note_answer()
                        raise RowFailed(failure.message) from None
                    # A model may say "unavailable" of one row alone, and one row may take too long.
                    is_suspect = failure.is_from_instance or failure.status in _TIMEOUTS
                    is_own = failure.status == "stream" or (is_suspect and await self._others_succeed())
                    strikes = strikes + 1 if is_own else 0
                    if strikes >= _TRIES_BESIDE_SUCCESS:
                        raise RowFailed(failure.message) from None
                    if not strikes:
                        await self._back_off(failure, place)
                else:
                    self._last_good = request
                    self._note_answer()
                    return answers
        finally:
            self._leave()

    def _note_answer(self) -> None:
        self._refused_since = None
        if self._limit < self._most and time.monotonic() >= self._grows_at:
            self._limit += 1

    async def _others_succeed(self) -> bool:
        try:
            return self._last_good is not None and await self._send(self._last_good) is not None
        except Failure:
            return False

    async def _back_off(self, failure: Failure, place: int) -> None:
        now, pause = time.monotonic(), min(failure.retry_after or _PAUSE_SECONDS, self._patience)
        self._limit, self._grows_at = max(1, min(self._limit, self._running - 1)), now + pause
        if self._running > 1:
            self._leave()
            await self._enter(place)
            return
        if self._refused_since is None:
            self._refused_since = now
            self.has_paused |= failure.status not in ("HTTP 429", "RESOURCE_EXHAUSTED")
            if now >= self._quiet_until:
                self._quiet_until = now + _SECONDS_BETWEEN_NOTES
                self._say(f"waiting for the fleet: {failure}")
        elif now - self._refused_since >= self._patience:
            raise Failure(failure.status, f"{failure.message} (for {self._patience:g} s, which is --patience)")
        await asyncio.sleep(pause)

    async def _enter(self, place: float) -> None:
        if self._running < self._limit and not self._waiting:
            self._running += 1
            return
        heapq.heappush(self._waiting, (place, next(self._numbers), turn := asyncio.Future[None]()))
        await turn

    def _leave(self) -> None:
        self._running -= 1
        while self._waiting and self._running < self._limit:
            if not (turn := heapq.heappop(self._waiting)[2]).done():
                self._running += 1
                turn.set_result(None)
