"""Passes generations on to an OpenAI-compatible engine. Closing a request's connection stops the engine."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from ....runtime.alarm import Alarm
from ....runtime.logs import log
from ....runtime.process import cancel, spawn
from ....scheduler.policy.batching import background_share
from ....schemas.config.model_config import Config, parameter
from ....schemas.errors import Code, ConfigError, InferenceError
from ....schemas.wire.generation import Finish, Generation, Progress, Task
from ...generation.generator import Generator, Load, Run
from ..base import Context
from ..llm.guard import Guard
from ..settings import switch, whole_number
from .abilities import check_abilities
from .address import read_address
from .answer import AnswerReader
from .figures import Tally
from .images import check_images, read_image_hosts
from .request import as_request
from .special_stops import with_special_stops
from .tokens import detokenize, tokenize
from .vllm_arguments import served_name
from .vllm_server import VllmServer
from .watch import Watch, wait_for_engine

_DEFAULT_CONCURRENCY, _MOST_CONCURRENCY = 32, 1024
_DEFAULT_STARTUP_SECONDS = 900
_SPLIT_SECONDS = 0.05


class EngineProxy(Generator):
    def __init__(self, config: Config, context: Context) -> None:
        self._name, self._guards = config["name"], switch(config, "guard", False)
        self._shares_cache, self._has_tenants = switch(config, "tenants_share_cache", False), False
        self._image_hosts = read_image_hosts(config)
        self._most = whole_number(config, "max_concurrency", _DEFAULT_CONCURRENCY)
        if not 1 <= self._most <= _MOST_CONCURRENCY:
            raise ConfigError("parameters.max_concurrency", f"must be from 1 to {_MOST_CONCURRENCY}, not {self._most}")
        seconds = whole_number(config, "startup_timeout", _DEFAULT_STARTUP_SECONDS)
        is_ours = config["backend"] == "vllm" and parameter(config, "base_url") is None
        self._server = server = VllmServer(config, context) if is_ours else None
        self._address = server.address if server else read_address(config)
        wanted = parameter(config, "model") or (served_name(server.arguments) if server else None)
        try:
            waiting = wait_for_engine(self._address, wanted, seconds, server.check if server else lambda: None)
            self._served, figures = asyncio.run(waiting)
        except BaseException:
            self.close()
            raise
        if server:
            server.end_instance_with_it()
        self.identity, self.max_length = self._served.identity, self._served.max_length
        self._tally = Tally()
        self._tally.hear(figures)
        self._open: dict[Run, asyncio.Task[None]] = {}
        self._next_split, self._split_at = Alarm(self._split_time), 0.0
        self.is_ready = self._ask_engine
        log.info("the engine is ready", serves=self.identity, max_length=self.max_length, has_metrics=bool(figures))

    async def begin(self, to_model_thread: Callable[[Callable[[], None]], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._watch = Watch(self._address, self._served, self._tally, lambda: bool(self._open), self._tell_change)
        if self._tally.is_engine_busy:
            # Perhaps with what the instance before this one left behind.
            self._watch.follow_load()

    def _tell_change(self) -> None:
        self.on_change()

    def _ask_engine(self) -> bool:
        return asyncio.run_coroutine_threadsafe(self._watch.is_ready(), self._loop).result()

    def encode(self, generation: Generation) -> list[int] | None:
        # The engine truncates, so only it knows which tokens remain.
        return None if generation.sampling.truncate_prompt_tokens else _given_ids(generation)

    async def convert(self, generation: Generation) -> Progress:
        client, ids = self._watch.client, _given_ids(generation)
        try:
            if generation.task is Task.DETOKENIZE:
                return Progress(text=await detokenize(client, self._served, ids or []))
            check_images(generation, self._image_hosts)
            return Progress(token_ids=await tokenize(client, self._served, generation) if ids is None else ids)
        except InferenceError as error:
            raise self._note_failure(error) from None

    def has_room(self, run: Run | None) -> bool:
        """Whether to take another request. Never while the engine is away, so that requests wait instead of failing."""
        return len(self._open) < self._most and not self._watch.is_away

    def has_spare_room(self, run: Run | None) -> bool:
        return len(self._open) < background_share(self._most) and self.has_room(run)

    def start(self, run: Run) -> None:
        self._split_time()
        self._open[run] = spawn(self._serve(run))
        self._next_split.set(self._split_at + _SPLIT_SECONDS)
        self._watch.follow_load()

    def abort(self, run: Run) -> None:
        if task := self._forget(run):
            cancel(task)

    def runs(self) -> list[Run]:
        return list(self._open)

    def load(self) -> Load:
        return self._tally.load(len(self._open))

    def close(self) -> None:
        if self._server:
            self._server.stop()

    def _split_time(self) -> None:
        """Splits the time since the last call evenly among the open requests, since the engine's steps are unseen."""
        before, self._split_at = self._split_at, time.monotonic()
        for run in self._open:
            run.spend((self._split_at - before) / len(self._open), 0, 0)
        if self._open:
            self._next_split.set(self._split_at + _SPLIT_SECONDS)

    def _forget(self, run: Run) -> asyncio.Task[None] | None:
        self._split_time()
        if task := self._open.pop(run, None):
            self._watch.follow_load()
            self.on_change()
        return task

    async def _serve(self, run: Run) -> None:
        try:
            last = await self._relay(run)
        except InferenceError as error:
            last = self._note_failure(error)
        except Exception as error:
            log.error("cannot read the engine's answer", exc_info=error)
            last = InferenceError(Code.INTERNAL, f"model '{self._name}': cannot read the engine's answer")
        if self._forget(run):
            run.emit(last)

    def _note_failure(self, error: InferenceError) -> InferenceError:
        """Notes whether the engine is away, and returns the error as the caller may see it."""
        message = self._address.without_key(error.message)
        if error.code is Code.UNAVAILABLE:
            self._watch.lose(message)
        if error.code is not Code.INVALID_ARGUMENT:
            message = f"model '{self._name}': {message}"
        return InferenceError(error.code, message, retry_after=error.retry_after)

    async def _relay(self, run: Run) -> Progress:
        """Emits every piece but the last, which it returns once the connection is closed."""
        generation = replace(run.generation, tenant="") if self._shares_cache else run.generation
        client, dialect = self._watch.client, self._served.dialect
        check_images(generation, self._image_hosts)
        answer, guard = AnswerReader(generation, dialect), Guard() if self._guards else None
        self._has_tenants |= bool(generation.tenant)
        request = as_request(generation, self._served, self._guards, self._has_tenants)
        await check_abilities(client, dialect, generation)
        events = client.answer(*await with_special_stops(client, dialect, generation, *request))
        async with contextlib.aclosing(events):
            async for event in events:
                before, progress = answer.usage, answer.read(event)
                usage = answer.usage
                new = usage.prompt_tokens - before.prompt_tokens, usage.completion_tokens - before.completion_tokens
                self._tally.count_own(*new)
                run.spend(0.0, *new)
                if progress and progress.prompt_logprobs:
                    first = progress.prompt_logprobs[0]
                    text = await detokenize(client, self._served, [first["id"]])
                    first |= {"token": text, "bytes": list(text.encode())}
                if progress and guard and not answer.finish and guard.trips(_written(progress)):
                    progress.finish, progress.usage = Finish.DEGENERATE, usage
                    return progress
                if progress:
                    run.emit(progress)
        if not answer.finish:
            raise InferenceError(Code.UNAVAILABLE, "the engine's stream was cut")
        return Progress(finish=answer.finish, usage=answer.usage)


def _given_ids(generation: Generation) -> list[int] | None:
    prompt = generation.prompt
    return None if isinstance(prompt, str) or generation.is_chat else prompt  # pyright: ignore[reportReturnType]


def _written(progress: Progress) -> str:
    return progress.reasoning + progress.text + "".join(call["function"]["arguments"] for call in progress.tool_calls)


BACKEND = EngineProxy
