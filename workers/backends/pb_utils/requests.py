"""The requests that a model is given."""

import json
from typing import Any

from ....schemas.arrays import to_array
from ....schemas.messages import Request
from .tensors import Tensor

# Triton gives these their own accessors, and keeps them out of `parameters()`.
_RESERVED_PARAMETERS = ("timeout", "priority", "sequence_id", "sequence_start", "sequence_end")


TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2


class ReceivedRequest:
    """One of the requests that `execute` is given."""

    __slots__ = ("_inputs", "_request")

    def __init__(self, request: Request) -> None:
        self._request = request
        # Copies, because models write into their inputs and a failed batch is run again.
        self._inputs = [Tensor(tensor.name, to_array(tensor, writable=True)) for tensor in request.inputs]

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return str(self._request.id)

    def requested_output_names(self) -> list[str]:
        return list(self._request.outputs)

    def parameters(self) -> str:
        given = self._request.parameters
        return json.dumps({name: value for name, value in given.items() if name not in _RESERVED_PARAMETERS})

    def timeout(self) -> int:
        return int(self._request.parameters.get("timeout", 0))

    def correlation_id(self) -> Any:
        return self._request.parameters.get("sequence_id", 0)

    def flags(self) -> int:
        given = self._request.parameters
        start = TRITONSERVER_REQUEST_FLAG_SEQUENCE_START if given.get("sequence_start") else 0
        return start | (TRITONSERVER_REQUEST_FLAG_SEQUENCE_END if given.get("sequence_end") else 0)

    def is_cancelled(self) -> bool:
        return self._request.is_abandoned


def get_input_tensor_by_name(inference_request: ReceivedRequest, name: str) -> Tensor | None:
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None
