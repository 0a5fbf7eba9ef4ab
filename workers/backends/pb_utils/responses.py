"""The responses that a model gives."""

import json
from collections.abc import Sequence
from typing import Any

from .errors import TritonError
from .tensors import Tensor


class InferenceResponse:
    __slots__ = ("_error", "_outputs", "_parameters")

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        self._outputs = output_tensors
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = parameters

    def output_tensors(self) -> Sequence[Tensor]:
        return self._outputs

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters or {})


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response.output_tensors() if tensor.name() == name), None)
