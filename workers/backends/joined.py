"""For backends that run a whole batch as one set of arrays."""

from typing import NamedTuple

import numpy as np

from ...schemas.arrays import Array, from_array, to_array
from ...schemas.config import Config
from ...schemas.messages import Request
from ...schemas.tensor import Tensor
from .base import Backend, Context, Outcome, Result


class Arrays(NamedTuple):
    inputs: dict[str, Array]
    output_names: list[str]


class JoinedBackend(Backend):
    """Subclasses `run` an Arrays into a dict of arrays."""

    def __init__(self, config: Config, context: Context) -> None:
        self.config = config

    def gather(self, requests: list[Request]) -> Arrays:
        output_names = list(dict.fromkeys(name for request in requests for name in request.outputs))
        parts: dict[str, list[Tensor]] = {}
        for request in requests:
            for tensor in request.inputs:
                parts.setdefault(tensor.name, []).append(tensor)
        return Arrays({name: to_array(_join(tensors)) for name, tensors in parts.items()}, output_names)

    def scatter(self, produced: dict[str, Array], requests: list[Request]) -> list[Outcome]:
        if not self.config["max_batch_size"]:
            return [Result([from_array(name, produced[name]) for name in requests[0].outputs])]
        counts = [request.inputs[0].shape[0] if request.inputs else 1 for request in requests]
        for name, array in produced.items():
            if np.shape(array)[:1] != (sum(counts),):
                raise ValueError(
                    f"output '{name}' has shape {list(array.shape)} for a batch of {sum(counts)}; "
                    "a model whose first dimension is not the batch needs max_batch_size: 0, "
                    "with its inputs and outputs listed"
                )
        outcomes: list[Outcome] = []
        start = 0
        for request, count in zip(requests, counts, strict=True):
            outcomes.append(
                Result([from_array(name, produced[name][start : start + count]) for name in request.outputs])
            )
            start += count
        return outcomes


def _join(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return first
    shape = (sum([tensor.shape[0] for tensor in tensors]), *first.shape[1:])
    return Tensor(first.name, first.datatype, shape, b"".join([tensor.data for tensor in tensors]))
