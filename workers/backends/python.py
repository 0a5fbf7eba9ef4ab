"""Triton's Python backend: a model.py with a TritonPythonModel class."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Sequence
from typing import Any

from ...runtime.logs import Throttle, log
from ...schemas.config import Config, is_decoupled
from ...schemas.errors import Code, InferenceError
from ...schemas.messages import Request
from ...schemas.sequences import is_iterative, server_tensors
from ..outcomes import Outcome, Pending, raised
from ..outlet import Piece
from .base import Backend, Context
from .pb_utils import nested
from .pb_utils.requests import TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, InferenceRequest
from .pb_utils.responses import ResponseRules, outcome_of
from .python_loading import load_model

Batch = tuple[list[Request], list[InferenceRequest]]


class PythonBackend(Backend):
    def __init__(self, config: Config, context: Context) -> None:
        nested.serving.host = self._host = context.host
        self._model = load_model(config, context)
        outputs = {t["name"] for t in (*config["output"], *server_tensors(config, "output").values())}
        self._rules = ResponseRules(config["name"], outputs, is_decoupled(config), self._host.outlet)
        self._is_async = inspect.iscoroutinefunction(self._model.execute)
        self._runner, self._throttle = asyncio.Runner(), Throttle()
        # A decoupled model's coroutines run side by side. An iterative one must say what to reschedule first.
        self._shared_loop: asyncio.AbstractEventLoop | None = None
        if self._is_async and self._rules.is_decoupled and not is_iterative(config):
            self._shared_loop, nested.serving.blocks = asyncio.new_event_loop(), False
            threading.Thread(target=self._shared_loop.run_forever, name="execute", daemon=True).start()
        if hasattr(self._model, "is_ready"):
            self.is_ready = self._ask_model

    def _ask_model(self) -> object:
        verdict = self._model.is_ready()
        if not inspect.iscoroutine(verdict):
            return verdict
        loop = self._shared_loop
        return asyncio.run_coroutine_threadsafe(verdict, loop).result() if loop else asyncio.run(verdict)

    def gather(self, requests: list[Request]) -> Batch:
        rules, receive = self._rules, InferenceRequest._received
        return requests, [receive(request, rules) for request in requests]

    def run(self, batch: Batch) -> tuple[list[InferenceRequest], Any]:
        requests, received = batch
        token = nested.current_batch.set(requests)
        try:
            # A model may change the list that it is given.
            returned = self._model.execute(received.copy())
            if self._shared_loop:
                for request in received:
                    request.get_response_sender()
                asyncio.run_coroutine_threadsafe(self._run_beside_others(returned, requests), self._shared_loop)
                return received, None
            if self._is_async:
                returned = self._runner.run(returned, context=contextvars.copy_context())
            return received, returned
        finally:
            nested.current_batch.reset(token)

    async def _run_beside_others(self, execution: Any, requests: list[Request]) -> None:
        # Held, so that a request whose sender is let go by the exception is failed with it.
        grips = [request.outlet.grip() for request in requests]
        try:
            _require_none(await execution)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if self._throttle.allows(type(error)):
                log.error("the model raised", request_id=requests[0].id, exc_info=error)
            for request in requests:
                request.outlet.put(Piece(raised(self._rules.model, error), True), waits=False)
        grips.clear()

    def scatter(self, produced: tuple[list[InferenceRequest], Any], requests: list[Request]) -> Sequence[Any]:
        received, returned = produced
        if self._rules.is_decoupled:
            _require_none(returned)
        if returned is None:
            return [self._pending(request, "execute returned None") for request in received]
        if not isinstance(returned, list | tuple) or len(returned) != len(requests):
            got = f"{len(returned)}" if isinstance(returned, list | tuple) else type(returned).__name__
            raise TypeError(f"execute must return a list of {len(requests)} responses, one for each request, not {got}")
        return [self._outcome(response, request) for response, request in zip(returned, received, strict=True)]

    def _outcome(self, response: Any, received: InferenceRequest) -> Outcome | Pending:
        request = received._request
        if response is None or (request.outlet and request.outlet.is_used):
            return self._pending(received, "execute returned None in place of an InferenceResponse")
        if received._release_flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE:
            return InferenceError(Code.INTERNAL, "execute must return None for a request that it reschedules")
        return outcome_of(response, request, self._rules.outputs)

    def _pending(self, received: InferenceRequest, what_happened: str) -> Pending:
        """The request lasts for as long as the model keeps it, or its sender."""
        received.get_response_sender()
        if not self._rules.is_decoupled:
            message = f"{what_happened}, and model '{self._rules.model}' sent no response either"
            received._request.outlet.fault = InferenceError(Code.INTERNAL, message)
        return Pending.AGAIN if received._release_flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE else Pending.LATER

    def end_sequence(self, sequence_id: int | str, reason: str) -> None:
        if hasattr(self._model, "sequence_ended"):
            self._model.sequence_ended(sequence_id, reason)

    def close(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()


def _require_none(returned: Any) -> None:
    if returned is not None:
        raise TypeError("a decoupled model's execute must return None, and send its responses through their senders")


BACKEND = PythonBackend
