"""A loaded model: runs batches on its backend, and keeps one request's fault from its neighbours."""

import copy
import time
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from msgspec.structs import replace

from ...runtime.logs import Throttle, log
from ...schemas.config.model_config import Config, caller_dims, fits, model_dims, output_shape, reshaped
from ...schemas.config.padding import pads
from ...schemas.config.sequences import SequenceId, SequenceRule
from ...schemas.config.signature import Signature
from ...schemas.errors import ConfigError, InferenceError
from ...schemas.wire.generation import generates_text
from ...schemas.wire.messages import Request
from ..backends.base import Context
from ..backends.batching import load_with_batching
from ..cuda.faults import exit_if_gpu_is_lost, is_out_of_memory
from ..instance.sequences.tensors import SequenceTensors
from ..launch import Launch
from . import splitting
from .host import Host
from .outcomes import MODEL_FAULTS, Execution, Outcome, Pending, Result, raised
from .response_queue import Piece, ResponseQueue
from .warmup import warmup_batch

Reshapes = dict[str, tuple[list[int], list[int]]]
# The loop takes what is pending out of an execution before anything else sees it.
_LATER: list[Any] = [Pending.LATER]


class DeviceAccess:
    """How a batch gets the device. Here it is the only one; `Overlap` has two under way."""

    def launch(self, run: Callable[[Any], Any], batch: Any) -> Any:
        return run(batch)

    def alone(self) -> AbstractContextManager[None]:
        """Within it, no other batch is under way."""
        return nullcontext()


_ONE_AT_A_TIME = DeviceAccess()


