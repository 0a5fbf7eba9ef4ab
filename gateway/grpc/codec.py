"""Inference messages in protobuf, to and from the forms that the rest of the gateway uses."""

import functools
import time
from typing import Any

from google.protobuf.message import DecodeError

from ...schemas.errors import InferenceError, invalid, quoted
from ...schemas.wire.limits import RequestLimits
from ...schemas.wire.messages import Answer, Body, Request
from ...schemas.wire.tensor import Buffer
from .limits import check_protobuf
from .messages import pb

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{datatype: f"{datatype.lower()}_contents" for datatype in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_RAW_OUTPUT_FIELD = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_ID_FIELD = pb.ModelInferResponse.ID_FIELD_NUMBER
_RESPONSE_FIELD = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_FINAL = "triton_final_response"


def parse(kind: Any, data: Buffer, limits: RequestLimits) -> Any:
    try:
        if len(data) > limits.uncounted_bytes:
            check_protobuf(kind.DESCRIPTOR, data, limits)
        return kind.FromString(data)
    except (DecodeError, ValueError):
        raise invalid(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


@functools.lru_cache(maxsize=64)
def version_in(text: str) -> int | None:
    if text and not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise invalid(f"invalid model version specified {quoted(text)}, version should be an integral value > 0")
    return int(text) if text else None


def values_in(parameters: Any) -> Body:
    """Unwraps a protobuf map whose values each hold one of several types. One that holds nothing is None."""
    return {
        name: getattr(value, field) if (field := value.WhichOneof("parameter_choice")) else None
        for name, value in parameters.items()
    }


def body_of(message: Any, cut_out: list[Buffer] | None = None) -> Body:
    """A ModelInferRequest, with raw tensors that were `cut_out` of it, as the map that HTTP and NATS callers send."""
    raw = cut_out or message.raw_input_contents
    inputs: list[Body] = []
    raw_taken = 0
    for tensor in message.inputs:
        entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape[:]}
        if tensor.parameters:
            entry["parameters"] = values_in(tensor.parameters)
        if tensor.HasField("contents"):
            if raw:
                raise invalid(
                    f"contents field must not be specified when using raw_input_contents for {quoted(tensor.name)}"
                )
            entry["data"] = _typed_contents(tensor)
        elif "shared_memory_region" not in entry.get("parameters", ()):
            if raw_taken == len(raw):
                raise invalid(f"unable to find data for input tensor {quoted(tensor.name)} in request")
            entry["data"], raw_taken = raw[raw_taken], raw_taken + 1
        inputs.append(entry)
    body: Body = {"id": message.id, "inputs": inputs}
    if message.outputs:
        body["outputs"] = [{"name": one.name, "parameters": values_in(one.parameters)} for one in message.outputs]
    if message.parameters:
        body["parameters"] = values_in(message.parameters)
    return body


def _typed_contents(tensor: Any) -> list[Any]:
    expected = _CONTENTS.get(tensor.datatype)
    for field, _ in tensor.contents.ListFields():
        if field.name != expected:
            raise invalid(
                f"unexpected explicit tensor data for input tensor {quoted(tensor.name)}: datatype "
                f"{quoted(tensor.datatype)} goes in {expected or 'raw_input_contents'}, not in {field.name}"
            )
    return getattr(tensor.contents, expected)[:] if expected else []


def take_wish_for_empty_final(body: Body) -> bool:
    wish = body["parameters"].pop("triton_enable_empty_final_response", False) if "parameters" in body else False
    if type(wish) is not bool:
        raise invalid("invalid value type for 'triton_enable_empty_final_response' parameter, expected bool_param.")
    return wish


def apply_deadline(request: Request, deadline: float) -> None:
    """Makes the call's deadline the request's timeout, unless that is shorter."""
    microseconds = max(1, int((deadline - time.monotonic()) * 1e6))
    request.parameters["timeout"] = min(int(request.parameters.get("timeout") or microseconds), microseconds)


def encode_answer(model: str, request_id: str, answer: Answer, is_final: bool | None = None) -> list[Buffer]:
    """The parts of a ModelInferResponse; or, given `is_final`, of a ModelStreamInferResponse.

    Encoded fields may simply follow each other. So tensors are not copied, and their description is encoded once.
    """
    parts: list[Buffer] = [_encode_names(model, answer.model_version, is_final)]
    if request_id:
        encoded = request_id.encode()
        parts += (_field_head(_ID_FIELD, len(encoded)), encoded)
    for tensor in answer.outputs:
        parts += (_encode_output(tensor.name, tensor.datatype, tensor.shape, len(tensor.data)), tensor.data)
    if answer.parameters:
        response = pb.ModelInferResponse()
        for name, value in answer.parameters.items():
            if name != _FINAL or is_final is None:
                field = "uint64_param" if type(value) is int and value >= 1 << 63 else _PARAMETER_FIELDS[type(value)]
                setattr(response.parameters[name], field, value)
        parts.append(response.SerializeToString())
    return parts if is_final is None else [_field_head(_RESPONSE_FIELD, sum(map(len, parts))), *parts]


@functools.lru_cache(maxsize=1024)
def _encode_names(model: str, version: str, is_final: bool | None) -> bytes:
    parameters = {} if is_final is None else {_FINAL: {"bool_param": is_final}}
    return pb.ModelInferResponse(model_name=model, model_version=version, parameters=parameters).SerializeToString()


@functools.lru_cache(maxsize=1024)
def _encode_output(name: str, datatype: str, shape: tuple[int, ...], size: int) -> bytes:
    """Encodes an output, up to where its contents begin."""
    response = pb.ModelInferResponse(outputs=[{"name": name, "datatype": datatype, "shape": shape}])
    return response.SerializeToString() + _field_head(_RAW_OUTPUT_FIELD, size)


def encode_without_answer(
    model: str, version: str, request_id: str, error: InferenceError | None, is_final: bool
) -> bytes:
    """Encodes a ModelStreamInferResponse that has no outputs."""
    response = {
        "model_name": model,
        "model_version": version,
        "id": request_id,
        "parameters": {_FINAL: {"bool_param": is_final}},
    }
    # A client tells an error by its message not being empty.
    message = (error.message or error.code.value) if error else ""
    return pb.ModelStreamInferResponse(error_message=message, infer_response=response).SerializeToString()


@functools.lru_cache(maxsize=256)
def _field_head(number: int, size: int) -> bytes:
    """The tag of a field below 16 that holds bytes, and their count in groups of seven bits."""
    head = [number << 3 | 2]
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size])
