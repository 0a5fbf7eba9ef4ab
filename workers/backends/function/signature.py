"""Reads a function's annotations: how its JSON is checked and decoded, and the schemas that say so."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from math import isfinite
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

import msgspec
import msgspec.inspect
import numpy as np

from ....schemas.config.predict import INPUT, OUTPUT
from ....schemas.errors import LoadError

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class FunctionSignature:
    def __init__(self, name: str, function: Callable[..., Any], *, takes_batches: bool, streams: bool) -> None:
        """Raises LoadError for annotations that JSON cannot meet."""
        function = _described(function)
        declared, names = inspect.signature(function), getattr(_body_of(function), "__globals__", {})
        arguments = [one for one in declared.parameters.values() if one.kind not in _VARIADIC]
        if declared.parameters and not arguments:
            raise LoadError(f"{name} takes only {declared}; name its arguments, or give its decorator functools.wraps")
        try:
            hints = {one.name: _hint_of(one.annotation, names) for one in arguments}
            taken = _item_of(name, arguments, hints) if takes_batches else _struct_of(name, arguments, hints)
            self._decode = msgspec.json.Decoder(taken, dec_hook=_decode_other).decode
            self.schemas = {INPUT: _schema_of(taken), OUTPUT: {}}
        except (TypeError, NameError) as error:
            raise LoadError(f"the arguments of {name} cannot come as JSON: {error}") from None
        # A result is not checked against its annotation, so one that has no schema does no harm.
        with contextlib.suppress(TypeError, NameError):
            returned = _hint_of(declared.return_annotation, names)
            each = next(iter(get_args(returned)), Any) if takes_batches or streams else returned
            self.schemas[OUTPUT] = _schema_of(each)
        self._type = msgspec.inspect.type_info(taken)
        # msgspec passes over a misspelt field of a dataclass, which would then silently get its default.
        records = self.schemas[INPUT].get("$defs", {}).values()
        self._has_records = any(
            record.get("additionalProperties", True) for record in records if "properties" in record
        )

    def decode(self, text: bytes) -> Any:
        """Raises msgspec.DecodeError."""
        decoded = self._decode(text)
        if self._has_records:
            _refuse_unknown(msgspec.json.decode(text), self._type, "$")
        return decoded


def is_generator(function: Callable[..., Any]) -> bool:
    body = _body_of(_described(function))
    return inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)


def encode(result: Any) -> bytes:
    try:
        return msgspec.json.encode(result, enc_hook=_encode_other)
    except (ValueError, RecursionError) as error:
        # A ValueError would blame the caller.
        raise TypeError(f"JSON cannot carry its result: {error}") from None


def is_torch_module(function: Any) -> bool:
    return "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module)


def _described(function: Any) -> Any:
    """What has the annotations. A PyTorch module's `__call__` only passes its arguments on."""
    return function.forward if is_torch_module(function) else function


def _body_of(function: Any) -> Any:
    """The plain function behind decorators, partials and callable objects."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _body_of(function.func)
    return function if inspect.isroutine(function) else inspect.unwrap(function.__call__)


def _hint_of(annotation: Any, names: dict[str, Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    holder: Any = SimpleNamespace(__annotations__={"hint": annotation})
    return get_type_hints(holder, names, include_extras=True)["hint"]


def _refuse_unknown(value: Any, kind: Any, path: str) -> None:
    """Raises for a field that its dataclass or TypedDict lacks. The value has been decoded as that type already."""
    for one in getattr(kind := getattr(kind, "type", kind), "types", [kind]):
        if isinstance(value, dict) and hasattr(one, "fields"):
            fields = {field.encode_name: field.type for field in one.fields}
            for key, inner in value.items():
                if key not in fields:
                    raise msgspec.ValidationError(f"Object contains unknown field `{key}` - at `{path}`")
                _refuse_unknown(inner, fields[key], f"{path}.{key}")
        elif isinstance(value, dict) and hasattr(one, "value_type"):
            for inner in value.values():
                _refuse_unknown(inner, one.value_type, f"{path}[...]")
        elif isinstance(value, list) and hasattr(one, "item_type"):
            for index, inner in enumerate(value):
                _refuse_unknown(inner, one.item_type, f"{path}[{index}]")


def _struct_of(name: str, arguments: list[inspect.Parameter], hints: dict[str, Any]) -> type:
    fields: list[Any] = []
    for argument in arguments:
        if argument.kind not in _BY_NAME:
            raise TypeError(f"{argument.name!r} is positional-only, and arguments are given by name")
        field = (argument.name, hint := hints[argument.name])
        for rule in (argument.default, *getattr(hint, "__metadata__", ())):
            if type(rule).__module__.startswith(("pydantic.fields", "annotated_types")):
                raise TypeError(
                    f"the rule on {argument.name!r} would be ignored; use msgspec.Meta, or a pydantic model"
                )
        if (default := argument.default) is argument.empty:
            fields.append(field)
        elif isinstance(default, str | int | None) or (isinstance(default, float) and isfinite(default)):
            fields.append((*field, default))
        else:
            # msgspec takes no default that could be changed, and JSON no infinity.
            fields.append((*field, msgspec.field(default_factory=lambda default=default: default)))
    return msgspec.defstruct(f"{name}_arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _item_of(name: str, arguments: list[inspect.Parameter], hints: dict[str, Any]) -> Any:
    if len(arguments) != 1 or get_origin(hint := hints[arguments[0].name]) is not list:
        raise LoadError(f"{name} has max_batch_size, so it must take one argument of a type such as list[House]")
    return get_args(hint)[0]


def _schema_of(kind: Any) -> dict[str, Any]:
    # A default of infinity becomes null.
    return msgspec.json.decode(encode(msgspec.json.schema(kind, schema_hook=_describe_other)))


def _describe_other(kind: type) -> dict[str, Any]:
    if kind is np.ndarray:
        return {"type": "array", "items": {}}
    if hasattr(kind, "model_validate"):
        return {"type": "object", "title": kind.__name__}
    raise TypeError(f"JSON has no {kind.__name__}")


def _decode_other(kind: Any, value: Any) -> Any:
    """Makes a pydantic model or an array. msgspec adds the argument's name to a ValueError."""
    if hasattr(kind, "model_validate"):
        return kind.model_validate_json(encode(value))
    # NDArray[T] is ndarray[shape, dtype[T]].
    dtypes = [inner for outer in get_args(kind)[1:] for inner in get_args(outer) if inner in np.sctypeDict.values()]
    return _array_of(value, dtypes[0] if dtypes else None)


def _array_of(value: Any, dtype: Any) -> Any:
    if not isinstance(value, list) or (array := np.asarray(value)).dtype.kind not in "biuf":
        raise ValueError("Expected an array of numbers")
    if dtype is None:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    # A float may lose precision, as it would in a tensor.
    if not (np.isfinite(converted) if converted.dtype.kind == "f" else converted == array).all():
        raise ValueError(f"Expected an array of {converted.dtype}")
    return converted


def _encode_other(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"its result holds a {type(value).__name__} as a value or a key, where JSON cannot carry one")
