"""Rows for models that take plain JSON."""

import json
from math import isinf, isnan

import msgspec

from ....schemas.config.model_config import Config, is_decoupled
from ....schemas.config.predict import INPUT, OUTPUT, schema_text
from ....schemas.errors import quoted
from ....schemas.wire.messages import Answer, Body
from ....schemas.wire.tensor import Tensor, join_strings
from ..cells import CellKind
from ..columns import Columns, InputSource
from ..reading import Record, parse_json
from .base import Adapter

_KINDS = {"string": CellKind.TEXT, "integer": CellKind.INTEGER, "number": CellKind.NUMBER, "boolean": CellKind.BOOLEAN}


class FunctionAdapter(Adapter):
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
