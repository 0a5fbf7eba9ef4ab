"""Reads a function's annotations: how its JSON is checked and decoded, and the schemas that say so."""

import inspect
from collections.abc import Callable
from typing import Any, get_args, get_origin, get_type_hints

import msgspec
import numpy as np

from ....schemas.config.predict import INPUT, OUTPUT
from ....schemas.errors import LoadError

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class FunctionSignature:
    def __init__(self, name: str, function: Callable[..., Any], *, takes_batches: bool, streams: bool) -> None:
        """Raises LoadError for annotations that JSON cannot meet."""
        hints = get_type_hints(inspect.unwrap(function), include_extras=True)
        arguments = [one for one in inspect.signature(function).parameters.values() if one.kind not in _VARIADIC]
        returned = hints.get("return", Any)
        if takes_batches or streams:
            returned = next(iter(get_args(returned)), Any)
        try:
            taken = _item_of(name, arguments, hints) if takes_batches else _struct_of(name, arguments, hints)
            self.decode = msgspec.json.Decoder(taken, dec_hook=_decode_other).decode
            self.schemas = {INPUT: _schema_of(taken), OUTPUT: _schema_or_any(returned)}
        except TypeError as error:
            raise LoadError(f"the arguments of {name} cannot come as JSON: {error}") from None


def encode(result: Any) -> bytes:
    return msgspec.json.encode(result, enc_hook=_encode_other)


def _struct_of(name: str, arguments: list[inspect.Parameter], hints: dict[str, Any]) -> type:
    fields: list[Any] = []
    for argument in arguments:
        if argument.kind not in _BY_NAME:
            raise TypeError(f"{argument.name!r} is positional-only, and arguments are given by name")
        field = (argument.name, hints.get(argument.name, Any))
        if (default := argument.default) is argument.empty:
            fields.append(field)
        elif isinstance(default, str | float | int | None):
            fields.append((*field, default))
        else:
            # msgspec takes no default that could be changed.
            fields.append((*field, msgspec.field(default_factory=lambda default=default: default)))
    return msgspec.defstruct(f"{name}_arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _item_of(name: str, arguments: list[inspect.Parameter], hints: dict[str, Any]) -> Any:
    if len(arguments) != 1 or get_origin(hint := hints.get(arguments[0].name)) is not list:
        raise LoadError(f"{name} has max_batch_size, so it must take one argument of a type such as list[House]")
    return get_args(hint)[0]


def _schema_of(kind: Any) -> dict[str, Any]:
    return msgspec.json.schema(kind, schema_hook=_describe_other)


def _schema_or_any(kind: Any) -> dict[str, Any]:
    """A result is not checked against its annotation, so one that has no schema does no harm."""
    try:
        return _schema_of(kind)
    except TypeError:
        return {}


def _describe_other(kind: type) -> dict[str, Any]:
    if kind is np.ndarray:
        return {"type": "array", "items": {}}
    if hasattr(kind, "model_validate"):
        return {"type": "object", "title": kind.__name__}
    raise TypeError(f"JSON has no {kind.__name__}")


def _decode_other(kind: Any, value: Any) -> Any:
    """Makes a pydantic model or an array. msgspec adds the argument's name to a ValueError."""
    if hasattr(kind, "model_validate"):
        return kind.model_validate(value)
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
        return value.model_dump(mode="json")
    raise TypeError(f"its result holds a {type(value).__name__}, which JSON cannot carry")
