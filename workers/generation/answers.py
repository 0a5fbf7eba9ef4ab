"""Turns what a generator emits for one request into that request's chunks."""

import time

from ...schemas.errors import Code, InferenceError
from ...schemas.wire.generation import Generation, Progress, Task, as_outputs
from ..instance.record import Record
from ..model.outcomes import Result
from ..model.response_queue import Piece, ResponseQueue
from .metrics import Metrics


class ChunkWriter:
    def __init__(
        self, record: Record, generation: Generation, tokens: list[int], response_queue: ResponseQueue, metrics: Metrics
    ) -> None:
        self._response_queue, self._metrics, self._generation = response_queue, metrics, generation
        self._wanted = record.request.outputs
        self._unsent = Progress(text=str(generation.prompt) if generation.echoes else "")
        # Where the generator has no tokenizer, its engine lists them.
        self._prompt_ids = list(tokens) if generation.sampling.return_token_ids else []
        self._last_token_at, self._has_tokens = record.stored_at, False

    def emit(self, progress: Progress | InferenceError) -> None:
        if isinstance(progress, InferenceError):
            self._response_queue.has_raised = progress.code is Code.INTERNAL
            self._response_queue.put(Piece(progress, True))
            return
        if self._response_queue.is_closed:
            return
        if self._generation.task is Task.GENERATE:
            self._measure(progress)
        if not self._generation.chat.include_reasoning:
            progress.reasoning = ""
        if self._prompt_ids:
            progress.prompt_token_ids, self._prompt_ids = self._prompt_ids, []
        self._unsent.add(progress)
        # Until something has been sent, another instance can start the request over.
        if progress.finish or (self._generation.is_streamed and progress.has_output):
            (tensors, parameters), self._unsent = as_outputs(self._unsent), Progress()
            result = Result([tensor for tensor in tensors if tensor.name in self._wanted], parameters)
            self._response_queue.put(Piece(result, progress.finish is not None))

    def _measure(self, progress: Progress) -> None:
        if progress.has_output:
            now = time.monotonic()
            histogram = self._metrics.between_tokens if self._has_tokens else self._metrics.first_token
            histogram.observe(now - self._last_token_at)
            self._last_token_at, self._has_tokens = now, True
        if progress.usage:
            self._metrics.note_usage(progress.usage)
