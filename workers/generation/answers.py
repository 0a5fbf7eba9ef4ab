"""Turns what a generator emits for one request into that request's chunks."""

import time

from ...schemas.errors import Code, InferenceError
from ...schemas.wire.generation import Generation, Progress, as_outputs
from ..instance.record import Record
from ..model.outcomes import Result
from ..model.response_queue import Piece, ResponseQueue
from .metrics import Metrics


class ChunkWriter:
    def __init__(self, record: Record, generation: Generation, response_queue: ResponseQueue, metrics: Metrics) -> None:
        self._response_queue, self._metrics, self._is_streamed = response_queue, metrics, generation.is_streamed
        self._wanted = record.request.outputs
        self._unsent = Progress(text=str(generation.prompt) if generation.echoes else "")
        self._last_token_at, self._has_tokens = record.stored_at, False

    def emit(self, progress: Progress | InferenceError) -> None:
        if isinstance(progress, InferenceError):
            self._response_queue.has_raised = progress.code is Code.INTERNAL
            self._response_queue.put(Piece(progress, True))
            return
        if self._response_queue.is_closed:
            return
        if progress.token_ids or progress.text:
            now = time.monotonic()
            histogram = self._metrics.between_tokens if self._has_tokens else self._metrics.first_token
            histogram.observe(now - self._last_token_at)
            self._last_token_at, self._has_tokens = now, True
        if progress.usage:
            self._metrics.note_usage(progress.usage)
        self._unsent.add(progress)
        # Until something has been sent, another instance can start the request over.
        if progress.finish or (self._is_streamed and (progress.token_ids or progress.text)):
            (tensors, parameters), self._unsent = as_outputs(self._unsent), Progress()
            result = Result([tensor for tensor in tensors if tensor.name in self._wanted], parameters)
            self._response_queue.put(Piece(result, progress.finish is not None))
