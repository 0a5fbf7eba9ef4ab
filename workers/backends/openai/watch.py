"""Follows whether an engine is there and how busy it is. It asks nothing of one that is there and idle."""

import asyncio
from collections.abc import Callable

from ....runtime.logs import Throttle, log
from ....runtime.process import spawn
from ....schemas.errors import InferenceError, LoadError
from .address import Address
from .client import EngineClient
from .figures import Figures, Tally
from .served import Served

_READING_SECONDS = 1.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0


async def wait_for_engine(
    address: Address, wanted: str | None, seconds: float, check_process: Callable[[], None]
) -> tuple[Served, Figures]:
    """Waits at load time until the engine serves. `check_process` raises if there is no point in waiting."""
    client, loop = EngineClient(address), asyncio.get_running_loop()
    deadline, pause, throttle = loop.time() + seconds, _FIRST_PAUSE_SECONDS, Throttle(60)
    try:
        while True:
            try:
                served = await client.served(wanted)
                await client.check_health()
                return served, await client.figures(served.dialect)
            except LoadError as error:
                raise LoadError(address.without_key(f"cannot use the engine at {address.base_url}: {error}")) from None
            except InferenceError as error:
                reason = address.without_key(error.message)
            check_process()
            if loop.time() >= deadline:
                raise LoadError(f"{address.base_url} was not ready within startup_timeout, {seconds:g} s: {reason}")
            if throttle.allows("waiting"):
                log.info("waiting for the engine", base_url=address.base_url, reason=reason)
            await asyncio.sleep(min(pause, deadline - loop.time()))
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
    finally:
        await client.close()


class Watch:
    def __init__(
        self, address: Address, served: Served, tally: Tally, has_runs: Callable[[], bool], changed: Callable[[], None]
    ) -> None:
        self.client, self.is_away = EngineClient(address), False
        self._address, self._served, self._tally = address, served, tally
        self._has_runs, self._changed = has_runs, changed
        self._is_reading = self._has_news = False
        self._throttle = Throttle(60)

    def follow_load(self) -> None:
        """Has the engine's load read at least once from now on. Call it when a run starts or ends."""
        self._has_news = True
        if not self._is_reading and self._address.metrics_url != "":
            self._is_reading = True
            spawn(self._read_while_busy())

    async def _read_while_busy(self) -> None:
        while self._has_news or self._has_runs() or self._tally.is_engine_busy:
            await asyncio.sleep(_READING_SECONDS)
            self._has_news = False
            self._tally.hear(await self.client.figures(self._served.dialect))
            self._changed()
        self._is_reading = False

    async def is_ready(self) -> bool:
        if not self.is_away and (reason := await self._why_unusable(asks_health=False)):
            self.lose(reason)
        return not self.is_away

    def lose(self, reason: str) -> None:
        if not self.is_away:
            self.is_away = True
            spawn(self._wait_for_return(reason))
            self._changed()

    async def _wait_for_return(self, reason: str) -> None:
        pause, told = _FIRST_PAUSE_SECONDS, ""
        while reason:
            if reason != told and self._throttle.allows(reason[:40]):
                log.warning("the engine is away, so requests stay in the queue", reason=(told := reason))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            reason = await self._why_unusable(asks_health=True)
        if told:
            log.info("the engine is back")
        self.is_away = False
        self._changed()

    async def _why_unusable(self, asks_health: bool) -> str:
        """Why the engine cannot be used, if so. The health check is optional, since SGLang's generates a token."""
        try:
            now, before = (await self.client.served(self._served.name)).identity, self._served.identity
            if asks_health:
                await self.client.check_health()
        except (InferenceError, LoadError) as error:
            return self._address.without_key(error.message if isinstance(error, InferenceError) else str(error))
        return "" if now == before else f"it serves another model: {now}, and no longer {before}"
