"""Turns what users give the clients into requests, and answers into arrays."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..schemas.errors import invalid, unknown_model
from ..schemas.wire.arrays import Array, from_array, to_array
from ..schemas.wire.messages import Answer, Request, parse_parameters
from ..schemas.wire.names import MAX_ESCAPED_NAME, Lane, Names, escape
from ..schemas.wire.tensor import Tensor

Parameter = bool | int | float | str


@dataclass(frozen=True, eq=False)
class Result(Mapping[str, Array]):
    """A model's outputs by name, and how they were served."""

    outputs: dict[str, Array]
    id: str
    model_version: int
    parameters: dict[str, Parameter]
    instance: str
    batch_size: int
    # Seconds in "queue", "compute_input", "compute_infer" and "compute_output".
    timings: dict[str, float]

    def __getitem__(self, name: str) -> Array:
        return self.outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.outputs)

    def __len__(self) -> int:
        return len(self.outputs)


def as_result(request_id: object, answer: Answer) -> Result:
    served = answer.served
    return Result(
        {tensor.name: to_array(tensor, writable=True) for tensor in answer.outputs},
        str(request_id),
        int(answer.model_version),
        answer.parameters,
        served["instance"],
        served["batch_size"],
        {
            "queue": answer.queue_us / 1e6,
            "compute_input": served["compute_input_us"] / 1e6,
            "compute_infer": served["compute_infer_us"] / 1e6,
            "compute_output": served["compute_output_us"] / 1e6,
        },
    )


def as_request(
    inputs: Mapping[str, ArrayLike], request_id: str, outputs: Sequence[str], parameters: Mapping[str, Parameter] | None
) -> Request:
    names = (outputs,) if isinstance(outputs, str) else tuple(map(str, outputs))
    request = Request([_as_tensor(name, value) for name, value in inputs.items()], str(request_id), names)
    if parameters:
        plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in parameters.items()}
        request.parameters = parse_parameters(plain)
    return request


def subject_for(namespace: str, model: str, version: int | None, priority: int | None, is_background: bool) -> str:
    if not isinstance(model, str):
        raise unknown_model(model)
    return _subject_for(namespace, model, version, priority, bool(is_background))


@functools.lru_cache(maxsize=1024)
def _subject_for(namespace: str, model: str, version: int | None, priority: int | None, is_background: bool) -> str:
    check_model_name(model)
    lane = Lane(version, is_background=True) if is_background else Lane(version, priority or None)
    return Names(namespace).infer(model, lane)


def check_model_name(model: str) -> None:
    if not isinstance(model, str) or not 0 < len(escape(model)) <= MAX_ESCAPED_NAME:
        raise unknown_model(model)


def whole_number(name: str, value: object) -> int | None:
    """tritonclient writes a version as a string, and none as an empty one."""
    if value is None or value == "":
        return None
    if not re.fullmatch(r"[0-9]{1,18}", str(value)):
        raise invalid(f"{name} must be a whole number from 0, not {value!r}")
    return int(str(value))


def _as_tensor(name: str, value: ArrayLike) -> Tensor:
    try:
        if type(value) is np.ndarray:
            return from_array(str(name), value)
        first: Any = value
        while isinstance(first, list | tuple) and first:
            first = first[0]
        # numpy's own string types drop trailing zero bytes.
        return from_array(str(name), np.asarray(value, dtype=object if isinstance(first, str | bytes) else None))
    except (TypeError, ValueError) as error:
        raise invalid(f"input {name!r}: {error}") from None
