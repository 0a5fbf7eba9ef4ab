"""Turns what a generator emits for one request into that request's chunks."""

import time

from ...schemas.errors import Code, InferenceError
from ...schemas.wire.generation import Generation, Progress, as_outputs
from ..instance.job import Job
from ..model.outcomes import Result
from ..model.response_queue import Outlet, Piece
from .metrics import Metrics


class Answer:
    def __init__(self, job: Job, generation: Generation, outlet: Outlet, metrics: Metrics) -> None:
        self._outlet, self._metrics, self._is_streamed = outlet, metrics, generation.is_streamed
        self._wanted = job.request.outputs
        self._unsent = Progress(text=str(generation.prompt) if generation.echoes else "")
        self._last_token_at, self._has_tokens = job.stored_at, False

    def emit(self, progress: Progress | InferenceError) -> None:
        if isinstance(progress, InferenceError):
            self._outlet.has_raised = progress.code is Code.INTERNAL
            self._outlet.put(Piece(progress, True))
            return
        if self._outlet.is_closed:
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
            self._outlet.put(Piece(result, progress.finish is not None))
