"""Requests: those that a model is given, and those that it makes."""

import asyncio
import json
import threading
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from ....schemas.wire.messages import Request
from ....schemas.wire.traces import NOT_SAMPLED, TraceFields
from . import nested
from .errors import TritonModelException
from .responses import InferenceResponse, InferenceResponseSender, ResponseRules, checked_parameters
from .tensors import Tensor, checked_tensors
from .text import text

if TYPE_CHECKING:
    from .nested import ResponseIterator

# Triton gives these their own accessors, and keeps them out of `parameters()`.
_RESERVED_PARAMETERS = ("timeout", "priority", "sequence_id", "sequence_start", "sequence_end")
# A model's thread and the backend may ask for a request's sender at the same moment.
_making_sender = threading.Lock()

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2


class MemoryType(IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = MemoryType


@dataclass(frozen=True)
class PreferredMemory:
    """Accepted, and without effect: what another model answers is always in the host's memory."""

    preferred_memory_type: MemoryType
    preferred_device_id: int = 0


@dataclass(frozen=True)
class InferenceTrace:
    _fields: TraceFields = field(default_factory=lambda: NOT_SAMPLED)

    def get_context(self) -> str | None:
        """As JSON, the headers that continue the request's trace. None if it is not traced."""
        return None if self._fields is NOT_SAMPLED else json.dumps(self._fields)


class InferenceRequest:
    """A call to another model. A unit test can also pass one to `execute`."""

    __slots__ = ("__weakref__", "_inputs", "_model", "_release_flags", "_request", "_rules", "_sender")

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] | None = None,
        requested_output_names: Iterable[str] | None = None,
        model_name: str | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        if inputs is None or requested_output_names is None or isinstance(requested_output_names, str | bytes):
            raise TypeError("an InferenceRequest needs a list of inputs, and a list of requested_output_names")
        if not isinstance(correlation_id, int | str):
            kind = TypeError if correlation_id is None else TritonModelException
            raise kind("Correlation ID must be integer or string")
        outputs = tuple(dict.fromkeys(text(name, "a requested output's name") for name in requested_output_names))
        if "" in outputs:
            raise TritonModelException("Requested output name should not be empty.")
        given = {} if parameters is None else checked_parameters(parameters)
        given |= {"sequence_id": correlation_id} if correlation_id else {}
        given |= {"timeout": timeout} if (timeout := _whole(timeout, "timeout")) else {}
        self._request = Request([], text(request_id, "request_id"), outputs, given)
        self._request.trace = trace._fields if trace else None
        self._inputs = checked_tensors(inputs, "inputs")
        version = _whole(model_version, "model_version")
        self._model = (text(model_name, "model_name"), None if version < 0 else version)
        self._rules: ResponseRules | None = None
        self._sender: InferenceResponseSender | None = None
        self._release_flags = TRITONSERVER_REQUEST_RELEASE_ALL
        if _whole(flags, "flags"):
            self.set_flags(flags)

    @classmethod
    def _received(cls, request: Request, rules: ResponseRules) -> "InferenceRequest":
        self = cls.__new__(cls)
        self._inputs = list(map(Tensor._received, request.inputs))
        self._request, self._rules = request, rules
        # One that is made later could belong to a second run of the request, and the stream would get both.
        self._sender = InferenceResponseSender(request, rules) if rules.is_decoupled else None
        self._release_flags = TRITONSERVER_REQUEST_RELEASE_ALL
        return self

    def inputs(self) -> list[Tensor]:
        return self._inputs.copy()

    def request_id(self) -> str:
        return str(self._request.id)

    def requested_output_names(self) -> set[str]:
        return set(self._request.outputs)

    def parameters(self) -> str:
        given = {name: value for name, value in self._request.parameters.items() if name not in _RESERVED_PARAMETERS}
        return json.dumps(given, separators=(",", ":"), ensure_ascii=False)

    def timeout(self) -> int:
        return int(self._request.parameters.get("timeout", 0))

    def correlation_id(self) -> Any:
        return self._request.parameters.get("sequence_id", 0)

    def flags(self) -> int:
        given = self._request.parameters
        start = TRITONSERVER_REQUEST_FLAG_SEQUENCE_START if given.get("sequence_start") else 0
        return start | (TRITONSERVER_REQUEST_FLAG_SEQUENCE_END if given.get("sequence_end") else 0)

    def set_flags(self, flags: int) -> None:
        given = self._request.parameters = self._request.parameters.copy()
        given["sequence_start"] = bool(flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)
        given["sequence_end"] = bool(flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)

    def set_release_flags(self, flags: int) -> None:
        self._release_flags = flags

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._request.trace or NOT_SAMPLED)

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled() if self._sender else self._request.is_abandoned

    def get_response_sender(self) -> InferenceResponseSender:
        """In a unit test, the sender keeps what it is given in its list `sent`."""
        with _making_sender:
            self._sender = self._sender or InferenceResponseSender(self._request, self._rules)
            if self._request.response_queue:
                self._request.response_queue.is_claimed = True
            return self._sender

    def exec(self, decoupled: bool = False) -> "InferenceResponse | ResponseIterator":
        return self._start(decoupled).result()

    def async_exec(self, decoupled: bool = False) -> "Awaitable[InferenceResponse | ResponseIterator]":
        """As in Triton, a stream is given once it has a response, since reading it blocks the model's event loop."""
        return asyncio.wrap_future(self._start(decoupled, awaits_first=True))

    def _start(self, decoupled: bool, awaits_first: bool = False) -> nested.Started:
        model, version = self._model if self._rules is None else (self._rules.model, None)
        return nested.start(model, version, self._request, self._inputs, decoupled, awaits_first)


def _whole(value: Any, what: str) -> int:
    """Checks an argument that is a whole number. One that was read from a tensor will do."""
    if isinstance(value, float) or not hasattr(value, "__int__"):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}")
    return int(value)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None
