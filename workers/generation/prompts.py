"""Checks, tokenizes and plans generations, off the event loop, for this instance and for gateways that ask."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import msgpack

from ...runtime.nats.bus import Bus
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...schemas.config.model_config import Config
from ...schemas.errors import InferenceError
from ...schemas.wire.chat import parse_chat_options
from ...schemas.wire.generation import MAX_LENGTH, Finish, Generation, Progress, Usage, check_length, token_limits
from ...schemas.wire.messages import Body, failure_body, pack
from ...schemas.wire.sampling import parse_sampling
from ..model.outcomes import raised
from .generator import Generator

# Counts for gateways must not keep this instance's own requests waiting for long.
_MOST_COUNTS = 16
_COMPILERS = 4


class Prompts:
    def __init__(self, config: Config, generator: Generator) -> None:
        """Adds the generator's length to `config`."""
        self._model, self._generator = config["name"], generator
        self._default, self._ceiling = token_limits(config, generator.default_max_tokens)
        if generator.max_length:
            config["parameters"][MAX_LENGTH] = {"string_value": str(generator.max_length)}
        self._threads, self._counts = ThreadPoolExecutor(2, "tokenizer"), 0
        # Apart, so that a slow grammar keeps no other request from being tokenized.
        self._compilers = ThreadPoolExecutor(_COMPILERS, "grammar")

    async def prepare(self, generation: Generation) -> tuple[Generation, list[int] | None]:
        """With a `max_tokens` that this model allows."""
        wanted = self._default if generation.sampling.max_tokens is None else generation.sampling.max_tokens
        generation = _with_max_tokens(generation, most := min(wanted, self._ceiling))
        tokens = await self._encode(generation)
        if tokens is not None and self._generator.max_length:
            check_length(self._model, len(tokens), self._generator.max_length)
            generation = _with_max_tokens(generation, min(most, self._generator.max_length - len(tokens)))
        return generation, tokens

    async def plan(self, generation: Generation, tokens: list[int] | None, spend: Callable[[float], None]) -> Any:
        """`spend` is told how long a grammar took, so that a tenant's slow ones come out of its own share."""

        def timed() -> Any:
            started = time.monotonic()
            try:
                return self._generator.plan(generation, tokens)
            finally:
                spend(time.monotonic() - started)

        with self._failing_alone():
            if not generation.is_constrained:
                return self._generator.plan(generation, tokens)
            return await asyncio.wrap_future(self._compilers.submit(timed))

    async def convert(self, generation: Generation) -> Progress:
        """The whole answer for a task that generates nothing."""
        with self._failing_alone():
            return replace(await self._generator.convert(generation), finish=Finish.STOP, usage=Usage(0, 0, 0))

    async def _encode(self, generation: Generation) -> list[int] | None:
        with self._failing_alone():
            return await asyncio.wrap_future(self._threads.submit(self._generator.encode, generation))

    @contextlib.contextmanager
    def _failing_alone(self) -> Iterator[None]:
        """Turns what the generator raises into this request's error."""
        try:
            yield
        except InferenceError:
            raise
        except Exception as error:
            raise raised(self._model, error) from None

    async def serve_counts(self, bus: Bus, version: int) -> None:
        async def count(message: Message) -> None:
            try:
                tokens = await self._encode(_read_question(msgpack.unpackb(message.data)))
                body = {"tokens": None if tokens is None else len(tokens)}
            except InferenceError as error:
                body = failure_body("", error)
            except (ValueError, TypeError, KeyError, AttributeError, msgpack.UnpackException):
                body = {"tokens": None}
            finally:
                self._counts -= 1
            bus.send(message.reply, pack(body))

        def hear(message: Message) -> None:
            if not bus.may_answer(message.reply):
                return
            if self._counts < _MOST_COUNTS:
                self._counts += 1
                spawn(count(message), is_vital=False)
            else:
                bus.send(message.reply, pack({"tokens": None}))

        await bus.subscribe(bus.names.count_tokens(self._model, version), hear, queue="any")


def _with_max_tokens(generation: Generation, most: int) -> Generation:
    sampling = generation.sampling
    return replace(generation, sampling=replace(sampling, max_tokens=most, min_tokens=min(sampling.min_tokens, most)))


def _read_question(question: Body) -> Generation:
    sampling, chat = parse_sampling(question.get("sampling", {})), parse_chat_options(question.get("chat", {}))
    return Generation(question["prompt"], sampling, chat=chat)
