"""The fleet's cached answers in Redis. Redis may be slow or away: nothing here raises, and nothing piles up.

Commands go out in order, a pipeline at a time, so a look-up finds what the same instance has just stored.
"""

import asyncio
import time
from pathlib import Path
from typing import Any

from redis.exceptions import RedisError

from ..logs import log
from ..process import spawn
from ..settings import Settings
from ..telemetry.vitals import redis_trips
from .access import connect

# A look-up is not worth waiting longer for.
PATIENCE_SECONDS = 0.25
_LIFETIME_SECONDS = 24 * 3600
_SILENCE_SECONDS = 2.0
_RETRY_SECONDS = 0.5
_MOST_UNSENT_BYTES = 64 << 20
_SCRIPT = Path(__file__).with_suffix(".lua").read_text()

Found = asyncio.Future[bytes | None]


class ResponseCache:
    def __init__(self, settings: Settings) -> None:
        self._redis = connect(settings, _SILENCE_SECONDS)
        self._prefix, self._limit = f"{settings.namespace}:cache:", settings.cache_bytes
        self._unsent: list[tuple[str, tuple[Any, ...], Found | None]] = []
        self._unsent_bytes = 0
        self._sending_since: float | None = None
        self._failed_at: float | None = None

    def look_up(self, key: str) -> Found | None:
        """Looks a key up in Redis. None while Redis is known to be slow or away."""
        if self._failed_at is not None or self._is_slow():
            # The answer goes unheard, but says whether Redis is back.
            if self._sending_since is None and time.monotonic() - (self._failed_at or 0) > _RETRY_SECONDS:
                self._queue(key, (), None)
            return None
        found: Found = asyncio.get_running_loop().create_future()
        self._queue(key, (), found)
        return found

    def store(self, key: str, value: bytes) -> None:
        if self._failed_at is None and not self._is_slow() and self._unsent_bytes < _MOST_UNSENT_BYTES:
            self._unsent_bytes += len(value)
            self._queue(key, (value, _LIFETIME_SECONDS, self._limit), None)

    def _is_slow(self) -> bool:
        return self._sending_since is not None and time.monotonic() - self._sending_since > PATIENCE_SECONDS

    def _queue(self, key: str, arguments: tuple[Any, ...], found: Found | None) -> None:
        self._unsent.append((key, arguments, found))
        if self._sending_since is None:
            self._sending_since = time.monotonic()
            spawn(self._send())

    async def _send(self) -> None:
        while self._unsent:
            commands, self._unsent, self._unsent_bytes = self._unsent, [], 0
            self._sending_since = time.monotonic()
            replies = await self._exchange([(key, arguments) for key, arguments, _ in commands])
            redis_trips.note(time.monotonic() - self._sending_since)
            for (_, _, found), reply in zip(commands, replies, strict=True):
                if found is not None:
                    found.set_result(reply)
        self._sending_since = None

    async def _exchange(self, commands: list[tuple[str, tuple[Any, ...]]]) -> list[bytes | None]:
        pipeline = self._redis.pipeline(transaction=False)
        for key, arguments in commands:
            pipeline.eval(_SCRIPT, 3, *(self._prefix + name for name in (key, "uses", "sizes")), *arguments)
        try:
            replies = await pipeline.execute()
        except (RedisError, OSError) as error:
            if self._failed_at is None:
                reason = str(error).rpartition("caused error: ")[2][:300]
                log.warning("the response cache is not in use until Redis works", reason=reason)
            self._failed_at = time.monotonic()
            return [None] * len(commands)
        self._failed_at = None
        return replies
