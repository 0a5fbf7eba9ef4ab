"""The responses that a model gives, by returning them or through a sender."""

import json
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....schemas.errors import Code, InferenceError
from ....schemas.wire.arrays import from_array
from ....schemas.wire.messages import Parameters, Request, pack
from ...model.forks import is_child
from ...model.outcomes import Outcome, Result
from ...model.response_queue import Piece, ResponseQueue
from .errors import TritonError, TritonModelException
from .tensors import Tensor, checked_tensors

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1

CODES = {"INVALID_ARG": Code.INVALID_ARGUMENT, "UNSUPPORTED": Code.UNIMPLEMENTED}


class InferenceResponse:
    __slots__ = ("_error", "_outputs", "_parameters")

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        self._outputs = checked_tensors(output_tensors, "output_tensors")
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = None if parameters is None else checked_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return self._outputs.copy()

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters or {})


class ResponseRules(NamedTuple):
    """What a served model's responses are held to, and where they go."""

    model: str
    outputs: set[str]
    is_decoupled: bool
    response_queue_of: Callable[[Request], ResponseQueue]


class InferenceResponseSender:
    def __init__(self, request: Request, rules: ResponseRules | None) -> None:
        # Filled only where there is no server: each response, or None, with its flags.
        self.sent: list[tuple[InferenceResponse | None, int]] = []
        self._request, self._rules = request, rules
        self._response_queue = rules and rules.response_queue_of(request)
        self._handle = self._response_queue and self._response_queue.handle()
        self._lock = threading.Lock()
        self._responses, self._is_closed = 0, False

    def is_cancelled(self) -> bool:
        return self._request.is_abandoned or (self._handle is not None and self._handle.is_revoked)

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Sends a response, the final flag, or both. It waits while the caller is far behind."""
        if is_child():
            raise TritonModelException("Unable to send response. A forked child must leave that to its parent.")
        with self._lock:
            self._check(response, flags)
            self._responses, self._is_closed = self._responses + (response is not None), bool(flags)
            if self._rules is None or self._response_queue is None:
                self.sent.append((response, flags))
                return
            outcome = None if response is None else outcome_of(response, self._request, self._rules.outputs)
            for tensor in outcome.outputs if isinstance(outcome, Result) else ():
                # The model may write into its array as soon as this returns.
                tensor.data = bytes(tensor.data)
            self._response_queue.put(Piece(outcome, bool(flags) or not self._rules.is_decoupled), self._handle)

    def _check(self, response: InferenceResponse | None, flags: int) -> None:
        is_single, problem = self._rules is not None and not self._rules.is_decoupled, ""
        if response is not None and not isinstance(response, InferenceResponse):
            raise TypeError(f"send takes an InferenceResponse, not {type(response).__name__}")
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            problem = "Unsupported flag provided"
        elif response is None and not flags:
            problem = "Inference Response object must be provided when the response flags is set to zero"
        elif is_single and response is not None and self._responses:
            problem = "Non-decoupled model cannot send more than one response"
        elif is_single and response is None and not self._responses:
            problem = "Non-decoupled model cannot send complete final before sending a response"
        elif self._is_closed:
            problem = "Response sender has been closed"
        if problem:
            raise TritonModelException(f"Unable to send response. {problem}.")


def outcome_of(response: Any, request: Request, known: set[str]) -> Outcome:
    if not isinstance(response, InferenceResponse):
        expected = "Expected an 'InferenceResponse' object in the execute function return list"
        return InferenceError(Code.INTERNAL, f"{expected}, found type '{type(response)}'.")
    if (error := response._error) is not None:
        name = error.code().name
        return InferenceError(CODES.get(name) or Code[name], error.message())
    try:
        wanted, outputs = request.outputs, []
        for tensor in response._outputs:
            if tensor._name in wanted:
                outputs.append(from_array(tensor._name, tensor._array))
        if len(outputs) < len(wanted) and (unknown := {tensor._name for tensor in response._outputs} - known):
            raise ValueError(f"it has {sorted(unknown)}, and the model's outputs are {sorted(known)}")
        if response._parameters:
            pack(response._parameters)  # Raises for this request alone, on a huge number or half of a surrogate pair.
        return Result(outputs, response._parameters or None)
    except (TypeError, ValueError, OverflowError) as problem:
        return InferenceError(Code.INTERNAL, f"execute returned a response that cannot be sent: {problem}")


def checked_parameters(parameters: Any) -> Parameters:
    """Checks a dict of parameters, and returns a copy. The messages are Triton's, which takes no floats."""
    if not isinstance(parameters, dict):
        raise TritonModelException(f"Expect parameters to be a dict, got {type(parameters)}")
    for name, value in parameters.items():
        if not isinstance(name, str):
            raise TritonModelException(f"Expect parameters keys to have type str, found type {type(name)}")
        if not isinstance(value, bool | int | str | float):
            problem = f"Expect parameters values to have type bool/int/str, found type {type(value)}"
            raise TritonModelException(f"{problem}, for {name!r}; a float will do too")
    # Subclasses, such as enumerations and numpy's strings, become plain values.
    return json.loads(json.dumps(parameters))


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response.output_tensors() if tensor.name() == name), None)
