"""Requests as typed messages, which are checked as they are decoded."""

from typing import Annotated, Any, TypeVar

import msgspec

from ..errors import Code, InferenceError, invalid, quoted
from .json_limits import check_json
from .limits import UNLIMITED, RequestLimits
from .messages import FORMAT, MAX_ID_LENGTH, Body, Request, decode, fits_64_bits, load_json, parse_parameters
from .names import Lane
from .tenants import tenant_in
from .tensor import Buffer, TensorEntry, convert, tensors_of


class OutputEntry(msgspec.Struct):
    name: str
    # PHP writes an empty map as [].
    parameters: dict[str, Any] | tuple[()] | None = None


class RequestBody(msgspec.Struct):
    """A request as any caller sends it. Unknown fields are ignored."""

    inputs: list[TensorEntry]
    id: Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)] | int | None = None
    outputs: list[OutputEntry] | None = None
    parameters: dict[str, Any] | None = None


class QueuedRequest(RequestBody):
    """A request in a queue. A field of type Any is ignored where it is malformed, or has a check of its own."""

    reply: Any = None
    format: Any = FORMAT
    model_name: Any = None
    model_version: Any = None
    tenant: Any = None
    traceparent: Any = None
    tracestate: Any = None
    ticket: Any = None
    step_priority: Annotated[int, msgspec.Meta(ge=0)] | None = None
    max_priority: Annotated[int, msgspec.Meta(ge=0)] | None = None
    # These three are set only by the fleet's own producers.
    grouped: Any = None
    pack: Any = None
    chain: list[str] | None = None

    def disagreement(self, model: str, lane: Lane) -> InferenceError | None:
        """Why it cannot be served from this subject, if its body names another."""
        version = self.model_version
        if self.model_name and self.model_name != model:
            return invalid(f"the body names model {quoted(self.model_name)}, but the subject names '{model}'")
        if version not in (None, "") and (lane.version is None or version not in (lane.version, str(lane.version))):
            return invalid(
                f"model_version {quoted(version)} disagrees with the subject, which decides: add .v<N> to it"
            )
        priority = self.parameters and not lane.is_background and self.parameters.get("priority")
        if priority and priority != lane.priority:
            return invalid(f"priority {quoted(priority)} disagrees with the subject, which decides: add .p<N> to it")
        return None


class _KnownFields(QueuedRequest, forbid_unknown_fields=True):
    again: Any = None


class _InlineTensor(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: bytes


class PlainRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A queued request that uses no feature, which decoding it as this type proves."""

    inputs: list[_InlineTensor]
    reply: str
    id: Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)] = ""
    grouped: bool = False
    tenant: str = ""


B = TypeVar("B", bound=RequestBody)
_JSON = {kind: msgspec.json.Decoder(kind).decode for kind in (RequestBody, QueuedRequest)}
_decode_known = msgspec.msgpack.Decoder(_KnownFields).decode
_decode_plain = msgspec.msgpack.Decoder(PlainRequest).decode
_skip = msgspec.msgpack.Decoder(msgspec.Raw).decode


def decode_json(text: Buffer, kind: type[B], limits: RequestLimits) -> B:
    if len(text) > limits.harmless_json_bytes:
        check_json(text, limits)
    try:
        return _JSON[kind](text)  # pyright: ignore[reportReturnType]
    except (ValueError, RecursionError):
        # The general parser also takes NaN and a byte-order mark, and says better what is wrong with the syntax.
        # Programs in C may send a string's closing zero.
        return convert(load_json(bytes(text).rstrip(b"\0")), kind)


def decode_msgpack(data: bytes, limits: RequestLimits) -> QueuedRequest:
    """A short message with no unknown field cannot be over a limit. Any other is counted before it is built."""
    if len(data) <= limits.uncounted_bytes:
        try:
            if len(data) > limits.harmless_msgpack_bytes:
                # Finds lengths that lie, before memory is taken for them.
                _skip(data)
            return _decode_known(data)
        except (ValueError, TypeError, RecursionError):
            pass
    return convert({key: value for key, value in decode(data, limits)[0].items() if type(key) is str}, QueuedRequest)


def decode_plain(data: bytes, limits: RequestLimits) -> PlainRequest | None:
    """None for any other message, sound or not. Its tensors' data has not been checked against their shapes."""
    try:
        if len(data) > limits.harmless_msgpack_bytes and (len(data) > limits.uncounted_bytes or not _skip(data)):
            return None
        return _decode_plain(data)
    except (ValueError, RecursionError):
        return None


def check_envelope(body: Body, model: str, lane: Lane) -> None:
    """Refuses a queued request that is of a later format, or disagrees with its subject. Its tensors are not read."""
    parameters = given if type(given := body.get("parameters")) is dict else None
    queued = QueuedRequest([], None, None, parameters, None, None, body.get("model_name"), body.get("model_version"))
    if error := later_format(body.get("format", FORMAT)) or queued.disagreement(model, lane):
        raise error


def later_format(given: Any) -> InferenceError | None:
    if given == FORMAT:
        return None
    return InferenceError(Code.UNIMPLEMENTED, f"this fleet reads format {FORMAT}, not {quoted(given)}")


def request_of(body: RequestBody, attached: Buffer | None, limits: RequestLimits, tenant: Any = None) -> Request:
    """Checks what a type cannot say: that each tensor's data fits its shape, and the limits."""
    if type(request_id := body.id) is int and not fits_64_bits(request_id):
        raise invalid(f"'id' must be an integer of 64 bits, or a string of at most {MAX_ID_LENGTH} characters")
    request = Request(tensors_of(body.inputs, attached, limits), "" if request_id is None else request_id)
    if body.outputs:
        request.outputs = _output_names(body.outputs, limits)
    if body.parameters:
        request.parameters = parse_parameters(body.parameters)
    if tenant:
        request.tenant = tenant_in(tenant)
    return request


def parse_request(body: Body, attached: Buffer | None = None, limits: RequestLimits = UNLIMITED) -> Request:
    """The request in a map that has been decoded already."""
    return request_of(convert(body, RequestBody), attached, limits, body.get("tenant"))


def _output_names(outputs: list[OutputEntry], limits: RequestLimits) -> tuple[str, ...]:
    if len(outputs) > limits.tensors:
        raise limits.too_many_tensors("outputs", len(outputs))
    for output in outputs:
        for extension in ("classification", "shared_memory_region") if output.parameters else ():
            if (output.parameters or {}).get(extension):
                raise invalid(f"output {quoted(output.name)}: '{extension}' is not supported")
    return tuple(dict.fromkeys([output.name for output in outputs]))
