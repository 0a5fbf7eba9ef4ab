"""The base of backends that run a whole batch as one set of arrays."""

from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ...schemas.config.model_config import Config, data_type_of, datatype_of, model_dims
from ...schemas.config.ragged import Shape, batch_input_values, has_plain_rows, ragged_inputs, scattered_shape, targets
from ...schemas.config.sequences import model_tensors
from ...schemas.errors import invalid
from ...schemas.wire import arrays
from ...schemas.wire.arrays import Array, dtype_of, from_array, to_array
from ...schemas.wire.messages import Request
from ...schemas.wire.tensor import Tensor
from ..model.outcomes import Outcome, Result
from .base import Backend, Context


class Arrays(NamedTuple):
    inputs: dict[str, Array]
    output_names: list[str]


class JoinedBackend(Backend):
    """Joins requests into arrays, and splits the results. Subclasses `run` an Arrays into a dict of arrays."""

    may_keep_state = False
    # Whether the kind of model computes each row by itself, so that inferred batching needs no test.
    has_independent_rows = False

    def __init__(self, config: Config, context: Context) -> None:
        self.config = config
        self._ragged = ragged_inputs(config)
        self._batch_inputs, self._batch_outputs = targets(config, "batch_input"), targets(config, "batch_output")

    @property
    def takes_any_rows(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return has_plain_rows(self.config)

    def selecting_operators(self) -> set[str]:
        """The graph's operators whose output's size depends on the values. A test could miss what they drop."""
        return set()

    def gather(self, requests: list[Request]) -> Arrays:
        output_names = list(dict.fromkeys(name for request in requests for name in request.outputs))
        parts: dict[str, list[Tensor]] = {}
        for request in requests:
            for tensor in request.inputs:
                parts.setdefault(tensor.name, []).append(tensor)
        inputs = {name: self.assemble(part, _shape_of(part, name in self._ragged)) for name, part in parts.items()}
        for name, entry in self._batch_inputs.items():
            shapes = _source_shapes(entry, requests)
            inputs[name] = np.array(
                batch_input_values(entry["kind"], shapes), dtype_of(datatype_of(entry["data_type"]))
            )
            if entry["kind"] == "BATCH_ITEM_SHAPE" and not len(inputs[name]):
                inputs[name] = inputs[name].reshape(0, len(shapes[0]) - 1)
        return Arrays(inputs, output_names)

    def assemble(self, parts: list[Tensor], shape: tuple[int, ...]) -> Array:
        """Concatenates one input of each request. The array may be read-only."""
        data = parts[0].data if len(parts) == 1 else b"".join([part.data for part in parts])
        return to_array(Tensor(parts[0].name, parts[0].datatype, shape, data))

    def scatter(self, produced: dict[str, Array], requests: list[Request]) -> list[Outcome]:
        self._check(produced, requests)
        pieces = {name: self._cut(name, array, requests) for name, array in produced.items()}
        return [
            Result([from_array(name, pieces[name][index]) for name in request.outputs])
            for index, request in enumerate(requests)
        ]

    @cached_property
    def _output_types(self) -> dict[str, str]:
        return {name: entry["data_type"] for name, entry in model_tensors(self.config, "output").items()}

    def _check(self, produced: Any, requests: list[Request]) -> None:
        """Checks the outputs against the configuration, since not every kind of model declares what it returns."""
        if not isinstance(produced, dict):
            raise TypeError(f"run must return a dict of arrays, not {type(produced).__name__}")
        for name in {name for request in requests for name in request.outputs}:
            if not isinstance(array := produced.get(name), np.ndarray | np.generic):
                raise TypeError(f"there is no array for output '{name}'; the model returned {list(produced)}")
            if (found := data_type_of(arrays.datatype_of(array.dtype))) != self._output_types[name]:
                raise TypeError(f"output '{name}' is {found}, but the configuration says {self._output_types[name]}")

    def _cut(self, name: str, array: Array, requests: list[Request]) -> list[Array]:
        """Each request's part of one output."""
        if name not in self._batch_outputs:
            return _cut_rows(name, array, requests) if self.config["max_batch_size"] else [array]
        dims = model_dims(self.config, next(tensor for tensor in self.config["output"] if tensor["name"] == name))
        shapes = [scattered_shape(dims, source) for source in _source_shapes(self._batch_outputs[name], requests)]
        ends = np.cumsum([prod(shape) for shape in shapes])
        if array.size != ends[-1]:
            raise ValueError(f"output '{name}' has {array.size} elements, and its batch_output needs {ends[-1]}")
        return [part.reshape(shape) for part, shape in zip(np.split(array.ravel(), ends[:-1]), shapes, strict=True)]


def _cut_rows(name: str, array: Array, requests: list[Request]) -> list[Array]:
    edges = [0, *accumulate([request.inputs[0].shape[0] if request.inputs else 1 for request in requests])]
    if np.shape(array)[:1] != (edges[-1],):
        raise ValueError(
            f"output '{name}' has shape {list(array.shape)} for a batch of {edges[-1]}; "
            "a model whose first dimension is not the batch needs max_batch_size: 0"
        )
    return [array[start:end] for start, end in pairwise(edges)]


def _source_shapes(entry: Config, requests: list[Request]) -> list[Shape]:
    (source,) = entry["source_input"]
    shapes = [tensor.shape for request in requests for tensor in request.inputs if tensor.name == source]
    if len(shapes) < len(requests):
        raise invalid(f"input '{source}' is needed, because {entry['target_name']} is made from its shape")
    return shapes


def _shape_of(parts: list[Tensor], is_ragged: bool) -> tuple[int, ...]:
    if is_ragged:
        return (sum([prod(part.shape) for part in parts]),)
    return parts[0].shape if len(parts) == 1 else (sum([part.shape[0] for part in parts]), *parts[0].shape[1:])


def as_text(name: str, array: Array) -> Array:
    """Decodes a BYTES array, for a framework that takes strings only as `str`."""
    try:
        return np.array([value.decode() for value in array.ravel()], dtype=object).reshape(array.shape)
    except UnicodeDecodeError:
        raise invalid(f"input '{name}' is not UTF-8, which this model's strings must be") from None
