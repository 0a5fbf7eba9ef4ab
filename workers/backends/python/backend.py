"""Triton's Python backend: a model.py with a TritonPythonModel class."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from ....runtime.logs import Throttle, log
from ....runtime.process import spawn, start_thread
from ....schemas.config.model_config import Config, is_decoupled, parameter
from ....schemas.config.sequences import SAVE_STATE, SequenceRule, has_sequences, is_iterative, model_tensors
from ....schemas.errors import Code, InferenceError
from ....schemas.wire.messages import Request
from ...model.outcomes import MODEL_FAULTS, Outcome, Pending, raised
from ...model.response_queue import Piece, SenderHandle
from ..base import Backend, Context
from ..pb_utils import nested
from ..pb_utils.children import Children
from ..pb_utils.requests import TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, InferenceRequest
from ..pb_utils.responses import ResponseRules, outcome_of
from ..pb_utils.tensors import reused_buffers
from .loading import load_model
from .own_state import StateWatch

Batch = tuple[list[Request], list[InferenceRequest]]


class _Coroutines:
    """As in Triton, a model's coroutines share one event loop, which goes on between batches."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                start_thread("execute", partial(self._run_for_ever, self._loop))
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run_for_ever(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            # Raised in any task, it leaves the loop too, after it has become that task's result.
            with contextlib.suppress(SystemExit):
                loop.run_forever()


class PythonBackend(Backend):
    def __init__(self, config: Config, context: Context) -> None:
        nested.serving.host = self._host = context.host
        nested.serving.children, self._instance = Children(), context.slot.name
        self._model = self._load(config, context)
        outputs = set(model_tensors(config, "output"))
        self._rules = ResponseRules(config["name"], outputs, is_decoupled(config), self._host.response_queue)
        self._may_run_again = not has_sequences(config)
        # A decoupled model's coroutines run side by side. An iterative one must say what to reschedule first.
        self._overlaps = self._rules.is_decoupled and not is_iterative(config)
        self._coroutines, self._throttle = _Coroutines(), Throttle()
        is_saved_by_default = has_sequences(config) and SequenceRule.of(config).saves_state
        is_watched = is_saved_by_default and not parameter(config, SAVE_STATE)
        self._state_watch = StateWatch(self._model, context.folder) if is_watched else None
        if hasattr(self._model, "is_ready"):
            self.is_ready = self._ask_model

    def _load(self, config: Config, context: Context) -> Any:
        return load_model(config, context)

    def _ask_model(self) -> object:
        verdict = self._model.is_ready()
        return self._coroutines.start(verdict).result() if inspect.iscoroutine(verdict) else verdict

    def gather(self, requests: list[Request]) -> Batch:
        rules, receive = self._rules, InferenceRequest._received
        return requests, [receive(request, rules) for request in requests]

    def run(self, batch: Batch) -> tuple[list[InferenceRequest], Any]:
        requests, received = batch
        token = nested.current_batch.set(running := nested.Batch(requests))
        reused_buffers.made = [] if len(requests) > 1 else None
        try:
            # A model may change the list that it is given.
            returned = self._model.execute(received.copy())
            if inspect.iscoroutine(returned) and self._overlaps:
                running.blocks, handles = False, [request.response_queue.handle() for request in requests]
                for request in () if self._may_run_again else requests:
                    request.response_queue.holds_sequence = True
                self._coroutines.start(self._run_beside_others(returned, running, handles))
                return received, None
            return received, self._coroutines.start(returned).result() if inspect.iscoroutine(returned) else returned
        finally:
            reused_buffers.restore()
            if running.blocks:
                running.is_over = True
            nested.current_batch.reset(token)
            if self._state_watch and (variable := self._state_watch.changed()):
                self.has_own_state, self._state_watch = True, None
                log.warning(
                    "the model changes a variable of its own, so its sequences cannot move to another instance. "
                    f"If they do not depend on it, set the parameter {SAVE_STATE} to true",
                    variable=variable,
                )

    async def _run_beside_others(self, execution: Any, running: nested.Batch, _handles: list[SenderHandle]) -> None:
        """Treats a batch that raises as `Model` does. The handles keep its requests open until then."""
        requests = running.requests
        nested.current_batch.set(running)
        try:
            self._require_none(await execution)
            for response_queue in filter(None, (request.response_queue for request in requests)):
                response_queue.release_sequence()
            return
        except MODEL_FAULTS as error:
            if self._throttle.allows(type(error)):
                log.error("the model raised", request_id=requests[0].id, exc_info=error)
            fault = raised(self._rules.model, error)
            error.__traceback__ = None
        finally:
            running.is_over = True
        for request in requests:
            if (response_queue := request.response_queue) is None:
                continue  # A warm-up that is over.
            if len(requests) == 1 or not self._may_run_again:
                response_queue.has_raised = True
                response_queue.put(Piece(fault, True))
            elif handle := response_queue.take_back():
                alone = nested.Batch([request], blocks=False)
                spawn(self._run_beside_others(self._execute_alone(request), alone, [handle]))
            else:
                response_queue.fault = fault

    async def _execute_alone(self, request: Request) -> Any:
        return await self._model.execute(self.gather([request])[1])

    def scatter(self, produced: tuple[list[InferenceRequest], Any], requests: list[Request]) -> Sequence[Any]:
        received, returned = produced
        if self._rules.is_decoupled:
            self._require_none(returned)
        if returned is None:
            return [self._pending(request, "execute returned None") for request in received]
        # The messages are Triton's.
        if not isinstance(returned, list | tuple):
            raise TypeError(f"Expected a list in the execute return, found type '{type(returned)}'.")
        if len(returned) != len(requests):
            problem = "Number of InferenceResponse objects do not match the number of InferenceRequest objects"
            raise TypeError(f"{problem}: execute returned {len(returned)} for {len(requests)}")
        return list(map(self._outcome, returned, received))

    def _require_none(self, returned: Any) -> None:
        if returned is not None:
            problem = "is using the decoupled mode and the execute function must return None."
            raise TypeError(f"Python model '{self._instance}' {problem} Its responses go through their senders.")

    def _outcome(self, response: Any, received: InferenceRequest) -> Outcome | Pending:
        request = received._request
        if response is None or (request.response_queue and request.response_queue.is_used):
            return self._pending(received, "execute returned None in place of an InferenceResponse")
        if received._release_flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE:
            # In Triton's words and spelling.
            message = "Expected a None object in the execute function return list for reschduled request"
            return InferenceError(Code.INTERNAL, message)
        return outcome_of(response, request, self._rules.outputs)

    def _pending(self, received: InferenceRequest, what_happened: str) -> Pending:
        """The request lasts for as long as the model keeps it, or its sender."""
        if not self._rules.is_decoupled:
            received.get_response_sender()
            message = f"{what_happened}, and model '{self._rules.model}' sent no response either"
            received._request.response_queue.fault = InferenceError(Code.INTERNAL, message)
        return Pending.AGAIN if received._release_flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE else Pending.LATER

    def end_sequence(self, sequence_id: int | str, reason: str) -> None:
        if hasattr(self._model, "sequence_ended"):
            self._model.sequence_ended(sequence_id, reason)

    def close(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()


BACKEND = PythonBackend
