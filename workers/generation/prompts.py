"""Checks and tokenizes prompts, off the event loop, for this instance and for gateways that ask."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgpack

from ...runtime.nats.bus import Bus
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...schemas.config.model_config import Config
from ...schemas.errors import InferenceError
from ...schemas.wire.generation import MAX_LENGTH, Generation, check_length, token_limits
from ...schemas.wire.messages import failure_body, pack
from ..model.outcomes import raised
from .generator import Generator

# Counts for gateways must not keep this instance's own requests waiting for long.
_MOST_COUNTS = 16


class Prompts:
    def __init__(self, config: Config, generator: Generator) -> None:
        """Adds the generator's length to `config`."""
        self._model, self._generator = config["name"], generator
        self._default, self._ceiling = token_limits(config, generator.default_max_tokens)
        if generator.max_length:
            config["parameters"][MAX_LENGTH] = {"string_value": str(generator.max_length)}
        self._threads, self._counts = ThreadPoolExecutor(2, "tokenizer"), 0

    async def prepare(self, generation: Generation) -> tuple[Generation, list[int] | None]:
        """With a `max_tokens` that this model allows."""
        tokens, limit = await self._encode(generation), self._ceiling
        if tokens is not None and self._generator.max_length:
            check_length(self._model, len(tokens), self._generator.max_length)
            limit = min(limit, self._generator.max_length - len(tokens))
        sampling = replace(generation.sampling, max_tokens=min(generation.sampling.max_tokens or self._default, limit))
        return replace(generation, sampling=sampling), tokens

    async def _encode(self, generation: Generation) -> list[int] | None:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._generator.encode, generation)
        except InferenceError:
            raise
        except Exception as error:
            raise raised(self._model, error) from None

    async def serve_counts(self, bus: Bus, version: int) -> None:
        async def count(message: Message) -> None:
            try:
                tokens = await self._encode(Generation(msgpack.unpackb(message.data)["prompt"]))
                body = {"tokens": None if tokens is None else len(tokens)}
            except InferenceError as error:
                body = failure_body("", error)
            except (ValueError, TypeError, KeyError, msgpack.UnpackException):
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
