"""Wraps the backend of a model with mixed lengths: pads a batch to its longest request, and cuts the results back."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ...schemas.config.model_config import Config
from ...schemas.config.padding import CUT_OUTPUTS, Padding, check_described, resized
from ...schemas.errors import Code, InferenceError
from ...schemas.wire.arrays import from_array, to_array
from ...schemas.wire.messages import Request
from ...schemas.wire.tensor import Tensor
from ..model.outcomes import Outcome, Pending, Result
from .base import Backend


class PaddedBackend(Backend):
    def __init__(self, config: Config, inner: Backend) -> None:
        check_described(config)
        self.padding, self._model, self._inner = Padding.of(config), config["name"], inner
        self.may_keep_state, self.takes_any_rows = inner.may_keep_state, inner.takes_any_rows
        self.overlaps, self.identity, self.is_ready = inner.overlaps, inner.identity, inner.is_ready

    def gather(self, requests: list[Request]) -> Any:
        """Pads and gathers the requests. They are changed for a moment and not copied, as they carry cancellation."""
        given = [request.inputs for request in requests]
        lengths = list(map(self.padding.length_of, given))
        longest = max(lengths)
        try:
            for request, length in zip(requests, lengths, strict=True):
                if length < longest:
                    request.inputs = [self._pad(tensor, longest) for tensor in request.inputs]
            return self._inner.gather(requests)
        finally:
            for request, inputs in zip(requests, given, strict=True):
                request.inputs = inputs

    def _pad(self, tensor: Tensor, length: int) -> Tensor:
        if (axes := self.padding.inputs.get(tensor.name)) is None:
            return tensor
        shape, value = resized(tensor.shape, axes.for_model, length), self.padding.values[tensor.name]
        if axes.for_model == (1,) and shape[0] == 1:
            filling = bytes(value.data) * (prod(shape) - prod(tensor.shape))
            return Tensor(tensor.name, tensor.datatype, shape, b"".join([tensor.data, filling]))
        padded = np.broadcast_to(to_array(value), shape).copy()
        padded[tuple(map(slice, tensor.shape))] = to_array(tensor)
        return from_array(tensor.name, padded)

    def run(self, batch: Any) -> Any:
        return self._inner.run(batch)

    def wait(self, produced: Any) -> Any:
        return self._inner.wait(produced)

    def scatter(self, produced: Any, requests: list[Request]) -> Sequence[Outcome | Pending]:
        outcomes = list(self._inner.scatter(produced, requests))
        lengths = [self.padding.length_of(request.inputs) for request in requests]
        longest = max(lengths)
        for index, (outcome, length) in enumerate(zip(outcomes, lengths, strict=True)):
            if isinstance(outcome, Result):
                outcomes[index] = self._cut(outcome, length, longest)
            elif isinstance(outcome, InferenceError) and length < longest:
                # The fault may be in the length that a neighbour gave it. Raising has the batch split.
                raise outcome
        return outcomes

    def cut_late(self, result: Result, request: Request) -> Outcome:
        """Cuts back a result that came through a response sender, and so without its batch."""
        return self._cut(result, self.padding.length_of(request.inputs), None)

    def _cut(self, result: Result, length: int, padded_length: int | None) -> Outcome:
        for index, tensor in enumerate(result.outputs):
            if not length or (axes := self.padding.outputs.get(tensor.name)) is None:
                continue
            sizes = {tensor.shape[axis] if axis < len(tensor.shape) else 0 for axis in axes.for_model}
            # Also for a request that ran alone, so that the mistake shows at once and not only under load.
            if (sizes != {padded_length}) if padded_length else (min(sizes) < length):
                return InferenceError(
                    Code.INTERNAL,
                    f"output '{tensor.name}' of model '{self._model}' has shape {list(tensor.shape)} for inputs of "
                    f"length {padded_length or length}; list in {CUT_OUTPUTS} only the outputs that have their length",
                )
            if sizes != {length}:
                kept = tuple(map(slice, resized(tensor.shape, axes.for_model, length)))
                result.outputs[index] = from_array(tensor.name, to_array(tensor)[kept])
        return result

    def free_memory(self) -> None:
        self._inner.free_memory()

    def close(self) -> None:
        self._inner.close()
