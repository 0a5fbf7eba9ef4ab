"""The requests that one HTTP request becomes. They end together: when one fails, or when their caller leaves."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from msgspec.structs import replace

from ...client.call import Chunk
from ...runtime.process import spawn
from ...schemas.errors import InferenceError, cancelled
from ...schemas.wire.messages import Answer, Parameters, Request
from ..budget import BYTES_EACH, Claim
from ..core import Core, Target
from ..exchange import Exchange, begin_trace
from ..grants import Grant
from ..http.server.request import HttpRequest


class Fanout:
    """A group of requests. Leaving its `with` cancels those that have not ended."""

    def __init__(self, core: Core, target: Target, http_request: HttpRequest, grant: Grant) -> None:
        self.target = target
        # Of each request.
        self.parameters: Parameters = {}
        self._core, self._http_request, self._grant = core, http_request, grant
        # The group counts as one request against its key's quota.
        self._grant_of_each = replace(grant, max_concurrent=0, rate=0.0)
        self._claim, self._stack = Claim(target.spec.name, grant.tenant, 0, grant.is_background), contextlib.ExitStack()
        self._exchanges: list[Exchange] = []
        self._has_submitted = False
        self._trace = begin_trace(core, target, "openai", http_request.head.headers)

    def __enter__(self) -> "Fanout":
        self._http_request.when_left(self._cancel)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._cancel()
        self._core.budget.release(self._claim)
        if self._trace:
            if error:
                self._trace.fail(error)
            self._trace.end()
        if isinstance(error, InferenceError) and not self._has_submitted:
            self.target.stats.count_refusal(error, self._grant.tenant, is_background=self._grant.is_background)
        self._stack.__exit__(kind, error, traceback)

    def hold(self, size: int) -> None:
        """Counts the caller's connection and this many bytes against the model's share of the gateway's memory."""
        self._core.budget.grow(self._claim, BYTES_EACH + size)

    def submit(self, request: Request) -> None:
        if self._http_request.has_left:
            raise cancelled()
        if self._grant.has_quota and not self._has_submitted:
            self._core.quotas.take(self._grant)
            self._stack.callback(self._core.quotas.release, self._grant)
        self._has_submitted = True
        request.parameters, request.trace = dict(self.parameters), self._trace.fields if self._trace else None
        exchange = self._stack.enter_context(Exchange(self._core, self.target, self._grant_of_each))
        exchange.submit_for_chunks(request)
        self._exchanges.append(exchange)

    async def answers(self) -> AsyncGenerator[tuple[int, Answer], None]:
        """Yields answers with their requests' numbers. Raises the first error. Not reading holds the model back."""
        arrived: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue(len(self._exchanges))

        async def read(index: int, exchange: Exchange) -> None:
            try:
                async with contextlib.aclosing(exchange.chunks()) as chunks:
                    async for chunk in chunks:
                        await arrived.put((index, chunk))
            except Exception as error:
                await arrived.put((index, error))

        readers = [spawn(read(*numbered), is_vital=False) for numbered in enumerate(self._exchanges)]
        unfinished = len(readers)
        try:
            while unfinished:
                index, item = await arrived.get()
                outcome, is_final = item if isinstance(item, Chunk) else (item, True)
                if isinstance(outcome, Exception):
                    raise outcome
                unfinished -= is_final
                if outcome:
                    yield index, outcome
        finally:
            for reader in readers:
                reader.cancel()

    def _cancel(self) -> None:
        for exchange in self._exchanges:
            self._core.producer.cancel(exchange.call)
