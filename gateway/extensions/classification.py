"""Triton's classification extension: an output's highest values, as `<value>:<index>[:<label>]`."""

import heapq
from collections.abc import Mapping, Sequence
from math import inf, prod

from ...schemas.errors import invalid
from ...schemas.fleet.catalog import ModelSpec
from ...schemas.wire.tensor import DATATYPES, Tensor, join_strings

_MOST_CLASSES = 1_000_000
_UNRANKED = ("BOOL", "BYTES", "FP16", "BF16")


def labels_of(specs: Mapping[str, ModelSpec], model: str, output: str) -> Sequence[str]:
    """An output's labels. An ensemble's output with none of its own has those of the step that makes it."""
    # The bound only matters for a cycle, which does not load.
    for _ in specs:
        if (spec := specs.get(model)) is None:
            break
        if output in spec.labels:
            return spec.labels[output]
        steps = spec.config.get("ensemble_scheduling", {}).get("step", ())
        makers = [(s["model_name"], inner) for s in steps for inner, name in s["output_map"].items() if name == output]
        if not makers:
            break
        model, output = makers[0]
    return ()


def classify(tensor: Tensor, count: int, labels: Sequence[str], is_batched: bool) -> Tensor:
    if tensor.datatype in _UNRANKED:
        raise invalid(f"class result not available for output due to unsupported type '{tensor.datatype}'")
    batch = tensor.shape[:1] if is_batched else ()
    classes = prod(tensor.shape[len(batch) :])
    if classes > _MOST_CLASSES:
        raise invalid(f"classification output tensor too large: {classes} classes, and the limit is {_MOST_CLASSES}")
    row_bytes, data = classes * (DATATYPES[tensor.datatype].size or 0), memoryview(tensor.data)
    strings: list[str] = []
    for start in range(0, len(data), row_bytes or 1):
        values = Tensor("", tensor.datatype, (classes,), data[start : start + row_bytes]).values()
        # NaN compares with nothing, and would hide higher values.
        ranks = [value if value == value else -inf for value in values]
        for index in heapq.nlargest(count, range(classes), key=ranks.__getitem__):
            value = f"{values[index]:f}" if tensor.datatype.startswith("FP") else values[index]
            label = labels[index] if index < len(labels) else ""
            strings.append(f"{value}:{index}:{label}" if label else f"{value}:{index}")
    return Tensor(tensor.name, "BYTES", (*batch, min(count, classes)), join_strings(strings))
