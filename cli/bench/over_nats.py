"""Straight into the model's queue, as the Python client sends."""

import asyncio
import contextlib
import time
from typing import Any

from ...client.call import Call
from ...client.producer import Producer
from ...runtime.catalog import Catalog, new_member
from ...runtime.nats.bus import BROKER_ERRORS, Bus
from ...runtime.settings import Settings
from ...schemas.config.model_config import Config, is_decoupled
from ...schemas.errors import InferenceError
from ...schemas.wire.messages import DEFAULT_TIMEOUT_SECONDS, Answer, Request
from ...schemas.wire.names import Lane
from .link import STAGES, Failure, Served
from .target import Target

_PATIENCE_SECONDS = 5.0
_COMPUTE_FIELDS = [f"{stage}_us" for stage in STAGES[1:]]


class NatsLink:
    def __init__(self, target: Target, settings: Settings) -> None:
        self._target = target
        self._bus = Bus(settings, "inferfleet bench", quiet=True)
        self._producer = Producer(self._bus)
        self.address = self._bus.address

    async def connect(self) -> None:
        if not await self._bus.connect_within(_PATIENCE_SECONDS):
            raise Failure("connection", self._bus.why_unreachable)
        denied: list[str] = []
        self._bus.on_denied[:] = [denied.append]
        await self._producer.start()
        with contextlib.suppress(*BROKER_ERRORS):
            # nats-py's first ping overtakes the subscriptions.
            await self._bus.flush()
            await self._bus.flush()
        if denied:
            raise Failure("PERMISSION_DENIED", f"this user may not subscribe to {denied[0]}; give its own --inbox")
        self._bus.on_denied[:] = [self._producer.outbox.fail_denied]

    async def config(self) -> Config:
        catalog = Catalog(self._bus, new_member("bench"), only_watches=True)
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await catalog.start()
            # Its view is made in the loop's next iteration.
            await asyncio.sleep(0)
            return catalog.view.config_of(*catalog.view.resolve(self._target.model, Lane(self._target.version)))
        except InferenceError as error:
            raise _failure(error) from None
        except BROKER_ERRORS:
            raise Failure(
                "NATS", "cannot read the model's configuration; if this user may not, give it with --config"
            ) from None
        finally:
            catalog.leave()

    async def statistics(self) -> list[dict[str, Any]]:
        """Returns none, since each answer has its own timings."""
        return []

    def encode(self, request: Request) -> tuple[str, Request]:
        priority = int(request.parameters.get("priority", 0)) or None
        lane = Lane(self._target.version, priority, is_background=self._target.is_background)
        timeout = {"timeout": max(1, int(self._target.timeout * 1e6))} if self._target.timeout else {}
        timed = Request(request.inputs, "", request.outputs, request.parameters | timeout)
        return self._bus.names.infer(self._target.model, lane), timed

    async def call(self, encoded: tuple[str, Request]) -> Served:
        call = self._open(*encoded, is_stream=False)
        try:
            self._producer.send(call)
            return _served(await call.answer)
        except InferenceError as error:
            raise _failure(error) from None
        finally:
            self._producer.cancel(call)

    async def stream(self, encoded: tuple[str, Request]) -> Served:
        call = self._open(*encoded, is_stream=True)
        chunks, first_at, last = 0, 0.0, None
        try:
            self._producer.send(call)
            async for outcome, _ in self._producer.stream(call):
                if isinstance(outcome, InferenceError):
                    raise outcome
                if outcome and outcome.outputs:
                    chunks, first_at = chunks + 1, first_at or time.perf_counter()
                last = outcome or last
        except InferenceError as error:
            raise _failure(error) from None
        finally:
            self._producer.cancel(call)
        tokens = last.parameters.get("completion_tokens") if last else 0
        return Served(chunks=chunks, first_chunk_at=first_at, tokens=tokens if type(tokens) is int else 0)

    async def answers(self, request: Request, config: Config) -> list[Answer]:
        """Sends a request and reads its answer, or all of a decoupled model's."""
        call, answers = self._open(*self.encode(request), is_stream=is_decoupled(config)), list[Answer]()
        try:
            self._producer.send(call)
            if not is_decoupled(config):
                return [await call.answer]
            async for outcome, _ in self._producer.stream(call):
                if isinstance(outcome, InferenceError):
                    raise outcome
                answers += [outcome] if outcome and outcome.outputs else []
            return answers
        except InferenceError as error:
            raise _failure(error) from None
        finally:
            self._producer.cancel(call)

    async def close(self) -> None:
        self._producer.cancel_all()
        await self._bus.close()

    def _open(self, subject: str, request: Request, is_stream: bool) -> Call:
        # The producer takes large inputs out of the request that it is given.
        own = Request(request.inputs, "", request.outputs, request.parameters)
        timeout = self._target.timeout or DEFAULT_TIMEOUT_SECONDS
        return self._producer.open(self._target.model, subject, own, timeout, is_stream)


def _served(answer: Answer) -> Served:
    compute = [answer.served.get(field, 0) / 1e6 for field in _COMPUTE_FIELDS]
    return Served((answer.queue_us / 1e6, *compute), answer.served.get("batch_size", 0))


def _failure(error: InferenceError) -> Failure:
    return Failure(error.code.value, error.message, error.retry_after, bool(error.served))
