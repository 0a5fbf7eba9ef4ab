"""Requests and answers, as docs/reference/nats.md describes them."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import msgpack
import msgspec
import orjson

from ..errors import Code, InferenceError, invalid, quoted
from .json_limits import check_json, json_address
from .limits import DEFAULT_LIMITS, UNLIMITED, RequestLimits
from .msgpack_limits import load_checked, msgpack_address
from .names import MAX_REPLY_LENGTH
from .tensor import Buffer, Tensor, parse_tensors
from .traces import TraceFields

# A queued request without a `format` field has format 1.
FORMAT = 1
DEFAULT_TIMEOUT_SECONDS = 300.0
MAX_ID_LENGTH = 1024
_MAX_ERROR_LENGTH = 8192
_JSON_STARTS = frozenset(b"{ \t\r\n\xef")
_ONE_FIELD = RequestLimits(values=1, fields=2)

Body = dict[str, Any]
Parameters = dict[str, bool | int | float | str]


class Request(msgspec.Struct):
    inputs: list[Tensor]
    id: str | int = ""
    # Empty asks for every output.
    outputs: tuple[str, ...] = ()
    parameters: Parameters = msgspec.field(default_factory=dict)
    # Set while it runs, once it is cancelled or past its deadline.
    is_abandoned: bool = False
    # In an instance, the way out for answers that are not returned with their batch.
    response_queue: Any = None
    # The trace that its queued message continues; in an instance, the one that calls made for it continue.
    trace: TraceFields | None = None
    # Whose it is. Empty where callers have no keys.
    tenant: str = ""


class Answer(msgspec.Struct):
    model_version: str
    outputs: list[Tensor]
    parameters: Parameters
    # The instance, the batch's size and its microseconds by stage. One batch's answers may share it.
    served: dict[str, Any]
    queue_us: int


# One packer for all, because making one costs more than packing a small message. It never releases the interpreter.
pack: Callable[[Any], bytes] = msgpack.Packer().pack


def load_json(data: Buffer, limits: RequestLimits = UNLIMITED) -> Any:
    if len(data) > limits.harmless_json_bytes:
        check_json(data, limits)
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        pass
    # The slower parser also takes NaN, Infinity and a byte-order mark.
    try:
        value = json.loads(str(data, "utf-8-sig"), parse_int=_whole_number)
        json.dumps(value, ensure_ascii=False).encode()  # Raises on half of a surrogate pair.
    except UnicodeDecodeError as error:
        raise invalid(f"the body is not valid JSON: it must be UTF-8, and byte {error.start} is not") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise invalid(f"the body is not valid JSON: {str(error)[:200]}") from None
    return value


def _whole_number(digits: str) -> int | float:
    """Beyond 64 bits it is a float, as in orjson, so that a number reads alike whichever parser its body needs."""
    return value if fits_64_bits(value := int(digits)) else float(value)


def dump_json(value: Any) -> bytes:
    try:
        data = orjson.dumps(value)
    except orjson.JSONEncodeError as error:
        # A model may return whole numbers of any size.
        if "64-bit" not in str(error):
            raise
        return json.dumps(value, separators=(",", ":")).encode()
    # orjson writes NaN and the infinities as null; Triton's clients expect their names.
    return json.dumps(value, separators=(",", ":")).encode() if b"null" in data else data


def looks_like_json(data: bytes) -> bool:
    return bool(data) and data[0] in _JSON_STARTS


def decode(data: bytes, limits: RequestLimits = DEFAULT_LIMITS) -> tuple[Body, bool]:
    """A message's fields, and whether it is JSON."""
    is_json = looks_like_json(data)
    if is_json:
        body = load_json(data, limits)
    else:
        try:
            is_harmless = len(data) <= limits.harmless_msgpack_bytes
            body = msgpack.unpackb(data, strict_map_key=False) if is_harmless else load_checked(data, limits)
        except (ValueError, TypeError, msgpack.UnpackException):
            raise invalid("the body is neither a msgpack map nor a JSON object") from None
    if type(body) is not dict:
        raise invalid(f"the body must be a map, not {quoted(body)}")
    return body, is_json


def address_in(data: bytes) -> Body:
    """The `reply` and `id` of a message that `decode` refuses, as far as they can be found."""
    address: Body = {}
    for entry in json_address(data) if looks_like_json(data) else msgpack_address(data):
        with contextlib.suppress(InferenceError):
            address |= decode(entry, _ONE_FIELD)[0]
    return address


def encode(body: Body, is_json: bool) -> bytes:
    return dump_json(body) if is_json else pack(body)


def id_of(body: Body) -> str | int:
    """The id to echo, even where the request is too broken to run."""
    value = body.get("id")
    if type(value) is str:
        return value[:MAX_ID_LENGTH]
    return value if type(value) is int and fits_64_bits(value) else ""


def parse_parameters(parameters: Any) -> Parameters:
    if type(parameters) is not dict:
        raise invalid(f"'parameters' must be a map, not {quoted(parameters)}")
    for name, value in parameters.items():
        is_scalar = fits_64_bits(value) if type(value) is int else type(value) in (str, bool, float)
        if type(name) is not str or not is_scalar:
            raise invalid(
                f"parameter {quoted(name)} must be a string, a 64-bit number or a boolean, not {quoted(value)}"
            )
        if name in ("timeout", "priority") and (type(value) is not int or value < 0):
            raise invalid(f"parameter '{name}' must be a whole number from 0, not {quoted(value)}")
    return parameters


def fits_64_bits(value: int) -> bool:
    return -(1 << 63) <= value < 1 << 64


def tensors_as_bytes(tensors: list[Tensor]) -> list[Body]:
    return [{"name": t.name, "datatype": t.datatype, "shape": t.shape, "data": t.data} for t in tensors]


def tensor_as_list(tensor: Tensor) -> Body:
    values = tensor.values()
    if tensor.datatype == "BYTES":
        try:
            values = [value.decode() for value in values]
        except UnicodeDecodeError:
            raise invalid(f"output '{tensor.name}' is not UTF-8, so JSON cannot hold it; ask for binary data") from None
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape, "data": values}


def tensor_as_attached(tensor: Tensor) -> Body:
    parameters = {"binary_data_size": len(tensor.data)}
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape, "parameters": parameters}


def failure_body(request_id: str | int, error: InferenceError) -> Body:
    # A model can put anything in a message, and the failure must still be sendable.
    message = error.message[:_MAX_ERROR_LENGTH].encode(errors="replace").decode()
    return {"id": request_id, "error": {"code": error.code.value, "message": message}}


def parse_answer(body: Body, attached: Buffer | None = None) -> Answer:
    """Raises the failure that the body carries, if it is one."""
    if (error := body.get("error")) is not None:
        failure = InferenceError(Code.__members__.get(error["code"], Code.UNKNOWN), error["message"])
        failure.served = body.get("served", {})
        raise failure
    outputs, served = parse_tensors(body["outputs"], attached), body["served"]
    return Answer(body["model_version"], outputs, body.get("parameters") or {}, served, served["queue_us"])


def cancelled_reply(data: bytes) -> str | None:
    """The `reply` that a message on a cancel subject names."""
    try:
        reply = decode(data)[0].get("reply")
    except InferenceError:
        return None
    return reply if type(reply) is str and len(reply) <= MAX_REPLY_LENGTH else None
