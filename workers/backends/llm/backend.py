"""The `llm` backend: a Hugging Face causal model on our own engine.

The engine belongs to the model's thread. The event loop leaves starts and aborts here, and each step begins with them.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from pathlib import Path

from ....runtime.logs import log
from ....scheduler.policy.batching import background_share
from ....schemas.config.hub import ALLOW_PICKLE, SOURCE
from ....schemas.config.model_config import Config, parameter
from ....schemas.errors import LoadError
from ....schemas.wire.generation import Generation, Progress, check_length
from ...cuda.faults import is_out_of_memory
from ...generation.generator import Generator, Load, Run
from ..base import Context
from ..huggingface.libraries import choose_device, torch
from ..settings import switch
from .chat.template import ChatTemplate
from .decoding import SWITCH
from .encoding import Encoder
from .engine import Engine
from .model.loading import load_model, read_dtype
from .planning import Plan, Planner
from .sizing import choose_sizes, read_wanted
from .text import Vocabulary


class LlmBackend(Generator):
    def __init__(self, config: Config, context: Context) -> None:
        self._name = config["name"]
        # A mistake in these should not wait for a download.
        wanted, dtype = read_wanted(config), read_dtype(config)
        reuses, guards = switch(config, "prefix_cache", True), switch(config, "guard", False)
        takes_defaults, allows_pickles = switch(config, SWITCH, True), switch(config, ALLOW_PICKLE, False)
        # Its threads would take the model's cores.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        torch.set_num_threads(context.threads)
        source, revision = _source(config, context), parameter(config, "revision")
        loaded = load_model(source, revision, choose_device(context), dtype, takes_defaults, allows_pickles)
        if not hasattr(loaded.tokenizer, "backend_tokenizer"):
            raise LoadError(f"{type(loaded.tokenizer).__name__} cannot be served: the model needs a tokenizer.json")
        budget = context.gpu_memory_budget if loaded.device.type == "cuda" else context.memory_budget
        sizes = choose_sizes(wanted, loaded, context.threads, budget)
        pool_tokens = sizes.layout.block_size * sizes.layout.block_counts[0]
        pool_mib = pool_tokens * loaded.kv_bytes_per_token >> 20
        vocabulary = Vocabulary(loaded.tokenizer.backend_tokenizer)
        try:
            self._engine = Engine(self._name, loaded, vocabulary, sizes, reuses=reuses, guards=guards)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise LoadError(f"there is no memory for a KV pool of {pool_mib} MiB; lower kv_cache_tokens") from error
        self.identity, self.max_length = loaded.identity, self._engine.max_length
        self.default_max_tokens = loaded.defaults.max_tokens
        template = ChatTemplate(self._name, loaded.tokenizer)
        self._planner = Planner(loaded.tokenizer.backend_tokenizer, vocabulary, loaded.vocab_size, template)
        self._encoder = Encoder(self._name, loaded.tokenizer, template, loaded.vocab_size, self.max_length)
        self._block_size, self._pool_tokens = sizes.layout.block_size, pool_tokens
        self._lock = threading.Lock()
        # Each with the room that it will take, in tokens.
        self._started: dict[Run, int] = {}
        self._aborted: set[Run] = set()
        self._is_stepping = False
        log.info(
            "sized the engine",
            kv_cache_tokens=pool_tokens,
            kv_cache_mib=pool_mib,
            max_model_len=self.max_length,
            max_batch_tokens=sizes.max_batch_tokens,
        )

    async def begin(self, to_model_thread: Callable[[Callable[[], None]], None]) -> None:
        self._to_model_thread = to_model_thread

    def encode(self, generation: Generation) -> list[int]:
        return self._encoder.encode(generation)

    def plan(self, generation: Generation, tokens: list[int] | None) -> Plan:
        return self._planner.plan(generation, tokens or [])

    async def convert(self, generation: Generation) -> Progress:
        return await asyncio.to_thread(self._encoder.convert, generation)

    def has_room(self, run: Run | None) -> bool:
        return self._has_room(run, is_background=False)

    def has_spare_room(self, run: Run | None) -> bool:
        return self._has_room(run, is_background=True)

    def _has_room(self, run: Run | None, *, is_background: bool) -> bool:
        with self._lock:
            taken_in, started, promised = len(self._engine.sequences), len(self._started), sum(self._started.values())
        if not taken_in + started:
            return True
        scheduler, needed = self._engine.scheduler, promised + (len(run.tokens or ()) if run else 1)
        most_sequences = scheduler.max_sequences
        if is_background:
            needed += self._pool_tokens - background_share(self._pool_tokens)
            most_sequences = background_share(most_sequences)
        # An empty scheduler has room for anything, since it takes that for one prompt.
        fits = scheduler.has_room(needed, is_background) if taken_in else needed + self._block_size <= self._pool_tokens
        return fits and taken_in + started < most_sequences

    def start(self, run: Run) -> None:
        assert run.tokens
        check_length(self._name, len(run.tokens), self.max_length)
        with self._lock:
            self._started[run] = (len(run.tokens) // self._block_size + 1) * self._block_size
            was_stepping, self._is_stepping = self._is_stepping, True
        if not was_stepping:
            self._to_model_thread(self._step)

    def abort(self, run: Run) -> None:
        with self._lock:
            # While the engine has a run, another step is coming.
            if run in self._engine.sequences:
                self._aborted.add(run)
            self._started.pop(run, None)

    def runs(self) -> list[Run]:
        with self._lock:
            return [run for run in (*self._engine.sequences, *self._started) if run not in self._aborted]

    def load(self) -> Load:
        scheduler = self._engine.scheduler
        with self._lock:
            running, waiting = len(scheduler.running), len(scheduler.waiting) + len(self._started)
        generated = self._engine.generated_tokens
        return Load(running, waiting, scheduler.kv_use, scheduler.prompt_tokens, generated, scheduler.preemptions)

    def cached_length(self, tokens: list[int], salt: str) -> int:
        return self._engine.scheduler.cached_length(tokens, salt)

    def _step(self) -> None:
        with self._lock:
            for run in self._aborted:
                self._engine.remove(run)
            for run in self._started:
                self._engine.add(run)
            self._aborted.clear()
            self._started.clear()
        self._engine.step()
        with self._lock:
            self._aborted = {run for run in self._aborted if run in self._engine.sequences}
            self._is_stepping = goes_on = bool(self._started or self._engine.sequences)
        self.on_change()
        if goes_on:
            self._to_model_thread(self._step)


def _source(config: Config, context: Context) -> Path | str:
    if SOURCE in config["parameters"]:
        return context.hub_folder(config)
    # A model from the hub needs no version folder.
    has_folder = (context.folder / str(context.version)).exists()
    folder = context.model_file(config) if has_folder else context.folder / str(context.version)
    if (folder / "config.json").is_file():
        return folder
    if name := parameter(config, "model"):
        return name
    raise LoadError(f"{folder} has no config.json, and the parameter 'model' names no model on the Hugging Face hub")


BACKEND = LlmBackend