class Model:
    def __init__(self, launch: Launch, host: Host) -> None:
        self.host = host
        self.config: Config = copy.deepcopy(launch.spec.config)
        config = self.config
        for group in config["instance_group"]:
            if group["kind"] == "KIND_AUTO":
                group["kind"] = "KIND_GPU" if launch.slot.kind == "GPU" else "KIND_CPU"
        sharing = launch.has_peers, launch.memory_budget, launch.gpu_memory_budget
        context = Context(Path(launch.folder), launch.version, launch.slot, launch.threads, host, *sharing)
        self.backend, self.batching = load_with_batching(config, context, launch.name)
        if not (self.backend.only_forwards or generates_text(config)):
            log.info("model is loaded", batching=str(self.batching), max_batch_size=config["max_batch_size"])
        self.only_forwards, self.is_ready = self.backend.only_forwards, self.backend.is_ready
        # A sequence's next step needs the result of its last.
        self.overlaps = self.backend.overlaps and "sequence_batching" not in config
        # For a result that came through a response queue.
        self.cut_late: Callable[[Result, Request], Outcome] | None = None
        if pads(config):
            from ..backends.padded import PaddedBackend

            self.backend = padded = PaddedBackend(config, self.backend)
            self.cut_late = padded.cut_late
        self.signature = Signature(config)
        self._input_reshapes: Reshapes = {
            t["name"]: (caller_dims(config, t), model_dims(config, t)) for t in config["input"] if "reshape" in t
        }
        self._output_reshapes = {t["name"]: t for t in config["output"] if "reshape" in t}
        self.sequence_tensors = SequenceTensors(config, context.folder) if "sequence_batching" in config else None
        self._is_told_to_save = bool(self.sequence_tensors) and SequenceRule.of(config).saves_state
        self._throttle = Throttle()
        self._warm_up(context.folder, launch.spec.lines)

    @property
    def saves_state(self) -> bool:
        """Whether all of a sequence's state is in Redis, so that another instance can carry it on."""
        return self._is_told_to_save and not self.backend.has_own_state

    @property
    def may_run_again(self) -> bool:
        """False where running a step twice would apply it twice to state that the model keeps for itself."""
        return not (self.sequence_tensors and self.backend.may_keep_state) or self.saves_state

    def execute(
        self, requests: list[Request], access: DeviceAccess = _ONE_AT_A_TIME, *, has_all_memory: bool = False
    ) -> list[Execution]:
        """Their outcomes, joined, are in the order of the requests. There are several only after a failure."""
        started = time.monotonic()
        try:
            execution = self._execute_once(requests, access)
        except MODEL_FAULTS as error:
            exit_if_gpu_is_lost()
            ran_out = is_out_of_memory(error)
            may_fit = ran_out and not has_all_memory and not requests[0].response_queue
            if (len(requests) == 1 and not may_fit) or not self.may_run_again:
                return [self._fail(requests, error, started)._replace(ran_out=ran_out)]
            fault = self._as_failure(requests, error) if any(request.response_queue for request in requests) else None
            _let_go_of_frames(error)
        else:
            # A Python model may catch a CUDA error, and return it.
            if InferenceError in map(type, execution.outcomes):
                exit_if_gpu_is_lost()
            return [execution]
        if ran_out:
            self.backend.free_memory()
        half = len(requests) // 2
        parts = [[request] for request in requests] if fault else [requests[:half], requests[half:]]
        first, *rest = (
            [_detached(execution) for part in parts for execution in self._execute_again(part, access, fault, started)]
            if half
            else [self._make_fit(requests[0], access, started)]
        )
        return [first._replace(ran_out=first.ran_out or ran_out), *rest]

    def _make_fit(self, request: Request, access: DeviceAccess, started: float) -> Execution:
        if not self.backend.takes_any_rows or self.batching.is_doubted or splitting.rows_in(request) < 2:
            # The memory may have gone to a framework's cache, or to the other batch.
            with access.alone():
                self.backend.free_memory()
                return self.execute([request], access, has_all_memory=True)[0]
        upper, lower = splitting.halve(request)
        first = _detached(*self.execute([upper], access))
        if isinstance(first.outcomes[0], InferenceError):
            return first
        joined = splitting.join(first, *self.execute([lower], access))
        reason = MemoryError("the request is too large, and its halves give outputs of different shapes")
        return joined or self._fail([request], reason, started)

    def _execute_again(
        self, requests: list[Request], access: DeviceAccess, fault: InferenceError | None, started: float
    ) -> list[Execution]:
        """A request that has been sent something cannot start over. It goes on if the model still holds its sender."""
        if (response_queue := requests[0].response_queue) and not response_queue.take_back():
            response_queue.fault = fault
            return [Execution(_LATER.copy(), started, started, now := time.monotonic(), now)]
        return self.execute(requests, access)

    def end_sequence(self, sequence_id: SequenceId, reason: str) -> None:
        try:
            self.backend.end_sequence(sequence_id, reason)
        except Exception as error:
            if self._throttle.allows(type(error)):
                log.error("the model raised in sequence_ended", sequence_id=sequence_id, exc_info=error)

    def close(self) -> None:
        self.backend.close()

    def _execute_once(self, requests: list[Request], access: DeviceAccess) -> Execution:
        started = time.monotonic()
        batch = self.backend.gather(requests)
        gathered = time.monotonic()
        produced = self.backend.wait(access.launch(self.backend.run, batch))
        ran = time.monotonic()
        outcomes: Any = self.backend.scatter(produced, requests)
        if self._output_reshapes:
            for outcome in outcomes:
                if isinstance(outcome, Result):
                    self.reshape_outputs(outcome)
        return Execution(outcomes, started, gathered, ran, time.monotonic())

    def reshape_outputs(self, result: Result) -> None:
        for tensor in result.outputs:
            if entry := self._output_reshapes.get(tensor.name):
                tensor.shape = output_shape(self.config, entry, tensor.shape)

    def prepare(self, request: Request) -> None:
        """Make a checked request what the backend expects."""
        request.outputs = request.outputs or self.signature.outputs
        if self._input_reshapes:
            for tensor in request.inputs:
                if (pair := self._input_reshapes.get(tensor.name)) and fits(tensor.shape, pair[0]):
                    tensor.shape = reshaped(tensor.shape, *pair)

    def _as_failure(self, requests: list[Request], error: BaseException) -> InferenceError:
        if isinstance(error, InferenceError):
            return error
        if self._throttle.allows(type(error)):
            log.error("the model raised", request_id=requests[0].id, exc_info=error)
        return raised(self.config["name"], error)

    def _fail(self, requests: list[Request], error: BaseException, started: float) -> Execution:
        failure, outcomes = self._as_failure(requests, error), list[Outcome]()
        for request in requests:
            if request.response_queue:
                # It goes behind what the model has already sent.
                request.response_queue.has_raised = failure is not error
                request.response_queue.put(Piece(failure, True))
            outcomes += _LATER if request.response_queue else [failure]
        _let_go_of_frames(error)
        ended = time.monotonic()
        return Execution(outcomes, started, started, ended, ended, has_raised=failure is not error)

    def _warm_up(self, folder: Path, lines: Container[str]) -> None:
        for index, sample in enumerate(self.config["model_warmup"]):
            # As in Triton, this turns a sample off. One that leaves it out has a batch of one.
            if not sample["batch_size"] and f"model_warmup[{index}].batch_size" in lines:
                continue
            try:
                requests = warmup_batch(self.config, sample, folder)
                for number, request in enumerate(requests, 1):
                    self._prepare_sample(request, number)
                for _ in range(sample["count"] or 1):
                    self._run_sample(requests)
            except Exception as error:
                reason = error.message if isinstance(error, InferenceError) else f"{type(error).__name__}: {error}"
                raise ConfigError(f"model_warmup[{index}]", f"sample {sample['name']!r} failed: {reason}") from None

    def _run_sample(self, requests: list[Request]) -> None:
        """Waits for answers that come later too, so that the model is warm and idle afterwards."""
        ends = SimpleQueue[tuple[ResponseQueue, Outcome | None]]()

        def discard(response_queue: ResponseQueue) -> None:
            is_let_go = not response_queue.has_sender
            while piece := response_queue.take():
                if piece.is_final or isinstance(piece.outcome, InferenceError):
                    ends.put((response_queue, piece.outcome))
            if is_let_go:
                ends.put((response_queue, response_queue.fault))

        self.host.on_output = discard
        outcomes: list[Any] = self._execute_once(requests, _ONE_AT_A_TIME).outcomes
        unended = {r.response_queue for r, outcome in zip(requests, outcomes, strict=True) if outcome is Pending.LATER}
        while unended:
            try:
                response_queue, outcome = ends.get(timeout=self.host.launch.spec.default_timeout)
            except Empty:
                raise TimeoutError("the model did not send the final response") from None
            outcomes += [outcome] if response_queue in unended else []
            unended.discard(response_queue)
        for request in requests:
            if request.response_queue:
                request.response_queue.close()
            request.response_queue = None
        for outcome in outcomes:
            if isinstance(outcome, InferenceError):
                raise outcome

    def _prepare_sample(self, request: Request, number: int) -> None:
        """A sequence model's sample is a whole sequence. It may give its own control inputs and state."""
        tensors = self.sequence_tensors
        own = {t.name: t for t in request.inputs if tensors and t.name in tensors.input_names}
        request.inputs = [tensor for tensor in request.inputs if tensor.name not in own]
        if tensors:
            sequence_id = str(number) if SequenceRule.of(self.config).id_datatype == "BYTES" else number
            request.parameters = {"sequence_id": sequence_id, "sequence_start": True, "sequence_end": True}
        self.signature.check(request)
        self.prepare(request)
        if tensors:
            mark = SequenceRule.of(self.config).mark(request.parameters)
            tensors.dress(request, mark, tensors.id_tensors(mark.key), tensors.initial_state)
            request.inputs = [own.get(tensor.name, tensor) for tensor in request.inputs]


def _let_go_of_frames(error: BaseException | None) -> None:
    """They may hold a batch's memory, or senders whose requests would wait for the collector, in a cycle."""
    while error and error.__traceback__:
        error.__traceback__, error = None, error.__cause__ or error.__context__


def _detached(execution: Execution) -> Execution:
    """Large outputs are views of the model's arrays, which its next call may overwrite."""
    for outcome in execution.outcomes:
        if isinstance(outcome, Result):
            outcome.outputs[:] = [replace(tensor, data=bytes(tensor.data)) for tensor in outcome.outputs]
    return execution
