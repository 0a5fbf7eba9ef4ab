"""Rows for models that take tensors."""

import base64
from math import nan, prod
from typing import Any

import numpy as np
import orjson

from ....schemas.config.model_config import (
    Config,
    backend_of,
    datatype_of,
    fits,
    flat_shape,
    is_decoupled,
)
from ....schemas.errors import quoted
from ....schemas.wire.arrays import to_array
from ....schemas.wire.messages import Answer, Body
from ....schemas.wire.tensor import Tensor, make_tensor
from ..cells import CellKind
from ..columns import Columns, InputSource
from ..reading import Record, parse_json
from .base import Adapter


class TensorAdapter(Adapter):
    def __init__(self, config: Config, columns: Columns) -> None:
        super().__init__(config, columns)
        entries = {entry["name"]: entry for entry in config["input"]}
        sources = {name: columns.take(name, _kind_of_tensor(entry)) for name, entry in entries.items()}
        self.parameters = columns.finish(list(entries), takes_parameters=True)
        lacking = [name for name, entry in entries.items() if not sources[name] and not entry.get("optional")]
        for name in lacking or ([] if any(sources.values()) else list(entries)):
            kind, spare, dims = _kind_of_tensor(entries[name]), columns.spare, entries[name]["dims"]
            # The ordinary table: one input, and a column for each of its numbers.
            is_table = len(lacking) == 1 and kind is not CellKind.TEXT and -1 not in dims[1:] and dims != [-1]
            if not is_table or len(spare) != abs(prod(dims)):
                count = f", which takes {abs(prod(dims))} values, and {len(spare)} columns are neither ids nor kept"
                raise columns.missing(name, count if is_table else "")
            sources[name] = columns.add(InputSource(name, kind, columns.in_file_order(name, spare)))
        self._inputs = [(source, entries[name]) for name, source in sources.items() if source]
        self._batch = [1] if config["max_batch_size"] else []
        # As with an ONNX model of [-1, 4] that the fleet does not batch.
        has_own_rows = not self._batch and all(e["dims"][:1] == [-1] and e["dims"][1:] for e in entries.values())
        self._outputs = {e["name"]: e["dims"] for e in config["output"]}
        self._unwraps = {name for name, dims in self._outputs.items() if has_own_rows and dims[:1] == [-1]}
        self.fields = {entry["name"]: datatype_of(entry["data_type"]) for entry in config["output"]}

    def inputs(self, record: Record, number: int) -> list[Tensor]:
        tensors: list[Tensor] = []
        for source, entry in self._inputs:
            value = self._columns.value(record, source, entry.get("optional"))
            if value is not None or not entry.get("optional"):
                tensors.append(self._tensor(source, entry, value))
        return tensors

    def _tensor(self, source: InputSource, entry: Config, value: Any) -> Tensor:
        dims, datatype = entry["dims"], datatype_of(entry["data_type"])
        if datatype == "BYTES" and type(value) is str and abs(prod(dims)) > 1:
            value = parse_json(value)
        values, nesting = _flattened(value)
        if None in values:
            # Only tree models read NaN as a missing value.
            if backend_of(self.config) != "fil":
                column = source.columns[values.index(None)] if len(source.columns) == len(values) else source.name
                raise ValueError(f"column {quoted(column)} has no value")
            values = [nan if one is None else one for one in values]
        if source.kind is CellKind.INTEGER:
            values = [int(one) if type(one) is float and one.is_integer() else one for one in values]
        elif source.kind is CellKind.TEXT:
            values = [_from_base64(one) for one in values]
        return make_tensor(source.name, datatype, self._batch + _shape(source.name, nesting, dims), values)

    def results(self, answers: list[Answer], rows: int) -> list[Record]:
        if is_decoupled(self.config):
            chunks = [{t.name: _values(t).reshape(-1) for t in answer.outputs} for answer in answers]
            return [{name: [self._item(name, own[name]) for own in chunks if name in own] for name in self.fields}]
        columns: dict[str, list[Any]] = {}
        for tensor in answers[0].outputs:
            array, dims = _values(tensor), self._outputs.get(tensor.name, [-1])
            if tensor.name in self._unwraps and array.shape[:1] == (1,):
                dims = dims[1:]
            elif not self._batch or (rows == 1 and array.shape[:1] != (1,)):
                array = array[None]
            if array.shape[:1] != (rows,):
                raise ValueError(f"output {quoted(tensor.name)} has shape {list(tensor.shape)} for {rows} rows")
            columns[tensor.name] = _as_lists(array.reshape(rows) if _is_single(dims) and array.size == rows else array)
        return [{name: values[row] for name, values in columns.items()} for row in range(rows)]

    def _item(self, name: str, array: Any) -> Any:
        values = _as_lists(array)
        return values[0] if _is_single(self._outputs[name]) and len(values) == 1 else values


def _kind_of_tensor(entry: Config) -> CellKind:
    datatype = datatype_of(entry["data_type"])
    named = {"BYTES": CellKind.TEXT, "BOOL": CellKind.BOOLEAN}
    return named.get(datatype, CellKind.INTEGER if "INT" in datatype else CellKind.NUMBER)


def _is_single(dims: list[int]) -> bool:
    return all(dim == 1 for dim in dims)


def _from_base64(value: Any) -> Any:
    is_binary = type(value) is dict and type(value.get("b64")) is str
    return base64.b64decode(value["b64"], validate=True) if is_binary else value


def _flattened(value: Any) -> tuple[list[Any], list[int]]:
    """The elements of nested lists, and the length at each depth."""
    values, nesting = [value], list[int]()
    while values and type(values[0]) is list:
        if any(type(one) is not list or len(one) != len(values[0]) for one in values):
            raise ValueError("its nested lists are not all of one length")
        nesting.append(len(values[0]))
        values = values[0] if len(values) == 1 else [leaf for one in values for leaf in one]
    return values, nesting


def _shape(name: str, nesting: list[int], dims: list[int]) -> list[int]:
    """A row's shape, whose values may come as a flat list."""
    if nesting == dims:
        return dims
    shape = [1] * (len(dims) - len(nesting)) + nesting if len(nesting) > 1 else flat_shape(prod(nesting), dims)
    if prod(shape) != prod(nesting) or not fits(shape, dims):
        raise ValueError(f"input {quoted(name)} has dims {dims}, and the row has values of shape {nesting or [1]}")
    return shape


def _values(tensor: Tensor) -> Any:
    array = to_array(tensor)
    if tensor.datatype == "BYTES":
        return np.array([_as_text(one) for one in array.flat], object).reshape(array.shape)
    return array.astype(np.float32) if tensor.datatype in ("FP16", "BF16") else array


def _as_text(data: bytes) -> str | Body:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(data).decode()}


def _as_lists(array: Any) -> list[Any]:
    """An FP32 gets the fewest digits that name it: 0.1, and not 0.10000000149011612."""
    if array.dtype != np.float32:
        return array.tolist()
    if np.isfinite(array).all():
        return orjson.loads(orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY))
    return array.astype(str).astype(np.float64).tolist()
