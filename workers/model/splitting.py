"""Cuts a request in two by its rows, for one that is too large for a device's memory, and joins the results."""

from msgspec.structs import replace

from ...schemas.errors import InferenceError
from ...schemas.wire.arrays import from_array, to_array
from ...schemas.wire.messages import Request
from ...schemas.wire.tensor import Tensor
from .outcomes import Execution, Result


def rows_in(request: Request) -> int:
    return request.inputs[0].shape[0] if request.inputs else 1


def halve(request: Request) -> list[Request]:
    arrays, half = {tensor.name: to_array(tensor) for tensor in request.inputs}, rows_in(request) // 2
    return [
        replace(request, inputs=[from_array(name, array[rows]) for name, array in arrays.items()])
        for rows in (slice(half), slice(half, None))
    ]


def join(first: Execution, second: Execution) -> Execution | None:
    """None where the halves' outputs differ in shape."""
    (upper,), (lower,) = first.outcomes, second.outcomes
    if isinstance(upper, InferenceError) or isinstance(lower, InferenceError):
        return first if isinstance(upper, InferenceError) else second
    pairs = list(zip(upper.outputs, lower.outputs, strict=True))
    if any(a.shape[1:] != b.shape[1:] for a, b in pairs):
        return None
    outputs = [
        Tensor(a.name, a.datatype, (a.shape[0] + b.shape[0], *a.shape[1:]), b"".join([a.data, b.data]))
        for a, b in pairs
    ]
    return first._replace(outcomes=[Result(outputs)], ran=second.ran, scattered=second.scattered)
