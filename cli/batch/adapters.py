"""Turns a row into a model's input tensors, and the model's answer into the row's result. One adapter for each kind."""

import abc
import base64
import json
from math import isinf, isnan, nan, prod
from typing import Any

import msgspec
import numpy as np
import orjson

from ...runtime.process import StartError
from ...schemas.config.model_config import Config, backend_of, datatype_of, fits, is_decoupled, is_ensemble, runs_python
from ...schemas.config.predict import INPUT, OUTPUT, schema_text, takes_json
from ...schemas.config.ragged import has_plain_rows
from ...schemas.config.sequences import has_sequences
from ...schemas.errors import quoted
from ...schemas.wire.arrays import to_array
from ...schemas.wire.chat import CHAT_RULES
from ...schemas.wire.generation import generates_text, parse_progress
from ...schemas.wire.messages import Answer, Body, Parameters, dump_json
from ...schemas.wire.sampling import SAMPLING_RULES
from ...schemas.wire.tensor import Tensor, join_strings, make_tensor
from .cells import CellKind
from .columns import Columns, InputSource
from .reading import Record, parse_json

_KINDS = {"string": CellKind.TEXT, "integer": CellKind.INTEGER, "number": CellKind.NUMBER, "boolean": CellKind.BOOLEAN}


class Adapter(abc.ABC):
    # The fields that every result has, with the datatype of those that are tensors.
    fields: dict[str, str]
    parameters: Parameters

    def __init__(self, config: Config, columns: Columns) -> None:
        self.config, self._columns, self.parameters = config, columns, {}

    @property
    def most_rows(self) -> int:
        """The most rows that a request can hold."""
        return self.config["max_batch_size"] if has_plain_rows(self.config) and not is_decoupled(self.config) else 1

    @property
    def may_join(self) -> bool:
        """Whether the fleet would join separate rows into one tensor anyway, so that doing it here changes nothing.

        A Python model gets each request by itself, and may compute over all of its rows. So may an ensemble's step.
        """
        is_by_request = is_ensemble(self.config) or (runs_python(self.config) and not takes_json(self.config))
        return "dynamic_batching" in self.config and not is_by_request

    @abc.abstractmethod
    def inputs(self, record: Record, number: int) -> list[Tensor]:
        """Raises ValueError or InferenceError for a row that the model cannot take. Rows are numbered from 1."""

    @abc.abstractmethod
    def results(self, answers: list[Answer], rows: int) -> list[Record]:
        """Raises ValueError for an answer that does not have that many rows."""


def adapter_for(config: Config, columns: Columns) -> Adapter:
    if has_sequences(config):
        raise StartError("the model has sequence_batching, so a row's answer would depend on the rows before it")
    return (_Generator if generates_text(config) else _Function if takes_json(config) else _Tensors)(config, columns)


class _Tensors(Adapter):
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
            sources[name] = columns.add(InputSource(name, kind, spare))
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
    """A row's shape. A flat list fills the last variable dimension: 6 values in [-1, -1, 2] are [1, 3, 2]."""
    if nesting == dims:
        return dims
    if len(nesting) > 1:
        shape = [1] * (len(dims) - len(nesting)) + nesting
    else:
        shape = [abs(dim) for dim in dims]
        if variable := [axis for axis, dim in enumerate(dims) if dim == -1]:
            shape[variable[-1]] = prod(nesting) // (prod(shape) or 1)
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


class _Function(Adapter):
    """For plain functions and Hugging Face classifiers, whose JSON Schema says what each cell must become."""

    def __init__(self, config: Config, columns: Columns) -> None:
        super().__init__(config, columns)
        self.fields, whole = {OUTPUT: ""}, json.loads(schema_text(config, INPUT))
        self._definitions = whole.get("$defs", {})
        schema = self._resolved(whole)
        self._required, self._whole, self._sources = schema.get("required", []), None, list[InputSource]()
        self._nullable: set[str] = set()
        if "properties" in schema:
            for name, own in schema["properties"].items():
                self._take(name, own)
            columns.finish(list(schema["properties"]))
            if lacking := set(self._required) - {source.name for source in self._sources}:
                raise columns.missing(min(lacking))
            return
        self._whole = columns.take(INPUT, self._kind_of(schema))
        if not self._whole and schema.get("type", "object") != "object":
            raise columns.missing(INPUT)
        # A pydantic model converts text itself.
        each = schema.get("additionalProperties", {"type": "string"} if "title" in schema else {})
        for name in [] if self._whole else columns.spare:
            self._take(name, each)
        columns.finish([source.name for source in self._sources] or [INPUT])

    def _take(self, name: str, schema: Body) -> None:
        if source := self._columns.take(name, self._kind_of(schema)):
            self._sources.append(source)
            if "null" in self._types_of(schema) or source.kind is CellKind.ANY:
                self._nullable.add(name)

    def _resolved(self, schema: Body) -> Body:
        return self._definitions.get(schema["$ref"].rpartition("/")[2], {}) if "$ref" in schema else schema

    def _types_of(self, schema: Body) -> set[str]:
        schema = self._resolved(schema)
        if "anyOf" in schema:
            return {one for option in schema["anyOf"] for one in self._types_of(option)}
        if "enum" in schema:
            return {{str: "string", int: "integer", type(None): "null"}.get(type(one), "") for one in schema["enum"]}
        return {schema.get("type", "")}

    def _kind_of(self, schema: Body) -> CellKind:
        types = self._types_of(schema) - {"null"}
        if types <= {"array", "object"}:
            # Its items may each have a column.
            items = self._resolved(schema).get("items")
            is_numbers = types == {"array"} and type(items) is dict and items.get("type", "number") == "number"
            return CellKind.NUMBER if is_numbers else CellKind.JSON
        return _KINDS.get(types.pop(), CellKind.ANY) if len(types) == 1 else CellKind.ANY

    def inputs(self, record: Record, number: int) -> list[Tensor]:
        call = self._columns.value(record, self._whole) if self._whole else {}
        for source in self._sources:
            is_required, is_nullable = source.name in self._required, source.name in self._nullable
            value = self._columns.value(record, source, is_nullable or not is_required)
            if source.kind is CellKind.INTEGER and type(value) is float and value.is_integer():
                value = int(value)
            # It would arrive as null. That is right only for NaN, which pandas writes for a missing value.
            if type(value) is float and (isinf(value) or (isnan(value) and not is_nullable)):
                raise ValueError(f"{quoted(source.name)} is {value}, which a function's JSON cannot hold")
            # A null is a value. An empty cell or a missing field leaves the default.
            is_null = is_nullable and (is_required or any(record.get(own, "") is None for own in source.columns))
            if value is not None or is_null:
                call[source.name] = value
        return [Tensor(INPUT, "BYTES", (1, 1), join_strings([msgspec.json.encode(call)]))]

    def results(self, answers: list[Answer], rows: int) -> list[Record]:
        values = [parse_json(text) for answer in answers for text in answer.outputs[0].values()]
        return [{OUTPUT: value} for value in ([values] if is_decoupled(self.config) else values)]


class _Generator(Adapter):
    def __init__(self, config: Config, columns: Columns) -> None:
        super().__init__(config, columns)
        self.fields = {"text": "BYTES", "finish_reason": "BYTES", "prompt_tokens": "", "completion_tokens": ""}
        prompts = [
            columns.take("text_input", CellKind.TEXT, "prompt"),
            columns.take("messages", CellKind.JSON),
            columns.take("input_ids", CellKind.JSON),
        ]
        self._prompts = list(filter(None, prompts))
        # The model converts options that come as text, but knows no decimal comma.
        self._options = {
            group: [
                source
                for name, rule in rules.items()
                if (source := columns.take(name, CellKind.NUMBER if rule.kind is float else CellKind.TEXT))
            ]
            for group, rules in (("sampling_parameters", SAMPLING_RULES), ("chat_parameters", CHAT_RULES))
        }
        columns.finish(["prompt", "messages", "input_ids", *SAMPLING_RULES, *CHAT_RULES])
        if not self._prompts:
            raise columns.missing("prompt", ", nor for 'messages'")

    def inputs(self, record: Record, number: int) -> list[Tensor]:
        tensors = [Tensor("exclude_input_in_output", "BOOL", (1,), b"\1")]
        for name, value in self._given(record, self._prompts).items():
            if name == "input_ids":
                tensors.append(make_tensor(name, "INT32", [len(value) if type(value) is list else 1], value))
            else:
                tensors.append(make_tensor(name, "BYTES", [1], [dump_json(value) if name == "messages" else value]))
        for group, sources in self._options.items():
            # With a seed of its own, a row gets the same answer whenever it runs.
            seed = {"seed": number} if group == "sampling_parameters" else {}
            if options := seed | self._given(record, sources):
                tensors.append(make_tensor(group, "BYTES", [1], [dump_json(options)]))
        return tensors

    def _given(self, record: Record, sources: list[InputSource]) -> Body:
        values = {source.name: self._columns.value(record, source, is_optional=True) for source in sources}
        return {name: value for name, value in values.items() if value is not None}

    def results(self, answers: list[Answer], rows: int) -> list[Record]:
        whole, *later = (parse_progress(answer.outputs, answer.parameters) for answer in answers)
        for piece in later:
            whole.add(piece)
        result: Record = {"text": whole.text, "finish_reason": whole.finish and whole.finish.value}
        if whole.usage:
            result |= {"prompt_tokens": whole.usage.prompt_tokens, "completion_tokens": whole.usage.completion_tokens}
        extras = ("reasoning", "tool_calls", "logprobs", "prompt_logprobs")
        return [result | {name: value for name in extras if (value := getattr(whole, name))}]
